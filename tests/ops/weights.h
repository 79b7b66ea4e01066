/* Random weight matrices. Each row is a copy of one of a few patterns, picked at random, so that an oracle
 * need only work on the patterns to know every output of a large product. */
#pragma once

#include "kernels/ops.h"

enum { WEIGHT_PATTERNS = 41 };

extern const enum tensor_type tensor_types[27];

struct weights {
    struct matrix matrix; /* on the device */
    int n_patterns;
    float *patterns; /* [pattern][n_in], decoded */
    int *pattern_of; /* [n_out] */
};

/* With `extreme`, a float type's patterns are near 1e5 (6e4 for F16) and near 1e-8 (1e-6) in turn. */
struct weights random_weights(enum tensor_type type, int32_t n_in, int32_t n_out, bool extreme);
struct weights *random_stack(enum tensor_type type, int32_t n_in, int32_t n_out, int count);

static inline bool is_quantized(enum tensor_type type)
{
    return type_info(type)->block_values > 1;
}

/* The columns of input that a card rounds under one scale, for a quantized type. */
static inline int rounding_width(enum tensor_type type)
{
    return type_info(type)->block_values == 256 ? 256 : 32;
}

/* An odd count of blocks, so that the row ends in the middle of 256 columns if the type allows. */
static inline int32_t odd_blocks_from(enum tensor_type type, int32_t least_width)
{
    int32_t block = type_info(type)->block_values;
    return ((least_width + block - 1) / block | 1) * block;
}

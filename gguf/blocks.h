/* Tensor types as files store them: blocks of values along a row. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The types that voltaic computes with, as X(name, id in the file, values a block, bytes a block).
 * These lists generate the enumeration, each back end's dispatch and the test cases. */
#define FLOAT_TYPES(X) X(F32, 0, 1, 4) X(F16, 1, 1, 2) X(BF16, 30, 1, 2) X(F8_E4M3, 43, 1, 1)
#define QUANTIZED_TYPES(X)                                                                                   \
    X(Q4_0, 2, 32, 18)                                                                                       \
    X(Q4_1, 3, 32, 20)                                                                                       \
    X(Q5_0, 6, 32, 22)                                                                                       \
    X(Q5_1, 7, 32, 24)                                                                                       \
    X(Q8_0, 8, 32, 34)                                                                                       \
    X(Q2_K, 10, 256, 84)                                                                                     \
    X(Q3_K, 11, 256, 110)                                                                                    \
    X(Q4_K, 12, 256, 144)                                                                                    \
    X(Q5_K, 13, 256, 176)                                                                                    \
    X(Q6_K, 14, 256, 210)                                                                                    \
    X(IQ1_S, 19, 256, 50)                                                                                    \
    X(IQ1_M, 29, 256, 56)                                                                                    \
    X(IQ2_XXS, 16, 256, 66)                                                                                  \
    X(IQ2_XS, 17, 256, 74)                                                                                   \
    X(IQ2_S, 22, 256, 82)                                                                                    \
    X(IQ3_XXS, 18, 256, 98)                                                                                  \
    X(IQ3_S, 21, 256, 110)                                                                                   \
    X(IQ4_NL, 20, 32, 18)                                                                                    \
    X(IQ4_XS, 23, 256, 136)                                                                                  \
    X(MXFP4, 39, 32, 17)                                                                                     \
    X(NVFP4, 40, 64, 36)                                                                                     \
    X(Q1_0, 41, 128, 18)                                                                                     \
    X(Q2_0, 42, 64, 18)
#define TENSOR_TYPES(X) FLOAT_TYPES(X) QUANTIZED_TYPES(X)

/* What the nibbles of IQ4_NL and IQ4_XS stand for, and twice what those of MXFP4 and NVFP4 do. */
#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
#define DOUBLED_FP4_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

enum tensor_type {
#define X(name, id, values, bytes) TYPE_##name = (id),
    TENSOR_TYPES(X)
#undef X
};

struct type_info {
    const char *name;
    int block_values, block_bytes;
    bool supported; /* listed in TENSOR_TYPES */
};

/* NULL for an id that GGUF does not define. */
const struct type_info *type_info(uint32_t id);

static inline bool is_supported_type(uint32_t id)
{
    return type_info(id) && type_info(id)->supported;
}

/* Bytes of n_values of a defined type; n_values is a whole number of blocks. */
size_t type_bytes(uint32_t id, size_t n_values);

/* Decodes n_values, a whole number of blocks. `blocks` needs no alignment. */
void decode_blocks(float *out, enum tensor_type type, const void *blocks, size_t n_values);

uint16_t float_to_half(float value); /* to nearest, ties to even */

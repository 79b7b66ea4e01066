/* Finds a tensor, checks its shape, and gives it its place on a device, with its scale, bias and adapters. It
 * knows no layer's parts. Like a reader, a binder keeps its first failure. */
#pragma once

#include "engine/model/adapters.h"
#include "engine/model/arena.h"
#include "engine/model/config.h"
#include "loader/loader.h"

enum { NO_LAYER = -1 };

struct linear {
    struct product product;         /* with no out */
    const struct matrix *successor; /* the next matmul's first, which a card prefetches; or NULL */
};

/* Each list is NULL while the binder only measures, and its count rises either way. */
struct binder {
    const struct gguf *file;
    const struct config *config;
    struct device *device;
    struct adapters adapters;
    struct arena arena;
    int32_t n_offloaded; /* layers, from the first, whose experts go to `host` instead */
    struct arena host;
    struct upload *uploads; /* one for each matrix or stack that is placed */
    struct low_rank *terms; /* which the products point into */
    size_t n_uploads, n_terms;
    struct linear *latest; /* which still lacks its successor */
    bool *is_bound;        /* if set, [tensor], of the file and then of each adapter */
    struct error failure;
};

#define reject(binder, ...) ((binder)->failure.status ? (void)0 : error_set(&(binder)->failure, __VA_ARGS__))

/* n_stacked matrices of n_out rows, or one if that is 0. */
struct binding {
    int32_t n_in, n_out, n_stacked;
    struct row_order order;
    bool is_on_host;
    bool is_flat; /* the stack becomes one tall matrix */
    bool as_floats, transposes;
    float gain;                    /* these three as in an upload */
    bool needs_bias, has_no_scale; /* otherwise each is optional */
};

/* A matrix in a tensor of its own, or else within one that a converter has joined. Either stem may be NULL.
 */
struct stems {
    const char *own, *joined;
    struct row_order order; /* within the second */
};

struct name {
    char text[80];
} name_of(int32_t layer, const char *stem, const char *suffix);

bool has_tensor(const struct binder *binder, struct name name);
/* Counts a tensor as known and unused, if the file has it. */
void pass_over(struct binder *binder, struct name name);

struct matrix bind_matrix(struct binder *binder, struct name name, struct binding wanted);
const float *bind_vector(struct binder *binder, int32_t layer, const char *name, int32_t length);
/* NULL if the file lacks it. */
const float *bind_optional(struct binder *binder, struct name name, int32_t length);
/* Of n_embedding values, or NULL for no name. */
const float *bind_norm(struct binder *binder, int32_t layer, const char *name);
const float *bind_gained(struct binder *binder, struct name name, int32_t length, double gain);
const float *bind_constant(struct binder *binder, float value, int32_t length);

/* Each part of a joined tensor becomes a matrix of its own, so the file runs exactly as one with them apart.
 */
struct linear bind_part(struct binder *binder, int32_t layer, struct stems stems, struct binding wanted);
struct linear bind_linear(struct binder *binder, int32_t layer, const char *stem, int32_t n_in,
                          int32_t n_out);
/* With no bias or adapters. */
struct product bind_scaled(struct binder *binder, int32_t layer, const char *stem, struct binding wanted);
/* Adds the adapters' terms to a product, which must be the last to have got any. For a table of embeddings, a
 * term's `a` is a table too. */
void bind_terms(struct binder *binder, struct product *product, struct name weight, struct binding wanted,
                bool is_table);

/* Takes the first matrix of each matmul, in the order in which they run. */
void chain_matmul(struct binder *binder, struct linear *linear);

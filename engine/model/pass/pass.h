/* What all parts of a pass share. Each verb fills in an operation of kernels/ops.h, enqueues it and books its
 * time. */
#pragma once

#include "engine/model/forward.h"

/* One step on one stage. */
struct pass {
    const struct program *program;
    const struct config *config;
    const struct scratch *scratch;
    const struct op_table *ops;
    struct queue *queue;
    struct step step;
    float *residual;
    struct step_result *results;
    int32_t draft; /* that it samples, from 1; 0 in the model's own pass */
    bool is_mtp;   /* the work is an MTP block's */
};

struct pass start_pass(const struct program *program, struct queue *queue, struct step step);
/* Books the time since the last operation ended. */
void book_time(const struct pass *p, enum operation operation);
/* The last of a layer's caches: the history of its n-grams, or an MTP block's hidden states. */
float *log_of(const struct pass *p, const struct layer *l);

/* A matmul forms its input as it reads it, so these only describe one. */
struct input rows_of(const struct pass *p, const float *x, int32_t width);
struct input normed(const struct pass *p, const float *x, int32_t width, const float *norm);
/* With several streams, that is their latest blend, and there is no norm. */
struct input normed_residual(const struct pass *p, const float *norm);
struct input gated(struct input input, const float *gate, enum activation activation);

/* out = linear · input for each {out, linear}, in one operation. One with no out, or a matrix that the layer
 * lacks, is left out. */
struct target {
    float *out;
    const struct linear *linear;
};
void multiply(const struct pass *p, enum operation role, struct input input, const struct target *targets,
              bool accumulate);
#define MULTIPLY(p, role, input, ...)                                                                        \
    multiply(p, OPERATION_##role, input, (struct target[MAX_PRODUCTS]){__VA_ARGS__}, false)

/* For other operations that take matrices. */
struct product product_of(const struct linear *linear, float *out);
struct blas *blas_for(const struct pass *p, int32_t n_rows, const struct product *products,
                      int32_t n_products);

/* Where a result goes: sum += the result, which with a norm goes through `spare` and that norm first. */
struct addition {
    float *sum;
    const float *norm;
    float *spare;
    const float *scale; /* of the new sum, or NULL. Only with a norm */
    bool is_first;      /* the sum counts as 0 so far */
};
/* To the residual. With several streams, a block's result waits to be injected instead. */
struct addition after_block(const struct pass *p, const float *norm, float *spare);
void add_normed(const struct pass *p, const struct layer *l, struct addition to, const float *x);
void add_product(const struct pass *p, const struct layer *l, enum operation role, struct addition to,
                 const struct linear *linear, struct input input);

void rescale_rows(const struct pass *p, float *x, int32_t width, float gain, const float *scale);

/* The verbs of forward.c. Each fills in an operation of kernels/ops.h, enqueues it and books its time. */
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
/* The pass of one draft after a step's pass. It has a row for each of the step's spans. */
struct pass start_draft(const struct pass *step, int32_t draft);

/* A matmul forms its input as it reads it, so these only describe one. */
struct input rows_of(const struct pass *p, const float *x, int32_t width);
struct input normed(const struct pass *p, const float *x, int32_t width, const float *norm);
/* With several streams, that is their latest blend, and there is no norm. */
struct input normed_residual(const struct pass *p, const float *norm);
struct input gated(struct input input, const float *gate, enum activation activation);
/* DeltaNet's result, with its norm and gate. Where no matmul can form that, it replaces x. */
struct input gated_heads(const struct pass *p, const struct layer *l, float *x, const float *z);
/* Those rows of an input that are the outputs of one piece. */
struct input outputs_of(const struct pass *p, int32_t piece, struct input input);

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

/* Each head of x has its own rows of the weight. */
void multiply_heads(const struct pass *p, const struct layer *l, float *out, struct product product,
                    const float *x);

/* Where a result goes: sum += the result, which with a norm goes through `spare` and that norm first. */
struct addition {
    float *sum;
    const float *norm;
    float *spare;
    const float *scale; /* of the new sum, or NULL. Only with a norm */
    bool is_first;      /* the sum counts as 0 so far */
};
void add_normed(const struct pass *p, const struct layer *l, struct addition to, const float *x);
void add_product(const struct pass *p, const struct layer *l, enum operation role, struct addition to,
                 const struct linear *linear, struct input input);

/* The streams take in `result`, unless it is NULL: by their scores, or else in place of what they hold. Then,
 * with a norm, they go through that. */
void inject(const struct pass *p, const float *result, const float *scores, float *normed, const float *norm);
void blend(const struct pass *p, float *out, float *normed, const float *gates);
void add_ngrams(const struct pass *p, const struct layer *l, float *keys, const float *values);

void rescale_rows(const struct pass *p, float *x, int32_t width, float gain, const float *scale);
void embed_tokens(const struct pass *p, float *out, const struct end_weights *w);
/* Each layer's own embedding, from a table and from the model's embedding, which has been projected. */
void embed_layers(const struct pass *p, float *out, const struct end_weights *w, const float *projected);
/* Puts each row's embedding and the hidden state before it side by side. join_op says how x and the log give
 * that. */
struct input join_hidden(const struct pass *p, float *out, const float *embedded, const float *x,
                         const float *norm, bool has_log);
/* Normalises and rotates q and k, and puts k and v into the layer's cache, if it has its own. q may be NULL.
 */
void rope_and_store(const struct pass *p, const struct layer *l, float *q, const float *k, const float *v);
/* Likewise for the indexer, which then chooses the blocks that each row sees, unless q is NULL. */
void choose_keys(const struct pass *p, const struct layer *l, float *q, const float *k);
void attend(const struct pass *p, const struct layer *l, float *out, const float *q);
void recur(const struct pass *p, const struct layer *l, float *out, const float *qkv, const float *alpha,
           const float *beta);
/* In a wide step: waits for the experts of the layer before, and starts on those of this one, if any. */
void fetch_ahead(const struct pass *p, int32_t layer);
/* Whether it pays to guess at the next layer's experts. */
bool guesses_next_experts(const struct pass *p, const struct layer *l);
/* Adds the experts that the scores choose, and any shared one, times σ(shared_scores) unless those are NULL.
 */
void add_chosen_experts(const struct pass *p, const struct layer *l, struct addition to, struct input input,
                        const float *scores, const float *shared_scores);
/* The logits of a lone row, for all but the rare tokens. */
void multiply_common(const struct pass *p, float *logits, const struct linear *output, struct input input);
void scale_logits(const struct pass *p, float *logits, struct input outputs);
void sample_outputs(const struct pass *p, int32_t piece, const float *logits);
void sum_spans(const struct pass *p, float *sums, float *spare, struct input input);

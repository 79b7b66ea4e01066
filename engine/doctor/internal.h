/* What the parts of the doctor share. */
#pragma once

#include "engine/include/voltaic.h"
#include "engine/model/arena.h"
#include "kernels/noise.h"
#include "kernels/ops.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* The device's block is far larger than any L2 cache, so that it also serves to time reads. */
enum { SITE_BYTES = 256 << 20, STAGING_BYTES = 16 << 20 };

/* A device, with what it takes to run trials there. Each trial cuts both blocks anew. */
struct site {
    struct device *device;
    struct queue *queue;
    struct arena memory, staging; /* the second is pinned host memory */
    uint64_t n_random;            /* of random numbers */
    struct blas *blas;
    const char *why_no_blas;
};

static inline uint64_t random_bits(struct site *site)
{
    return noise_mix(site->n_random++);
}

/* ---- *_trials.c: each enqueues operations on seeded data, and says where their output will be ---- */

struct trial {
    enum tensor_type type; /* of the weights, or of the cached keys */
    int32_t n_rows, head_size, tail_size;
    bool on_tensor_cores;
};

struct output {
    const float *values;
    int32_t n_rows, width;
    bool has_tokens; /* each row is a step_result */
    struct error failure;
};

typedef struct output trial_fn(struct site *site, struct trial trial);
trial_fn try_embed, try_form_input, try_long_row, try_matmul, try_small_matmul, try_mixed_matmul,
    try_long_matmul, try_ragged_matmul, try_heads, try_gated_matmul, try_rescale, try_experts,
    try_biased_experts, try_expert_cache, try_guess, try_rope_store, try_attention, try_mixed_cache,
    try_window, try_sinks, try_index, try_sparse_attention, try_delta_net, try_sample, try_top_logprobs,
    try_join, try_joined_streams, try_inject, try_blend, try_ngram, try_sum_rows, try_graph;

/* ---- checks.c ---- */

/* The CPU's site, and each result that it has given so far. */
struct references {
    struct site site;
    struct reference *first;
};

void references_forget(struct references *references);

/* Reports every check, unless a device fails. Wrong results are no failure here. */
enum status check_kernels(struct site *card, struct references *references, voltaic_check_fn on_check,
                          void *user, struct error *err);

/* ---- model.c ---- */

struct device_provider;

/* Compares a model's logits on the named cards with the CPU's. Wrong results are no failure here. */
enum status check_model(const char *path, const struct device_provider *provider, const char *cards,
                        voltaic_check_fn on_check, void *user, struct error *err);

/* ---- links.c ---- */

/* Sends residuals from each card to the other, as stages do, and counts the words that arrive changed. */
enum status cross_bridge(struct site *first, struct site *second, double *n_wrong, struct error *err);

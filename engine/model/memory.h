/* Lays out what a context holds on one stage: caches, which last, and scratch, which lasts for a step. */
#pragma once

#include "engine/model/weights.h"
#include "engine/plan/probe.h"
#include "engine/runtime/options.h"
#include "sched/pack.h"

/* What the report times. A matmul's time includes forming its input, and the router's the first half of a
 * shared expert. Scaling counts with the embedding or the logits. */
#define OPERATIONS(X)                                                                                        \
    X(embed)                                                                                                 \
    X(matmul_qkv)                                                                                            \
    X(rope_store)                                                                                            \
    X(attention)                                                                                             \
    X(matmul_attention_out)                                                                                  \
    X(matmul_delta_in)                                                                                       \
    X(delta_net)                                                                                             \
    X(matmul_delta_out)                                                                                      \
    X(matmul_ffn_up)                                                                                         \
    X(matmul_ffn_down)                                                                                       \
    X(matmul_router)                                                                                         \
    X(experts)                                                                                               \
    X(post_norm)                                                                                             \
    X(matmul_logits)                                                                                         \
    X(sample)                                                                                                \
    X(pool)

enum operation {
#define X(name) OPERATION_##name,
    OPERATIONS(X)
#undef X
        N_OPERATIONS,
};

struct counters {
    uint64_t rescales_skipped, clock;
    uint64_t nanoseconds[N_OPERATIONS];
    struct expert_counts experts;
};

struct layer_cache {
    void *keys, *values; /* [page], for attention; in a layer with rings, [slot][ring_pages] */
    float *state;        /* [slot], for DeltaNet */
};

struct tables {
    struct counters *counters;
    uint64_t *rope_turns, *local_rope_turns;
    int32_t *page_table;
    int32_t *ring_table;   /* a page table that never changes, if there are rings */
    int32_t *last_sampled; /* [slot] */
    int32_t *tokens;       /* [page][PAGE_TOKENS], for the penalties */
    int32_t *stop_tokens;
};

struct scratch {
    struct step_result *results, *top_logprobs;
    void *descriptor, *descriptor_inbox;
    float *residual;
    float *inbox, *outbox; /* the bridge's, where the stage has a neighbour */
    float *formed;         /* a matmul's input, with fusion off */
    void *workspace;       /* the running operation's own */
    void *blas_memory;     /* on the tensor route */
    size_t blas_bytes;

    /* These four take turns in the same memory. */
    struct {
        float *q, *k, *v, *mixed;
        float *out; /* if it is normalised before it joins the residual */
    } attention;
    struct {
        float *qkv, *z, *alpha, *beta, *mixed;
    } delta_net;
    struct {
        float *gate, *up;
        float *out; /* likewise, or the shared expert's */
        float *scores, *shared_scores;
        void *choices;
    } ffn;
    struct {
        float *logits, *normed, *sums;
    } end;
};

/* Each sequence's ring has room for its window and a span, so long spans cost memory. */
enum { MIN_RING_SPAN = 256 };

/* All that a layout depends on. */
struct dimensions {
    const struct config *config;
    struct context_settings settings;
    struct capacity capacity;
    struct attention_shape attention;
    int32_t n_stop_tokens;
};

/* The settings have their context and chunk chosen. */
struct dimensions dimensions_of(const struct config *config, const struct context_settings *settings,
                                int32_t n_stop_tokens);

/* Whether a layer's cache is a ring for each slot, instead of pages from the pool. */
static inline bool has_rings(const struct dimensions *dims, int32_t layer)
{
    return dims->capacity.ring_pages && dims->config->is_local[layer];
}

/* One stage's offloaded experts. Its layers are the stage's first. */
struct expert_cache_shape {
    int32_t n_layers, n_frames;
    size_t frame_bytes;
};

/* A step of so many rows is taken to use every expert, which is then fetched before the router has run. */
static inline bool fetches_ahead(const struct experts_shape *shape, int32_t max_rows)
{
    enum { MIN_ROWS_AN_EXPERT = 16 };
    return max_rows * shape->n_used >= MIN_ROWS_AN_EXPERT * shape->n_experts;
}

int32_t min_frames(const struct experts_shape *shape, int32_t n_layers, int32_t chunk_rows);

/* All that comes before the slots must be zeroed. Takes nothing for a pool of no layers. */
void lay_out_expert_cache(struct arena *arena, struct expert_cache *expert_cache,
                          const struct experts_shape *experts, struct expert_cache_shape shape);
void lay_out_cache(struct arena *arena, struct layer_cache *cache, const struct dimensions *dims,
                   int32_t layer);
void lay_out_tables(struct arena *arena, struct tables *tables, const struct dimensions *dims, bool is_last);
/* The same whichever layers the stage has, and at any context length. */
void lay_out_scratch(struct arena *arena, struct scratch *scratch, const struct dimensions *dims,
                     const struct device *device, struct stage_range range, struct route route);

/* What a context keeps on a stage from one step to the next: the layers' caches, the tables that lead into
 * them, and the cache of offloaded experts. */
#pragma once

#include "engine/model/arena.h"
#include "engine/model/config.h"

/* An array of equal items that a layer keeps. Layout, copies, state files and limits all go by these. */
struct cache_entry {
    int32_t layer;
    enum {
        CACHE_PAGED, /* [page]: keys or values, in the pages that all slots share */
        CACHE_RING,  /* [slot][ring_pages]: likewise, but a slot's own, where new positions overwrite old */
        CACHE_STATE, /* [slot]: floats that each row changes, and that cannot be cut back */
    } kind;
    size_t item_bytes;
    size_t half_bytes;            /* a state ends with the two halves of a log; the slot's parity names one */
    size_t settled_bytes;         /* the start of that half, which is all that counts with no row pending */
    struct attention_shape shape; /* of a page */
    bool holds_values;
    bool is_plain;  /* a page is laid out as in a state file, on every back end */
    int32_t window; /* only so many of the latest positions matter; 0: all */
    char *data;     /* on the layer's device, once it is laid out */
};

/* A layer has its keys, values and any indexer's keys, or else its recurrent state. The history of its
 * n-grams or an MTP block's hidden state comes last. */
struct cache_list {
    struct cache_entry entries[3 * MAX_LAYERS + 5]; /* by layer, and an MTP block last */
    int32_t n_entries;
    int32_t first[MAX_LAYERS + 2]; /* layer l has the entries from first[l] up to first[l + 1] */
    bool
        has_state; /* in a layer. An MTP block's does not count, since a stale one only makes a draft worse */
};

struct cache_options {
    enum tensor_type key_type, value_type;
    int32_t max_logged; /* rows that can be undone */
    bool has_mtp;
};

/* All keys and values are listed as paged. The planner makes rings of those with a window, where that pays.
 */
void list_caches(struct cache_list *list, const struct config *config, struct cache_options options);

/* All that a context's layout and its forward pass depend on. */
struct dimensions {
    const struct config *config;
    struct cache_list caches;
    int32_t n_slots, n_pages, pages_per_slot, ring_pages;
    struct step_shape largest_step;
    int32_t max_logged;
    int32_t max_rank; /* of the adapters */
    bool has_mtp;
    int32_t n_stop_tokens, n_bases;
    size_t filters_bytes;
    bool guesses_experts, fuses, skips_unit_rescale, times_operations;
};

void lay_out_caches(struct arena *arena, struct dimensions *dims, int32_t layer);

/* What the report times. A matmul's time includes forming its input, and the experts' any shared one. Scaling
 * counts with the embedding or the logits, and all of an MTP block's work as mtp. */
#define OPERATIONS(X)                                                                                        \
    X(embed)                                                                                                 \
    X(matmul_qkv)                                                                                            \
    X(rope_store)                                                                                            \
    X(indexer)                                                                                               \
    X(attention)                                                                                             \
    X(matmul_latent)                                                                                         \
    X(matmul_attention_out)                                                                                  \
    X(matmul_delta_in)                                                                                       \
    X(delta_net)                                                                                             \
    X(matmul_delta_out)                                                                                      \
    X(matmul_ffn_up)                                                                                         \
    X(matmul_ffn_down)                                                                                       \
    X(matmul_router)                                                                                         \
    X(experts)                                                                                               \
    X(layer_embedding)                                                                                       \
    X(connections)                                                                                           \
    X(ngrams)                                                                                                \
    X(post_norm)                                                                                             \
    X(matmul_logits)                                                                                         \
    X(sample)                                                                                                \
    X(pool)                                                                                                  \
    X(mtp)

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

struct tables {
    struct counters *counters;
    uint64_t *frequencies[MAX_ROPES]; /* [pair] */
    int32_t *page_table;              /* [slot][pages_per_slot] */
    int32_t *ring_table;              /* likewise for rings, if there are any; it never changes */
    int32_t *next_tokens;             /* [slot][NARROW_ROWS] */
    int32_t *tokens;                  /* [page][PAGE_TOKENS], on the last stage, for the penalties */
    int32_t *stop_tokens;             /* [n_stop_tokens], on the last stage */
    int32_t *filters;                 /* a step's, on the last stage */
    uint32_t *bases;                  /* [n_bases][mask_words(n_vocab)], likewise */
    float *common_logits; /* [n_vocab], for an MTP block's drafts, where the rare tokens' stay very low */
};

void lay_out_tables(struct arena *arena, struct tables *tables, const struct dimensions *dims, bool is_last);

/* The output matrix is most of a draft's cost, so a draft may leave out the rare tokens. A vocabulary has the
 * common ones first, and control tokens at its end. Both bounds are equal if too few would be left out. */
struct rare_tokens {
    int32_t first, end;
} rare_tokens_of(const struct config *config);

/* One stage's offloaded experts. Its layers are the stage's first that have experts. */
struct expert_cache_shape {
    int32_t n_layers, n_frames;
    size_t frame_bytes;
};

static inline int32_t first_expert_layer(const struct config *config, int32_t first_of_stage)
{
    return first_of_stage > config->n_dense_layers ? first_of_stage : config->n_dense_layers;
}

/* A step of so many rows is taken to use every expert, which is then fetched before the router has run. */
static inline bool fetches_ahead(const struct experts_shape *shape, int32_t max_rows)
{
    enum { MIN_ROWS_AN_EXPERT = 16 };
    return max_rows * shape->n_used >= MIN_ROWS_AN_EXPERT * shape->n_experts;
}

/* All that comes before the frames must be zeroed. Takes nothing for a cache of no layers. */
void lay_out_expert_cache(struct arena *arena, struct expert_cache *cache,
                          const struct experts_shape *experts, struct expert_cache_shape shape);

/* A model's hyper-parameters, layer by layer. A family's file in arch/ fills them, and all other code goes by
 * them alone. */
#pragma once

#include "gguf/gguf.h"
#include "kernels/ops.h"

enum { MAX_LAYERS = 512, MAX_ROPES = 2, MAX_HEAD_SIZE = 1024, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22 };

/* How positions enter attention. rope_store_op has the formulas. */
struct rope {
    int32_t n_pairs;
    bool halves; /* pair i is (i, i + n_pairs), and not (2i, 2i + 1) */
    float magnitude, attention_temperature;
    int32_t temperature_period;
    uint64_t frequencies[MAX_HEAD_SIZE / 2]; /* each pair's angle a position, in 2^-64 of a circle */
};

/* The heads of latent attention, before and after they go through the cache's space. */
struct latent_config {
    int32_t query_rank; /* q is made in two steps, through so many values; 0: in one */
    int32_t key_size;   /* without the tail */
    int32_t value_size;
};

/* It chooses the keys of sparse attention, with one key for all its heads. */
struct indexer_config {
    int32_t n_heads, head_size;
    struct sparsity sparsity; /* zeros if attention is dense */
};

struct attention_config {
    int32_t n_heads, n_kv_heads, head_size;
    int32_t tail_size; /* as in struct attention_shape; with one, `latent` is set */
    struct latent_config latent;
    struct indexer_config indexer;
    int32_t window;      /* the positions that a query sees; 0: all */
    int32_t rope;        /* an index into the model's ropes */
    int32_t kv_distance; /* it reads the keys and values of the layer so far back; 0: its own */
    float score_scale;
    bool gated;           /* q comes with a gate for each head's result */
    bool has_gate_matrix; /* that gate comes from a matrix of its own instead */
    bool has_head_norms, has_sinks;
    bool normalises_values; /* and in a global layer without a matrix for v, k's serves */
    bool needs_qkv_bias;    /* otherwise a bias is optional, as on every matrix */
};

struct layer_config {
    enum { MIXER_ATTENTION, MIXER_DELTA_NET } mixer; /* the half of the layer that mixes positions */
    struct attention_config attention;
    struct delta_shape delta;
    enum activation delta_gate; /* of its output */
    bool has_ngrams;            /* their embedding joins the residual before the layer */

    bool has_experts; /* of the model's shape */
    int32_t n_hidden; /* of the dense FFN, which may stand beside experts, or 0 */
    enum {
        SHARED_WITH_GATE, /* beside experts, that FFN is one more of them, with a score of its own */
        SHARED_ALWAYS,    /* likewise, with a weight of 1 */
        SHARED_APART,     /* it, the experts and their router each have their own norms */
    } sharing;
    enum activation activation;
    bool needs_other_biases; /* than q's, k's and v's: on attention's output, the router and the experts */

    /* The norms' tensors, by name. Those after a half are NULL if its result joins the residual as it is. */
    const char *mixer_norm, *post_mixer_norm, *ffn_norm, *post_ffn_norm;
    float post_norm_epsilon; /* 0: the model's */
    bool scales_output;      /* the whole residual, by a tensor that may be absent. It needs post_ffn_norm */
};

enum { MAX_NGRAM = MAX_HISTORY + 1, MAX_NGRAM_HEADS = 64 };

/* A token's n-grams of each length from 2 up pick rows of a table, one for each of several heads. */
struct ngram_config {
    int32_t longest;   /* 0: the model has no table */
    int32_t n_heads;   /* of all lengths */
    int32_t separator; /* the token that ends a history */
    uint64_t multipliers[MAX_NGRAM], sizes[MAX_NGRAM_HEADS], offsets[MAX_NGRAM_HEADS];
};

struct config {
    struct gguf_string architecture;
    int32_t n_layers;
    int32_t n_blocks;  /* the layers, then any blocks for multi-token prediction (MTP) in the file */
    bool may_have_mtp; /* layers[n_layers] describes such a block, which this file or another may hold */
    int32_t n_vocab, n_context, n_embedding;
    int32_t residual_width; /* the values of a row that go from layer to layer, and so between stages */
    /* With hyper-connections, the residual has several streams. A block then reads a blend of them, which
     * goes through so many values. Both are 0 without. */
    int32_t n_streams, blend_rank;
    struct ngram_config ngrams;
    int32_t layer_embedding_size; /* each layer has an embedding of its own of so many values, or 0 */
    struct experts_shape experts; /* zeros if no layer has experts */
    struct routing routing;
    bool may_bias_choices;                       /* of experts */
    int32_t n_dense_layers;                      /* before the first with experts */
    float epsilon;                               /* of every norm */
    bool normalises_embeddings;                  /* with no weight */
    float embedding_gain, logit_gain, logit_cap; /* 0: none */
    int32_t pooling;                             /* GGUF's number for it; 0 if the file has no rule */
    int32_t n_ropes;
    struct rope ropes[MAX_ROPES];
    struct layer_config layers[MAX_LAYERS + 1]; /* [block] */
};

/* On failure, the numbers that it had read by then are set and the rest are 0. */
enum status config_read(struct config *config, const struct gguf *file, struct error *err);

/* Whether no layer from this one on reads the keys and values of one before it, so that a stage can begin. */
bool may_cut_before(const struct config *config, int32_t layer);
int32_t count_recurrent_layers(const struct config *config);
int32_t widest_window(const struct config *config); /* 0 if no layer has one */

static inline struct attention_shape attention_shape_of(const struct attention_config *attention,
                                                        enum tensor_type key_type,
                                                        enum tensor_type value_type)
{
    return (struct attention_shape){attention->n_heads,
                                    attention->n_kv_heads,
                                    attention->head_size,
                                    attention->gated,
                                    key_type,
                                    attention->tail_size ? key_type : value_type,
                                    attention->tail_size};
}

static inline struct attention_shape indexer_shape_of(const struct indexer_config *indexer)
{
    return (struct attention_shape){indexer->n_heads, 1, indexer->head_size, .key_type = TYPE_F16,
                                    .value_type = TYPE_F16};
}

/* All the layers' own embeddings of a row. They go from stage to stage beside the residual. */
static inline int32_t layer_embeddings_width(const struct config *config)
{
    return config->n_layers * config->layer_embedding_size;
}

static inline bool has_shared_expert(const struct layer_config *layer)
{
    return layer->has_experts && layer->n_hidden && layer->sharing != SHARED_APART;
}

/* Values in a row: of attention's result; of q with its gates; of k or v; of DeltaNet's result. */
static inline int32_t attention_width(const struct layer_config *layer)
{
    return layer->attention.n_heads * layer->attention.head_size;
}

static inline int32_t query_width(const struct layer_config *layer)
{
    return attention_width(layer) * (layer->attention.gated ? 2 : 1);
}

static inline int32_t kv_width(const struct layer_config *layer)
{
    return layer->attention.n_kv_heads * (layer->attention.head_size + layer->attention.tail_size);
}

static inline int32_t delta_width(const struct layer_config *layer)
{
    return layer->delta.n_value_heads * layer->delta.head_size;
}

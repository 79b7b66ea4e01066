/* The tensors of each part of a model. */
#pragma once

#include "engine/model/binder.h"

/* The layers of one stage, and whether it also holds either end of the model. */
struct stage_range {
    int32_t first_layer, end_layer; /* the second is one past the last */
    bool is_first, is_last;
};

/* One past the stage's last block. An MTP block, if there is one, follows the model's last layer. */
static inline int32_t end_block(struct stage_range range)
{
    return range.end_layer + range.is_last;
}

/* Shapes are [outputs][inputs], with the widths of config.h. E is n_embedding. */

/* What a block of a model with several streams has in place of its norm. Z is n_streams. */
struct connection_weights {
    const float *norm;    /* [Z][E], divided by Z, which all that reads the normed streams needs */
    struct linear down;   /* [blend_rank][Z · E] */
    struct linear up;     /* [Z · E][blend_rank] */
    struct linear inject; /* [Z][Z · E], or none at the model's end */
};

struct ngram_weights {
    const struct gguf_tensor *table;
    const float *table_scale;                       /* [1], or NULL */
    struct linear keys, values;                     /* [Z · E][E], and [E][E] */
    const float *key_norm, *query_norm, *conv_norm; /* [Z][E] */
    const float *conv;                              /* [Z · E][CONV_TAPS] */
};

struct attention_weights {
    struct linear q;              /* [query_width][E] */
    struct linear k, v;           /* [kv_width][E], or none */
    struct linear gate;           /* [attention_width][E], or none */
    struct linear out;            /* [E][attention_width] */
    const float *q_norm, *k_norm; /* [head_size], or NULL */
    const float *sinks;           /* [n_heads], or NULL */

    struct linear index_q, index_k;           /* of the indexer's heads, and its one key */
    const float *index_q_norm, *index_k_norm; /* [its head_size] */

    /* In latent attention q is [n_heads][key_size], and `out` reads [n_heads][value_size]. */
    struct linear q_down;     /* [query_rank][E], or none. q and q_tails read its result */
    const float *down_norm;   /* [query_rank] */
    struct linear q_tails;    /* [n_heads][tail_size] */
    struct product to_latent; /* [n_heads][head_size][key_size] */
    struct product to_values; /* [n_heads][value_size][head_size] */
};

struct delta_net_weights {
    struct linear qkv;               /* [delta_channels][E] */
    struct linear z;                 /* [delta_width][E] */
    struct linear alpha, beta;       /* [n_value_heads][E] */
    struct linear out;               /* [E][delta_width] */
    const float *conv;               /* [delta_channels][CONV_TAPS] */
    const float *decay, *alpha_bias; /* [n_value_heads] */
    const float *norm;               /* [head_size] */
};

struct experts_weights {
    struct linear router;                                          /* [n_experts][E] */
    struct linear shared_router;                                   /* [1][E], with SHARED_WITH_GATE */
    const float *choice_bias;                                      /* [n_experts], or NULL */
    struct product gate, up;                                       /* [n_experts][an expert's n_hidden][E] */
    struct product down;                                           /* [n_experts][E][an expert's n_hidden] */
    struct linear last;                                            /* has only the successor of the whole */
    const float *router_norm, *norm, *post_norm, *post_dense_norm; /* [E], with SHARED_APART */
};

struct layer_embedding_weights {
    struct linear gate;     /* [layer_embedding_size][E] */
    struct linear out;      /* [E][layer_embedding_size] */
    const float *post_norm; /* [E] */
};

struct layer {
    int32_t index;
    const struct layer_config *config;
    const float *mixer_norm, *ffn_norm;           /* [E] */
    const float *post_mixer_norm, *post_ffn_norm; /* [E], or NULL */
    union {
        struct attention_weights attention;
        struct delta_net_weights delta_net;
    };
    struct linear gate, up; /* [n_hidden][E]: the dense FFN, or the shared expert */
    struct linear down;     /* [E][n_hidden] */
    struct experts_weights experts;
    struct layer_embedding_weights embedding;
    struct connection_weights mixer_connection, ffn_connection;
    struct ngram_weights ngrams;
    const float *output_scale; /* [1], or NULL */
};

struct end_weights {
    struct product embedding;             /* [n_vocab][E], on the first stage, as are the next four */
    const float *embedding_norm;          /* [E], or NULL */
    struct product layer_embeddings;      /* [n_vocab][layer_embeddings_width] */
    struct linear to_layers;              /* [layer_embeddings_width][E] */
    const float *to_layers_norm;          /* [layer_embedding_size] */
    struct linear output;                 /* [n_vocab][E], on the last */
    struct connection_weights connection; /* in place of the next */
    const float *output_norm;             /* [E] */
};

/* A block for multi-token prediction. From a token and the hidden state before it, it guesses the next. */
struct mtp_weights {
    struct end_weights ends;                   /* its own, or else the model's */
    const float *embedding_norm, *hidden_norm; /* [E], and [Z][E] */
    struct linear projection;                  /* [E][2 · E] */
    struct layer layer;
};

/* A stage binds its ends first, and then its layers in order. */
void bind_ends(struct binder *binder, struct end_weights *ends, struct stage_range range);
void bind_layer(struct binder *binder, struct layer *l, int32_t index);

/* The last stage binds any MTP block after its layers, from the file that has it. */
void bind_mtp(struct binder *binder, struct mtp_weights *mtp, const struct gguf *file,
              const struct end_weights *ends, struct stage_range range);

/* Succeeds if binding cannot fail with such a binder, and would leave out no tensor that matters. */
enum status check_weights(struct binder binder, struct error *err);

/* A model's hyper-parameters. Architectures differ only through what is settled here. */
#pragma once

#include "gguf/gguf.h"
#include "kernels/ops.h"

enum { MAX_LAYERS = 512, MAX_HEAD_SIZE = 1024, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22 };

struct architecture {
    const char *name;
    const char *ffn_norm; /* that tensor's name in a layer */
    bool rotates_halves;  /* RoPE pairs i with i + n_pairs, and not 2i with 2i + 1 */
    bool has_qkv_bias;    /* other biases are optional everywhere */
    bool has_head_norms;
    bool is_hybrid; /* DeltaNet layers between gated attention layers */
};

extern const struct architecture architectures[]; /* ends with a NULL name */

/* NULL if it is none of them. */
const struct architecture *find_architecture(struct gguf_string name);

struct config {
    const struct architecture *architecture;
    int32_t n_blocks; /* the layers, then any for multi-token prediction, which ordinary decoding skips */
    int32_t n_layers, n_recurrent_layers;
    int32_t n_vocab, n_context, n_embedding, n_feed_forward;
    int32_t n_heads, n_kv_heads, head_size;
    struct delta_shape delta;
    float epsilon;
    int32_t pooling; /* GGUF's number for it; 0 if the file has no rule */
    bool is_recurrent[MAX_LAYERS];

    int32_t n_rope_pairs;
    float rope_magnitude;
    uint64_t rope_turns[MAX_HEAD_SIZE / 2]; /* each pair's angle a position, in 2^-64 of a circle */
};

/* On failure, the numbers that it had read by then are set and the rest are 0. */
enum status config_read(struct config *config, const struct gguf *file, struct error *err);

static inline struct attention_shape config_attention(const struct config *config, enum tensor_type key_type,
                                                      enum tensor_type value_type)
{
    return (struct attention_shape){.n_heads = config->n_heads,
                                    .n_kv_heads = config->n_kv_heads,
                                    .head_size = config->head_size,
                                    .gated = config->architecture->is_hybrid,
                                    .key_type = key_type,
                                    .value_type = value_type};
}

/* Values in a row: of attention's result; of q with its gates; of k or v; of DeltaNet's result. */
static inline int32_t attention_width(const struct config *config)
{
    return config->n_heads * config->head_size;
}

static inline int32_t query_width(const struct config *config)
{
    return attention_width(config) * (config->architecture->is_hybrid ? 2 : 1);
}

static inline int32_t kv_width(const struct config *config)
{
    return config->n_kv_heads * config->head_size;
}

static inline int32_t delta_width(const struct config *config)
{
    return config->delta.n_value_heads * config->delta.head_size;
}

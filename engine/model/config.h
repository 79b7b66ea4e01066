/* A model's hyper-parameters. Architectures differ only through what is settled here. */
#pragma once

#include "gguf/gguf.h"
#include "kernels/ops.h"

enum { MAX_LAYERS = 512, MAX_HEAD_SIZE = 1024, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22 };

enum experts_kind { NO_EXPERTS, OPTIONAL_EXPERTS, ROUTED_EXPERTS, ROUTED_AND_SHARED_EXPERTS };

struct architecture {
    const char *name;
    enum experts_kind experts;
    bool rotates_halves; /* RoPE pairs i with i + n_pairs, and not 2i with 2i + 1 */
    bool has_qkv_bias;   /* other biases are optional everywhere */
    bool has_head_norms;
    bool is_hybrid;  /* DeltaNet layers between gated attention layers */
    bool is_gemma;   /* local layers, scaled embeddings, GELU, and a norm on all that joins the residual */
    bool is_mistral; /* may have a temperature, and its own magnitude for YaRN */
};

extern const struct architecture architectures[]; /* ends with a NULL name */

/* NULL if it is none of them. */
const struct architecture *find_architecture(struct gguf_string name);

struct rope {
    float magnitude;
    uint64_t frequencies[MAX_HEAD_SIZE / 2]; /* each pair's angle a position, in 2^-64 of a circle */
};

struct config {
    const struct architecture *architecture;
    int32_t n_blocks; /* the layers, then any for multi-token prediction, which ordinary decoding skips */
    int32_t n_layers, n_recurrent_layers, n_local_layers;
    int32_t n_vocab, n_context, n_embedding;
    int32_t n_feed_forward; /* in a mixture, the shared expert's, or 0 */
    int32_t n_heads, n_kv_heads, head_size;
    int32_t window; /* the positions that a local layer sees; 0 if there is none */
    struct delta_shape delta;
    struct experts_shape experts; /* zeros in a dense model */
    float epsilon, score_scale;
    float logit_cap; /* or 0 */
    int32_t pooling; /* GGUF's number for it; 0 if the file has no rule */
    bool is_recurrent[MAX_LAYERS], is_local[MAX_LAYERS];

    int32_t n_rope_pairs;
    struct rope rope, local_rope;
    float temperature; /* of attention; see rope_store_op */
    int32_t temperature_period;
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

static inline bool has_shared_expert(const struct config *config)
{
    return config->experts.n_experts && config->n_feed_forward;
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

/* Keys that ask for mathematics that voltaic lacks. To ignore one would give wrong text. */
#include "engine/config/internal.h"

#include <stdio.h>
#include <string.h>

/* Which values change nothing. */
enum { ZERO = 1, ONE = 2 };

struct feature {
    const char *key; /* one that ends with a dot stands for all that begin so */
    int neutral;
    const char *name;
};

static const struct feature features[] = {
    {"attention.causal", ONE, "attention that looks ahead"},
    {"attention.indexer.", ZERO, "sparse attention"},
    {"attention.compress_ratios", ZERO, "sparse attention"},
    {"attention.kv_lora_rank", ZERO, "latent attention"},
    {"attention.shared_kv_layers", ZERO, "a cache that layers share"},
    {"attention.max_alibi_bias", ZERO, "ALiBi"},
    {"attention.clamp_kqv", ZERO, "clamped attention"},
    {"attention.scale", ZERO, "another scale of attention's scores"},
    {"attention.output_scale", ZERO | ONE, "another scale of attention's scores"},
    {"attention.value_scale", ZERO | ONE, "scaled values"},
    {"attn_logit_softcapping", ZERO, "a cap on attention's scores"},
    {"rope.freq_scale", ZERO | ONE, "another kind of RoPE scaling"},
    {"rope.scaling.alpha", ZERO, "another kind of RoPE scaling"},
    {"rope.scaling.attn_factor", ONE, "another magnitude of RoPE"},
    {"rope.scaling.yarn_attn_factor", ONE, "another magnitude of RoPE"},
    {"rope.scaling.mscale", ONE, "another magnitude of RoPE"},
    {"rope.scaling.yarn_ext_factor", ONE, "another blend in YaRN"},
    {"rope.scaling.extrapolation_factor", ONE, "another blend in YaRN"},
    {"ssm.v_head_reordered", ONE, "another order of DeltaNet's heads"},
    {"hyper_connection.", ZERO, "several residual streams"},
    {"ple.", ZERO, "n-gram embeddings"},
    {"embedding_length_per_layer_input", ZERO, "embeddings for each layer"},
    {"use_parallel_residual", ZERO, "attention and FFN side by side"},
    {"embedding_scale", ZERO | ONE, "scaled embeddings"},
    {"residual_scale", ZERO | ONE, "scaled residuals"},
    {"logit_scale", ZERO | ONE, "scaled logits"},
    {"swiglu_clamp_exp", ZERO, "a clamped SwiGLU"},
    {"swiglu_clamp_shexp", ZERO, "a clamped SwiGLU"},
    {0},
};

/* These mean nothing in a dense model. */
static const struct feature features_of_experts[] = {
    {"expert_gating_func", ZERO | ONE, "routing other than by softmax"},
    {"expert_weights_scale", ZERO | ONE, "scaled weights of experts"},
    {"expert_weights_norm", ONE, "weights of experts that do not sum to 1"},
    {"norm_top_k_prob", ONE, "weights of experts that do not sum to 1"},
    {"router_logit_softcapping", ZERO, "a cap on the router's scores"},
    {"expert_group_count", ZERO | ONE, "groups of experts"},
    {"experts_per_group", ZERO, "groups of experts"},
    {"expert_shared_count", ZERO | ONE, "several shared experts"},
    {"moe_latent_size", ZERO, "experts of another width than the model's"},
    {"leading_dense_block_count", ZERO, "dense layers among those with experts"},
    {"interleave_moe_layer_step", ZERO | ONE, "dense layers among those with experts"},
    {"moe_every_n_layers", ZERO | ONE, "dense layers among those with experts"},
    {0},
};

static bool is_neutral(const struct gguf_value *value, int neutral)
{
    for (size_t i = 0; i < value->count; i++) {
        int64_t integer;
        double real;
        if (gguf_integer_at(value, i, &integer))
            real = (double)integer;
        else if (!gguf_real_at(value, i, &real))
            return false;
        if (!(real == 0 && neutral & ZERO) && !(real == 1 && neutral & ONE))
            return false;
    }
    return true;
}

static void refuse_feature(struct reader *reader, const struct feature *feature)
{
    char key[sizeof reader->key];
    size_t length = snprintf(key, sizeof key, "%.*s.%s", GGUF_PRINT(reader->prefix), feature->key);
    bool is_family = key[length - 1] == '.';
    const struct gguf *file = reader->file;
    for (const struct gguf_value *value = file->values; value < file->values + file->n_values; value++)
        if ((is_family ? value->key.length > length : value->key.length == length) &&
            memcmp(value->key.bytes, key, length) == 0 && !is_neutral(value, feature->neutral))
            refuse(reader, ERR_UNSUPPORTED, "%.*s asks for %s, which voltaic does not support",
                   GGUF_PRINT(value->key), feature->name);
}

void refuse_unsupported_keys(struct reader *reader, const struct config *config)
{
    for (const struct feature *feature = features; feature->key; feature++)
        refuse_feature(reader, feature);
    for (const struct feature *feature = features_of_experts; config->experts.n_experts && feature->key;
         feature++)
        refuse_feature(reader, feature);
}

/* What becomes of each key that can change the mathematics. The table has all that llama.cpp f5e6915c2 loads,
 * and Ollama's spellings. A key that was read for the model's architecture is implemented. Any other is
 * refused, unless its value changes nothing. A key that is not in the table is ignored, as in llama.cpp. */
#include "engine/model/reader.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* The values that change nothing. */
enum { ZERO = 1, ONE = 2, HEAD_SIZE = 4, EMBEDDING = 8, VOCABULARY = 16, CONTEXT_OR_MORE = 32 };
enum { IN_DENSE_MODEL = 64, HARMLESS = 128 }; /* any value does, there or everywhere */

/* The first row that matches decides. */
static const struct feature {
    const char
        *keys; /* shell patterns between '|', for what follows the architecture's name if there is one */
    int neutral;
    const char *name;
} features[] = {
    /* Implemented for every architecture. */
    {"block_count|nextn_predict_layers|context_length|embedding_length|pooling_type|"
     "attention.@(head_count|head_count_kv|key_length|value_length|layer_norm_rms_epsilon)",
     0, "another shape"},
    {"rope.@(dimension_count|freq_base|scale_linear)|rope.scaling.@(type|factor|"
     "original_context_length|yarn_attn_factor|yarn_beta_fast|yarn_beta_slow|yarn_truncate)",
     0, "RoPE"},
    {"final_logit_softcapping", ZERO, "a cap on the logits"},

    /* Implemented for the architectures that have it. */
    {"expert_count", ZERO, "experts"},
    {"attention.sliding_window", ZERO | CONTEXT_OR_MORE, "a sliding window"},
    {"attention.temperature_scale|rope.scaling_beta", ZERO, "a temperature in attention"},
    {"rope.scaling.yarn_log_multiplier|rope.scaling.mscale_all_dim", ZERO, "another magnitude of RoPE"},

    /* Harmless: the tensors' shapes settle these, or they qualify a feature that has a row of its own. */
    {"?(expert_|expert_shared_)feed_forward_length|expert_used_count|vocab_size|full_attention_interval|"
     "ssm.@(conv_kernel|inner_size|state_size|time_step_rank|group_count)|expert_group_@(used_count|scale)|"
     "rope.freq_base_swa|attention.@(recurrent_layers|sliding_window_pattern|temperature_length|layer_norm_"
     "epsilon)",
     HARMLESS, NULL},
    /* Harmless: these concern images, a file's history, or heads that are refused by their tensors. */
    {"rope.@(dimension_sections|section_order|freq_base_spatial)|*deepstack*|rope.scaling.finetuned|"
     "tensor_data_layout|classifier.*|decision.*|dense_?_feat_*",
     HARMLESS, NULL},

    /* Refused. */
    {"prism.hadamard.*", 0, "weights that are folded by a Hadamard matrix"},
    {"attention.causal", ONE, "attention that looks ahead"},
    {"attention.@(indexer.*|compress_*)", ZERO, "sparse attention"},
    {"attention.@(*_lora_rank*|*_length_mla*|output_group_count)", ZERO, "latent attention"},
    {"attention.@(shared_kv_layers|kv_source_*)", ZERO, "a cache that layers share"},
    {"attention.@(key|value)_length_swa|rope.dimension_count_swa", HEAD_SIZE, "other heads in local layers"},
    {"attention.@(max_alibi_bias|relative_*)", ZERO, "a bias by position"},
    {"attention.rope_pattern", ONE, "layers without RoPE"},
    {"attention.@(clamp_kqv|qk_clip)|attn_logit_softcapping", ZERO, "a bound within attention"},
    {"attention.@(scale|log_scale_*)", ZERO, "another scale of attention's scores"},
    {"attention.@(output|value)_scale", ZERO | ONE, "another scale of attention's result"},
    {"attention.@(value_expert_*|xsa_epsilon)", ZERO, "another kind of attention"},
    {"rope.freq_scale", ZERO | ONE, "another kind of RoPE scaling"},
    {"rope.scaling.alpha", ZERO, "another kind of RoPE scaling"},
    {"rope.scaling.@(attn_factor|mscale)", ONE, "another magnitude of RoPE"},
    {"rope.scaling.@(yarn_ext_factor|extrapolation_factor)", ONE, "another blend in YaRN"},
    {"ssm.v_head_reordered", ONE, "another order of DeltaNet's heads"},
    {"ssm.*|kda.*|wkv.*|shortconv.*|time_*_extra_dim|token_shift_count", ZERO, "another kind of recurrence"},
    {"attention.group_norm_*|post_norm_epsilon|swin_norm|norm_before_*", ZERO, "other norms"},
    {"hidden_activation|activation[._]*|xielu.*|swiglu_clamp*", ZERO, "another activation"},
    {"hyper_connection.*|altup.*|attn_res.*|mudd.*|use_parallel_residual", ZERO, "another residual stream"},
    {"embedding_scale|residual_scale|logit_scale", ZERO | ONE, "a scale on the residual or the logits"},
    {"rescale_every_n_layers|final_logit_sigmoid_capping", ZERO, "a scale on the residual or the logits"},
    {"ple.*|engram.*|hash_layer_count|embedding_length_per_layer_input", ZERO,
     "embeddings within the layers"},
    {"num_loops|loop.count", ZERO | ONE, "layers that run several times"},
    {"loop.*|skip_loop_final_norm|hrm.*|metis.*", ZERO, "layers that run several times"},
    {"embedding_length_out", ZERO | EMBEDDING, "an output of another width"},
    {"vocab_size_unpadded", ZERO | VOCABULARY, "logits that are cut off"},
    {"adapters.*", ZERO, "adapters that tokens switch on"},
    {"decoder_*|features_length|posnet.*|convnext.*|realtime_delay_tokens|classifier_free_guidance", ZERO,
     "an encoder, or audio"},
    {"target_*|block_size|conv_*_size|selector_*|lilicorr.*", ZERO, "drafting for another model"},
    {"expert_gating_func", ZERO | ONE | IN_DENSE_MODEL, "routing other than by softmax"},
    {"router_*", ZERO | IN_DENSE_MODEL, "another router"},
    {"expert_weights_scale", ZERO | ONE | IN_DENSE_MODEL, "scaled weights of experts"},
    {"expert_weights_norm|norm_top_k_prob", ONE | IN_DENSE_MODEL, "weights of experts that do not sum to 1"},
    {"expert_group_count", ZERO | ONE | IN_DENSE_MODEL, "groups of experts"},
    {"experts_per_group|expert_chunk_*", ZERO | IN_DENSE_MODEL, "groups of experts"},
    {"expert_shared_count", ZERO | ONE | IN_DENSE_MODEL, "several shared experts"},
    {"moe_latent_size|expert_latent_length", ZERO | IN_DENSE_MODEL,
     "experts of another width than the model's"},
    {"leading_dense_block_count", ZERO | IN_DENSE_MODEL, "dense layers among those with experts"},
    {"interleave_moe_layer_step|moe_every_n_layers", ZERO | ONE | IN_DENSE_MODEL,
     "dense layers among those with experts"},
    {0},
};

static bool is_neutral(const struct gguf_value *value, int neutral, const struct config *config)
{
    if (neutral & HARMLESS || (neutral & IN_DENSE_MODEL && !config->experts.n_experts))
        return true;
    for (size_t i = 0; i < value->count; i++) {
        double x;
        if (!gguf_real_at(value, i, &x))
            return false;
        int kinds = (x == 0 ? ZERO : 0) | (x == 1 ? ONE : 0) |
                    (x == config->layers->attention.head_size ? HEAD_SIZE : 0) |
                    (x == config->n_embedding ? EMBEDDING : 0) | (x == config->n_vocab ? VOCABULARY : 0) |
                    (x >= config->n_context ? CONTEXT_OR_MORE : 0);
        if (!(kinds & neutral))
            return false;
    }
    return true;
}

/* NULL if the table lacks the key. llama.cpp reads just three families of keys without the prefix. */
static const struct feature *find_feature(struct gguf_string prefix, struct gguf_string key)
{
    char name[128], pattern[320];
    snprintf(name, sizeof name, "%.*s", GGUF_PRINT(key));
    bool has_prefix = strncmp(name, prefix.bytes, prefix.length) == 0 && name[prefix.length] == '.';
    if (!has_prefix && fnmatch("@(prism|xielu|lilicorr).*", name, FNM_EXTMATCH) != 0)
        return NULL;
    for (const struct feature *feature = features; feature->keys; feature++) {
        snprintf(pattern, sizeof pattern, "@(%s)", feature->keys);
        if (fnmatch(pattern, has_prefix ? name + prefix.length + 1 : name, FNM_EXTMATCH) == 0)
            return feature;
    }
    return NULL;
}

void refuse_unread_keys(struct reader *reader, const struct config *config)
{
    for (size_t i = 0; i < reader->file->n_values && !reader->failure.status; i++) {
        const struct gguf_value *value = &reader->file->values[i];
        const struct feature *feature = reader->is_read[i] ? NULL : find_feature(reader->prefix, value->key);
        if (feature && !is_neutral(value, feature->neutral, config))
            refuse(reader, ERR_UNSUPPORTED, "%.*s asks for %s, which voltaic does not support in %.*s",
                   GGUF_PRINT(value->key), feature->name, GGUF_PRINT(reader->prefix));
    }
}

/* DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and after some dense layers, experts with a
 * routing of their own. */
#include "engine/model/arch/family.h"

#include <math.h>

enum { SIGMOID = 2, GLM_VOCAB = 154880 };

/* In new files the usual keys describe the cache, and the heads have keys of their own. */
static int32_t read_head_size(struct reader *reader, const char *name, const char *old_name, int32_t min)
{
    return read_count(reader, either_key(reader, name, old_name), REQUIRED, min, MAX_HEAD_SIZE);
}

static void read_attention(struct reader *reader, struct config *config, struct layer_config *layer)
{
    struct attention_config *a = &layer->attention;
    a->n_heads = read_count(reader, "attention.head_count", REQUIRED, 1, MAX_WIDTH / MAX_HEAD_SIZE);
    a->n_kv_heads = 1;
    find_key(reader, "attention.head_count_kv", false);
    a->head_size = read_count(reader, "attention.kv_lora_rank", REQUIRED, 1, MAX_HEAD_SIZE);
    struct rope_recipe rope = read_rope(reader, config, layer, ROPE_NEIGHBOURS);
    a->tail_size = 2 * rope.n_pairs;
    int32_t whole_key =
        read_head_size(reader, "attention.key_length_mla", "attention.key_length", a->tail_size + 1);
    a->latent.key_size = whole_key - a->tail_size;
    a->latent.value_size = read_head_size(reader, "attention.value_length_mla", "attention.value_length", 1);
    a->latent.query_rank = read_count(reader, "attention.q_lora_rank", 0, 0, MAX_WIDTH);
    if (gguf_find_tensor(reader->file, "blk.0.attn_q.weight"))
        a->latent.query_rank = 0;

    /* YaRN's magnitude applies to the whole of each head, and so to the scores. */
    double multiplier = read_real(reader, "rope.scaling.yarn_log_multiplier", 0, 0, 1e9);
    double magnitude = 1 + (rope.is_yarn ? multiplier * log(rope.factor) : 0);
    a->score_scale = (float)(magnitude * magnitude / sqrt(whole_key));
    rope.log_multiplier = 1;
    add_rope(reader, config, rope);
}

/* Early files of GLM-4.7-Flash name no gating function. */
static bool is_glm(const struct reader *reader, const struct config *config)
{
    const struct gguf_tensor *table = gguf_find_tensor(reader->file, "token_embd.weight");
    return table && table->shape[1] == GLM_VOCAB && (config->n_blocks == 47 || config->n_blocks == 48);
}

static void read_routing(struct reader *reader, struct config *config)
{
    struct routing *routing = &config->routing;
    int32_t gating = read_count(reader, "expert_gating_func", 0, 0, SIGMOID);
    routing->is_sigmoid = gating ? gating == SIGMOID : is_glm(reader, config);
    routing->keeps_sum = !read_count(reader, "expert_weights_norm", 0, 0, 1);
    routing->gain = (float)read_real(reader, "expert_weights_scale", 0, 0, 1e9);
    config->may_bias_choices = true;
    int32_t n_groups = routing->n_groups = read_count(reader, "expert_group_count", 0, 0, MAX_EXPERT_GROUPS);
    if (n_groups <= 1)
        return;
    routing->n_used_groups = read_count(reader, "expert_group_used_count", REQUIRED, 1, n_groups);
    int32_t size = config->experts.n_experts / n_groups;
    if (config->experts.n_experts % n_groups || size < 2 ||
        size * routing->n_used_groups < config->experts.n_used)
        refuse(reader, ERR_FORMAT, "%d experts cannot form %d groups, of which %d give a token its %d",
               config->experts.n_experts, n_groups, routing->n_used_groups, config->experts.n_used);
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    read_attention(reader, config, &layer);
    read_ffn(reader, &layer);
    repeat_layer(config, layer);
    int32_t n_dense = read_count(reader, "leading_dense_block_count", 0, 0, MAX_LAYERS);
    if (n_dense >= config->n_layers) {
        find_key(reader, "expert_count", false); /* no layer has them */
        return;
    }

    read_experts(reader, config, &layer, "expert_feed_forward_length");
    read_routing(reader, config);
    int32_t n_hidden = config->experts.n_hidden;
    layer.n_hidden = n_hidden * read_count(reader, "expert_shared_count", 0, 0, MAX_WIDTH / (n_hidden + 1));
    layer.sharing = SHARED_ALWAYS;
    config->n_dense_layers = n_dense;
    for (int32_t l = n_dense; l < config->n_layers; l++)
        config->layers[l] = layer;
}

const struct family deepseek2_family = {{"deepseek2"}, describe, .reads_heads = true};

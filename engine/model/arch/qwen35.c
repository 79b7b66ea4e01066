/* Qwen3-Next, 3.5, 3.6 and 3.8: Gated DeltaNet between gated attention layers. Their mixtures have a shared
 * expert.
 */
#include "engine/model/arch/family.h"

static struct delta_shape read_delta_net(struct reader *reader)
{
    struct delta_shape delta = {.groups_heads = gguf_string_is(reader->prefix, "qwen3next")};
    delta.head_size = read_count(reader, "ssm.state_size", REQUIRED, 1, MAX_HEAD_SIZE);
    delta.n_key_heads = read_count(reader, "ssm.group_count", REQUIRED, 1, MAX_HEADS);
    delta.n_value_heads = read_count(reader, "ssm.time_step_rank", REQUIRED, 1, MAX_HEADS);
    if (delta.groups_heads && delta.n_key_heads && delta.n_value_heads % delta.n_key_heads)
        refuse(reader, ERR_FORMAT, "%s is no multiple of ssm.group_count", reader->key);
    if (delta_channels(&delta) > MAX_WIDTH)
        refuse(reader, ERR_LIMIT, "the ssm keys make more than %d channels, which is the limit", MAX_WIDTH);
    if (read_count(reader, "ssm.conv_kernel", REQUIRED, 1, INT32_MAX) != CONV_TAPS)
        refuse(reader, ERR_UNSUPPORTED, "%s is not %d, the only size that is supported", reader->key,
               CONV_TAPS);
    return delta;
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    layer.attention.has_head_norms = layer.attention.gated = true;
    layer.ffn_norm = "post_attention_norm.weight";
    if (!gguf_string_is(config->architecture, "qwen35")) {
        read_experts(reader, config, &layer, "expert_feed_forward_length");
        layer.n_hidden = read_count(reader, "expert_shared_feed_forward_length", REQUIRED, 1, MAX_WIDTH);
    } else {
        read_ffn(reader, &layer);
    }
    add_rope(reader, config, read_rope(reader, config, &layer, ROPE_HALVES));
    repeat_layer(config, layer);
    config->layers[config->n_layers] = layer;
    config->may_have_mtp = true;

    layer.mixer = MIXER_DELTA_NET;
    layer.delta = read_delta_net(reader);
    int32_t period = read_count(reader, "full_attention_interval", 4, 1, INT32_MAX);
    const struct gguf_value *flags = find_key(reader, "attention.recurrent_layers", false);
    for (int32_t l = 0; l < config->n_layers; l++)
        if (is_in_pattern(reader, l, flags, period))
            config->layers[l] = layer;
}

const struct family qwen35_family = {{"qwen35", "qwen35moe", "qwen3next"}, .describe = describe};

/* gpt-oss: sinks, a short window in every other layer, and experts with a clamped activation. */
#include "engine/model/arch/family.h"

enum { PERIOD = 2 };

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    layer.attention.has_sinks = layer.attention.needs_qkv_bias = layer.needs_other_biases = true;
    layer.activation = ACTIVATION_CLAMPED;
    layer.ffn_norm = "post_attention_norm.weight";
    read_experts(reader, config, &layer,
                 either_key(reader, "expert_feed_forward_length", "feed_forward_length"));
    repeat_layer(config, layer);
    read_count(reader, "attention.sliding_window", REQUIRED, 1, INT32_MAX);
    add_windows(reader, config, PERIOD,
                add_rope(reader, config, read_rope(reader, config, &layer, ROPE_HALVES)));
}

const struct family gpt_oss_family = {{"gpt-oss"}, .describe = describe};

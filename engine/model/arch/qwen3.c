/* Qwen3, and Qwen3-VL for text: a norm on each head of q and k. */
#include "engine/model/arch/family.h"

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    layer.attention.has_head_norms = true;
    if (read_count(reader, "expert_count", 0, 0, MAX_EXPERTS))
        read_experts(reader, config, &layer, "expert_feed_forward_length");
    else
        read_ffn(reader, &layer);
    add_rope(reader, config, read_rope(reader, config, &layer, ROPE_HALVES));
    repeat_layer(config, layer);
}

const struct family qwen3_family = {{"qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"}, .describe = describe};

/* Qwen2 and Qwen2.5: biases on q, k and v. */
#include "engine/model/arch/family.h"

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    layer.attention.needs_qkv_bias = true;
    read_ffn(reader, &layer);
    add_rope(reader, config, read_rope(reader, config, &layer, ROPE_HALVES));
    repeat_layer(config, layer);
}

const struct family qwen2_family = {{"qwen2"}, .describe = describe};

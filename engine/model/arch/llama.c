/* Llama, and the many models that are written as it is. Mixtral is one with experts. */
#include "engine/model/arch/family.h"

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    read_ffn_or_experts(reader, config, &layer);
    add_rope(reader, config, read_rope(reader, config, &layer, ROPE_NEIGHBOURS));
    repeat_layer(config, layer);
}

const struct family llama_family = {{"llama"}, .describe = describe};

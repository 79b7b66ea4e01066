/* Mistral 3: Llama with its own magnitude for YaRN, and a temperature that sharpens attention with depth. */
#include "engine/model/arch/family.h"

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    read_ffn_or_experts(reader, config, &layer);
    struct rope_recipe rope = read_rope(reader, config, &layer, ROPE_NEIGHBOURS);
    /* The second name of each is Ollama's. */
    const char *multiplier =
        either_key(reader, "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim");
    const char *temperature = either_key(reader, "attention.temperature_scale", "rope.scaling_beta");
    rope.log_multiplier = read_real(reader, multiplier, 0, 0, 1e9);
    rope.attention_temperature = (float)read_real(reader, temperature, 0, 0, 1e9);
    add_rope(reader, config, rope);
    repeat_layer(config, layer);
}

const struct family mistral3_family = {{"mistral3"}, .describe = describe};

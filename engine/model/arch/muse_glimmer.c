/* Muse Glimmer: Gemma 3's norms and windows, a gate on attention, and no RoPE in the global layers. */
#include "engine/model/arch/family.h"

enum { PERIOD = 4 };

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    config->normalises_embeddings = true;
    config->logit_gain = (float)read_real(reader, "logit_scale", 0, 0, 1e9);
    add_gemma_norms(&layer);
    layer.post_norm_epsilon = 1e-8F; /* which no key states */
    layer.attention.has_gate_matrix = true;
    read_ffn(reader, &layer);
    repeat_layer(config, layer);

    struct rope_recipe rope = read_rope(reader, config, &layer, ROPE_NEIGHBOURS), none = rope;
    none.n_pairs = 0;
    add_rope(reader, config, none);
    read_count(reader, "attention.sliding_window", REQUIRED, 1, INT32_MAX);
    add_windows(reader, config, PERIOD, add_rope(reader, config, rope));
}

const struct family muse_glimmer_family = {{"muse-glimmer"}, .describe = describe};

/* Gemma 3: a sliding window in most layers, scaled embeddings, GELU, and a norm on all that joins the
 * residual.
 */
#include "engine/model/arch/family.h"

#include <math.h>

enum { PERIOD = 6, LAYERS_OF_1B = 26, LAYERS_OF_27B = 62, SCALED_CONTEXT = 131072, SCALING = 8 };

/* Ollama's files leave out keys that its own engine assumes. */
static bool is_ollamas(struct reader *reader)
{
    return find_key(reader, "mm.tokens_per_image", false) ||
           find_key(reader, "rope.local.freq_base", false) ||
           !find_key(reader, "attention.layer_norm_rms_epsilon", false);
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    config->epsilon = 1e-6F;
    config->embedding_gain = sqrtf((float)config->n_embedding);
    if (is_ollamas(reader) && config->n_layers == LAYERS_OF_1B) /* it names a cap that the model lacks */
        config->logit_cap = 0;
    if (config->n_layers == LAYERS_OF_27B) /* no key says that it differs */
        layer.attention.score_scale = 1 / sqrtf((float)config->n_embedding / (float)layer.attention.n_heads);
    add_gemma_norms(&layer);
    layer.activation = ACTIVATION_GELU;
    read_ffn(reader, &layer);
    repeat_layer(config, layer);

    struct rope_recipe rope = ROPE_HALVES;
    rope.base = read_real(reader, "rope.global.freq_base", 1e6, 2, 1e30);
    rope.factor = is_ollamas(reader) && config->n_context >= SCALED_CONTEXT ? SCALING : 1;
    rope = read_rope(reader, config, &layer, rope);
    add_rope(reader, config, rope);

    /* Local layers have a RoPE of their own, which is never scaled. */
    rope.base =
        read_real(reader, either_key(reader, "rope.freq_base_swa", "rope.local.freq_base"), 1e4, 2, 1e30);
    rope.factor = 1;
    add_windows(reader, config, PERIOD, add_rope(reader, config, rope));
}

const struct family gemma3_family = {{"gemma3"}, .describe = describe};

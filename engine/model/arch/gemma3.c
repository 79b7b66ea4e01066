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

/* Local layers have a RoPE of their own, which is never scaled. */
static void add_windows(struct reader *reader, struct config *config, struct rope_recipe rope)
{
    rope.base =
        read_real(reader, either_key(reader, "rope.freq_base_swa", "rope.local.freq_base"), 1e4, 2, 1e30);
    rope.factor = 1;
    int32_t local_rope = add_rope(reader, config, rope);
    int32_t window = read_count(reader, "attention.sliding_window", 0, 0, INT32_MAX);
    const char *name = "attention.sliding_window_pattern";
    const struct gguf_value *pattern = find_key(reader, name, false);
    const struct gguf_value *flags = pattern && pattern->is_array ? pattern : NULL;
    int32_t period = flags ? PERIOD : read_count(reader, name, PERIOD, 1, INT32_MAX);
    for (int32_t l = 0; window && l < config->n_layers; l++) {
        if (is_in_pattern(reader, l, flags, period)) {
            config->layers[l].attention.window = window;
            config->layers[l].attention.rope = local_rope;
        }
    }
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    config->epsilon = 1e-6F;
    config->embedding_gain = sqrtf((float)config->n_embedding);
    if (is_ollamas(reader) && config->n_layers == LAYERS_OF_1B) /* it names a cap that the model lacks */
        config->logit_cap = 0;
    if (config->n_layers == LAYERS_OF_27B) /* no key says that it differs */
        layer.attention.score_scale = 1 / sqrtf((float)config->n_embedding / (float)layer.attention.n_heads);
    layer.attention.has_head_norms = true;
    layer.activation = ACTIVATION_GELU;
    layer.post_mixer_norm = "post_attention_norm.weight";
    layer.post_ffn_norm = "post_ffw_norm.weight";
    read_ffn(reader, &layer);
    repeat_layer(config, layer);

    struct rope_recipe rope = ROPE_HALVES;
    rope.base = read_real(reader, "rope.global.freq_base", 1e6, 2, 1e30);
    rope.factor = is_ollamas(reader) && config->n_context >= SCALED_CONTEXT ? SCALING : 1;
    rope = read_rope(reader, config, &layer, rope);
    add_rope(reader, config, rope);
    add_windows(reader, config, rope);
}

const struct family gemma3_family = {{"gemma3"}, describe};

/* Gemma 4: Gemma 3 with wider heads in its global layers, a norm on v, and a scale on each layer's output.
 * Some have experts beside the FFN. The E series has an embedding for each layer, and last layers without a
 * cache. */
#include "engine/model/arch/family.h"

#include <math.h>

enum { PERIOD = 6 };

/* Counts of heads and widths of FFNs may differ from layer to layer. */
static struct layer_config read_layer(struct reader *reader, struct config *config, int32_t index)
{
    reader->layer = index + 1;
    struct layer_config layer = read_plain_layer(reader, config);
    layer.attention.score_scale = 1;
    layer.attention.normalises_values = layer.scales_output = true;
    layer.activation = ACTIVATION_GELU;
    add_gemma_norms(&layer);
    read_ffn(reader, &layer);
    reader->layer = 0;
    if (read_count(reader, "expert_count", 0, 0, MAX_EXPERTS))
        read_experts(reader, config, &layer, "expert_feed_forward_length");
    layer.sharing = SHARED_APART;
    return layer;
}

static void add_local_layers(struct reader *reader, struct config *config)
{
    struct rope_recipe rope = read_rope(reader, config, config->layers, ROPE_HALVES);
    add_rope(reader, config, rope);
    int32_t global_size = config->layers->attention.head_size;
    int32_t size = read_count(reader, "attention.key_length_swa", global_size, 2, global_size);
    read_count(reader, "attention.value_length_swa", size, size, size);
    rope.n_pairs = read_pairs(reader, "rope.dimension_count_swa", size);
    rope.base = read_real(reader, "rope.freq_base_swa", 1e4, 2, 1e30);
    rope.factor = 1;
    rope.skips_divisors = true;
    add_windows(reader, config, PERIOD, add_rope(reader, config, rope));
    for (struct layer_config *layer = config->layers; layer < config->layers + config->n_layers; layer++)
        if (layer->attention.window)
            layer->attention.head_size = size;
}

/* A layer without a cache reads that of the last one with a cache, or of the one before if it is local. */
static void share_caches(struct reader *reader, struct config *config)
{
    int32_t most = config->n_layers > 2 ? config->n_layers - 2 : 0;
    int32_t n_own = config->n_layers - read_count(reader, "attention.shared_kv_layers", 0, 0, most);
    for (int32_t l = n_own; l < config->n_layers; l++) {
        struct attention_config *own = &config->layers[l].attention;
        own->kv_distance = l - (n_own - (own->window ? 2 : 1));
        const struct attention_config *read = &config->layers[l - own->kv_distance].attention;
        if (own->window != read->window || own->n_heads != read->n_heads)
            refuse(reader, ERR_FORMAT, "%s has layer %d read the cache of layer %d, which is of another kind",
                   reader->key, l, l - own->kv_distance);
    }
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    (void)layer;
    config->epsilon = 1e-6F;
    config->embedding_gain = sqrtf((float)config->n_embedding);
    config->layer_embedding_size =
        read_count(reader, "embedding_length_per_layer_input", 0, 0, MAX_WIDTH / (config->n_layers + 1));
    if (config->layer_embedding_size % 4)
        refuse(reader, ERR_UNSUPPORTED, "%s is no multiple of 4, which is not supported", reader->key);
    for (int32_t l = 0; l < config->n_layers; l++)
        config->layers[l] = read_layer(reader, config, l);
    add_local_layers(reader, config);
    share_caches(reader, config);
}

const struct family gemma4_family = {{"gemma4"}, describe, .reads_heads = true};

#include "engine/model/arch/family.h"

#include "engine/model/arch/families.h" /* which meson.build writes */

#include <math.h>

#define X(name) extern const struct family name##_family;
FAMILIES(X)
#undef X
#define X(name) &name##_family,
const struct family *const families[] = {FAMILIES(X) NULL};

const struct family *find_family(struct gguf_string architecture)
{
    for (const struct family *const *family = families; *family; family++)
        for (const char *const *name = (*family)->architectures; *name; name++)
            if (gguf_string_is(architecture, *name))
                return *family;
    return NULL;
}

struct layer_config read_plain_layer(struct reader *reader, const struct config *config)
{
    struct layer_config layer = BARE_LAYER;
    struct attention_config *a = &layer.attention;
    a->n_heads = read_count(reader, "attention.head_count", REQUIRED, 1, MAX_HEADS);
    a->n_kv_heads = read_count(reader, "attention.head_count_kv", a->n_heads, 1, MAX_HEADS);
    int32_t even_share = a->n_heads ? config->n_embedding / a->n_heads : 0;
    a->head_size = read_count(reader, "attention.key_length", even_share, 1, MAX_HEAD_SIZE);
    a->score_scale = 1 / sqrtf((float)a->head_size);
    if (read_count(reader, "attention.value_length", a->head_size, 1, MAX_HEAD_SIZE) != a->head_size)
        refuse(reader, ERR_UNSUPPORTED, "%s differs from the keys' length, which is not supported",
               reader->key);
    if (a->n_kv_heads && a->n_heads % a->n_kv_heads)
        refuse(reader, ERR_FORMAT, "attention.head_count is %d, which is no multiple of head_count_kv, %d",
               a->n_heads, a->n_kv_heads);
    if (attention_width(&layer) > MAX_WIDTH)
        refuse(reader, ERR_LIMIT, "attention.head_count times key_length passes the limit of %d", MAX_WIDTH);
    return layer;
}

void read_ffn(struct reader *reader, struct layer_config *layer)
{
    layer->n_hidden = read_count(reader, "feed_forward_length", REQUIRED, 1, MAX_WIDTH);
}

void read_experts(struct reader *reader, struct config *config, struct layer_config *layer,
                  const char *width_key)
{
    struct experts_shape *experts = &config->experts;
    experts->n_experts = read_count(reader, "expert_count", REQUIRED, 1, MAX_EXPERTS);
    int32_t max_used = experts->n_experts < MAX_USED_EXPERTS ? experts->n_experts : MAX_USED_EXPERTS;
    experts->n_used = read_count(reader, "expert_used_count", REQUIRED, 1, max_used);
    experts->width = config->n_embedding;
    experts->n_hidden = read_count(reader, width_key, REQUIRED, 1, MAX_WIDTH);
    layer->has_experts = true;
}

void read_ffn_or_experts(struct reader *reader, struct config *config, struct layer_config *layer)
{
    if (read_count(reader, "expert_count", 0, 0, MAX_EXPERTS))
        read_experts(reader, config, layer, "feed_forward_length");
    else
        read_ffn(reader, layer);
}

void add_gemma_norms(struct layer_config *layer)
{
    layer->attention.has_head_norms = true;
    layer->post_mixer_norm = "post_attention_norm.weight";
    layer->post_ffn_norm = "post_ffw_norm.weight";
}

void add_windows(struct reader *reader, struct config *config, int32_t period, int32_t rope)
{
    int32_t window = read_count(reader, "attention.sliding_window", 0, 0, INT32_MAX);
    const char *name = "attention.sliding_window_pattern";
    const struct gguf_value *pattern = find_key(reader, name, false);
    const struct gguf_value *flags = pattern && pattern->is_array ? pattern : NULL;
    period = flags ? period : read_count(reader, name, period, 1, INT32_MAX);
    for (int32_t l = 0; window && l < config->n_layers; l++) {
        if (is_in_pattern(reader, l, flags, period)) {
            config->layers[l].attention.window = window;
            config->layers[l].attention.rope = rope;
        }
    }
}

void repeat_layer(struct config *config, struct layer_config layer)
{
    for (int32_t l = 0; l < config->n_blocks; l++)
        config->layers[l] = layer;
}

bool is_in_pattern(struct reader *reader, int32_t layer, const struct gguf_value *flags, int32_t period)
{
    int64_t flag = period ? (layer + 1) % period : 0; /* a read that failed gave 0 */
    if (flags && ((size_t)layer >= flags->count || !gguf_integer_at(flags, layer, &flag)))
        refuse(reader, ERR_FORMAT, "%.*s has no flag for layer %d", GGUF_PRINT(flags->key), layer);
    return flag;
}

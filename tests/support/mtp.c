#include "tests/support/mtp.h"

#include <math.h>

enum { GOOD_SIZE = 8 };

int32_t count_layers(const struct fixture *fixture)
{
    return fixture == QWEN35MOE ? 2 : 4;
}

static const char *name_after(const struct tensor *tensor, int32_t layer)
{
    const char *name = text_of("%.*s", (int)tensor->name.length, tensor->name.bytes),
               *start = text_of("blk.%d.", layer);
    return strncmp(name, start, strlen(start)) ? NULL : name + strlen(start);
}

static void copy_layer(struct edit *edit, int32_t from, int32_t to)
{
    for (size_t i = 0, n_tensors = edit->n_tensors; i < n_tensors; i++) {
        const char *name = name_after(&edit->tensors[i], from);
        if (name)
            copy_tensor(edit, text_of("blk.%d.%s", from, name), text_of("blk.%d.%s", to, name));
    }
}

static void drop_layer(struct edit *edit, int32_t layer)
{
    for (size_t i = edit->n_tensors; i-- > 0;)
        if (name_after(&edit->tensors[i], layer))
            edit->tensors[i] = edit->tensors[--edit->n_tensors];
}

/* Embeddings of one size come through a norm unchanged, but for a factor. */
static struct edit *level_embeddings(struct edit *edit, float size)
{
    size_t n_values;
    float *embeddings = floats_of(edit, "token_embd.weight", &n_values);
    for (size_t i = 0; i < n_values; i++)
        embeddings[i] = copysignf(size, embeddings[i]);
    return edit;
}

static void add_ones(struct edit *edit, const char *name, int64_t length)
{
    float *values = add_floats(edit, name, length, 1, 1);
    for (int64_t i = 0; i < length; i++)
        values[i] = 1;
}

/* With several streams, the block blends its own for the logits. */
static void add_head(struct edit *edit, int32_t block)
{
    static const char *const parts[] = {"norm", "down", "up"};
    for (size_t i = 0; i < COUNT(parts); i++)
        copy_tensor(edit, text_of("output_hc_%s.weight", parts[i]),
                    text_of("blk.%d.nextn.hc_head_%s.weight", block, parts[i]));
    set_integers(edit, "qwen4exp.attention.compress_ratios", (int32_t[]){0, 4, 0, 4, 4}, 5);
}

struct edit *with_mtp(const struct fixture *fixture, enum mtp_kind kind)
{
    struct edit *edit = edit_fixture(fixture->name);
    int32_t block = count_layers(fixture), last = block - 1;
    if (kind == MTP_ITSELF) {
        for (int32_t layer = 0; layer < last; layer++)
            drop_layer(edit, layer);
        copy_layer(edit, last, 0);
        drop_layer(edit, last);
        set_integer(edit, text_of("%s.full_attention_interval", fixture->name), 1);
        set_real(edit, text_of("%s.attention.layer_norm_rms_epsilon", fixture->name), 1e-12F);
        block = 1, last = 0;
    }
    copy_layer(edit, last, block);
    set_integer(edit, text_of("%s.block_count", fixture->name), block + 1);
    set_integer(edit, text_of("%s.nextn_predict_layers", fixture->name), 1);

    float size = kind == MTP_GOOD ? GOOD_SIZE : 1;
    level_embeddings(edit, size);
    int64_t width = tensor_named(edit, "token_embd.weight")->shape[0];
    float *projection = add_floats(edit, text_of("blk.%d.nextn.eh_proj.weight", block), 2 * width, width, 1);
    add_ones(edit, text_of("blk.%d.nextn.enorm.weight", block), width);
    add_ones(edit, text_of("blk.%d.nextn.hnorm.weight", block), fixture == QWEN4EXP ? 4 * width : width);
    if (fixture == QWEN4EXP)
        add_head(edit, block);
    for (int64_t i = 0; i < width; i++) {
        projection[i * 2 * width + i] = kind == MTP_NOISE ? 0 : size;
        projection[i * 2 * width + width + i] = kind == MTP_ITSELF ? 0 : 1;
    }
    return edit;
}

struct edit *without_mtp(const struct fixture *fixture)
{
    return level_embeddings(edit_fixture(fixture->name), GOOD_SIZE);
}

struct edit *only_mtp(const struct fixture *fixture)
{
    struct edit *edit = with_mtp(fixture, MTP_GOOD);
    for (int32_t layer = 0; layer < count_layers(fixture); layer++)
        drop_layer(edit, layer);
    if (fixture == QWEN4EXP)
        drop_tensor(edit, "per_layer_token_embd.weight");
    return edit;
}

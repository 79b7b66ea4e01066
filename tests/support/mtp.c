#include "tests/support/mtp.h"

#include <math.h>

enum { WIDTH = 256 };

int32_t count_layers(const struct fixture *fixture)
{
    return fixture == QWEN35 ? 4 : 2;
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

    /* Embeddings of one size come through a norm unchanged, but for a factor. */
    float size = kind == MTP_GOOD ? 8 : 1;
    size_t n_values;
    float *embeddings = floats_of(edit, "token_embd.weight", &n_values);
    for (size_t i = 0; i < n_values; i++)
        embeddings[i] = copysignf(size, embeddings[i]);
    float *projection = add_floats(edit, text_of("blk.%d.nextn.eh_proj.weight", block), 2 * WIDTH, WIDTH, 1);
    float *embedding_norm = add_floats(edit, text_of("blk.%d.nextn.enorm.weight", block), WIDTH, 1, 1);
    float *hidden_norm = add_floats(edit, text_of("blk.%d.nextn.hnorm.weight", block), WIDTH, 1, 1);
    for (size_t i = 0; i < WIDTH; i++) {
        embedding_norm[i] = hidden_norm[i] = 1;
        projection[i * 2 * WIDTH + i] = kind == MTP_NOISE ? 0 : size;
        projection[i * 2 * WIDTH + WIDTH + i] = kind == MTP_ITSELF ? 0 : 1;
    }
    return edit;
}

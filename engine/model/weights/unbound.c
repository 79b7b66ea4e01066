/* Finds the tensors that binding would leave out. */
#include "engine/model/support.h"
#include "engine/model/weights.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The configuration has rope_freqs. The others are for engines that round activations and caches in other
 * ways. */
static bool may_stay_unbound(const struct config *config, struct gguf_string name)
{
    char text[128];
    snprintf(text, sizeof text, "%.*s", GGUF_PRINT(name));
    return is_skipped_tensor(config, name) ||
           !fnmatch("@(rope_freqs.weight|*.@(input|k|v)_scale)", text, FNM_EXTMATCH);
}

/* An adapter that was extracted from a whole model repeats that model's norms. */
static bool repeats_norm(const struct gguf_tensor *tensor, const struct gguf *file)
{
    char name[128];
    snprintf(name, sizeof name, "%.*s", GGUF_PRINT(tensor->name));
    const struct gguf_tensor *own = fnmatch("*_norm.weight", name, 0) ? NULL : gguf_find_tensor(file, name);
    char *bytes =
        own && own->type == tensor->type && own->bytes == tensor->bytes ? malloc(2 * own->bytes) : NULL;
    bool is_same = bytes && !gguf_read(bytes, own, 0, own->bytes, &(struct error){0}) &&
                   !gguf_read(bytes + own->bytes, tensor, 0, own->bytes, &(struct error){0}) &&
                   !memcmp(bytes, bytes + own->bytes, own->bytes);
    free(bytes);
    return is_same;
}

/* An unknown tensor means unknown mathematics, and running without it would give wrong text. */
static void refuse_unbound(struct binder *binder)
{
    const struct config *config = binder->config;
    const bool *is_bound = binder->is_bound;
    for (int32_t a = -1; a < binder->adapters.count; a++) {
        const struct gguf *file = a < 0 ? binder->file : &binder->adapters.list[a].file;
        for (const struct gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
            if (*is_bound++ || may_stay_unbound(config, t->name))
                continue;
            if (a < 0)
                reject(binder, ERR_UNSUPPORTED,
                       "the tensor %.*s is no part of the architecture %.*s as voltaic knows it",
                       GGUF_PRINT(t->name), GGUF_PRINT(config->architecture));
            else if (!repeats_norm(t, binder->file))
                reject(binder, ERR_FORMAT,
                       "the adapter %s does not fit this model: %.*s adapts none of its matrices",
                       binder->adapters.list[a].path, GGUF_PRINT(t->name));
        }
    }
}

enum status check_weights(struct binder binder, struct error *err)
{
    size_t n_tensors = binder.file->n_tensors;
    for (int32_t a = 0; a < binder.adapters.count; a++)
        n_tensors += binder.adapters.list[a].file.n_tensors;
    binder.is_bound = calloc(n_tensors, sizeof(bool));
    if (!binder.is_bound)
        return fail(err, ERR_MEMORY, "out of memory for a list of the tensors");
    struct end_weights ends;
    struct layer weights;
    bind_ends(&binder, &ends, (struct stage_range){.is_first = true, .is_last = true});
    for (int32_t layer = 0; layer < binder.config->n_layers; layer++)
        bind_layer(&binder, &weights, layer);
    refuse_unbound(&binder);
    free(binder.is_bound);
    if (binder.failure.status)
        *err = binder.failure;
    return binder.failure.status;
}

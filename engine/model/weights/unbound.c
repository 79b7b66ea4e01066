/* Finds the tensors that binding would leave out. */
#include "engine/model/support.h"
#include "engine/model/weights.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A layer that reads another's cache has no use for these, but some files and adapters have them. */
static bool makes_unused_keys(const struct config *config, const char *name)
{
    if (fnmatch("blk.+([0-9]).attn_@(k|v|k_norm).*", name, FNM_EXTMATCH))
        return false;
    long layer = strtol(name + strlen("blk."), NULL, 10);
    return layer < config->n_layers && config->layers[layer].attention.kv_distance;
}

/* The configuration has rope_freqs. The others are for engines that round activations and caches in other
 * ways. */
static bool may_stay_unbound(const struct config *config, struct gguf_string name)
{
    char text[128];
    snprintf(text, sizeof text, "%.*s", GGUF_PRINT(name));
    return is_skipped_tensor(config, name) || makes_unused_keys(config, text) ||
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

/* The model's tensor that an adapter's is a factor for, or NULL. */
static const struct gguf_tensor *find_adapted(const struct gguf_tensor *factor, const struct gguf *file)
{
    char name[128];
    snprintf(name, sizeof name, "%.*s", GGUF_PRINT(factor->name));
    if (fnmatch("*.lora_[ab]", name, 0))
        return NULL;
    name[strlen(name) - strlen(".lora_a")] = 0;
    return gguf_find_tensor(file, name);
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
            const struct gguf_tensor *adapted = find_adapted(t, binder->file);
            if (a < 0)
                reject(binder, ERR_UNSUPPORTED,
                       "the tensor %.*s is no part of the architecture %.*s as voltaic knows it",
                       GGUF_PRINT(t->name), GGUF_PRINT(config->architecture));
            else if (adapted)
                reject(binder, ERR_UNSUPPORTED,
                       "the adapter %s changes %.*s, and adapters on that tensor are not supported",
                       binder->adapters.list[a].path, GGUF_PRINT(adapted->name));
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

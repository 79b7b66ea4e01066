#include "engine/model/adapters.h"

#include "engine/model/config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static enum status read_keys(struct adapter *adapter, const char *architecture, struct error *err)
{
    const struct gguf *file = &adapter->file;
    struct gguf_string type = {"", 0}, base = {"", 0};
    double alpha = 0;
    if (!gguf_key_is(file, "general.type", "adapter"))
        return fail(err, ERR_FORMAT,
                    "this is no adapter; get a GGUF file that llama.cpp's convert_lora_to_gguf.py wrote");
    if (gguf_get_string(file, "adapter.type", &type, err) ||
        gguf_get_string(file, "general.architecture", &base, err) ||
        gguf_get_real(file, "adapter.lora.alpha", &alpha, err))
        return err->status;
    if (!gguf_string_is(type, "lora"))
        return fail(err, ERR_UNSUPPORTED, "adapter.type is \"%.*s\", and only \"lora\" is supported",
                    GGUF_PRINT(type));
    if (gguf_find_value(file, "adapter.alora.invocation_tokens"))
        return fail(err, ERR_UNSUPPORTED,
                    "this is an aLoRA adapter, which tokens switch on; only plain LoRA is supported");
    if (!gguf_string_is(base, architecture))
        return fail(err, ERR_FORMAT,
                    "the adapter is for the architecture \"%.*s\", but the model's is \"%s\"",
                    GGUF_PRINT(base), architecture);
    if (!(alpha >= 0 && alpha <= 1e9))
        return fail(err, ERR_FORMAT, "adapter.lora.alpha is %g, but must be from 0 to 1e+09", alpha);
    adapter->alpha = (float)alpha;
    return file->n_tensors ? STATUS_OK : fail(err, ERR_FORMAT, "the adapter has no tensors");
}

static void note_ranks(struct adapters *adapters, const struct gguf *file)
{
    static const char suffix[] = ".lora_b";
    for (const struct gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++)
        if (t->shape[0] > adapters->greatest_rank && t->shape[0] <= MAX_WIDTH &&
            memmem(t->name.bytes, t->name.length, suffix, strlen(suffix)))
            adapters->greatest_rank = (int32_t)t->shape[0];
}

enum status adapters_add(struct adapters *adapters, const char *path, float strength,
                         const char *architecture, struct error *err)
{
    if (!isfinite(strength))
        return fail(err, ERR_ARGUMENT, "an adapter's strength must be finite, but is %g", strength);
    struct adapter *list = realloc(adapters->list, (adapters->count + 1) * sizeof *list);
    if (!list)
        return fail(err, ERR_MEMORY, "out of memory for an adapter");
    adapters->list = list;
    struct adapter *adapter = &list[adapters->count];
    *adapter = (struct adapter){.strength = strength};
    if (gguf_open(&adapter->file, path, err))
        return err->status;
    if (read_keys(adapter, architecture, err)) {
        blame_file(path, err);
    } else if (!(adapter->path = strdup(path))) {
        error_set(err, ERR_MEMORY, "out of memory for an adapter");
    } else {
        note_ranks(adapters, &adapter->file);
        adapters->count++;
        return STATUS_OK;
    }
    gguf_close(&adapter->file);
    return err->status;
}

void adapters_close(struct adapters *adapters)
{
    for (int32_t i = 0; i < adapters->count; i++) {
        gguf_close(&adapters->list[i].file);
        free(adapters->list[i].path);
    }
    free(adapters->list);
}

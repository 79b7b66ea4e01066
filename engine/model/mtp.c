#include "engine/model/mtp.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

bool holds_mtp(const struct gguf *file, const struct config *config)
{
    char name[64];
    snprintf(name, sizeof name, "blk.%d.nextn.eh_proj.weight", config->n_layers);
    return config->may_have_mtp && gguf_find_tensor(file, name);
}

static bool are_equal(struct gguf_string a, struct gguf_string b)
{
    return a.length == b.length && !memcmp(a.bytes, b.bytes, a.length);
}

static enum status compare_sizes(const struct config *theirs, const struct config *ours, struct error *err)
{
    const struct layer_config *a = &theirs->layers[theirs->n_layers], *b = &ours->layers[ours->n_layers];
    const struct {
        const char *name;
        int32_t theirs, ours;
    } sizes[] = {{"layers", theirs->n_layers, ours->n_layers},
                 {"width", theirs->n_embedding, ours->n_embedding},
                 {"tokens", theirs->n_vocab ? theirs->n_vocab : ours->n_vocab, ours->n_vocab},
                 {"heads", a->attention.n_heads, b->attention.n_heads},
                 {"experts", theirs->experts.n_experts, ours->experts.n_experts}};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (sizes[i].theirs != sizes[i].ours)
            return fail(err, ERR_FORMAT,
                        "this MTP block is for another model, which differs in its %s: %d, and not %d",
                        sizes[i].name, sizes[i].theirs, sizes[i].ours);
    return STATUS_OK;
}

/* A fine-tune may add tokens in place of the padding, so a few may differ. */
static enum status compare_tokens(const struct gguf *other, const struct gguf *file, struct error *err)
{
    const struct gguf_value *a = gguf_find_value(other, "tokenizer.ggml.tokens"),
                            *b = gguf_find_value(file, "tokenizer.ggml.tokens");
    if (!a || !b || a->kind != GGUF_STRING || b->kind != GGUF_STRING)
        return STATUS_OK;
    const uint8_t *theirs = a->data, *ours = b->data;
    size_t n_different = 0;
    for (size_t i = 0; i < a->count && i < b->count; i++)
        n_different += !are_equal(gguf_next_string(&theirs), gguf_next_string(&ours));
    if (n_different > b->count / 100)
        return fail(err, ERR_FORMAT,
                    "this MTP block is for another model, whose vocabulary differs in %zu tokens",
                    n_different);
    return STATUS_OK;
}

/* A block's file repeats its model's last norm, which quantizing leaves alone and fine-tuning barely moves.
 */
static enum status compare_norms(const struct gguf *other, const struct gguf *file, const char *name,
                                 struct error *err)
{
    const struct gguf_tensor *a = gguf_find_tensor(other, name), *b = gguf_find_tensor(file, name);
    if (!a || !b || a->type != TYPE_F32 || b->type != TYPE_F32 || a->bytes != b->bytes)
        return STATUS_OK;
    float theirs[1024], ours[1024];
    size_t n_bytes = a->bytes < sizeof ours ? a->bytes : sizeof ours;
    if (gguf_read(theirs, a, 0, n_bytes, err) || gguf_read(ours, b, 0, n_bytes, err))
        return err->status;
    double squared_distance = 0, squared_length = 0; /* hypot would need glibc 2.35 */
    for (size_t i = 0; i < n_bytes / sizeof(float); i++) {
        double difference = theirs[i] - ours[i];
        squared_distance += difference * difference;
        squared_length += (double)ours[i] * ours[i];
    }
    if (sqrt(squared_distance) > 0.1 * sqrt(squared_length))
        return fail(err, ERR_FORMAT,
                    "this MTP block is for another model of the same shape, whose %s differs", name);
    return STATUS_OK;
}

enum status check_mtp_file(const struct gguf *other, const struct gguf *file, const struct config *config,
                           struct error *err)
{
    struct config theirs;
    config_read(&theirs, other, &(struct error){0}); /* a block's file need not be a whole model */
    if (!config->may_have_mtp)
        return fail(err, ERR_UNSUPPORTED,
                    "only an MTP block can draft from a file of its own, and a model of the architecture "
                    "%.*s has none",
                    GGUF_PRINT(config->architecture));
    if (!are_equal(theirs.architecture, config->architecture))
        return fail(err, ERR_FORMAT,
                    "this file is for another model, of the architecture \"%.*s\" and not %.*s",
                    GGUF_PRINT(theirs.architecture), GGUF_PRINT(config->architecture));
    if (!holds_mtp(other, &theirs))
        return fail(err, ERR_FORMAT, "this file has no MTP block; a whole model cannot draft for another");
    if (compare_sizes(&theirs, config, err) || compare_tokens(other, file, err))
        return err->status;
    return compare_norms(other, file, config->n_streams ? "output_hc_norm.weight" : "output_norm.weight",
                         err);
}

enum status check_mtp_weights(const struct gguf *file, const struct config *config, struct error *err)
{
    /* A card takes every matrix that the CPU does. */
    struct binder binder = {file, config, .device = &(struct device){.ops = cpu_operations()}};
    struct mtp_weights weights;
    bind_mtp(&binder, &weights, file, &(struct end_weights){0}, (struct stage_range){.is_first = true});
    if (binder.failure.status)
        *err = binder.failure;
    return binder.failure.status;
}

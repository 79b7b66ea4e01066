#include "engine/model/support.h"

#include "engine/model/arch/family.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAMED_TYPES = 24 }; /* leaves room in a message for the rest */

static bool starts_with(struct gguf_string string, const char *start)
{
    return string.length >= strlen(start) && memcmp(string.bytes, start, strlen(start)) == 0;
}

/* -1 for a tensor outside the blocks. */
static long block_of(struct gguf_string name)
{
    char start[32];
    snprintf(start, sizeof start, "%.*s", GGUF_PRINT(name));
    return starts_with(name, "blk.") ? strtol(start + strlen("blk."), NULL, 10) : -1;
}

static bool is_in_mtp_block(const struct config *config, struct gguf_string name)
{
    return block_of(name) >= config->n_layers && block_of(name) < config->n_blocks;
}

bool is_skipped_tensor(const struct config *config, struct gguf_string name)
{
    return is_in_mtp_block(config, name) || starts_with(name, "v.") || starts_with(name, "a.") ||
           starts_with(name, "mm.") || starts_with(name, "mtp.") ||
           (config->pooling == POOLING_RANK && gguf_string_is(name, RANK_HEAD));
}

static bool has_only_mtp_blocks(const struct gguf *file, const struct config *config)
{
    size_t n_in_blocks = 0, n_in_mtp_blocks = 0;
    for (size_t t = 0; t < file->n_tensors; t++) {
        n_in_blocks += block_of(file->tensors[t].name) >= 0;
        n_in_mtp_blocks += is_in_mtp_block(config, file->tensors[t].name);
    }
    return n_in_blocks && n_in_mtp_blocks == n_in_blocks;
}

enum status check_is_model(const struct gguf *file, const struct config *config, struct error *err)
{
    if (has_only_mtp_blocks(file, config))
        return fail(err, ERR_FORMAT,
                    "this is an MTP file, the part of a model that drafts tokens; get the model's main GGUF, "
                    "the one whose name does not begin with \"mtp-\", and give this one as `mtp_path`");
    if (gguf_key_is(file, "general.type", "mmproj") || gguf_key_is(file, "general.architecture", "clip"))
        return fail(err, ERR_FORMAT,
                    "this is an mmproj file, the vision part of a model; get the model's main GGUF, the one "
                    "without \"mmproj\" in its name");
    if (gguf_key_is(file, "general.type", "adapter"))
        return fail(err, ERR_FORMAT,
                    "this is a LoRA adapter; get the GGUF of the model that it was made for, and add this "
                    "one with `voltaic_model_add_adapter`");
    if (gguf_key_is(file, "general.type", "imatrix"))
        return fail(err, ERR_FORMAT,
                    "this is an importance matrix, an aid to quantizing; get the model's GGUF");
    return STATUS_OK;
}

__attribute__((format(printf, 2, 3))) static void append(struct error *err, const char *format, ...)
{
    size_t length = strlen(err->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message + length, sizeof err->message - length, format, arguments);
    va_end(arguments);
}

static void begin_complaint(struct error *err)
{
    if (err->status)
        append(err, ". Also, ");
    err->status = ERR_UNSUPPORTED;
}

static void check_architecture(struct gguf_string name, struct error *complaints)
{
    if (find_family(name))
        return;
    begin_complaint(complaints);
    if (name.length)
        append(complaints, "the architecture \"%.*s\" is not supported; supported:", GGUF_PRINT(name));
    else
        append(complaints, "general.architecture names no architecture; supported:");
    for (const struct family *const *family = families; *family; family++)
        for (const char *const *known = (*family)->architectures; *known; known++)
            append(complaints, "%s %s", known == families[0]->architectures ? "" : ",", *known);
}

static void check_types(const struct gguf *file, const struct config *config, struct error *complaints)
{
    uint32_t named[MAX_NAMED_TYPES];
    int n_named = 0;
    for (size_t t = 0; t < file->n_tensors && n_named < MAX_NAMED_TYPES; t++) {
        const struct gguf_tensor *tensor = &file->tensors[t];
        const struct type_info *type = type_info(tensor->type);
        bool is_new = !is_supported_type(tensor->type) && !is_skipped_tensor(config, tensor->name);
        for (int i = 0; i < n_named; i++)
            is_new &= named[i] != tensor->type;
        if (!is_new)
            continue;
        if (!n_named)
            begin_complaint(complaints);
        append(complaints, n_named ? ", " : "these tensor types are not supported: ");
        if (type)
            append(complaints, "%s", type->name);
        else
            append(complaints, "id %u", tensor->type);
        if (!n_named)
            append(complaints, " (as in %.*s)", GGUF_PRINT(tensor->name));
        named[n_named++] = tensor->type;
    }
#define X(name, id, values, bytes) ", " #name
    if (n_named)
        append(complaints, "; supported:%s", &TENSOR_TYPES(X)[1]);
#undef X
}

enum status check_support(const struct gguf *file, const struct config *config, const char *also,
                          struct error *err)
{
    struct error complaints = {0};
    check_architecture(config->architecture, &complaints);
    if (also) {
        begin_complaint(&complaints);
        append(&complaints, "%s", also);
    }
    check_types(file, config, &complaints);
    if (complaints.status)
        *err = complaints;
    return complaints.status;
}

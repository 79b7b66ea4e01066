/* Joins the parts of a split model, PREFIX-00001-of-00003.gguf and so on. Each is a whole GGUF with its own
 * tensors. Only the first has the model's metadata, and it may have no tensors. */
#include "gguf/file.h"
#include "gguf/lookup.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PARTS = 1024 }; /* docs/limits.md repeats this */

#define SUFFIX "-%05d-of-%05d.gguf"

/* What each part says of itself and of the whole. */
struct label {
    int64_t index, n_parts, n_tensors;
};

static enum status read_label(struct label *label, const struct gguf *part, struct error *err)
{
    *label = (struct label){0};
    if (gguf_get_integer(part, "split.count", &label->n_parts, err) ||
        gguf_get_integer(part, "split.no", &label->index, err) ||
        gguf_get_integer(part, "split.tensors.count", &label->n_tensors, err))
        return err->status;
    if (label->n_parts == 0) /* unsplit, or merged again */
        label->n_parts = 1;
    if (label->n_parts < 0 || label->n_parts > MAX_PARTS)
        return fail(err, ERR_LIMIT, "split.count is %" PRId64 ", expected at most %d", label->n_parts,
                    MAX_PARTS);
    if (label->n_parts > 1 && (label->index < 0 || label->index >= label->n_parts))
        return fail(err, ERR_FORMAT, "split.no is %" PRId64 ", expected less than split.count, %" PRId64,
                    label->index, label->n_parts);
    return STATUS_OK;
}

static enum status check_label(const struct gguf *part, struct label expected, struct error *err)
{
    struct label label;
    if (read_label(&label, part, err))
        return err->status;
    if (label.index != expected.index || label.n_parts != expected.n_parts ||
        label.n_tensors != expected.n_tensors)
        return fail(err, ERR_FORMAT,
                    "its split.* keys are those of another part or model; download it again");
    return STATUS_OK;
}

static enum status open_part(struct gguf *part, const char *path, size_t prefix_length, struct label label,
                             struct error *err)
{
    int number = (int)label.index + 1, n_parts = (int)label.n_parts;
    char *part_path;
    if (asprintf(&part_path, "%.*s" SUFFIX, (int)prefix_length, path, number, n_parts) < 0)
        return fail(err, ERR_MEMORY, "out of memory for the name of part %d", number);

    struct error cause;
    enum status status = gguf_open_part(part, part_path, &cause);
    if (!status && check_label(part, label, &cause))
        status = blame_file(part_path, &cause);
    if (status)
        error_set(err, status, "part %d of %d: %s", number, n_parts, cause.message);
    free(part_path);
    return status;
}

static enum status merge_tensors(struct gguf *file, int64_t n_expected, struct error *err)
{
    size_t n_tensors = file->n_tensors;
    for (size_t i = 0; i < file->n_later_parts; i++)
        n_tensors += file->later_parts[i].n_tensors;
    if ((int64_t)n_tensors != n_expected)
        return fail(err, ERR_FORMAT, "the parts hold %zu tensors, but split.tensors.count is %" PRId64,
                    n_tensors, n_expected);
    if (n_tensors == 0)
        return STATUS_OK;

    struct gguf_tensor *tensors = realloc(file->tensors, n_tensors * sizeof *tensors);
    if (!tensors)
        return fail(err, ERR_MEMORY, "out of memory for the table of %zu tensors", n_tensors);
    file->tensors = tensors;
    for (size_t i = 0; i < file->n_later_parts; i++)
        for (size_t k = 0; k < file->later_parts[i].n_tensors; k++)
            tensors[file->n_tensors++] = file->later_parts[i].tensors[k];
    return gguf_sort_by_name(tensors, n_tensors, sizeof *tensors, "tensor", err);
}

/* Replaces `file`, the part at `path`, with the whole model. */
static enum status join_parts(struct gguf *file, const char *path, struct label label, struct error *err)
{
    char suffix[40];
    size_t length = strlen(path);
    size_t suffix_length =
        (size_t)snprintf(suffix, sizeof suffix, SUFFIX, (int)label.index + 1, (int)label.n_parts);
    if (length < suffix_length || strcmp(path + length - suffix_length, suffix) != 0)
        return fail(err, ERR_FORMAT,
                    "this is part %" PRId64 " of %" PRId64 " of a split model; its name must end in %s, "
                    "with the other parts beside it",
                    label.index + 1, label.n_parts, suffix);

    gguf_close(file);
    label.index = 0;
    if (open_part(file, path, length - suffix_length, label, err))
        return err->status;
    file->later_parts = calloc((size_t)label.n_parts - 1, sizeof *file->later_parts);
    if (!file->later_parts)
        return fail(err, ERR_MEMORY, "out of memory for the table of %" PRId64 " parts", label.n_parts);
    while (++label.index < label.n_parts)
        if (open_part(&file->later_parts[file->n_later_parts++], path, length - suffix_length, label, err))
            return err->status;
    return merge_tensors(file, label.n_tensors, err);
}

enum status gguf_open(struct gguf *file, const char *path, struct error *err)
{
    struct label label;
    if (gguf_open_part(file, path, err))
        return err->status;
    if (read_label(&label, file, err) || (label.n_parts > 1 && join_parts(file, path, label, err))) {
        gguf_close(file);
        return blame_file(path, err);
    }
    return STATUS_OK;
}

uint64_t gguf_file_bytes(const struct gguf *file)
{
    uint64_t n_bytes = file->n_bytes;
    for (size_t i = 0; i < file->n_later_parts; i++)
        n_bytes += file->later_parts[i].n_bytes;
    return n_bytes;
}

/* Checks a GGUF file and builds its two tables. The file is little-endian and packed:
 *
 *   header    "GGUF", u32 version, u64 tensor count, u64 key count
 *   each key  string name, u32 kind, value; an array is u32 kind, u64 count, elements
 *   tensors   for each: string name, u32 rank, u64 per dimension, u32 type, u64 offset into the data
 *   data      from the next multiple of general.alignment
 *
 * A string is a u64 length and that many bytes. Every size meets a limit before it enters any arithmetic,
 * so nothing overflows. A size past its limit is damage; one merely past the end means a cut file. */
#include "gguf/file.h"
#include "gguf/lookup.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "files are read in place, which needs a little-endian 64-bit host");

/* docs/limits.md repeats these. */
enum {
    MAX_TENSORS = 1 << 16,
    MAX_NAME_BYTES = 1 << 10,
    MAX_STRING_BYTES = 1 << 28,
    MAX_ARRAY_COUNT = 1 << 26,
    MAX_RANK = 4,
    MAX_ALIGNMENT = 1 << 30,
};
#define MAX_TENSOR_EXTENT (UINT64_C(1) << 48) /* bounds both a tensor's values and its offset */

struct cursor {
    const uint8_t *bytes;
    size_t n_head, n_bytes, at; /* of the file's n_bytes, n_head are in memory */
    bool *needs_more;
    const char *part;        /* for messages: where the cursor is, */
    struct gguf_string name; /* and in which entry, once that is known */
    struct error *err;
};

#define PLACE "%s%s%.*s"
#define PLACE_OF(cursor) (cursor)->part, (cursor)->name.length ? " at " : "", GGUF_PRINT((cursor)->name)

static void enter(struct cursor *c, const char *part)
{
    c->part = part;
    c->name = (struct gguf_string){"", 0};
}

static enum status skip(struct cursor *c, size_t n_bytes, const char *field)
{
    if (n_bytes > c->n_bytes - c->at)
        return fail(
            c->err, ERR_FORMAT,
            "the file is incomplete: it has %zu bytes, and needs at least %zu for the %s in the " PLACE
            "; download it again",
            c->n_bytes, c->at + n_bytes, field, PLACE_OF(c));
    *c->needs_more = c->at + n_bytes > c->n_head;
    if (*c->needs_more)
        return fail(c->err, ERR_IO, "the head has not all been read");
    c->at += n_bytes;
    return STATUS_OK;
}

static enum status read_unsigned(struct cursor *c, uint64_t *out, size_t width, uint64_t limit,
                                 const char *field)
{
    *out = 0;
    if (skip(c, width, field))
        return c->err->status;
    memcpy(out, c->bytes + c->at - width, width);
    if (*out > limit)
        return fail(c->err, ERR_LIMIT,
                    "the %s in the " PLACE " is %" PRIu64 ", over the limit of %" PRIu64
                    "; the file is probably damaged",
                    field, PLACE_OF(c), *out, limit);
    return STATUS_OK;
}

static enum status read_name(struct cursor *c, struct gguf_string *name)
{
    uint64_t length;
    if (read_unsigned(c, &length, 8, MAX_NAME_BYTES, "name length") || skip(c, length, "name"))
        return c->err->status;
    *name = c->name = (struct gguf_string){(const char *)c->bytes + c->at - length, length};
    return STATUS_OK;
}

static enum status read_kind(struct cursor *c, enum gguf_kind *kind)
{
    uint64_t id;
    if (read_unsigned(c, &id, 4, UINT32_MAX, "value type"))
        return c->err->status;
    if (id > GGUF_F64)
        return fail(c->err, ERR_FORMAT, "%.*s has the value type %" PRIu64 ", which GGUF does not define",
                    GGUF_PRINT(c->name), id);
    *kind = (enum gguf_kind)id;
    return STATUS_OK;
}

static enum status read_value(struct cursor *c, struct gguf_value *value)
{
    enter(c, "metadata");
    if (read_name(c, &value->key) || read_kind(c, &value->kind))
        return c->err->status;
    uint64_t count = 1;
    value->is_array = value->kind == GGUF_ARRAY;
    if (value->is_array &&
        (read_kind(c, &value->kind) || read_unsigned(c, &count, 8, MAX_ARRAY_COUNT, "array length")))
        return c->err->status;
    if (value->kind == GGUF_ARRAY)
        return fail(c->err, ERR_UNSUPPORTED, "%.*s is an array of arrays, which voltaic does not read",
                    GGUF_PRINT(value->key));
    value->count = count;
    value->data = c->bytes + c->at;

    if (value->kind != GGUF_STRING)
        return skip(c, count * gguf_kind_bytes(value->kind), value->is_array ? "array" : "value");
    for (uint64_t i = 0, length; i < count; i++)
        if (read_unsigned(c, &length, 8, MAX_STRING_BYTES, "string length") || skip(c, length, "string"))
            return c->err->status;
    return STATUS_OK;
}

static enum status read_shape(struct cursor *c, struct gguf_tensor *tensor, uint64_t *n_values)
{
    uint64_t rank;
    if (read_unsigned(c, &rank, 4, MAX_RANK, "rank"))
        return c->err->status;
    tensor->rank = (int)rank;
    *n_values = 1;
    for (int d = 0; d < MAX_RANK; d++) {
        uint64_t length = 1;
        if (d < tensor->rank && read_unsigned(c, &length, 8, MAX_TENSOR_EXTENT, "dimension"))
            return c->err->status;
        if (length == 0)
            return fail(c->err, ERR_FORMAT, "%.*s has a dimension of 0", GGUF_PRINT(tensor->name));
        if (length > MAX_TENSOR_EXTENT / *n_values)
            return fail(c->err, ERR_LIMIT,
                        "the dimensions of %.*s give over 2^48 values; the file is probably damaged",
                        GGUF_PRINT(tensor->name));
        tensor->shape[d] = (int64_t)length;
        *n_values *= length;
    }
    return STATUS_OK;
}

static enum status read_tensor(struct cursor *c, struct gguf_tensor *tensor)
{
    enter(c, "tensor table");
    uint64_t n_values = 0, id = 0;
    if (read_name(c, &tensor->name) || read_shape(c, tensor, &n_values) ||
        read_unsigned(c, &id, 4, UINT32_MAX, "tensor type") ||
        read_unsigned(c, &tensor->offset, 8, MAX_TENSOR_EXTENT, "offset"))
        return c->err->status;
    tensor->type = (uint32_t)id;

    const struct type_info *type = type_info(tensor->type);
    if (!type)
        return STATUS_OK;
    if (tensor->shape[0] % type->block_values)
        return fail(c->err, ERR_FORMAT, "%.*s: rows of %" PRId64 " values are not whole %s blocks of %d",
                    GGUF_PRINT(tensor->name), tensor->shape[0], type->name, type->block_values);
    tensor->bytes = type_bytes(tensor->type, n_values);
    return STATUS_OK;
}

static enum status read_metadata(struct cursor *c, struct gguf *file)
{
    if (file->n_values == 0)
        return STATUS_OK;
    file->values = calloc(file->n_values, sizeof *file->values);
    if (!file->values)
        return fail(c->err, ERR_MEMORY, "out of memory for the table of %zu keys", file->n_values);
    for (size_t i = 0; i < file->n_values; i++)
        if (read_value(c, &file->values[i]))
            return c->err->status;
    return gguf_sort_by_name(file->values, file->n_values, sizeof *file->values, "key", c->err);
}

/* Counts each tensor's offset from the file's start, now that the end of the table is known. */
static enum status place_tensors(struct gguf *file, size_t table_end, struct error *err)
{
    int64_t alignment = 32;
    if (gguf_get_integer(file, "general.alignment", &alignment, err))
        return err->status;
    if (alignment < 1 || alignment > MAX_ALIGNMENT || (alignment & (alignment - 1)))
        return fail(err, ERR_FORMAT, "general.alignment is %" PRId64 ", expected a power of two up to 2^30",
                    alignment);
    size_t mask = (size_t)alignment - 1, start = (table_end + mask) & ~mask;

    const struct gguf_tensor *last = file->tensors;
    for (struct gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
        if (tensor->offset & mask)
            return fail(err, ERR_FORMAT,
                        "the offset of %.*s, %zu, is not a multiple of the alignment, %" PRId64,
                        GGUF_PRINT(tensor->name), tensor->offset, alignment);
        tensor->offset += start;
        if (tensor->offset > last->offset && tensor->offset < last->offset + last->bytes)
            return fail(err, ERR_FORMAT,
                        "%.*s has %zu bytes, where %s needs %zu; the file is damaged, or is from a fork with "
                        "another layout for that type",
                        GGUF_PRINT(last->name), tensor->offset - last->offset, type_info(last->type)->name,
                        last->bytes);
        if (tensor->offset + tensor->bytes > last->offset + last->bytes)
            last = tensor;
    }
    if (last->offset + last->bytes > file->n_bytes)
        return fail(
            err, ERR_FORMAT,
            "the file is incomplete: it has %zu bytes, and needs %zu for the offset and size of %.*s; "
            "download it again",
            file->n_bytes, last->offset + last->bytes, GGUF_PRINT(last->name));
    return STATUS_OK;
}

static enum status read_tensors(struct cursor *c, struct gguf *file)
{
    if (file->n_tensors == 0) /* such files often end without the padding before the data */
        return STATUS_OK;
    file->tensors = calloc(file->n_tensors, sizeof *file->tensors);
    if (!file->tensors)
        return fail(c->err, ERR_MEMORY, "out of memory for the table of %zu tensors", file->n_tensors);
    for (size_t i = 0; i < file->n_tensors; i++)
        if (read_tensor(c, &file->tensors[i]))
            return c->err->status;
    if (place_tensors(file, c->at, c->err))
        return c->err->status;
    return gguf_sort_by_name(file->tensors, file->n_tensors, sizeof *file->tensors, "tensor", c->err);
}

enum status gguf_parse_head(struct gguf *file, const void *head, size_t n_head, size_t n_bytes,
                            bool *needs_more, struct error *err)
{
    *file = (struct gguf){.n_bytes = n_bytes};
    struct cursor c = {head, n_head, n_bytes, .needs_more = needs_more, .err = err};
    enter(&c, "header");
    if (gguf_identify(head, n_head, err) || skip(&c, 8, "version") ||
        read_unsigned(&c, &file->n_tensors, 8, MAX_TENSORS, "tensor count") ||
        read_unsigned(&c, &file->n_values, 8, GGUF_MAX_KEYS, "key count") || read_metadata(&c, file) ||
        read_tensors(&c, file)) {
        gguf_close(file);
        return err->status;
    }
    return STATUS_OK;
}

enum status gguf_parse(struct gguf *file, const void *bytes, size_t n_bytes, struct error *err)
{
    return gguf_parse_head(file, bytes, n_bytes, n_bytes, &(bool){false}, err);
}

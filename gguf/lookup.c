/* Finds and reads the entries of a parsed file. The parser has checked every length already. */
#include "gguf/lookup.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    size_t bytes;
} kinds[] = {
    [GGUF_U8] = {"u8", 1},   [GGUF_I8] = {"i8", 1},     [GGUF_U16] = {"u16", 2},
    [GGUF_I16] = {"i16", 2}, [GGUF_U32] = {"u32", 4},   [GGUF_I32] = {"i32", 4},
    [GGUF_U64] = {"u64", 8}, [GGUF_I64] = {"i64", 8},   [GGUF_F32] = {"f32", 4},
    [GGUF_F64] = {"f64", 8}, [GGUF_BOOL] = {"bool", 1}, [GGUF_STRING] = {"string", 8},
};

size_t gguf_kind_bytes(enum gguf_kind kind)
{
    return kinds[kind].bytes;
}

static int compare_names(const void *left, const void *right)
{
    const struct gguf_string *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

enum status gguf_sort_by_name(void *table, size_t count, size_t entry_bytes, const char *what,
                              struct error *err)
{
    qsort(table, count, entry_bytes, compare_names);
    for (size_t i = 1; i < count; i++) {
        const void *previous = (const char *)table + (i - 1) * entry_bytes;
        if (compare_names(previous, (const char *)table + i * entry_bytes) == 0)
            return fail(err, ERR_FORMAT, "the %s %.*s appears twice", what,
                        GGUF_PRINT(*(const struct gguf_string *)previous));
    }
    return STATUS_OK;
}

static const void *find_entry(const void *table, size_t count, size_t entry_bytes, const char *name)
{
    struct gguf_string wanted = {name, strlen(name)};
    return count ? bsearch(&wanted, table, count, entry_bytes, compare_names) : NULL;
}

const struct gguf_value *gguf_find_value(const struct gguf *file, const char *key)
{
    return find_entry(file->values, file->n_values, sizeof *file->values, key);
}

const struct gguf_tensor *gguf_find_tensor(const struct gguf *file, const char *name)
{
    return find_entry(file->tensors, file->n_tensors, sizeof *file->tensors, name);
}

bool gguf_string_is(struct gguf_string string, const char *text)
{
    return string.length == strlen(text) &&
           (!string.length || memcmp(string.bytes, text, string.length) == 0);
}

union element {
    uint64_t u64; /* also the bits of each narrower integer, as the file and the host are little-endian */
    float f32;
    double f64;
};

static union element load_element(const struct gguf_value *value, size_t index)
{
    union element element = {0};
    if (value->kind != GGUF_STRING)
        memcpy(&element, value->data + index * kinds[value->kind].bytes, kinds[value->kind].bytes);
    return element;
}

bool gguf_integer_at(const struct gguf_value *value, size_t index, int64_t *out)
{
    enum gguf_kind kind = value->kind;
    uint64_t bits = load_element(value, index).u64;
    if (kind == GGUF_STRING || kind == GGUF_F32 || kind == GGUF_F64 || (kind == GGUF_U64 && bits > INT64_MAX))
        return false;
    bool is_signed = kind == GGUF_I8 || kind == GGUF_I16 || kind == GGUF_I32 || kind == GGUF_I64;
    uint64_t sign_bit = (uint64_t)is_signed << (8 * kinds[kind].bytes - 1); /* to extend to 64 bits */
    *out = kind == GGUF_BOOL ? bits != 0 : (int64_t)((bits ^ sign_bit) - sign_bit);
    return true;
}

bool gguf_real_at(const struct gguf_value *value, size_t index, double *out)
{
    union element element = load_element(value, index);
    int64_t integer;
    if (value->kind == GGUF_F32)
        *out = element.f32;
    else if (value->kind == GGUF_F64)
        *out = element.f64;
    else if (value->kind == GGUF_U64)
        *out = (double)element.u64;
    else if (gguf_integer_at(value, index, &integer))
        *out = (double)integer;
    else
        return false;
    return true;
}

struct gguf_string gguf_next_string(const uint8_t **cursor)
{
    uint64_t length;
    memcpy(&length, *cursor, sizeof length);
    struct gguf_string string = {(const char *)*cursor + sizeof length, length};
    *cursor += sizeof length + length;
    return string;
}

static enum status wrong_kind(const struct gguf_value *value, const char *expected, struct error *err)
{
    return fail(err, ERR_FORMAT, "%.*s holds %s %s, expected %s", GGUF_PRINT(value->key),
                value->is_array ? "an array of" : "a value of type", kinds[value->kind].name, expected);
}

enum status gguf_get_integer(const struct gguf *file, const char *key, int64_t *out, struct error *err)
{
    const struct gguf_value *value = gguf_find_value(file, key);
    if (value && (value->is_array || !gguf_integer_at(value, 0, out)))
        return wrong_kind(value, "one integer below 2^63", err);
    return STATUS_OK;
}

enum status gguf_get_real(const struct gguf *file, const char *key, double *out, struct error *err)
{
    const struct gguf_value *value = gguf_find_value(file, key);
    if (value && (value->is_array || !gguf_real_at(value, 0, out)))
        return wrong_kind(value, "one number", err);
    return STATUS_OK;
}

enum status gguf_get_string(const struct gguf *file, const char *key, struct gguf_string *out,
                            struct error *err)
{
    const struct gguf_value *value = gguf_find_value(file, key);
    if (!value)
        return STATUS_OK;
    if (value->is_array || value->kind != GGUF_STRING)
        return wrong_kind(value, "one string", err);
    const uint8_t *cursor = value->data;
    *out = gguf_next_string(&cursor);
    return STATUS_OK;
}

bool gguf_key_is(const struct gguf *file, const char *key, const char *text)
{
    struct gguf_string value = {NULL, 0};
    struct error ignored;
    return !gguf_get_string(file, key, &value, &ignored) && value.bytes && gguf_string_is(value, text);
}

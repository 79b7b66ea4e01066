/* A checked GGUF file. Its head, the metadata and the table of tensors, is held in memory, and every pointer
 * into it lives until gguf_close. The tensors stay in the file, where each is known to fit. */
#pragma once

#include "gguf/blocks.h"
#include "gguf/error.h"

/* Not NUL-terminated. Print with "%.*s" and GGUF_PRINT, which bounds the length. */
struct gguf_string {
    const char *bytes;
    size_t length;
};
#define GGUF_PRINT(string) (int)((string).length < 96 ? (string).length : 96), (string).bytes

enum { GGUF_MAX_KEYS = 1 << 16 };

enum gguf_kind {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
};

/* A metadata entry. A scalar reads like an array of one element. */
struct gguf_value {
    struct gguf_string key;
    enum gguf_kind kind; /* of the elements; never GGUF_ARRAY */
    bool is_array;
    size_t count;
    const uint8_t *data; /* unaligned */
};

struct gguf_tensor {
    struct gguf_string name;
    uint32_t type; /* any id: the caller decides what it can run */
    int rank;
    int64_t shape[4];                 /* row length first; 1 past the rank */
    const struct gguf_source *source; /* the open file that holds it */
    size_t offset;                    /* from that file's start */
    size_t bytes;                     /* 0 if type_info(type) is NULL */
};

/* Of a split model: the first part's size and metadata, and the tensors of all parts. */
struct gguf {
    struct gguf_source *source;
    size_t n_bytes;
    struct gguf_value *values; /* sorted by key */
    size_t n_values;
    struct gguf_tensor *tensors; /* sorted by name */
    size_t n_tensors;
    struct gguf *later_parts;
    size_t n_later_parts;
};

/* The path may name any part of a split model. On failure there is nothing to close. */
enum status gguf_open(struct gguf *file, const char *path, struct error *err);
/* A file in memory, which must outlive the result. Its tensors have no source. */
enum status gguf_parse(struct gguf *file, const void *bytes, size_t n_bytes, struct error *err);
void gguf_close(struct gguf *file); /* accepts a zeroed struct */

/* Reads a part of a tensor, on any thread. It is ERR_IO, with a message that leaves the path to the caller,
 * if the file has changed since it was opened. */
enum status gguf_read(void *bytes, const struct gguf_tensor *tensor, size_t offset, size_t n_bytes,
                      struct error *err);

/* Likewise for scattered rows of it, which end up one after another. Its message names the file. */
enum status gguf_gather(void *bytes, const struct gguf_tensor *tensor, const uint64_t *rows, size_t n_rows,
                        size_t row_bytes, struct error *err);

uint64_t gguf_file_bytes(const struct gguf *file); /* of all parts */

const struct gguf_value *gguf_find_value(const struct gguf *file, const char *key);
const struct gguf_tensor *gguf_find_tensor(const struct gguf *file, const char *name);

bool gguf_string_is(struct gguf_string string, const char *text);

/* Element `index` < count. False if the kind does not convert: integers and booleans read as integers,
 * and every number reads as a real. */
bool gguf_integer_at(const struct gguf_value *value, size_t index, int64_t *out);
bool gguf_real_at(const struct gguf_value *value, size_t index, double *out);

/* Walks strings: start with *cursor = value->data, and call value->count times. */
struct gguf_string gguf_next_string(const uint8_t **cursor);

/* Scalars by key. An absent key leaves *out as it is; one of another kind is an error that names it. */
enum status gguf_get_integer(const struct gguf *file, const char *key, int64_t *out, struct error *err);
enum status gguf_get_real(const struct gguf *file, const char *key, double *out, struct error *err);
enum status gguf_get_string(const struct gguf *file, const char *key, struct gguf_string *out,
                            struct error *err);
/* False also if the key is absent or of another kind. */
bool gguf_key_is(const struct gguf *file, const char *key, const char *text);

/* For the tests of the parser and the tokenizer: writes GGUF files in memory, and reads outside data. */
#pragma once

#include "gguf/gguf.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef fail /* cmocka has its own */
#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TEXT(literal) ((struct gguf_string){(literal), sizeof(literal) - 1})

/* A file under construction. put_key and put_tensor keep the header's counts up to date. */
struct builder {
    uint8_t bytes[1 << 14];
    size_t n_bytes;
};
enum { VERSION_AT = 4, TENSOR_COUNT_AT = 8, KEY_COUNT_AT = 16 };

void start_file(struct builder *b);
void put_bytes(struct builder *b, const void *bytes, size_t n_bytes);
void put_integer(struct builder *b, uint64_t value, size_t width);
void put_string(struct builder *b, const char *text);
void put_key(struct builder *b, const char *key, enum gguf_kind kind); /* the value is the caller's to add */
void put_array_key(struct builder *b, const char *key, enum gguf_kind kind, uint64_t count); /* likewise */
void put_string_key(struct builder *b, const char *key, const char *text);
void put_u32_key(struct builder *b, const char *key, uint32_t value);
void put_tensor(struct builder *b, const char *name, uint32_t type, uint64_t row_length, uint64_t n_rows,
                uint64_t offset);
void put_data(struct builder *b, size_t alignment, size_t n_bytes); /* pads, then counts 0, 1, 2, ... */

/* The offset just past the first occurrence of `text`. */
size_t offset_after(const struct builder *b, const char *text);
void overwrite(struct builder *b, size_t offset, uint64_t value, size_t width);

void write_file(const char *path, const void *bytes, size_t n_bytes);

/* A block of exactly that size, so that a sanitizer sees any read past it. The caller frees it. */
void *exact_copy(const void *bytes, size_t n_bytes);

void expect_error(enum status got, const struct error *err, enum status want, const char *phrase);
void expect_text(struct gguf_string got, struct gguf_string want);

uint32_t random_below(uint64_t *state, size_t bound);

/* Reads a file under $VOLTAIC_TEST_DATA, through xz if it ends in .xz, and appends a NUL that it does not
 * count. Skips the test if the variable is unset. The caller frees the result. */
char *read_test_data(size_t *n_bytes, const char *folder, const char *name, const char *suffix);

uint8_t byte_of(const struct gguf *file, const char *tensor, size_t offset);

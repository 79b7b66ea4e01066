/* Bytes that grow, and bytes that may not be UTF-8. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct buffer {
    char *bytes; /* release with free */
    size_t length, capacity;
    bool is_incomplete; /* memory ran out */
};

void buffer_append(struct buffer *buffer, const void *bytes, size_t n_bytes);

/* The first character of at least one byte, or else the bytes that one U+FFFD stands for. */
struct character {
    size_t length;
    bool is_valid;
};
struct character first_character(const char *bytes, size_t n_bytes);

/* The offset of the first byte that is not UTF-8, or n_bytes. */
size_t valid_length(const char *bytes, size_t n_bytes);

/* A JSON string, with U+FFFD for what is not UTF-8. NULL without memory. */
json_t *repaired_string(const char *bytes, size_t n_bytes);

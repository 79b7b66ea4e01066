/* Bytes that grow, bytes that may not be UTF-8, and JSON made of them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct buffer {
    char *bytes; /* release with free */
    size_t length, capacity;
    bool is_incomplete; /* memory ran out */
};

void buffer_append(struct buffer *buffer, const void *bytes, size_t n_bytes);
void append_text(struct buffer *buffer, const char *text);

struct slice {
    const char *bytes;
    size_t length;
};

/* JSON's white space. */
static inline bool is_blank(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Whether `word` is one of the `choices`, which '|' separates. */
bool is_among(const char *word, const char *choices);

bool begins_with(const char *bytes, size_t n_bytes, const char *prefix);

/* The length of the UTF-8 byte-order mark that the bytes begin with, or 0. */
size_t bom_length(const char *bytes, size_t n_bytes);

/* The first character of at least one byte, or else the bytes that one U+FFFD stands for. */
struct character {
    size_t length;
    bool is_valid;
};
struct character first_character(const char *bytes, size_t n_bytes);

size_t count_characters(const char *bytes, size_t n_bytes);

/* The offset of the first byte that is not UTF-8, or n_bytes. */
size_t valid_length(const char *bytes, size_t n_bytes);

/* A JSON string, with U+FFFD for what is not UTF-8. NULL without memory. */
json_t *repaired_string(const char *bytes, size_t n_bytes);
json_t *repaired_text(const char *text);

/* The same for all of a buffer; NULL too if that is incomplete. */
json_t *buffer_string(const struct buffer *buffer);

/* Dumps a value with Jansson's flags. NULL makes the buffer incomplete. */
void append_json(struct buffer *buffer, const json_t *value, size_t flags);

/* The bytes as numbers. NULL without memory. */
json_t *byte_array(const char *bytes, size_t n_bytes);

/* Takes both references, and returns the array; NULL if either is NULL. */
static inline json_t *appended(json_t *array, json_t *item)
{
    if (!json_array_append_new(array, item))
        return array;
    json_decref(array);
    return NULL;
}

/* The same for an object. */
static inline json_t *with_field(json_t *object, const char *name, json_t *value)
{
    if (!json_object_set_new(object, name, value))
        return object;
    json_decref(object);
    return NULL;
}

/* A shallow copy of an object, or NULL. json_copy would pass over a lack of memory. */
static inline json_t *copy_of(json_t *object)
{
    json_t *copy = json_object();
    if (!json_object_update(copy, object))
        return copy;
    json_decref(copy);
    return NULL;
}

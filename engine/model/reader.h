/* Reads and checks the keys of a configuration. */
#pragma once

#include "engine/model/config.h"

enum { REQUIRED = -1, MAX_HEADS = 1024 };

/* Reads the keys under an architecture's prefix. It keeps its first failure, after which all reads give 0. */
struct reader {
    const struct gguf *file;
    struct gguf_string prefix;
    int32_t layer;               /* whose element of an array read_count takes, plus 1; 0: all must agree */
    char key[192];               /* the latest */
    bool is_read[GGUF_MAX_KEYS]; /* [value of the file]; the rest go to refuse_unread_keys */
    struct error failure;
};

#define refuse(reader, ...) ((reader)->failure.status ? (void)0 : error_set(&(reader)->failure, __VA_ARGS__))

const struct gguf_value *find_key(struct reader *reader, const char *name, bool required);
/* The first name if the file has that key, and otherwise the second. */
const char *either_key(struct reader *reader, const char *name, const char *other_name);

/* `absent` is the default, or REQUIRED. */
int32_t read_count(struct reader *reader, const char *name, int32_t absent, int32_t min, int32_t max);
double read_real(struct reader *reader, const char *name, double absent, double min, double max);

/* Comes last, with the finished configuration. */
void refuse_unread_keys(struct reader *reader, const struct config *config);

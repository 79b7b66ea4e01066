/* The envelope of a state file: its header, its checksum, and a write that is whole or absent. docs/state.md
 * has the format, which every later release must open. */
#pragma once

#include "gguf/gguf.h"

#define XXH_INLINE_ALL
#include <stdio.h>
#include <xxhash.h>

/* Version 2 has quantized heads as the cache does, and version 3 also ends with an MTP block's caches. */
enum { STATE_UNSPREAD = 1, STATE_SPREAD, STATE_WITH_MTP };

struct state_header {
    char magic[8];
    uint32_t version, n_tokens;
    uint32_t key_type, value_type;
    uint64_t fingerprint, file_bytes;
};

/* Like a queue, it remembers its first failure, so that reads and writes need no checks. */
struct state_file {
    XXH3_state_t hash;
    const char *path;
    FILE *stream;
    char *target, *draft; /* while writing */
    struct state_header header;
    struct error failure;
    int cause; /* the failure's errno, or 0 */
};

/* What the fingerprint and voltaic_model_digest share. Both are stored, so these must never change. */
void hash_metadata(XXH3_state_t *hash, const struct gguf_value *value);
void hash_tensor_header(XXH3_state_t *hash, const struct gguf_tensor *tensor);

static inline uint64_t state_file_bytes(uint64_t body_bytes)
{
    return sizeof(struct state_header) + body_bytes + sizeof(uint64_t);
}

/* Checks the whole file, and leaves it at the start of the body. */
void state_file_open(struct state_file *file, const char *path);
void state_file_read(struct state_file *file, void *bytes, size_t n_bytes);

/* Fills in the magic. */
void state_file_create(struct state_file *file, const char *path, struct state_header header);
void state_file_write(struct state_file *file, const void *bytes, size_t n_bytes);

/* A file that was being written takes its place now, unless there was a failure, which sets errno. */
enum status state_file_close(struct state_file *file, struct error *err);

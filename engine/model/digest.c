#include "engine/model/digest.h"

#include "gguf/lookup.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { SAMPLE_BYTES = 64 << 20, MIN_END_BYTES = 64 };

static void hash_string(XXH3_state_t *hash, struct gguf_string string)
{
    XXH3_64bits_update(hash, &(uint64_t){string.length}, sizeof(uint64_t));
    XXH3_64bits_update(hash, string.bytes, string.length);
}

static void hash_value(XXH3_state_t *hash, const struct gguf_value *value)
{
    hash_string(hash, value->key);
    const uint8_t *end = value->data;
    if (value->kind != GGUF_STRING)
        end += value->count * gguf_kind_bytes(value->kind);
    for (size_t i = 0; value->kind == GGUF_STRING && i < value->count; i++)
        gguf_next_string(&end);
    XXH3_64bits_update(hash, value->data, end - value->data);
}

static enum status hash_weights(XXH3_state_t *hash, const struct gguf_tensor *tensor, size_t start,
                                size_t end, struct error *err)
{
    char piece[1 << 16];
    for (size_t offset = start; offset < end; offset += sizeof piece) {
        size_t n_bytes = end - offset < sizeof piece ? end - offset : sizeof piece;
        if (gguf_read(piece, tensor, offset, n_bytes, err))
            return err->status;
        XXH3_64bits_update(hash, piece, n_bytes);
    }
    return STATUS_OK;
}

/* Adds up to end_bytes from each end of each tensor, and finishes the hash. */
static enum status hash_tensors(uint64_t *result, XXH3_state_t *hash, const struct gguf *file,
                                size_t end_bytes, struct error *err)
{
    for (const struct gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash_string(hash, t->name);
        XXH3_64bits_update(hash, &t->type, sizeof t->type);
        XXH3_64bits_update(hash, t->shape, sizeof t->shape);
        size_t head_end = t->bytes < end_bytes ? t->bytes : end_bytes;
        size_t tail_start = t->bytes - head_end < end_bytes ? head_end : t->bytes - end_bytes;
        if (hash_weights(hash, t, 0, head_end, err) || hash_weights(hash, t, tail_start, t->bytes, err))
            return err->status;
    }
    *result = XXH3_64bits_digest(hash);
    return STATUS_OK;
}

static bool is_under(struct gguf_string key, const char *prefix)
{
    size_t length = strlen(prefix);
    return key.length > length && !memcmp(key.bytes, prefix, length) && key.bytes[length] == '.';
}

enum status model_fingerprint(uint64_t *fingerprint, const struct gguf *file, const char *architecture,
                              struct error *err)
{
    XXH3_state_t hash = {0};
    XXH3_64bits_reset(&hash);
    for (const struct gguf_value *value = file->values; value < file->values + file->n_values; value++)
        if (is_under(value->key, architecture))
            hash_value(&hash, value);
    return hash_tensors(fingerprint, &hash, file, SIZE_MAX, err);
}

enum status model_digest(uint64_t *digest, const struct gguf *file, struct error *err)
{
    XXH3_state_t hash = {0};
    XXH3_64bits_reset(&hash);
    for (const struct gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        if (is_under(value->key, "split"))
            continue;
        XXH3_64bits_update(&hash, (uint64_t[]){value->kind, value->count}, 2 * sizeof(uint64_t));
        hash_value(&hash, value);
    }
    size_t n_bytes = 0;
    for (size_t i = 0; i < file->n_tensors; i++)
        n_bytes += file->tensors[i].bytes;
    size_t end_bytes = n_bytes <= SAMPLE_BYTES ? SAMPLE_BYTES : SAMPLE_BYTES / 2 / file->n_tensors;
    return hash_tensors(digest, &hash, file, end_bytes > MIN_END_BYTES ? end_bytes : MIN_END_BYTES, err);
}

#include "engine/model/digest.h"

#include "gguf/lookup.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { PIECE_BYTES = 32 << 10, SAMPLE_PIECES = 2048 };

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

/* Adds a piece at every `stride` bytes of a tensor, and its end. A stride of one piece takes every byte. */
static enum status hash_weights(XXH3_state_t *hash, const struct gguf_tensor *tensor, size_t stride,
                                struct error *err)
{
    char piece[PIECE_BYTES];
    for (size_t offset = 0; offset < tensor->bytes;) {
        size_t n_bytes = tensor->bytes - offset < PIECE_BYTES ? tensor->bytes - offset : PIECE_BYTES;
        if (gguf_read(piece, tensor, offset, n_bytes, err))
            return err->status;
        XXH3_64bits_update(hash, piece, n_bytes);
        size_t next =
            offset + stride + PIECE_BYTES < tensor->bytes ? offset + stride : tensor->bytes - n_bytes;
        offset = next > offset + n_bytes ? next : offset + n_bytes;
    }
    return STATUS_OK;
}

/* Adds each tensor, and finishes the hash. */
static enum status hash_tensors(uint64_t *result, XXH3_state_t *hash, const struct gguf *file, size_t stride,
                                struct error *err)
{
    for (const struct gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash_string(hash, t->name);
        XXH3_64bits_update(hash, &t->type, sizeof t->type);
        XXH3_64bits_update(hash, t->shape, sizeof t->shape);
        if (hash_weights(hash, t, stride, err))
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
    return hash_tensors(fingerprint, &hash, file, PIECE_BYTES, err);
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
    size_t stride = n_bytes / SAMPLE_PIECES;
    return hash_tensors(digest, &hash, file, stride > PIECE_BYTES ? stride : PIECE_BYTES, err);
}

enum status hash_adapters(uint64_t *hash, const struct adapters *adapters, struct error *err)
{
    for (int32_t i = 0; i < adapters->count; i++) {
        const struct adapter *adapter = &adapters->list[i];
        uint64_t own = 0;
        if (model_fingerprint(&own, &adapter->file, "adapter", err))
            return blame_file(adapter->path, err);
        *hash += XXH3_64bits_withSeed(&adapter->strength, sizeof adapter->strength, own);
    }
    return STATUS_OK;
}

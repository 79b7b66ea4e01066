/* Two hashes that tell models apart. Users' files store both, so neither may ever change. */
#pragma once

#include "engine/model/adapters.h"

/* For state files: the architecture's keys, and every byte of every tensor. */
enum status model_fingerprint(uint64_t *fingerprint, const struct gguf *file, const char *architecture,
                              struct error *err);

/* For batch records: all the metadata, and a sample of the tensors that is quick enough for every start. */
enum status model_digest(uint64_t *digest, const struct gguf *file, struct error *err);

/* Adds each adapter, whole and with its strength, to either hash. Their order does not count. */
enum status hash_adapters(uint64_t *hash, const struct adapters *adapters, struct error *err);

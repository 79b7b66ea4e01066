/* Two hashes that tell models apart. Users' files store both, so neither may ever change. */
#pragma once

#include "gguf/gguf.h"

/* For state files: the architecture's keys, and every byte of every tensor. */
enum status model_fingerprint(uint64_t *fingerprint, const struct gguf *file, const char *architecture,
                              struct error *err);

/* For batch records: all the metadata, and a sample of the tensors that is quick enough for every start. */
enum status model_digest(uint64_t *digest, const struct gguf *file, struct error *err);

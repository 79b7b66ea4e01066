/* What the files that open a GGUF share. */
#pragma once

#include "gguf/gguf.h"

/* gguf_open for that one file, even if it is a part of a split model. */
enum status gguf_open_part(struct gguf *file, const char *path, struct error *err);

/* Checks the magic and the version, as far as the bytes go. The error says what to get instead. */
enum status gguf_identify(const uint8_t *bytes, size_t n_bytes, struct error *err);

/* gguf_parse, given only the first n_head of the file's n_bytes. If those are too few, it fails and sets
 * *needs_more. */
enum status gguf_parse_head(struct gguf *file, const void *head, size_t n_head, size_t n_bytes,
                            bool *needs_more, struct error *err);

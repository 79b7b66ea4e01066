#pragma once

#include "gguf/gguf.h"

/* gguf_open for that one file, even if it is a part of a split model. */
enum status gguf_map(struct gguf *file, const char *path, struct error *err);

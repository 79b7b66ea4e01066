/* What the parser shares with the look-up functions. */
#pragma once

#include "gguf/gguf.h"

/* Orders a table for look-up, and refuses a repeated name. Both tables' entries begin with their name. */
enum status gguf_sort_by_name(void *table, size_t count, size_t entry_bytes, const char *what,
                              struct error *err);
_Static_assert(offsetof(struct gguf_value, key) == 0 && offsetof(struct gguf_tensor, name) == 0,
               "names lead");

/* The bytes of one element. For a string, those of its length. */
size_t gguf_kind_bytes(enum gguf_kind kind);

/* What the parser shares with the look-up functions. */
#pragma once

#include "gguf/gguf.h"

/* Orders entries for qsort and bsearch. Both tables' entries begin with their name. */
int gguf_compare_names(const void *left, const void *right);
_Static_assert(offsetof(struct gguf_value, key) == 0 && offsetof(struct gguf_tensor, name) == 0,
               "names lead");

/* The bytes of one element. For a string, those of its length. */
size_t gguf_kind_bytes(enum gguf_kind kind);

/* Strict UTF-8: no overlong forms, no surrogates, nothing past U+10FFFF. NUL is a character. */
#pragma once

#include <stddef.h>

enum utf8_state { UTF8_WHOLE, UTF8_UNFINISHED, UTF8_INVALID };

struct utf8_step {
    enum utf8_state state;
    size_t length; /* at least 1: the character, or as much of one as was well formed */
};

/* Examines the first character of n_bytes > 0. */
struct utf8_step utf8_next(const char *text, size_t n_bytes);

/* The length of the longest prefix that consists of whole characters. */
size_t utf8_valid_length(const char *text, size_t n_bytes);

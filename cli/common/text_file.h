/* A whole file of text, as editors save it. */
#pragma once

#include "cli/common/console.h"

struct text {
    const char *source; /* for messages */
    char *bytes;        /* followed by a NUL; free them even after a failure */
    size_t length;
    size_t start; /* past the byte-order mark */
};

/* A NULL path is standard input. */
enum outcome read_text_file(struct text *text, const char *path);

#include "gguf/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_set(struct error *err, enum status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->status = status;
}

enum status blame_file(const char *path, struct error *err)
{
    struct error cause = *err;
    size_t length = strlen(path), n_shown = 200; /* leaves room for the cause */
    size_t n_cut = length > n_shown ? length - n_shown : 0;
    error_set(err, cause.status, "%s%s: %s", n_cut ? "..." : "", path + n_cut, cause.message);
    return err->status;
}

#include "gguf/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_set(struct error *err, enum status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->status = status;
}

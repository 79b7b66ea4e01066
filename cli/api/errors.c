#include "cli/api/errors.h"

#include <stdarg.h>
#include <stdio.h>

voltaic_status api_refuse(struct api_error *error, const char *code, const char *param, const char *format,
                          ...)
{
    error->code = code;
    snprintf(error->param, sizeof error->param, "%s", param ? param : "");
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return error->status = VOLTAIC_ERROR_ARGUMENT;
}

voltaic_status api_out_of_memory(struct api_error *error)
{
    api_refuse(error, "internal_error", NULL, "out of memory");
    return error->status = VOLTAIC_ERROR_MEMORY;
}

bool api_blames_request(const struct api_error *error)
{
    return error->status == VOLTAIC_ERROR_ARGUMENT || error->status == VOLTAIC_ERROR_UNSUPPORTED ||
           error->status == VOLTAIC_ERROR_TEXT || error->status == VOLTAIC_ERROR_LIMIT;
}

voltaic_status api_library_error(struct api_error *error, const char *param, const voltaic_error *cause)
{
    api_refuse(error, "invalid_value", param, "%s", cause->message);
    error->status = cause->status;
    if (cause->status == VOLTAIC_ERROR_LIMIT)
        error->code = "context_length_exceeded";
    else if (!api_blames_request(error))
        error->code = "internal_error";
    return error->status;
}

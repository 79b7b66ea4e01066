/* Errors in OpenAI's shape, and those of JSON itself. */
#include "cli/api/job.h"

#include <stdarg.h>
#include <string.h>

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

static bool is_the_requests_fault(voltaic_status status)
{
    return status == VOLTAIC_ERROR_ARGUMENT || status == VOLTAIC_ERROR_UNSUPPORTED ||
           status == VOLTAIC_ERROR_TEXT || status == VOLTAIC_ERROR_LIMIT;
}

bool api_blames_request(const struct api_error *error)
{
    return is_the_requests_fault(error->status);
}

voltaic_status api_library_error(struct api_error *error, const char *param, const voltaic_error *cause)
{
    const char *code = is_the_requests_fault(cause->status) ? "invalid_value" : "internal_error";
    if (cause->status == VOLTAIC_ERROR_LIMIT)
        code = "context_length_exceeded";
    api_refuse(error, code, param, "%s", cause->message);
    return error->status = cause->status;
}

json_t *api_error_object(const struct api_error *error)
{
    /* Both strings may quote bad input, or be cut within a character. */
    return json_pack("{s:o, s:s, s:o, s:s}", "message",
                     repaired_string(error->message, strlen(error->message)), "type",
                     is_the_requests_fault(error->status) ? "invalid_request_error" : "server_error", "param",
                     *error->param ? repaired_string(error->param, strlen(error->param)) : json_null(),
                     "code", error->code);
}

voltaic_status api_read_json(json_t **object, const char *bytes, size_t n_bytes, struct api_error *error)
{
    json_error_t cause = {0};
    *object = json_loadb(bytes, n_bytes, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &cause);
    if (json_is_object(*object))
        return VOLTAIC_OK;
    if (*object) {
        json_decref(*object);
        *object = NULL;
        return api_refuse(error, "invalid_json", NULL, "a request must be a JSON object");
    }

    size_t n_valid = valid_length(bytes, n_bytes);
    if (n_valid < n_bytes)
        return api_refuse(error, "invalid_json", NULL, "not valid UTF-8 at offset %zu (byte 0x%02X)", n_valid,
                          (unsigned char)bytes[n_valid]);
    /* Jansson leaves most failed allocations without a message. */
    if (!*cause.text || json_error_code(&cause) == json_error_out_of_memory)
        return api_out_of_memory(error);
    if (json_error_code(&cause) == json_error_stack_overflow)
        return api_refuse(error, "limit_exceeded", NULL, "JSON is nested deeper than the limit of %d levels",
                          JSON_PARSER_MAX_DEPTH);
    return api_refuse(error, "invalid_json", NULL, "not valid JSON at column %d: %s", cause.column,
                      cause.text);
}

#include "cli/chat/message_file.h"
#include "cli/text_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char no_memory[] = "does not fit in memory";

static bool has_string(const json_t *object, const char *key, const char *value)
{
    const char *found = json_string_value(json_object_get(object, key));
    return found && !strcmp(found, value);
}

/* ---- Each returns what is wrong with the message, or NULL ---- */

static const char *join_parts(json_t *message, const json_t *parts)
{
    char *joined = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&joined, &length);
    if (!stream)
        return no_memory;
    const char *fault = NULL;
    for (size_t i = 0; i < json_array_size(parts) && !fault; i++) {
        const json_t *part = json_array_get(parts, i), *text = json_object_get(part, "text");
        size_t n_bytes = json_string_length(text);
        if (!has_string(part, "type", "text") || !json_is_string(text))
            fault = "has a part that is not text, and voltaic reads text only";
        else if ((i && fputc('\n', stream) < 0) ||
                 fwrite(json_string_value(text), 1, n_bytes, stream) != n_bytes)
            fault = no_memory;
    }
    if (fclose(stream) || json_object_set_new(message, "content", json_stringn(joined, length)))
        fault = no_memory;
    free(joined);
    return fault;
}

static const char *parse_arguments(const json_t *calls)
{
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = json_object_get(json_array_get(calls, i), "function");
        const json_t *text = json_object_get(function, "arguments");
        if (json_is_string(text) &&
            json_object_set_new(
                function, "arguments",
                json_loadb(json_string_value(text), json_string_length(text), JSON_ALLOW_NUL, NULL)))
            return "has a tool call whose arguments are not JSON";
    }
    return NULL;
}

static const char *adapt(json_t *message)
{
    if (!json_is_string(json_object_get(message, "role")))
        return "is no object with a role";
    const char *fault = parse_arguments(json_object_get(message, "tool_calls"));
    const json_t *content = json_object_get(message, "content");
    if (fault || json_is_string(content))
        return fault;
    if (json_is_array(content))
        return join_parts(message, content);
    if ((content && !json_is_null(content)) || !has_string(message, "role", "assistant"))
        return "needs content: a string, or an array of parts";
    return json_object_set_new(message, "content", json_string("")) ? no_memory : NULL;
}

/* ---- The file ---- */

static enum outcome append_all(json_t *messages, json_t *given, const char *path)
{
    if (!json_array_size(given))
        return complain(FAILED, "%s must be a JSON array of one message or more", path);
    for (size_t i = 0; i < json_array_size(given); i++) {
        const char *fault = adapt(json_array_get(given, i));
        if (fault)
            return complain(FAILED, "%s: message %zu %s", path, i + 1, fault);
    }
    if (json_array_size(messages) && has_string(json_array_get(given, 0), "role", "system"))
        return complain(MISUSED, "%s begins with a system message; give no other", path);
    return json_array_extend(messages, given) ? out_of_memory() : SUCCEEDED;
}

enum outcome read_message_file(json_t *messages, const char *path)
{
    struct text text;
    enum outcome outcome = read_text_file(&text, path);
    if (!outcome) {
        json_error_t error;
        json_t *given = json_loadb(text.bytes + text.start, text.length - text.start,
                                   JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
        outcome = given ? append_all(messages, given, path)
                        : complain(FAILED, "%s, line %d: %s", path, error.line, error.text);
        json_decref(given);
    }
    free(text.bytes);
    return outcome;
}

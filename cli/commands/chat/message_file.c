#include "cli/commands/chat/message_file.h"
#include "cli/api/openai/openai.h"
#include "cli/common/text_file.h"

#include <stdlib.h>
#include <string.h>

static enum outcome append_all(json_t *messages, json_t *given, const char *path)
{
    if (!json_array_size(given))
        return complain(FAILED, "%s must be a JSON array of one message or more", path);
    struct api_error error;
    if (openai_adapt_messages(given, &error))
        return complain(FAILED, "%s: %s", path, error.message);
    if (json_array_size(messages) && is_word(json_object_get(json_array_get(given, 0), "role"), "system"))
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
        if (given)
            outcome = append_all(messages, given, path);
        else if (json_error_code(&error) == json_error_invalid_utf8 || memchr(text.bytes, 0, text.length))
            outcome = complain(FAILED, "%s is not UTF-8 text; save it as that", path);
        else
            outcome = complain(FAILED, "%s, line %d: %s", path, error.line, error.text);
        json_decref(given);
    }
    free(text.bytes);
    return outcome;
}

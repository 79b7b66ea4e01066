#include "cli/common/chat_template.h"
#include "cli/common/text_file.h"

#include <stdlib.h>
#include <string.h>

static enum outcome read_source(struct chat_template *template, const char *path)
{
    struct text text;
    enum outcome outcome = read_text_file(&text, path);
    template->source = text.bytes;
    if (outcome)
        return outcome;
    if (strlen(text.bytes) != text.length)
        return complain(FAILED, "%s holds a NUL byte; save the template as UTF-8", path);
    if (text.length == text.start)
        return complain(FAILED, "%s is empty", path);
    memmove(text.bytes, text.bytes + text.start, text.length - text.start + 1);
    return SUCCEEDED;
}

static enum outcome read_variables(struct chat_template *template, const char *kwargs, const char *reasoning)
{
    json_error_t error;
    template->variables = json_loads(kwargs ? kwargs : "{}", JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
    if (!template->variables)
        return complain(MISUSED, "--chat-template-kwargs is not JSON: %s", error.text);
    if (!json_is_object(template->variables))
        return complain(MISUSED, "--chat-template-kwargs takes a JSON object, not '%s'", kwargs);
    if (json_object_get(template->variables, "messages"))
        return complain(MISUSED, "--chat-template-kwargs cannot set the messages");
    if (strcmp(reasoning, "auto") != 0 &&
        json_object_set_new(template->variables, "enable_thinking", json_boolean(!strcmp(reasoning, "on"))))
        return out_of_memory();
    return SUCCEEDED;
}

enum outcome chat_template_open(struct chat_template *template, const struct settings *settings)
{
    *template = (struct chat_template){0};
    enum outcome outcome =
        read_variables(template, settings->chat_template.kwargs, settings->chat_template.reasoning);
    if (!outcome && settings->chat_template.path)
        outcome = read_source(template, settings->chat_template.path);
    return outcome;
}

void chat_template_close(struct chat_template *template)
{
    free(template->source);
    json_decref(template->variables);
}

voltaic_status chat_template_render(const struct chat_template *template, const voltaic_model *model,
                                    const json_t *variables, char **text, size_t *n_text_bytes,
                                    voltaic_token **tokens, size_t *n_tokens, voltaic_error *error)
{
    /* Sharing values changes only their reference counts, which are atomic. */
    json_t *merged = json_object();
    bool is_merged =
        !json_object_update(merged, template->variables) && !json_object_update(merged, (json_t *)variables);
    char *json = is_merged ? json_dumps(merged, JSON_COMPACT) : NULL;
    json_decref(merged);
    if (!json) {
        if (error)
            *error = (voltaic_error){VOLTAIC_ERROR_MEMORY, "out of memory"};
        return VOLTAIC_ERROR_MEMORY;
    }

    voltaic_chat_options options;
    voltaic_chat_defaults(&options, sizeof options);
    options.chat_template = template->source;
    voltaic_status status =
        voltaic_chat_render(model, json, strlen(json), &options, text, n_text_bytes, tokens, n_tokens, error);
    free(json);
    return status;
}

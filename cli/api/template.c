#include "cli/api/template.h"
#include "cli/api/habits.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

void chat_template_close(struct chat_template *template)
{
    free(template->source);
    json_decref(template->variables);
}

static struct slice source_of(const struct chat_template *template, const voltaic_model *model)
{
    if (template->source)
        return (struct slice){template->source, strlen(template->source)};
    voltaic_model_info info = {.size = sizeof info, .chat_template = ""};
    voltaic_model_describe(model, &info, NULL);
    return (struct slice){info.chat_template, info.n_chat_template_bytes};
}

voltaic_status chat_template_render(const struct chat_template *template, const voltaic_model *model,
                                    const json_t *variables, char **text, size_t *n_text_bytes,
                                    voltaic_token **tokens, size_t *n_tokens, voltaic_error *error)
{
    /* Sharing values changes only their reference counts, which are atomic. */
    json_t *merged = json_object();
    bool is_merged = !json_object_update(merged, template->variables) &&
                     !json_object_update(merged, (json_t *)variables) &&
                     suit_template(merged, source_of(template, model));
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

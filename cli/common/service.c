#include "cli/common/service.h"
#include "cli/common/prompt.h"

#include <string.h>

static int32_t pooling_named(const char *name)
{
    if (!strcmp(name, "mean"))
        return VOLTAIC_POOL_MEAN;
    if (!strcmp(name, "cls"))
        return VOLTAIC_POOL_FIRST;
    return !strcmp(name, "last") ? VOLTAIC_POOL_LAST : VOLTAIC_POOL_AS_MODEL;
}

static voltaic_status render_chat(const void *user, const json_t *variables, char **text,
                                  size_t *n_text_bytes, voltaic_token **tokens, size_t *n_tokens,
                                  voltaic_error *error)
{
    const struct service *service = user;
    return chat_template_render(&service->template, service->api.model, variables, text, n_text_bytes, tokens,
                                n_tokens, error);
}

/* Otherwise it would show only after the load, and would fail every chat of a batch for good. */
static enum outcome check_syntax(const struct service *service)
{
    json_t *variables = json_pack("{s:[]}", "messages");
    voltaic_error error;
    voltaic_status status = render_chat(service, variables, NULL, NULL, NULL, NULL, &error);
    json_decref(variables);
    if (status != VOLTAIC_ERROR_FORMAT)
        return SUCCEEDED;
    return complain(FAILED, "%s: %s", service->settings->chat_template.path, error.message);
}

enum outcome service_open(struct service *service, const struct settings *settings,
                          const voltaic_model *model, const voltaic_model_info *facts)
{
    const char *alias = settings->serve.alias;
    *service = (struct service){.api = {.model = model,
                                        .facts = facts,
                                        .model_name = alias ? alias : basename(settings->model_path),
                                        .defaults = settings->request,
                                        .limits_chats = settings->has_max_tokens,
                                        .completion_flags = tokenizer_flags(settings, SPECIAL_PARSED),
                                        .input_flags = tokenizer_flags(settings, SPECIAL_AS_TEXT),
                                        .pooling = pooling_named(settings->batch.pooling),
                                        .render_chat = render_chat,
                                        .user = service},
                                .settings = settings};
    enum outcome outcome = check_stops(&settings->request, model);
    if (!outcome)
        outcome = chat_template_open(&service->template, settings);
    return outcome || !settings->chat_template.path ? outcome : check_syntax(service);
}

void service_close(struct service *service)
{
    chat_template_close(&service->template);
}

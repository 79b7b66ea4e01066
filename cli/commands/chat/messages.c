#include "cli/commands/chat/messages.h"
#include "cli/api/reply.h"
#include "cli/commands/chat/message_file.h"

#include <stdlib.h>

enum outcome add_message(struct chat *chat, const char *role, const char *text, size_t length)
{
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    return json_array_append_new(chat->messages, message) ? out_of_memory() : SUCCEEDED;
}

void cut_messages(struct chat *chat, size_t n_messages)
{
    while (json_array_size(chat->messages) > n_messages)
        json_array_remove(chat->messages, json_array_size(chat->messages) - 1);
}

static enum outcome add_text(struct chat *chat, const char *role, const char *flag, const char *argument,
                             const char *path)
{
    struct text text;
    enum outcome outcome = read_given_text(&text, flag, argument, path, chat->settings->escape);
    if (!outcome)
        outcome = check_utf8(&text, chat->model);
    if (!outcome)
        outcome = add_message(chat, role, text.bytes + text.start, text.length - text.start);
    free(text.bytes);
    return outcome;
}

enum outcome add_system_message(struct chat *chat)
{
    const char *argument = chat->settings->chat.system, *path = chat->settings->chat.system_path;
    return argument || path ? add_text(chat, "system", "-sys", argument, path) : SUCCEEDED;
}

enum outcome add_given_messages(struct chat *chat)
{
    const struct settings *settings = chat->settings;
    if (settings->chat.messages_path)
        return read_message_file(chat->messages, settings->chat.messages_path);
    return add_text(chat, "user", "-p", settings->prompt, settings->prompt_path);
}

static enum outcome render(const struct chat *chat, char **text, size_t *n_bytes, voltaic_token **tokens,
                           size_t *n_tokens)
{
    json_t *variables = json_pack("{s:O}", "messages", chat->messages);
    if (!variables)
        return out_of_memory();
    voltaic_error error;
    voltaic_status status = chat_template_render(&chat->template, chat->model, variables, text, n_bytes,
                                                 tokens, n_tokens, &error);
    json_decref(variables);
    if (!status)
        return SUCCEEDED;
    bool needs_another = status == VOLTAIC_ERROR_UNSUPPORTED && !chat->template.source;
    return complain(FAILED, "%s%s", error.message, needs_another ? "; see --chat-template-file" : "");
}

enum outcome render_prompt(const struct chat *chat, struct prompt *prompt, bool *is_reasoning)
{
    *prompt = (struct prompt){0};
    char *text = NULL;
    size_t n_bytes = 0;
    enum outcome outcome = render(chat, &text, &n_bytes, &prompt->tokens, &prompt->n_tokens);
    if (is_reasoning)
        *is_reasoning = prompt_opens_reasoning(text, n_bytes);
    voltaic_free(text);
    return outcome;
}

enum outcome print_prompt(const struct chat *chat)
{
    char *text = NULL;
    size_t n_bytes = 0;
    enum outcome outcome = render(chat, &text, &n_bytes, NULL, NULL);
    if (!outcome)
        print_generated(text, n_bytes);
    voltaic_free(text);
    return outcome;
}

/* The messages of a chat, from the command line, and the prompt that they make. */
#pragma once

#include "cli/common/prompt.h"
#include "cli/common/service.h"

struct chat {
    const struct settings *settings;
    voltaic_model *model;
    struct chat_template template;
    json_t *messages;
};

/* The text must be valid UTF-8. */
enum outcome add_message(struct chat *chat, const char *role, const char *text, size_t length);
/* Leaves the first n_messages. */
void cut_messages(struct chat *chat, size_t n_messages);

/* That of -sys or -sysf, if there is one. */
enum outcome add_system_message(struct chat *chat);
/* Those of --messages, or the user's of -p, -f or standard input. */
enum outcome add_given_messages(struct chat *chat);

/* `is_reasoning` may be NULL. It tells whether the template has already written the reply's <think>. */
enum outcome render_prompt(const struct chat *chat, struct prompt *prompt, bool *is_reasoning);
enum outcome print_prompt(const struct chat *chat);

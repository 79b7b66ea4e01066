/* The text of -p, -f or standard input, as tokens. */
#pragma once

#include "settings.h"

struct prompt {
    voltaic_token *tokens; /* release with voltaic_free */
    size_t n_tokens;
};

/* `command_default` says how the command reads control tokens' spellings when no flag does. */
enum outcome read_prompt(struct prompt *prompt, const struct settings *settings, const voltaic_model *model,
                         enum special_tokens command_default);

/* Replaces the escapes that llama.cpp knows, in place, and returns the new length. */
size_t unescape(char *text, size_t length);

/* The model's chat template, as --chat-template-file, --chat-template-kwargs and --reasoning change it. */
#pragma once

#include "voltaic.h"

#include <jansson.h>

struct chat_template {
    char *source;      /* NULL: the model's */
    json_t *variables; /* those of the flags */
};

void chat_template_close(struct chat_template *template);

/* As voltaic_chat_render. The keys of the object `variables` win over the flags'. Any thread may call it. */
voltaic_status chat_template_render(const struct chat_template *template, const voltaic_model *model,
                                    const json_t *variables, char **text, size_t *n_text_bytes,
                                    voltaic_token **tokens, size_t *n_tokens, voltaic_error *error);

/* For the tests of chat templates. */
#pragma once

#include "engine/include/voltaic.h"
#include "tests/engine/text/tokenizer/vocabulary.h"

#define NO_MESSAGES "{\"messages\": []}"

voltaic_model *open_built(struct builder *b);

/* A group's fixture: *state is a model with the BPE vocabulary, which adds BOS, and without a template. */
int open_model(void **state);
int close_model(void **state);

struct rendered {
    voltaic_status status;
    voltaic_error error;
    char *text;
    voltaic_token *tokens;
    size_t n_bytes, n_tokens;
};
struct rendered render(const voltaic_model *model, const char *source, const char *variables, bool tokenizes);
void release(struct rendered *rendered);

void expect_rendering(const voltaic_model *model, const char *source, const char *variables,
                      const char *want);
void expect_refusal(const voltaic_model *model, const char *source, const char *variables,
                    voltaic_status want, const char *phrase);

/* The caller frees it. */
char *repeat_between(const char *before, const char *part, size_t count, const char *after);

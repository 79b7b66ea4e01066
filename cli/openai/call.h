/* What the endpoints share. */
#pragma once

#include "cli/openai/api.h"
#include "cli/openai/text.h"

enum { MAX_SAMPLES = 128, MAX_CHOICES = 4096, MAX_CALL_TOKENS = 1 << 24 };

struct api_prompt {
    const json_t *text; /* NULL if it came as ids */
    voltaic_token *tokens;
    size_t n_tokens;
};

/* One request of the library. */
struct choice {
    voltaic_request request; /* 0 unless it is unfinished */
    struct api_call *call;
    const struct api_prompt *prompt;
    struct buffer text, embedding;
    /* For each score and token, 1 + n_alternatives of voltaic_alternative: itself, then the likeliest.
     * A token of -1 fills a place for which the vocabulary is too small. */
    struct buffer logprobs;
    int32_t finish, n_cached, n_generated;
};

struct endpoint {
    const char *url;
    voltaic_status (*parse)(struct api_call *call, struct api_error *error);
    json_t *(*respond)(const struct api_call *call); /* NULL without memory */
};

extern const struct endpoint completions_endpoint, embeddings_endpoint;

struct api_call {
    struct api_service *service;
    const struct endpoint *endpoint;
    json_t *body;
    uint64_t identity;
    void *owner;

    struct api_prompt *prompts;
    size_t n_prompts;
    int32_t n_samples; /* choices for each prompt */
    voltaic_request_options options;
    const char **stops;
    const char *state_path;
    bool echoes, lists_logprobs, wants_base64;

    struct choice *choices; /* prompt by prompt */
    size_t n_choices, n_unfinished;
    struct api_error failure; /* the first */
};

voltaic_status api_library_error(struct api_error *error, const char *param, const voltaic_error *cause);

/* Fills `prompts` from a field that holds text, token ids, or an array of either. */
voltaic_status read_prompts(struct api_call *call, const char *name, uint32_t flags, struct api_error *error);
void free_prompts(struct api_call *call);

/* Like all that follow, NULL without memory. */
json_t *usage_object(const struct api_call *call);

/* A choice's `text` and `logprobs`. */
json_t *choice_text(const struct choice *choice);
json_t *choice_logprobs(const struct choice *choice);

/* Takes both references, and returns the array; NULL if either is NULL. */
static inline json_t *appended(json_t *array, json_t *item)
{
    if (!json_array_append_new(array, item))
        return array;
    json_decref(array);
    return NULL;
}

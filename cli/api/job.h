/* What the endpoints share. */
#pragma once

#include "cli/api/api.h"
#include "cli/api/reply.h"
#include "cli/api/text.h"

#include <time.h>

enum { MAX_SAMPLES = 128, MAX_CHOICES = 4096, MAX_JOB_TOKENS = 1 << 24 };

struct job_prompt {
    const json_t *text; /* NULL if it came as ids; a chat's messages */
    voltaic_token *tokens;
    size_t n_tokens;
};

/* One request of the library. */
struct choice {
    voltaic_request request; /* 0 unless it is unfinished */
    struct job *job;
    const struct job_prompt *prompt;
    struct buffer text, embedding; /* a stream empties `text` and `logprobs` with each chunk */
    /* For each score and token, 1 + n_alternatives of voltaic_alternative: itself, then the likeliest.
     * A token of -1 fills a place for which the vocabulary is too small. */
    struct buffer logprobs;
    int32_t finish, n_cached, n_generated;

    /* Of a stream. */
    bool has_sent;
    size_t n_characters_sent;
    struct reply reply;
};

struct endpoint {
    const char *url;
    voltaic_status (*parse)(struct job *job, struct api_error *error);
    json_t *(*respond)(const struct job *job); /* NULL without memory */

    /* Of those that generate. */
    const char *id_prefix, *response_type, *chunk_type;
    /* A chunk's entry for what is new in a choice; JSON's null if that must wait. NULL without memory. */
    json_t *(*describe_delta)(struct choice *choice);
};

extern const struct endpoint chat_endpoint, completions_endpoint, embeddings_endpoint;

struct job {
    struct api_service *service;
    const struct endpoint *endpoint;
    json_t *body;
    uint64_t identity;
    time_t created;
    void *owner;

    struct job_prompt *prompts;
    size_t n_prompts;
    int32_t n_samples; /* choices for each prompt */
    voltaic_request_options options;
    const char **stops;
    const char *state_path;
    bool echoes, lists_logprobs, wants_base64, streams, streams_usage;

    /* Of a chat. */
    bool takes_share; /* of the context, for lack of a max_tokens */
    bool begins_in_reasoning, allows_many_calls;
    const json_t *tools; /* NULL if none may be called */

    struct choice *choices; /* prompt by prompt */
    size_t n_choices, n_unfinished;
    struct api_error failure; /* the first */
};

voltaic_status api_library_error(struct api_error *error, const char *param, const voltaic_error *cause);

/* Fills `prompts` from a field that holds text, token ids, or an array of either. */
voltaic_status read_prompts(struct job *job, const char *name, uint32_t flags, struct api_error *error);
void free_prompts(struct job *job);

/* Fills `prompts` with a chat's one, and reads the fields that its template gets. */
voltaic_status read_conversation(struct job *job, struct api_error *error);

/* It decides results, so it must never change. */
uint64_t derive_seed(uint64_t seed, uint64_t salt);

/* Whether the text has caught up with the tokens in `logprobs`, which settles their offsets. */
bool choice_is_settled(const struct choice *choice);

static inline size_t choice_index(const struct choice *choice)
{
    return (size_t)(choice - choice->job->choices);
}

/* Like all that follow, NULL without memory. */
json_t *usage_object(const struct job *job);

/* A choice's `text` and `logprobs`. */
json_t *choice_text(const struct choice *choice);
json_t *choice_logprobs(const struct choice *choice);
json_t *choice_chat_logprobs(const struct choice *choice);

/* A job is one request of an API, apart from its protocol and from whatever carries it. An endpoint reads a
 * body into a job, the job becomes requests of the library, and the endpoint writes what their events left.
 * Nothing in api/ prints. */
#pragma once

#include "cli/api/errors.h"
#include "cli/api/protocol.h"
#include "cli/api/reply.h"
#include "cli/api/tally.h"
#include "cli/api/template.h"

#include <limits.h>
#include <time.h>

/* For json_dump*: nine digits give back every float exactly. */
#define API_JSON_FORMAT (JSON_COMPACT | JSON_REAL_PRECISION(9))

static inline size_t json_format(const struct protocol *protocol)
{
    return protocol->has_doubles ? JSON_COMPACT : API_JSON_FORMAT;
}

enum { MAX_SAMPLES = 128, MAX_CHOICES = 4096, MAX_JOB_TOKENS = 1 << 24 };

/* Finds the file that a body's save_state names, or refuses it. */
typedef voltaic_status place_state_fn(const void *user, const char *path, char place[PATH_MAX],
                                      struct api_error *error);

/* Takes the next part of a streamed response, within job_collect. Returns false without memory. */
typedef bool chunk_fn(void *owner, const json_t *chunk);

/* What all jobs share. While one thread submits and collects, another may open jobs, and answer and close
 * those that are over. */
struct service {
    const voltaic_model *model;
    const voltaic_model_info *facts;
    const char *model_name;
    struct chat_template template;
    voltaic_request_options defaults; /* for what a body leaves out */
    voltaic_guide_options guide_defaults;
    voltaic_guide *text_guide,
        *chat_guide;   /* compiled from those; the first is NULL if they ask for nothing */
    bool limits_chats; /* defaults.max_tokens holds for chats too, which otherwise have no limit */
    uint32_t completion_flags, input_flags; /* of voltaic_tokenize, for prompts and for texts to embed */
    int32_t pooling;
    place_state_fn *place_state; /* NULL forbids save_state */
    const void *user;            /* for place_state */
    chunk_fn *on_chunk;          /* NULL forbids stream */
    /* Is told of a field that no reader knows, on the thread that opens the job. NULL refuses the field. */
    void (*on_unknown_field)(const char *name);
    size_t max_prompt_bytes; /* no longer text can fit the context; 0 if that is not known */
    bool has_fixed_seed;     /* a body without a seed gets defaults.seed as it is */
    bool has_timings;        /* responses say how long they took */
    bool has_users;          /* a body's `user` narrows its scope in the cache */
    bool takes_turns;        /* a job of many choices leaves a sequence free for other jobs */

    voltaic_context *context; /* needed from the first job_submit on */
    void *unfinished;         /* a search tree of choices, by request */
};

struct job_prompt {
    const json_t *text; /* NULL if it came as ids. Once the job is open, only one that echoes may read it */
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
    struct reply reply; /* a chat has this in place of `text` */
    int32_t finish, n_cached, n_generated, n_rounds, n_accepted_drafts;
    bool has_new_line;
    const char *stop; /* the stop string that ended it, or NULL */

    /* What a stream has sent. */
    bool has_sent;
    size_t n_characters_sent, n_events_sent;
};

/* What a job's replies must look like. */
struct job_guide {
    voltaic_guide_options options;
    char *answer_text, *tools_text, *tool_name; /* which those point to */
    const char *field;                          /* of the body, that constrains the answer; may be NULL */
    bool is_own;                                /* the service's guides will not do */
    bool constrains_calls, continues_answer;
    voltaic_guide *compiled;

    bool is_pending; /* it has a grammar, which job_open leaves to job_compile */
};

/* One path of a protocol: its reader and its writers, which return NULL without memory. */
struct endpoint {
    const char *url;
    voltaic_status (*parse)(struct job *job, struct api_error *error);
    json_t *(*respond)(const struct job *job);
    /* If these are set, `respond` leaves that array empty, and each choice's part of it is made by itself. */
    const char *list_name;
    json_t *(*describe)(const struct choice *choice);
    json_t *(*next_chunk)(struct choice *choice); /* JSON's null if what is new must wait */
    const void *format;                           /* for the writers' own use */
    int32_t keep;                                 /* which state of the prompt save_state saves */
};

struct job {
    struct service *service;
    const struct endpoint *endpoint;
    json_t *body;  /* only while a reader runs */
    json_t *kept;  /* an array of the parts of the body that the job points to, or NULL */
    json_t *notes; /* what the reader leaves for the writers; may be NULL */
    uint64_t identity;
    time_t created;
    void *owner;

    struct job_prompt *prompts;
    size_t n_prompts;
    int32_t n_samples; /* choices for each prompt; 0 if nothing is to be computed */
    voltaic_request_options options;
    const char **stops;
    struct buffer biases;
    struct job_guide guide;
    const char *state_path;
    bool echoes, lists_logprobs, lists_tokens, wants_base64, streams, streams_usage;

    struct choice *choices; /* prompt by prompt */
    size_t n_choices, n_submitted;
    size_t n_unfinished, n_at_once; /* of those that were submitted, and the most that may be */
    double submitted_at, first_token_at, last_event_at; /* by clock_seconds; 0 until then */
    struct api_error failure;                           /* the first that occurred */
};

/* Needs no loaded model. `identity` names the response and, mixed with the default seed, seeds a body that
 * has no seed. It may rewrite a chat's messages in `body`, and keeps only the parts that it needs. */
voltaic_status job_open(struct job **job, struct service *service, const struct endpoint *endpoint,
                        json_t *body, uint64_t identity, struct api_error *error);

/* For a reader, before it reads max_tokens: there is no limit by default, unless the service sets one. */
static inline void job_lift_limit(struct job *job)
{
    if (!job->service->limits_chats)
        job->options.max_tokens = -1;
}

/* For a reader: each prompt gives an embedding, and the service's defaults for replies do not apply. */
void job_pool(struct job *job, int32_t pooling);

/* For a reader, once n_samples is settled: allocates the prompts that `field` holds, or refuses so many. */
voltaic_status job_make_prompts(struct job *job, size_t n_prompts, const char *field,
                                struct api_error *error);

/* For a reader: makes a part of the body live as long as the job. Returns false without memory. */
bool job_keep(struct job *job, const json_t *value);

/* For a reader: the job will share prefixes only with those that give the same value. Accepts NULL. */
void job_narrow_scope(struct job *job, const json_t *value);

/* For a reader: refuses so much text for one prompt that tokenizing it would be in vain. */
voltaic_status job_check_length(const struct job *job, size_t n_bytes, const char *field,
                                struct api_error *error);

/* For a reader: replaces the default constraint with one of the three, or with none. A second `field` is
 * refused.
 */
voltaic_status job_constrain(struct job *job, const char *field, const json_t *schema, const char *regex,
                             const char *grammar, struct api_error *error);

/* Compiles a pending guide, on any thread. If that fails, the job is over. */
void job_compile(struct job *job);

/* Returns false if the job is over already: it has failed, or has no choices. Otherwise job_collect will
 * return `owner`. */
bool job_submit(struct job *job, void *owner);

/* Takes every event of the context, before the next poll. Returns the owner of a job that it ends, or NULL.
 */
void *job_collect(struct service *service, const voltaic_event *event);

/* Ends a submitted job at once, with that failure. job_collect will not return its owner. */
void job_abort(struct job *job, const voltaic_error *cause);

/* The response to a job that is over. For a streamed one it is the chunk with the usage, or else NULL. */
voltaic_status job_respond(json_t **body, const struct job *job, struct api_error *error);

/* The same as text, which for a stream is its last events. The JSON of only one choice exists at a time. */
voltaic_status job_write(struct buffer *text, const struct job *job, const struct protocol *protocol,
                         struct api_error *error);

/* Cancels what is unfinished, so the context must still be open. Accepts NULL. */
void job_close(struct job *job);

/* What a set of jobs asks of the context. */
struct backlog {
    size_t n_requests, n_prompt_tokens;
};
void backlog_add(struct backlog *backlog, const struct job *job);
void backlog_remove(struct backlog *backlog, const struct job *job);

/* Mixes bytes into a scope. One who does not know a scope cannot find bytes that lead into it from another.
 */
uint64_t narrow_scope(uint64_t scope, const char *bytes, size_t n_bytes);

/* This function decides results, so it must never change. */
uint64_t derive_seed(uint64_t seed, uint64_t salt);

static inline bool constrains_answer(const voltaic_guide_options *options)
{
    return options->json_schema || options->regex || options->grammar;
}

static inline size_t choice_index(const struct choice *choice)
{
    return (size_t)(choice - choice->job->choices);
}

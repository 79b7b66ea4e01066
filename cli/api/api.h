/* OpenAI's request and response bodies, apart from whatever carries them. A body becomes a job, the job
 * becomes requests of the library, and their events make its response. Nothing here prints. */
#pragma once

#include "voltaic.h"

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

/* For json_dump*: nine digits give back every float exactly. */
#define API_JSON_FORMAT (JSON_COMPACT | JSON_REAL_PRECISION(9))

struct api_error;

/* Finds the file that a body's save_state names, or refuses it. */
typedef voltaic_status api_place_fn(const void *user, const char *path, char place[PATH_MAX],
                                    struct api_error *error);

/* Renders the template's `variables`, as voltaic_chat_render does. */
typedef voltaic_status api_render_fn(const void *user, const json_t *variables, char **text,
                                     size_t *n_text_bytes, voltaic_token **tokens, size_t *n_tokens,
                                     voltaic_error *error);

/* Takes the next part of a streamed response, within job_collect. Returns false without memory. */
typedef bool api_chunk_fn(void *owner, const json_t *chunk);

/* While one thread submits and collects, another may parse jobs, and answer and close those that are over.
 */
struct api_service {
    const voltaic_model *model;
    const voltaic_model_info *facts;
    const char *model_name;
    voltaic_request_options defaults; /* for what a body leaves out */
    bool limits_chats; /* defaults.max_tokens holds for a chat too; otherwise it gets its share of the context
                        */
    uint32_t completion_flags, input_flags; /* of voltaic_tokenize, for prompts and for texts to embed */
    int32_t pooling;
    api_place_fn *place_state; /* NULL forbids save_state */
    api_render_fn *render_chat;
    const void *user;       /* for both of those */
    api_chunk_fn *on_chunk; /* NULL forbids stream */

    voltaic_context *context; /* needed from the first job_submit on */
    void *unfinished;         /* a search tree of choices, by request */
};

struct api_error {
    voltaic_status status;
    const char *code; /* static */
    char param[64];   /* the field at fault; may be empty */
    char message[1280];
    bool is_disk_full;
};

/* These fill the error, and return its status. `param` may be NULL. */
__attribute__((format(printf, 4, 5))) voltaic_status api_refuse(struct api_error *error, const char *code,
                                                                const char *param, const char *format, ...);
voltaic_status api_out_of_memory(struct api_error *error);

/* Otherwise the fault is ours, or the machine's. */
bool api_blames_request(const struct api_error *error);

/* {"message", "type", "param", "code"}; NULL without memory. */
json_t *api_error_object(const struct api_error *error);

/* Reads one JSON object. */
voltaic_status api_read_json(json_t **object, const char *bytes, size_t n_bytes, struct api_error *error);

/* Turns OpenAI's messages, in place, into those that templates expect. */
voltaic_status api_adapt_messages(const json_t *messages, struct api_error *error);

struct job;

bool api_has_url(const char *url);

/* Needs no loaded model. `identity` names the response and, mixed with the default seed, seeds a body that
 * has no seed. The job holds a reference to `body`, and may rewrite a chat's messages in it. */
voltaic_status api_parse(struct job **job, struct api_service *service, const char *url, json_t *body,
                         uint64_t identity, struct api_error *error);

/* Returns false if the job is over already, having failed. Otherwise job_collect will return `owner`. */
bool job_submit(struct job *job, void *owner);

/* Takes every event of the context, before the next poll. Returns the owner of a job that it ends, or NULL.
 */
void *job_collect(struct api_service *service, const voltaic_event *event);

/* Ends a submitted job at once, with that failure. job_collect will not return its owner. */
void job_abort(struct job *job, const voltaic_error *cause);

/* The response to a job that is over. For a streamed one it is the chunk with the usage, or else NULL. */
voltaic_status job_respond(json_t **body, const struct job *job, struct api_error *error);

/* What a job asks of the context. */
struct api_load {
    size_t n_requests, n_prompt_tokens;
};
struct api_load api_load_of(const struct job *job);

/* Cancels what is unfinished, so the context must still be open. Accepts NULL. */
void job_close(struct job *job);

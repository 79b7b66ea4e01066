/* What stands behind the context's handle. */
#pragma once

#include "engine/model/forward.h"
#include "engine/runtime/guide.h"
#include "sched/scheduler.h"

#include <pthread.h>
#include <stdatomic.h>

/* A prefix that the caller holds. */
struct kept {
    voltaic_request id;
    int32_t slot;
    LIST_ENTRY(kept) link;
};

struct request {
    struct sequence sequence; /* first, so that the scheduler's events lead back here */
    uint64_t tag;
    TAILQ_ENTRY(request) link;
    struct text_stream *text;
    struct kept *kept; /* made in advance, so that polling cannot fail for memory */

    /* Each of these may be NULL. */
    voltaic_guide *guide;
    struct constrainer *constrainer;
    struct splitter *splitter; /* a chat's, which then has the stop strings in place of `text` */
    struct bias *biases;

    bool ranks;           /* its embedding becomes a relevance */
    bool is_cut;          /* a stop string has ended an answer that a grammar binds */
    struct error failure; /* one that the scheduler cannot explain */
};

TAILQ_HEAD(request_list, request);

struct voltaic_context {
    voltaic_model *model;
    struct context_settings settings;
    struct capacity capacity;
    struct dimensions dims;
    void *memory[MAX_STAGES];
    size_t memory_bytes[MAX_STAGES];
    struct program programs[MAX_STAGES];
    struct scheduler *scheduler;
    struct error failure; /* a device's, which is final */
    LIST_HEAD(, kept) kept;
    bool is_in_callback; /* of a call that runs one request */

    pthread_mutex_t lock;           /* of `unfinished`, which voltaic_cancel reaches */
    struct request_list unfinished; /* in the order of their ids */
    /* A signal handler can take no lock, so cancelling all is done with these alone. */
    _Atomic voltaic_request last_id, cancelled_through;
    atomic_bool has_cancellations;

    /* What the latest event points to. */
    struct request *last_finished;
    voltaic_alternative last_alternatives[VOLTAIC_MAX_ALTERNATIVES];
    voltaic_error last_failure;
};

/* Where the logits of a prompt's last rows go. */
struct logit_rows {
    float *values;
    size_t n_rows;
    bool are_on_device;
};

/* With `logits`, no other request may be unfinished. */
enum status request_submit(voltaic_context *context, voltaic_request *id, const voltaic_token *prompt,
                           size_t n_prompt, const voltaic_request_options *given,
                           const struct logit_rows *logits, struct error *err);
enum status request_poll(voltaic_context *context, voltaic_event *event, struct error *err);
void apply_cancellations(voltaic_context *context);
void request_free(struct request *request); /* accepts NULL */
void requests_close(voltaic_context *context);

enum status find_kept(voltaic_context *context, struct kept **kept, voltaic_request id, struct error *err);
enum status check_outside_callback(const voltaic_context *context, struct error *err);
/* Fails if a device of the context has. */
enum status check_device(const voltaic_context *context, struct error *err);

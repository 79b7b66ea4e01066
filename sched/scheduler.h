/* Runs sequences through the pipeline, first come first served. It knows tokens, but neither text nor layers.
 * All calls come from one thread at a time. */
#pragma once

#include "sched/pipeline.h"

struct scheduler;

struct news {
    enum {
        NEWS_IDLE,  /* no sequence is left */
        NEWS_STEP,  /* a step has finished: a chance to end sequences during a long prefill */
        NEWS_SCORE, /* of a prompt token */
        NEWS_TOKEN, /* that was drawn */
        NEWS_DONE,  /* the sequence is its owner's again, unless its phase is SEQUENCE_KEPT */
    } kind;
    struct sequence *sequence;
    struct step_result result;
    int32_t position; /* of result.token */
};

struct scheduler_counts {
    uint64_t steps, tokens_cached;
    struct pipeline_counts pipeline;
};

enum status scheduler_open(struct scheduler **out, const struct stage *stages, int n_stages,
                           const struct pipeline_settings *settings, struct error *err);
void scheduler_close(struct scheduler *scheduler); /* accepts NULL, and does not look at the sequences */

/* Borrows the sequence, whose rows must fit a slot's page table. It fails with ERR_LIMIT if kept sequences
 * leave no room for it, and with ERR_NUMERIC if its logits are not finite. */
void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* Its next news will be NEWS_DONE. Does nothing to a sequence that has ended or finished already. */
void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum status failure);
/* Gives a kept sequence back to its owner. */
void scheduler_release(struct scheduler *scheduler, struct sequence *sequence);

/* Waits for one step at most. After a failure, which is a device's, only scheduler_close may follow. */
enum status scheduler_next(struct scheduler *scheduler, struct news *news, struct error *err);

/* Waits for the steps in flight, so the devices are idle afterwards. */
enum status scheduler_count(struct scheduler *scheduler, struct scheduler_counts *counts, struct error *err);

/* Runs sequences through the pipeline in the order that they came, except that one waits aside while another
 * computes its prefix. It knows tokens, but neither text nor layers. All calls come from one thread at a
 * time. */
#pragma once

#include "sched/cache/slots.h"
#include "sched/pipeline/pipeline.h"

struct scheduler;

struct sched_event {
    enum {
        EVENT_IDLE,     /* no sequence is left */
        EVENT_STEP,     /* a step has finished, and its events follows */
        EVENT_PROGRESS, /* up to `position`, within a prompt */
        EVENT_SCORE,    /* of a prompt token */
        EVENT_TOKEN,    /* that was drawn */
        EVENT_KEPT,     /* `slot` is a prefix that the sequence's owner now holds */
        EVENT_DONE,     /* the sequence is its owner's again */
    } kind;
    struct sequence *sequence;
    struct step_result result;
    const struct step_result *top_logprobs; /* as many as the sequence asked for */
    int32_t position;                       /* of result.token */
    int32_t slot;
};

struct scheduler_counts {
    uint64_t steps, tokens_cached, prefixes_reused;
    struct pipeline_counts pipeline;
};

/* Without `reuses`, only kept and loaded state serves as a prefix. */
enum status scheduler_open(struct scheduler **out, const struct stage *stages, int n_stages,
                           const struct pipeline_settings *settings, bool reuses, struct error *err);
void scheduler_close(struct scheduler *scheduler); /* accepts NULL, and does not look at the sequences */

/* Borrows the sequence, whose rows must fit a slot's page table. It fails with ERR_LIMIT if held prefixes
 * leave no room for it, and with ERR_NUMERIC if its logits or sums are not finite. */
void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* Its next events will be EVENT_DONE. Does nothing to a sequence that has ended or finished already. */
void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum status failure);
/* Gives up the hold on a prefix. */
void scheduler_release(struct scheduler *scheduler, int32_t slot);

/* Waits for one step at most. After a failure, which is a device's, only scheduler_close may follow. */
enum status scheduler_next(struct scheduler *scheduler, struct sched_event *event, struct error *err);

/* These wait for the steps in flight, so the devices are idle afterwards, and their caches free to use. */
enum status scheduler_count(struct scheduler *scheduler, struct scheduler_counts *counts, struct error *err);
enum status scheduler_pause(struct scheduler *scheduler, struct slots **slots, struct error *err);

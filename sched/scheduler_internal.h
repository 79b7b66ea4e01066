/* What scheduler.c, which launches steps, shares with scheduler_events.c, which reads their results. */
#pragma once

#include "sched/cache/admission.h"
#include "sched/scheduler.h"

struct scheduler {
    struct pipeline *pipeline;
    struct cache_manager manager;
    int32_t n_vocab, n_embedding;
    struct packing packing;
    struct row_cost row_cost;
    struct drafting drafting;
    bool has_one_stage, needs_tokens;
    struct sequence_list waiting, finished;
    struct batch *completed; /* the batch whose events are being handed out, in three rounds */
    struct {
        int32_t replayed_span, output, settled_span;
    } next;
    uint64_t n_launched, n_retired, n_arrivals;
    uint64_t held_up; /* the arrival that admission refused, until something frees room; otherwise 0 */
    struct scheduler_counts counts;
};

void wake_followers(struct scheduler *scheduler, struct sequence *leader);

/* Gives the completed batch's next event. Returns false when it has no more. */
bool next_batch_event(struct scheduler *scheduler, struct sched_event *event);

/* A sequence of tokens on its way through the scheduler, and the bounds that all of them share. */
#pragma once

#include "gguf/error.h"
#include "kernels/step.h"

#include <sys/queue.h>

struct capacity {
    int32_t n_slots, n_pages, pages_per_slot;
    int32_t max_rows, max_outputs; /* in one step */
};

struct sequence {
    /* What is asked. The owner sets these, and zeroes the rest. */
    const int32_t *prompt;
    int32_t n_prompt;
    int32_t max_tokens;   /* to draw; admission lowers it if kept sequences leave too few pages */
    int32_t first_output; /* rows from this position on have outputs; n_prompt - 1 to draw and no more */
    float *logits;        /* if set, takes the logits of those rows; the sequence must then run alone */
    struct sampling sampling;
    bool keep; /* its pages and slot stay after it has finished */

    /* What came of it. */
    int32_t n_cached, n_drawn;
    bool ended;          /* early: results that are still in flight are dropped */
    enum status failure; /* why, unless it simply stopped */
    int32_t failed_at;   /* with ERR_NUMERIC, the position of the row */

    /* The scheduler's own. */
    enum { SEQUENCE_WAITING, SEQUENCE_RUNNING, SEQUENCE_FINISHED, SEQUENCE_KEPT } phase;
    TAILQ_ENTRY(sequence) link;
    int32_t slot, n_pages, parity;
    int32_t position; /* of the next row to go into a step */
    int32_t last_token;
    uint64_t busy_until; /* no step in flight refers to it once this many have retired */
};

TAILQ_HEAD(sequence_list, sequence);

static inline int32_t pages_for(int32_t n_tokens)
{
    return n_tokens / PAGE_TOKENS + (n_tokens % PAGE_TOKENS > 0);
}

/* The last token that is drawn is never fed back. */
static inline int32_t sequence_rows(const struct sequence *sequence)
{
    return sequence->n_prompt + (sequence->max_tokens > 0 ? sequence->max_tokens - 1 : 0);
}

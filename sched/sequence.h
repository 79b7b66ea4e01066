/* A sequence of tokens on its way through the scheduler, and the bounds that all of them share. */
#pragma once

#include "gguf/error.h"
#include "kernels/step.h"

#include <stdatomic.h>
#include <sys/queue.h>

enum { NO_SLOT = -1, MAX_TURNS = 4, MAX_CHECKPOINTS = 8 };

struct capacity {
    int32_t n_slots, n_pages, pages_per_slot;
    int32_t max_rows, max_outputs; /* in one step */
    int32_t max_running;           /* the other slots are for prefixes */
    bool is_recurrent;             /* a slot has state that cannot be cut short */
    int32_t window;                /* the positions that some layers see, or 0 */
    int32_t ring_pages;            /* of a slot's own, in which those layers overwrite old positions, or 0 */
};

/* A promise to leave the first n_tokens of a running sequence in a slot, as a prefix for others. */
struct checkpoint {
    int32_t n_tokens, slot;
};

/* What each stage must do before a sequence's first row. */
struct admission {
    struct prefix_copy copy; /* its to_slot is the sequence's, even if nothing is copied */
    int32_t n_pages;         /* upload that much of that slot's page table */
};

TAILQ_HEAD(sequence_list, sequence);

struct sequence {
    /* What is asked. The owner sets these, and zeroes the rest. */
    const int32_t *prompt;
    int32_t n_prompt;
    int32_t max_tokens;   /* to draw; admission lowers it if kept prefixes leave too few pages */
    int32_t first_output; /* rows from this position on have outputs; n_prompt - 1 to draw and no more */
    float *logits;        /* if set, takes the logits of those rows; the sequence must then run alone */
    float *sums;          /* if set, the final hidden states of these rows are added to it */
    int32_t first_summed, end_of_summed;
    struct sampling sampling;
    int32_t turns[MAX_TURNS]; /* where the prompt's last turns end, the latest first; 0 past those */
    int32_t n_kept;           /* the tokens whose state is to be held for the owner, or 0 */

    /* Any thread may cancel it: by its flag, or by raising a bound, if there is one, to its id. */
    atomic_bool is_cancelled;
    uint64_t id;
    const _Atomic uint64_t *cancelled_through;

    /* What came of it. */
    int32_t n_cached, n_sampled;
    bool ended;          /* early: results that are still in flight are dropped */
    enum status failure; /* why, unless it simply stopped */
    int32_t failed_at;   /* with ERR_NUMERIC, the position of the row */

    /* The scheduler's own. */
    enum { SEQUENCE_WAITING, SEQUENCE_FOLLOWING, SEQUENCE_RUNNING, SEQUENCE_FINISHED } phase;
    TAILQ_ENTRY(sequence) link;
    struct sequence *leader;        /* which is computing a prefix of this one */
    struct sequence_list followers; /* which wait for one of this one's checkpoints */
    struct checkpoint checkpoints[MAX_CHECKPOINTS];
    int32_t n_checkpoints;
    int32_t slot, parity;
    int32_t kept_slot;  /* held for the owner, until it has been told */
    int32_t position;   /* of the next row to go into a step */
    int32_t n_computed; /* rows that were cached, or landed before any failure */
    int32_t min_tokens; /* of the prefix that it started from; see struct slot */
    int32_t n_replayed; /* cached rows whose scores have been handed out */
    int32_t last_token;
    uint64_t busy_until; /* no step in flight refers to it once this many have retired */
};

static inline int32_t min(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

static inline int32_t max(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

static inline int32_t pages_for(int32_t n_tokens)
{
    return n_tokens / PAGE_TOKENS + (n_tokens % PAGE_TOKENS > 0);
}

/* The page that serves as a slot's i-th in a layer with rings. */
static inline int32_t ring_page(const struct capacity *capacity, int32_t slot, int32_t i)
{
    return slot * capacity->ring_pages + i % capacity->ring_pages;
}

/* Whether a slot has contents that later rows overwrite, so that a checkpoint needs a copy of them. */
static inline bool takes_snapshots(const struct capacity *capacity)
{
    return capacity->is_recurrent || capacity->ring_pages;
}

/* A span must not overwrite what its first row sees. */
static inline int32_t longest_span(const struct capacity *capacity)
{
    return capacity->ring_pages ? capacity->ring_pages * PAGE_TOKENS - capacity->window : capacity->max_rows;
}

/* The fewest tokens that a sequence can be cut back to, once n_rows have been written to its slot. */
static inline int32_t shortest_cut(const struct capacity *capacity, const struct sequence *sequence,
                                   int32_t n_rows)
{
    if (capacity->is_recurrent)
        return n_rows;
    int32_t n_lost = capacity->ring_pages ? n_rows - capacity->ring_pages * PAGE_TOKENS : 0;
    return max(sequence->min_tokens, n_lost > 0 ? n_lost + capacity->window - 1 : 0);
}

/* The last token that is drawn is never fed back. */
static inline int32_t sequence_rows(const struct sequence *sequence)
{
    return sequence->n_prompt + (sequence->max_tokens > 0 ? sequence->max_tokens - 1 : 0);
}

static inline bool was_cancelled(const struct sequence *sequence)
{
    return sequence->is_cancelled ||
           (sequence->cancelled_through && sequence->id <= *sequence->cancelled_through);
}

static inline bool scores_prompt(const struct sequence *sequence)
{
    return !sequence->logits && sequence->first_output < sequence->n_prompt - 1;
}

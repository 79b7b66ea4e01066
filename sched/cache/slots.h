/* Slots and KV pages, and what the host knows of their contents. A slot holds a running sequence, or a prefix
 * that later ones can start from. Slots share pages. A prefix that nothing holds stays until its slot or its
 * pages are needed, and then the one of least worth goes first. */
#pragma once

#include "sched/sequence.h"

struct slot {
    int32_t n_pages, n_holds;
    /* A prefix's. */
    int32_t n_tokens;   /* 0 if it is none */
    int32_t min_tokens; /* it cannot be cut to fewer tokens than these */
    int32_t parity;
    bool is_explicit; /* it was kept or loaded, and so serves however short it is */
    uint64_t worth;
};

/* What a row gave for the token that followed it. */
struct row_score {
    struct step_result result;
    int32_t n_top_logprobs; /* -1 if the row had no output */
};

struct slots {
    struct capacity capacity;
    struct slot *at;
    int32_t *page_table; /* [slot][pages_per_slot]; borrowed */
    struct page_use {
        int32_t n_slots, n_held_slots;
    } * page_uses;
    int32_t *free_pages, n_free_pages;
    int32_t n_spare_slots, n_spare_pages; /* free, or to be had by eviction */
    uint64_t clock;

    /* [page][PAGE_TOKENS], by row_index. */
    int32_t *tokens;
    struct row_score *scores;
    struct step_result (*top_logprobs)[MAX_TOP_LOGPROBS];
};

enum status slots_open(struct slots *slots, const struct capacity *capacity, int32_t *page_table,
                       struct error *err);
void slots_close(struct slots *slots); /* accepts a zeroed struct */

static inline int32_t *pages_of(const struct slots *slots, int32_t slot)
{
    return slots->page_table + (size_t)slot * slots->capacity.pages_per_slot;
}

static inline size_t row_index(const struct slots *slots, int32_t slot, int32_t position)
{
    return (size_t)pages_of(slots, slot)[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

/* One of the spare slots, empty and held once. */
int32_t slot_take(struct slots *slots);
void slot_hold(struct slots *slots, int32_t slot);
/* A slot that is no prefix is emptied with its last hold. */
void slot_release(struct slots *slots, int32_t slot);
/* Of a prefix. One that has been wanted outlasts those that were only left behind. */
void slot_touch(struct slots *slots, int32_t slot, bool is_wanted);

/* These take a held slot, and leave it with n_pages. */
void slot_share(struct slots *slots, int32_t slot, int32_t from_slot, int32_t n_pages);
void slot_grow(struct slots *slots, int32_t slot, int32_t n_pages); /* from the spare pages */
void slot_shrink(struct slots *slots, int32_t slot, int32_t n_pages);

/* Notes the tokens of rows that are about to be computed or loaded. */
void note_tokens(struct slots *slots, int32_t slot, int32_t position, const int32_t *tokens,
                 int32_t n_tokens);
void note_score(struct slots *slots, size_t row, struct row_score score,
                const struct step_result *top_logprobs);

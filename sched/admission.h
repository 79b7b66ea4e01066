/* Hands out slots and KV pages. A sequence gets all the pages that it can ever need when it is admitted, so
 * none runs short later, and its page table crosses the link once. */
#pragma once

#include "sched/sequence.h"

struct places {
    struct capacity capacity;
    int32_t *page_table; /* [slot][pages_per_slot]; borrowed */
    int32_t *n_holders;  /* [page] */
    int32_t *free_pages, *free_slots;
    int32_t n_free_pages, n_free_slots;
};

/* What each stage must do before a sequence's first row. */
struct admission {
    int32_t slot, n_pages;      /* upload that much of the slot's page table */
    int32_t from_slot;          /* copy this slot's recurrent state, unless it is -1 */
    int32_t from_page, to_page; /* copy a prefix's partly filled page, unless they are -1 */
};

enum status places_open(struct places *places, const struct capacity *capacity, int32_t *page_table,
                        struct error *err);
void places_close(struct places *places); /* accepts a zeroed struct */

/* Starts the sequence after the longest kept prefix that it can use. False if there is no room now.
 * With `last_chance`, it settles for drawing fewer tokens. */
bool admit(struct places *places, struct admission *admission, struct sequence *sequence,
           const struct sequence_list *kept, bool last_chance);

/* Takes back the slot and the pages. No step in flight may refer to the sequence. */
void vacate(struct places *places, struct sequence *sequence);

/* The cache manager lets sequences start, and turns what they have computed into prefixes. A sequence starts
 * with pages for the tokens that it has, and takes more as it samples. admission.c begins with an example. */
#pragma once

#include "sched/cache/slots.h"

struct cache_manager {
    struct slots slots;
    bool reuses; /* if false, only state that was kept or loaded becomes a prefix */
    struct sequence_list running;
    int32_t n_running, n_checkpoints;
};

enum verdict {
    ADMITTED, /* the sequence is in `running`, and starts after the longest prefix that it can use */
    FOLLOWS,  /* the sequence waits for a checkpoint of its `leader`, which saves computing those rows */
    HELD_UP,  /* the sequence must wait for slots, pages or a free checkpoint */
};

/* Moves the sequence out of `waiting`, unless it is held up. If it is admitted, the stages must do the copy
 * before they run another step. */
enum verdict admit(struct cache_manager *manager, struct prefix_copy *copy, struct sequence *sequence,
                   struct sequence_list *waiting);

/* Gives a running sequence a page for its next row if it lacks one, at the cost of prefixes if need be.
 * Returns false if only preempting another would free one. */
bool grow(struct cache_manager *manager, struct sequence *sequence);

/* Gives it a page for n_rows more, which only drafts need, if every sequence can get a free one. A
 * prefix is never evicted for rows that may not run. */
void grow_ahead(struct cache_manager *manager, struct sequence *sequence, int32_t n_rows);

/* Notes that the first n_computed rows have completed, unless the sequence has failed. The checkpoints within
 * them become prefixes. Returns true if there were any, since followers can then start. */
bool note_computed(struct cache_manager *manager, struct sequence *sequence, int32_t n_computed);

/* Ends a running sequence, which must be in no batch in flight. Its computed rows may stay as a prefix. */
void dismiss(struct cache_manager *manager, struct sequence *sequence);

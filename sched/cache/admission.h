/* The cache manager lets sequences start, and turns what they have computed into prefixes. A sequence gets
 * all the pages that it can ever need when it is admitted, so none runs short later, and its page table is
 * uploaded only once. admission.c begins with an example. */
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

/* Moves the sequence out of `waiting`, unless it is held up. If pages are short and nothing is running,
 * waiting would free none, so its max_tokens is lowered to fit. */
enum verdict admit(struct cache_manager *manager, struct admission *admission, struct sequence *sequence,
                   struct sequence_list *waiting);

/* Notes that the first n_computed rows have completed, unless the sequence has failed. The checkpoints within
 * them become prefixes. Returns true if there were any, since followers can then start. */
bool note_computed(struct cache_manager *manager, struct sequence *sequence, int32_t n_computed);

/* Ends a running sequence, which must be in no batch in flight. Its computed rows may stay as a prefix. */
void dismiss(struct cache_manager *manager, struct sequence *sequence);

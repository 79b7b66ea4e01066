/* Lets sequences start, and turns what they have computed into prefixes. A sequence gets all the pages that
 * it can ever need when it is admitted, so none runs short later, and its page table crosses the link once.
 */
#pragma once

#include "sched/cache/slots.h"

struct cache_manager {
    struct slots slots;
    bool reuses; /* otherwise only kept and loaded state becomes a prefix */
    struct sequence_list running;
    int32_t n_running, n_checkpoints;
};

enum verdict {
    ADMITTED, /* after the longest prefix that it can use; it is now in `running` */
    FOLLOWS,  /* its `leader` has a checkpoint for it, which is worth the wait */
    HELD_UP,  /* for want of room */
};

/* Moves the sequence out of `waiting`, unless it is held up. With nothing running, waiting would free
 * nothing, so it then settles for drawing fewer tokens. */
enum verdict admit(struct cache_manager *manager, struct admission *admission, struct sequence *sequence,
                   struct sequence_list *waiting);

/* Unless the sequence has failed, its first n_computed rows are sound, and the checkpoints within them become
 * prefixes. True if there were any. */
bool note_computed(struct cache_manager *manager, struct sequence *sequence, int32_t n_computed);

/* Ends a running sequence, to which no step in flight may refer. What is sound of it stays as a prefix. */
void dismiss(struct cache_manager *manager, struct sequence *sequence);

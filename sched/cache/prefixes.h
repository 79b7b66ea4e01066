/* Finds how much of a prompt need not be computed: what a slot holds already, or a running sequence soon
 * will. Pages of KV serve up to any token, a ring as far back as it still has a whole window, and recurrent
 * state only at the very token where it was left. */
#pragma once

#include "sched/cache/slots.h"

/* Fewer tokens are not worth a copy, a wait or a slot. */
enum { MIN_GAIN = 16 };

struct prefix {
    int32_t slot, n_tokens; /* NO_SLOT and 0 if there is none */
    int32_t branch;         /* how many tokens could have been skipped, had state been left there */
};

struct prefix find_prefix(const struct slots *slots, const struct sequence *sequence, bool must_be_held);

/* The tokens that `sequence` could skip if `other`, which is running, left its state at the best place. */
int32_t shared_rows(const struct sequence *sequence, const struct sequence *other);

struct offer {
    struct sequence *leader; /* NULL if there is none */
    int32_t n_tokens;
    bool needs_checkpoint; /* otherwise the leader has one that serves */
};

/* The running sequence that can give the most. */
struct offer find_leader(const struct sequence_list *running, const struct sequence *sequence,
                         bool takes_snapshots);

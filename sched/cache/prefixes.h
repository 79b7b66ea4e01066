/* These find how much of a prompt need not be computed, because a slot holds it or a running sequence soon
 * will. Pages of KV can be reused up to any token, a ring as far back as it still has a whole window, and
 * recurrent state only at the very token where it was left. */
#pragma once

#include "sched/cache/slots.h"

/* Skipping fewer tokens than this is not worth a copy, a wait or a slot. */
enum { MIN_GAIN = 16 };

struct prefix {
    int32_t slot, n_tokens; /* NO_SLOT and 0 if there is none */
    int32_t branch;         /* the tokens that could have been skipped, had a snapshot been left there */
};

struct prefix find_prefix(const struct slots *slots, const struct sequence *sequence, bool must_be_held);

/* For a chat that is about to get a checkpoint at a later turn. Its earlier turns' snapshots become the first
 * to go, unless other prompts use them too, as they do a system message's. */
void demote_older_copies(struct slots *slots, const struct sequence *sequence);

/* Returns how many tokens `sequence` could skip if the running `other` had a checkpoint where they
 * diverge. */
int32_t shared_rows(const struct sequence *sequence, const struct sequence *other);

struct offer {
    struct sequence *leader; /* NULL if there is none */
    int32_t n_tokens;
    bool needs_checkpoint; /* if false, the leader has a checkpoint that serves */
};

/* Finds the running sequence that can save `sequence` the most rows. */
struct offer find_leader(const struct sequence_list *running, const struct sequence *sequence,
                         bool takes_snapshots);

/* Chooses the rows of a step and writes its descriptor. Nothing here touches a device. */
#pragma once

#include "sched/sequence.h"

/* One sequence's part in a step. */
struct share {
    struct sequence *sequence;
    int32_t n_rows;
    int32_t snapshot_slot; /* takes a copy of its state or rings afterwards, unless it is NO_SLOT */
};

struct packing {
    bool run_ahead; /* a decode is ready before the host has read its token */
    /* Decoding sequences are shared among this many steps, which then keep as many stages busy. */
    int32_t n_micro_batches;
};

/* Ready decodes first, then prompt chunks in the list's order, up to the capacity. Fills shares[span], and
 * returns the step's counts. */
struct step_counts choose_shares(struct share *shares, const struct sequence_list *running,
                                 const struct capacity *capacity, struct packing packing);

/* The bucket that holds that step. */
struct step_shape shape_for(struct step_counts counts, const struct share *shares,
                            const struct capacity *capacity);
struct step_shape largest_shape(const struct capacity *capacity);

/* Also moves each sequence past its rows. */
void write_step(struct step step, struct step_counts counts, const struct share *shares);

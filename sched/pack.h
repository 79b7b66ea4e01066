/* The packer chooses the rows of a step and writes its descriptor. It touches no device. */
#pragma once

#include "sched/sequence.h"

/* A share is one sequence's part of a step, and becomes a span in the descriptor. */
struct share {
    struct sequence *sequence;
    int32_t n_rows;
    int32_t snapshot_slot; /* the checkpoint that gets a snapshot after the step, or NO_SLOT */
};

struct packing {
    bool run_ahead; /* a decode may be packed before the host has read its token, which the device has */
    /* The decoding sequences are divided among this many steps, to keep as many stages busy. */
    int32_t n_micro_batches;
};

/* Fills shares[span] with the ready decodes, so that no prompt stalls them, and then with chunks of prompts
 * in the list's order, until the step is full. */
struct step_counts choose_shares(struct share *shares, const struct sequence_list *running,
                                 const struct capacity *capacity, struct packing packing);

/* Rounds a step's counts up to buckets, so that a few captured graphs serve all steps. */
struct step_shape shape_for(struct step_counts counts, const struct share *shares,
                            const struct capacity *capacity);
struct step_shape largest_shape(const struct capacity *capacity);

/* Writes the descriptor, and moves each sequence's position past its rows. */
void write_step(struct step step, struct step_counts counts, const struct share *shares);

/* The forward pass: one function for prefill and decode, on every back end. */
#pragma once

#include "engine/model/scratch.h"

/* One stage of one context. Nothing in it changes after the context has opened. */
struct program {
    const struct dimensions *dims;
    struct stage_range range;
    const struct end_weights *ends;
    const struct mtp_weights *mtp; /* on the last stage, if the context drafts with a block */
    const struct layer *layers;    /* [layer of the model] */
    struct route route;
    struct blas *blas; /* if the route has tensor_rows, and steps can be wide */
    struct tables tables;
    struct expert_cache expert_cache;
    struct scratch scratch;
};

/* These take a struct program, and only enqueue. */
void forward_pass(const void *program, struct queue *queue, struct step step);
/* Completes a forward pass that defers its sampling. */
void sample_pass(const void *program, struct queue *queue, struct step step);
/* Follows a forward pass in which every span sampled, and drafts the tokens after each one's last. */
void draft_pass(const void *program, struct queue *queue, struct step step);
void copy_prefix(const void *program, struct queue *queue, struct prefix_copy copy);

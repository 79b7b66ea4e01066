/* Runs one mixture of experts and checks every output against the FP64 oracle. */
#pragma once

#include "tests/ops/products.h"

enum scores {
    AT_RANDOM,
    LOPSIDED, /* the last expert gets every row, and the first none */
    TIED,     /* among a few values, with zeros of both signs */
    WITH_NAN_SCORES,
};

struct experts_plan {
    struct experts_shape shape;
    enum tensor_type gate, up, down;
    int32_t n_rows, padding_rows;
    enum scores scores;
    bool has_shared, lacks_shared_scores;
    bool is_joined, overwrites, has_choice_bias;
    struct routing routing;
    enum activation activation;
    struct extras extras; /* of every product */
    bool also_cached;     /* run through an expert cache too, and expect the same bits */
};

void try_experts(struct experts_plan plan);
/* Begins a trial, and gives an operation that lacks only its out. */
struct experts_op begin_experts(struct experts_plan plan);

/* What a frame needs for one of its experts. */
size_t expert_bytes(const struct experts_op *op);
struct expert_cache empty_cache(int32_t n_frames, size_t frame_bytes, int32_t n_experts_in_all);
/* With copies of its stacks on the host. */
struct experts_op behind_cache(struct experts_op op, struct expert_cache cache, int32_t layer);

/* Finds a model's tensors, checks their shapes, and gives each its place on a device. */
#pragma once

#include "engine/model/arena.h"
#include "engine/model/config.h"
#include "loader/loader.h"

enum { MAX_JOINED = 3 }; /* matrices in one tensor */

/* The layers of one stage, and whether it also holds either end of the model. */
struct stage_range {
    int32_t first_layer, n_layers;
    bool is_first, is_last;
};

struct linear {
    struct matrix weight;
    const float *bias; /* or NULL */
};

struct attention_weights {
    struct linear q, k, v, out;
    const float *q_norm, *k_norm; /* or NULL */
};

struct delta_net_weights {
    struct linear qkv, z, alpha, beta, out;
    const float *conv, *decay, *alpha_bias, *norm;
};

struct experts_weights {
    struct linear router, shared_router; /* the second has one row, if there is a shared expert */
    struct matrix gate, up, down;        /* stacks */
};

struct layer_weights {
    const float *mixer_norm, *ffn_norm;
    const float *post_mixer_norm, *post_ffn_norm; /* or NULL */
    union {
        struct attention_weights attention;
        struct delta_net_weights delta_net;
    };
    struct linear gate, up, down; /* in a mixture, the shared expert */
    struct experts_weights experts;
};

struct end_weights {
    struct matrix embedding; /* on the first stage */
    struct linear output;    /* on the last */
    const float *output_norm;
};

struct binder {
    const struct gguf *file;
    const struct config *config;
    struct device *device;
    struct arena arena;
    int32_t n_offloaded; /* layers, from the first, whose experts go to `host` instead */
    struct arena host;
    struct upload *uploads; /* if set, takes one for each matrix or stack that is placed */
    size_t n_uploads;
    bool *is_bound;       /* if set, [tensor of the file] */
    struct error failure; /* the first */
};

void bind_ends(struct binder *binder, struct end_weights *ends, struct stage_range range);
void bind_layer(struct binder *binder, struct layer_weights *weights, int32_t layer);

/* Succeeds if binding cannot fail on such a device, and would leave out no tensor that matters. */
enum status check_weights(const struct gguf *file, const struct config *config, struct device *device,
                          struct error *err);

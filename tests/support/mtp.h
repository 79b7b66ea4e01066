/* Gives the hybrid test models an MTP block, made of their own last layer's tensors. */
#pragma once

#include "tests/support/edit.h"
#include "tests/support/fixtures.h"

enum mtp_kind {
    /* The layers barely change a token's embedding, and the block mixes in some of the hidden state. So its
     * drafts are often right, but a fault in its caches still changes which are. */
    MTP_GOOD,
    MTP_NOISE,  /* it sees only the hidden state before the token */
    MTP_ITSELF, /* the model is cut down to that one layer, and the block computes the very same */
};

struct edit *with_mtp(const struct fixture *fixture, enum mtp_kind kind);
/* The two files of a model whose MTP_GOOD block is published apart. */
struct edit *without_mtp(const struct fixture *fixture);
struct edit *only_mtp(const struct fixture *fixture);
int32_t count_layers(const struct fixture *fixture);

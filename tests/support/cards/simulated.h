/* Stands in for several cards, for tests and benchmarks. Put its `base` in a model before its plan.
 *
 * Each card is a CPU device, the whole of CUDA0, or a group of its SMs. It has a link of its own, which the
 * two directions share: a transfer holds its queue until the link would have carried it, and then runs. */
#pragma once

#include "engine/runtime/model.h"

#include <stdatomic.h>

struct simulated_provider {
    struct device_provider base;
    int n_cards;
    bool on_card;
    int n_sms;                     /* of each group on the card; 0: no groups */
    size_t free_bytes[MAX_STAGES]; /* to claim, or 0 for the truth */

    /* These may change while no transfer is being enqueued. */
    double bytes_per_second; /* 0: no limit */
    double most_delay;       /* each transfer takes up to this many seconds more, drawn from the seed */
    unsigned short seed;

    _Atomic uint64_t link_bytes[MAX_STAGES]; /* enqueued so far, in both directions */
};

struct simulated_provider simulate_cards(int n_cards, bool on_card);
/* "CUDA0,CUDA1" and so on. */
struct card_names {
    char text[8 * MAX_STAGES];
} name_cards(int n_cards);

/* The cards that the names CUDA0, CUDA1 and so on lead to. */
#pragma once

#include "engine/runtime/options.h"
#include "kernels/device.h"

struct rig {
    /* Fails, with the reason, unless there is at least one. */
    enum status (*count)(const struct rig *rig, int *n_cards, struct error *err);
    enum status (*open)(const struct rig *rig, struct device **card, int index, struct error *err);
    size_t (*host_free_bytes)(void);
};

/* Those that CUDA_VISIBLE_DEVICES lets the process see. */
extern const struct rig installed_rig;

/* Cards that the user has only described. They answer the planner's questions, and can do nothing else. */
struct assumed_rig {
    struct rig rig;
    const uint64_t *card_bytes;
    int n_cards;
};

/* Borrows the options' list of cards, which is not empty. */
enum status assume_rig(struct assumed_rig *assumed, const voltaic_load_options *load, struct error *err);

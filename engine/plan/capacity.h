/* Turns a context's settings into counts of slots, pages and rows. */
#pragma once

#include "engine/model/adapters.h"
#include "engine/model/caches.h"
#include "engine/plan/settings.h"
#include "sched/sequence.h"

/* Each sequence's ring has room for its window and a span, so long spans cost memory. */
enum { MIN_RING_SPAN = 256 };

/* A model whose configuration has been read. */
struct blueprint {
    const struct gguf *file;
    const struct config *config;
    int32_t n_stop_tokens;
    const struct gguf *mtp_file; /* that has an MTP block to load, or NULL */
    struct adapters adapters;
};

/* The settings' n_prefixes, or the default for the model. */
int32_t count_prefixes(const struct config *config, const struct context_settings *settings);

/* Gives the counts twice: in `dims` for the model's layout, and as the scheduler's limits. The settings have
 * their context and chunk chosen. */
struct capacity size_capacity(struct dimensions *dims, const struct blueprint *model,
                              const struct context_settings *settings);

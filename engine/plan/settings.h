/* What the planner is asked for: the public options of a context in their checked form, with the selectors.
 */
#pragma once

#include "engine/include/voltaic.h"
#include "gguf/blocks.h"
#include "gguf/error.h"

enum selector {
    SELECT_ROUTE,
    SELECT_GRAPHS,
    SELECT_PARALLEL_LOAD,
    SELECT_BRIDGE,
    SELECT_UNIT_RESCALE,
    SELECT_FUSION,
    SELECT_PREFIX_REUSE,
    SELECT_SHORT_STEPS,
    SELECT_GUESS_EXPERTS,
    N_SELECTORS,
};

enum route_choice { ROUTE_AUTO, ROUTE_DP4A, ROUTE_TENSOR };

/* Each is an index into the selector's values, of which the default is the first. */
struct selection {
    uint8_t values[N_SELECTORS];
};

enum status selection_parse(struct selection *selection, const char *text, struct error *err);
const char *selection_value(const struct selection *selection, enum selector selector);

static inline bool is_on(const struct selection *selection, enum selector selector)
{
    return selection->values[selector] == 0;
}

struct context_settings {
    int32_t n_context, chunk_rows; /* 0 until the planner has chosen */
    int32_t min_context, n_parallel;
    int32_t preferred_context, min_parallel, max_prefixes; /* as in voltaic.h */
    int32_t n_prefixes;                                    /* -1: the default for the model */
    size_t expert_cache_bytes; /* of offloaded experts, on each stage; 0: all that is left */
    enum tensor_type key_type, value_type;
    bool uses_mtp, looks_up; /* the drafters, which the planner drops if memory is short */
    bool names_mtp;          /* it was asked for by name */
    int32_t draft_depth;     /* 0: it adapts */
    bool time_operations;
    struct selection selection;
};

enum status drafters_parse(struct context_settings *settings, const char *text, struct error *err);
const char *drafters_name(const struct context_settings *settings);

__attribute__((format(printf, 3, 4))) void log_line(const voltaic_load_options *options, int32_t level,
                                                    const char *format, ...);

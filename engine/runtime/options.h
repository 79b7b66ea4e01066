/* Crosses the public boundary: sized structs, errors, selectors, and options in their checked form. */
#pragma once

#include "engine/include/voltaic.h"
#include "gguf/blocks.h"
#include "gguf/error.h"

enum { MAX_CHUNK_ROWS = 16384, MAX_PARALLEL = 4096, MAX_PREFIXES = 4096, MAX_THREADS = 1024 };

enum selector {
    SELECT_ROUTE,
    SELECT_GRAPHS,
    SELECT_PARALLEL_LOAD,
    SELECT_BRIDGE,
    SELECT_UNIT_RESCALE,
    SELECT_FUSION,
    SELECT_PREFIX_REUSE,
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
    int32_t n_prefixes;        /* -1: the default for the model */
    size_t expert_cache_bytes; /* of offloaded experts, on each stage; 0: all that is left */
    enum tensor_type key_type, value_type;
    bool time_operations;
    struct selection selection;
};

/* Each takes NULL for the defaults, and options from an older or a newer header. */
enum status read_load_options(voltaic_load_options *options, const voltaic_load_options *given,
                              struct error *err);
enum status read_context_options(struct context_settings *settings, const voltaic_context_options *given,
                                 struct error *err);
enum status read_chat_options(voltaic_chat_options *options, const voltaic_chat_options *given,
                              struct error *err);
enum status read_doctor_options(voltaic_doctor_options *options, const voltaic_doctor_options *given,
                                struct error *err);
enum status read_request_options(voltaic_request_options *options, const voltaic_request_options *given,
                                 const voltaic_model *model, struct error *err);

/* Copies as much of a result as the caller's struct has room for. Both begin with their size. */
enum status check_result(const void *theirs, struct error *err);
enum status write_result(void *theirs, const void *ours, struct error *err);

/* Ends a public call. `err` is read only if the status is a failure. */
voltaic_status publish(voltaic_error *error, enum status status, const struct error *err);
voltaic_status refuse_null(voltaic_error *error, const char *function);

__attribute__((format(printf, 3, 4))) void log_line(const voltaic_load_options *options, int32_t level,
                                                    const char *format, ...);

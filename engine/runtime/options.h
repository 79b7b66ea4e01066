/* Crosses the public boundary: sized structs, errors, and the checks of options. */
#pragma once

#include "engine/plan/settings.h"

enum { MAX_CHUNK_ROWS = 16384, MAX_PARALLEL = 4096, MAX_PREFIXES = 4096, MAX_THREADS = 1024 };

/* Copies the caller's options, which may be NULL or from an older or a newer header, over the defaults. */
enum status read_options(void *options, const void *given, struct error *err);
/* These also fill in the defaults, and check the values. */
enum status read_load_options(voltaic_load_options *options, const voltaic_load_options *given,
                              struct error *err);
enum status read_context_options(struct context_settings *settings, const voltaic_context_options *given,
                                 struct error *err);
enum status read_request_options(voltaic_request_options *options, const voltaic_request_options *given,
                                 const voltaic_model *model, struct error *err);

/* Replaces each VOLTAIC_AS_MODEL. `model` may be NULL. */
enum status resolve_sampling(voltaic_request_options *options, const voltaic_model *model, struct error *err);

/* Copies as much of a result as the caller's struct has room for. Both begin with their size. */
enum status check_result(const void *theirs, struct error *err);
enum status write_result(void *theirs, const void *ours, struct error *err);

/* Ends a public call. `err` is read only if the status is a failure. */
voltaic_status publish(voltaic_error *error, enum status status, const struct error *err);
voltaic_status refuse_null(voltaic_error *error, const char *function);

/* NULL for a type that no KV cache can have. */
const char *cache_type_name(uint32_t type);

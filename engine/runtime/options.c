#include "engine/runtime/options.h"

#include "engine/runtime/guide.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MAX_STRUCT_BYTES = 4096 }; /* a larger size was never set */

static_assert((int)ERR_CANCELLED == (int)VOLTAIC_ERROR_CANCELLED, "the two lists of statuses are one");
static_assert(sizeof(struct error) == sizeof(voltaic_error), "a message fits either record");

voltaic_status publish(voltaic_error *error, enum status status, const struct error *err)
{
    if (status && error) {
        error->status = (voltaic_status)status;
        snprintf(error->message, sizeof error->message, "%s", err->message);
    }
    return (voltaic_status)status;
}

voltaic_status refuse_null(voltaic_error *error, const char *function)
{
    struct error err;
    return publish(error, fail(&err, ERR_ARGUMENT, "%s: a pointer that it needs is NULL", function), &err);
}

/* ---- Structs that begin with their size ---- */

static size_t size_of(const void *sized)
{
    return *(const size_t *)sized;
}

/* Leaves the size of `to` as it is. */
static void copy_fields(void *to, const void *from)
{
    size_t size = size_of(to) < size_of(from) ? size_of(to) : size_of(from);
    memcpy((size_t *)to + 1, (const size_t *)from + 1, size - sizeof(size_t));
}

static void write_defaults(void *options, size_t size, const void *defaults)
{
    if (!options || size < sizeof(size_t))
        return;
    memset(options, 0, size);
    *(size_t *)options = size;
    copy_fields(options, defaults);
}

enum status read_options(void *options, const void *given, struct error *err)
{
    if (!given)
        return STATUS_OK;
    if (size_of(given) < sizeof(size_t) || size_of(given) > MAX_STRUCT_BYTES)
        return fail(err, ERR_ARGUMENT,
                    "the options have a size of %zu; fill them with their defaults function", size_of(given));
    for (size_t i = size_of(options); i < size_of(given); i++)
        if (((const char *)given)[i])
            return fail(err, ERR_UNSUPPORTED, "an option is set that voltaic %s does not know",
                        voltaic_version());
    copy_fields(options, given);
    return STATUS_OK;
}

enum status check_result(const void *theirs, struct error *err)
{
    if (size_of(theirs) <= sizeof(size_t) || size_of(theirs) > MAX_STRUCT_BYTES)
        return fail(err, ERR_ARGUMENT, "the result has a size of %zu; set that to its sizeof",
                    size_of(theirs));
    return STATUS_OK;
}

enum status write_result(void *theirs, const void *ours, struct error *err)
{
    if (check_result(theirs, err))
        return err->status;
    copy_fields(theirs, ours);
    return STATUS_OK;
}

void voltaic_load_defaults(voltaic_load_options *options, size_t size)
{
    write_defaults(options, size, &(voltaic_load_options){.size = sizeof *options, .n_offloaded_layers = -1});
}

void voltaic_context_defaults(voltaic_context_options *options, size_t size)
{
    write_defaults(options, size,
                   &(voltaic_context_options){.size = sizeof *options, .n_parallel = 1, .n_prefixes = -1});
}

void voltaic_chat_defaults(voltaic_chat_options *options, size_t size)
{
    write_defaults(options, size, &(voltaic_chat_options){.size = sizeof *options});
}

void voltaic_guide_defaults(voltaic_guide_options *options, size_t size)
{
    write_defaults(options, size, &(voltaic_guide_options){.size = sizeof *options, .reasoning_budget = -1});
}

void voltaic_doctor_defaults(voltaic_doctor_options *options, size_t size)
{
    write_defaults(options, size, &(voltaic_doctor_options){.size = sizeof *options});
}

void voltaic_request_defaults(voltaic_request_options *options, size_t size)
{
    static const voltaic_request_options defaults = {.size = sizeof defaults,
                                                     .max_tokens = -1,
                                                     .repeat_last_n = VOLTAIC_AS_MODEL,
                                                     .repeat_penalty = VOLTAIC_AS_MODEL,
                                                     .top_k = VOLTAIC_AS_MODEL,
                                                     .top_p = VOLTAIC_AS_MODEL,
                                                     .min_p = VOLTAIC_AS_MODEL,
                                                     .temperature = VOLTAIC_AS_MODEL};
    write_defaults(options, size, &defaults);
}

/* ---- Checks ---- */

static enum status check_count(const char *name, int64_t count, int32_t min, int32_t max, struct error *err)
{
    if (count >= min && count <= max)
        return STATUS_OK;
    return fail(err, ERR_ARGUMENT, "%s is %" PRId64 ", but must be from %d to %d", name, count, min, max);
}

static enum status check_real(const char *name, float real, float min, float max, struct error *err)
{
    if (real >= min && real <= max)
        return STATUS_OK;
    return fail(err, ERR_ARGUMENT, "%s is %g, but must be from %g to %g", name, real, min, max);
}

const char *cache_type_name(uint32_t type)
{
    return type == TYPE_F16 ? "f16" : type == TYPE_Q8_0 ? "q8_0" : type == TYPE_Q4_0 ? "q4_0" : NULL;
}

static enum status read_cache_type(enum tensor_type *type, const char *name, struct error *err)
{
    for (uint32_t id = 0; id <= TYPE_Q8_0; id++) {
        *type = id;
        if (cache_type_name(id) && strcasecmp(name ? name : "f16", cache_type_name(id)) == 0)
            return STATUS_OK;
    }
    return fail(err, ERR_ARGUMENT, "the KV cache's type is f16, q8_0 or q4_0, not \"%s\"", name);
}

enum status read_load_options(voltaic_load_options *options, const voltaic_load_options *given,
                              struct error *err)
{
    voltaic_load_defaults(options, sizeof *options);
    struct selection selection;
    if (read_options(options, given, err) || selection_parse(&selection, options->selectors, err) ||
        check_count("n_threads", options->n_threads, 0, MAX_THREADS, err) ||
        check_count("`n_offloaded_layers`", options->n_offloaded_layers, -1, INT32_MAX, err))
        return err->status;
    if (!options->assumed_cards)
        options->n_assumed_cards = 0;
    if (!options->split)
        options->n_split = 0;
    double total = 0;
    for (size_t i = 0; i < options->n_split; i++) {
        if (check_real("a share of the split", options->split[i], 0, 1e30F, err))
            return err->status;
        total += options->split[i];
    }
    if (options->n_split && total == 0)
        return fail(err, ERR_ARGUMENT, "every share of the split is 0");
    return STATUS_OK;
}

enum status read_context_options(struct context_settings *settings, const voltaic_context_options *given,
                                 struct error *err)
{
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    if (read_options(&options, given, err))
        return err->status;
    *settings = (struct context_settings){.n_context = options.n_context,
                                          .chunk_rows = options.chunk_rows,
                                          .min_context = (int32_t)options.min_context,
                                          .n_parallel = options.n_parallel,
                                          .preferred_context = options.preferred_context,
                                          .min_parallel = options.min_parallel,
                                          .max_prefixes = (int32_t)options.max_prefixes,
                                          .n_prefixes = (int32_t)options.n_prefixes,
                                          .expert_cache_bytes = options.expert_pool_bytes,
                                          .draft_depth = (int32_t)options.draft_depth,
                                          .time_operations = options.time_operations};
    if (check_count("`n_context`", options.n_context, 0, INT32_MAX, err) ||
        check_count("min_context", options.min_context, 0, INT32_MAX, err) ||
        check_count("`chunk_rows`", options.chunk_rows, 0, MAX_CHUNK_ROWS, err) ||
        check_count("`n_parallel`", options.n_parallel, 1, MAX_PARALLEL, err) ||
        check_count("`n_prefixes`", options.n_prefixes, -1, MAX_PREFIXES, err) ||
        check_count("preferred_context", options.preferred_context, 0, INT32_MAX / 2, err) ||
        check_count("min_parallel", options.min_parallel, 0, options.n_parallel, err) ||
        check_count("max_prefixes", options.max_prefixes, 0, MAX_PREFIXES, err) ||
        check_count("draft_depth", options.draft_depth, 0, INT32_MAX, err) ||
        drafters_parse(settings, options.drafters, err) ||
        read_cache_type(&settings->key_type, options.key_type, err) ||
        read_cache_type(&settings->value_type, options.value_type, err))
        return err->status;
    return selection_parse(&settings->selection, options.selectors, err);
}

enum status read_request_options(voltaic_request_options *options, const voltaic_request_options *given,
                                 const voltaic_model *model, struct error *err)
{
    const float huge = 1e30F;
    voltaic_request_defaults(options, sizeof *options);
    /* A malformed key should not stop a request that samples nothing. */
    if (read_options(options, given, err) ||
        resolve_sampling(options, options->max_tokens ? model : NULL, err) ||
        check_count("max_tokens", options->max_tokens, -1, INT32_MAX, err) ||
        check_count("repeat_last_n", options->repeat_last_n, -1, INT32_MAX, err) ||
        check_count("n_alternatives", options->n_alternatives, 0, VOLTAIC_MAX_ALTERNATIVES, err) ||
        check_count("pooling", options->pooling, VOLTAIC_POOL_AS_MODEL, VOLTAIC_POOL_RANK, err) ||
        check_count("keep", options->keep, VOLTAIC_KEEP_NOTHING, VOLTAIC_KEEP_TURNS, err) ||
        check_real("repeat_penalty", options->repeat_penalty, 1 / huge, huge, err) ||
        check_real("presence_penalty", options->presence_penalty, -huge, huge, err) ||
        check_real("frequency_penalty", options->frequency_penalty, -huge, huge, err) ||
        check_real("top_p", options->top_p, 0, 1, err) || check_real("min_p", options->min_p, 0, 1, err) ||
        check_real("temperature", options->temperature, -huge, huge, err))
        return err->status;
    if (options->pooling && options->max_tokens)
        return fail(err, ERR_ARGUMENT, "pooling needs max_tokens to be 0");
    if (options->guide && options->guide->model != model)
        return fail(err, ERR_ARGUMENT, "the guide was compiled for another model");
    if (options->n_stops && !options->stops)
        return fail(err, ERR_ARGUMENT, "n_stops is %zu, but stops is NULL", options->n_stops);
    return STATUS_OK;
}

voltaic_status voltaic_request_resolve(const voltaic_model *model, voltaic_request_options *options,
                                       voltaic_error *error)
{
    if (!options)
        return refuse_null(error, __func__);
    struct error err;
    voltaic_request_options resolved;
    voltaic_request_defaults(&resolved, sizeof resolved);
    if (read_options(&resolved, options, &err) || resolve_sampling(&resolved, model, &err))
        return publish(error, err.status, &err);
    copy_fields(options, &resolved);
    return VOLTAIC_OK;
}

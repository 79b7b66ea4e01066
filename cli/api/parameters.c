#include "cli/api/parameters.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024 };

/* clang-format off */
static const struct known_field common_fields[] = {
    {.name = "max_tokens"}, {.name = "n"}, {.name = "logprobs"}, {.name = "stop"}, {.name = "seed"},
    {.name = "ignore_eos"}, {.name = "stream"}, {.name = "stream_options"}, {.name = "save_state"},
    {.name = "temperature"}, {.name = "top_k"}, {.name = "top_p"}, {.name = "min_p"},
    {.name = "presence_penalty"}, {.name = "frequency_penalty"}, {.name = "repeat_penalty"},
    {.name = "repetition_penalty"}, {.name = "repeat_last_n"},
    {.name = "response_format"}, {.name = "json_schema"}, {.name = "regex"}, {.name = "grammar"},
    {.name = "logit_bias"}, {.name = "thinking_budget_tokens"},
    {.name = "n_predict"}, {.name = "n_cmpl"}, {.name = "samplers"},
    /* These change no result. */
    {.name = "model"}, {.name = "user"}, {.name = "metadata"}, {.name = "cache_prompt"}, {.name = "cache_salt"},
    {.name = "safety_identifier"}, {.name = "prompt_cache_key"}, {.name = "prompt_cache_retention"},
    {.name = "id_slot"}, {.name = "n_keep"}, {.name = "timings_per_token"}, {.name = "return_progress"},
    /* What we lack of llama.cpp's samplers, each with the settings that mean nothing while it is off, */
    {"typical_p", "1"}, {"top_n_sigma", "-1|0"}, {"tfs_z", "1"}, {"top_a", "0"}, {"min_keep", "0|1"},
    {"mirostat", "0"}, {.name = "mirostat_tau"}, {.name = "mirostat_eta"},
    {"dry_multiplier", "0"}, {.name = "dry_base"}, {.name = "dry_allowed_length"},
    {.name = "dry_penalty_last_n"}, {.name = "dry_sequence_breakers"},
    {"xtc_probability", "0"}, {.name = "xtc_threshold"},
    {"dynatemp_range", "0"}, {.name = "dynatemp_exponent"},
    {"adaptive_target", "-1|-0.01"}, {.name = "adaptive_decay"},
    /* of its other fields, */
    {"n_probs", "0"}, {"post_sampling_probs", "false"}, {"grammar_lazy", "false"}, {"lora", "[]"},
    {"n_indent", "0"}, {"t_max_predict_ms", "0|-1"}, {"response_fields", "[]"}, {"image_data", "[]"},
    {"reasoning_format", "\"auto\"|\"deepseek\""},
    /* and of vLLM's. */
    {"min_tokens", "0"}, {"use_beam_search", "false"}, {"length_penalty", "1"}, {"stop_token_ids", "[]"},
    {"include_stop_str_in_output", "false"}, {"skip_special_tokens", "true"}, {"bad_words", "[]"},
    {"allowed_token_ids", "null"}, {"truncate_prompt_tokens", "null"}, {"prompt_logprobs", "null"},
    {"structured_outputs", "null"}, {"guided_json", "null"}, {"guided_regex", "null"},
    {"guided_choice", "null"}, {"guided_grammar", "null"},
    {0},
};
/* clang-format on */

static voltaic_status read_seed(uint64_t *seed, const json_t *body, struct api_error *error)
{
    const json_t *value = field_of(body, "seed");
    int64_t number = -1; /* llama.cpp's clients send that for none */
    if (value && !is_whole_number(value, &number))
        return api_refuse(error, "invalid_value", "seed", "seed must be a whole number");
    if (number != -1)
        *seed = (uint64_t)number;
    return VOLTAIC_OK;
}

static voltaic_status read_sampling(voltaic_request_options *options, const json_t *body,
                                    struct api_error *error)
{
    bool ignores_eos = options->ignore_eos;
    if (read_integer_field(&options->max_tokens, body, "max_tokens", -1, INT32_MAX, error) ||
        read_integer_field(&options->max_tokens, body, "n_predict", -1, INT32_MAX, error) ||
        read_real_field(&options->temperature, body, "temperature", 0, 1000, error) ||
        read_integer_field(&options->top_k, body, "top_k", -1, INT32_MAX, error) ||
        read_real_field(&options->top_p, body, "top_p", 0, 1, error) ||
        read_real_field(&options->min_p, body, "min_p", 0, 1, error) ||
        read_real_field(&options->presence_penalty, body, "presence_penalty", -1000, 1000, error) ||
        read_real_field(&options->frequency_penalty, body, "frequency_penalty", -1000, 1000, error) ||
        read_real_field(&options->repeat_penalty, body, "repetition_penalty", 0.001, 1000, error) ||
        read_real_field(&options->repeat_penalty, body, "repeat_penalty", 0.001, 1000, error) ||
        read_integer_field(&options->repeat_last_n, body, "repeat_last_n", -1, INT32_MAX, error) ||
        read_boolean_field(&ignores_eos, body, "ignore_eos", error) || read_seed(&options->seed, body, error))
        return error->status;
    options->ignore_eos = ignores_eos;
    /* These two fields are OpenAI's, and repeat_last_n shows a client that means llama.cpp's. */
    options->penalizes_reply =
        !field_of(body, "repeat_last_n") && (json_number_value(field_of(body, "presence_penalty")) != 0 ||
                                             json_number_value(field_of(body, "frequency_penalty")) != 0);
    return VOLTAIC_OK;
}

/* llama.cpp's list of samplers gives their order, and turns off those that it leaves out. Our order is fixed.
 */
static voltaic_status read_samplers(voltaic_request_options *options, const json_t *body,
                                    struct api_error *error)
{
    enum { PENALTIES, TOP_K, TOP_P, MIN_P, TEMPERATURE, N_SAMPLERS };
    static const char *const names[] = {"penalties", "top_k", "top_p", "min_p", "temperature"};
    const json_t *list = field_of(body, "samplers");
    if (!list)
        return VOLTAIC_OK;
    bool has[N_SAMPLERS] = {0}, is_in_order = json_is_array(list);
    for (size_t i = 0, next = 0; i < json_array_size(list); i++)
        for (size_t sampler = 0; sampler < N_SAMPLERS; sampler++)
            if (is_word(json_array_get(list, i), names[sampler])) {
                is_in_order &= sampler >= next;
                has[sampler] = true;
                next = sampler + 1;
            }
    if (!is_in_order)
        return api_refuse(
            error, "unsupported_parameter", "samplers",
            "samplers must be an array in the order penalties, top_k, top_p, min_p, temperature");
    if (!has[PENALTIES])
        options->repeat_last_n = options->penalizes_reply = 0;
    options->top_k = has[TOP_K] ? options->top_k : 0;
    options->top_p = has[TOP_P] ? options->top_p : 1;
    options->min_p = has[MIN_P] ? options->min_p : 0;
    options->temperature = has[TEMPERATURE] ? options->temperature : 1;
    return VOLTAIC_OK;
}

voltaic_status read_stops(struct job *job, const char *name, struct api_error *error)
{
    const json_t *field = field_of(job->body, name);
    if (!field)
        return VOLTAIC_OK;
    size_t n_given = json_is_array(field) ? json_array_size(field) : 1;
    if (n_given > MAX_STOPS)
        return api_refuse(error, "limit_exceeded", name, "%s holds more than %d strings", name, MAX_STOPS);
    free(job->stops);
    job->stops = calloc(n_given + 1, sizeof *job->stops);
    if (!job->stops || !job_keep(job, field))
        return api_out_of_memory(error);
    job->options.stops = job->stops;
    job->options.n_stops = 0;
    for (size_t i = 0; i < n_given; i++) {
        const char *stop = c_string_of(json_is_array(field) ? json_array_get(field, i) : field);
        if (!stop)
            return api_refuse(error, "invalid_value", name,
                              "%s must be a string or an array of strings, with no NUL", name);
        if (strlen(stop) > MAX_STOP_BYTES)
            return api_refuse(error, "limit_exceeded", name, "a stop string is longer than %d bytes",
                              MAX_STOP_BYTES);
        if (*stop)
            job->stops[job->options.n_stops++] = stop;
    }
    return VOLTAIC_OK;
}

static voltaic_status read_stream(struct job *job, struct api_error *error)
{
    static const struct known_field known_options[] = {
        {.name = "include_usage"}, {.name = "include_obfuscation"}, {"continuous_usage_stats", "false"}, {0}};
    json_t *options = field_of(job->body, "stream_options");
    if (read_boolean_field(&job->streams, job->body, "stream", error))
        return error->status;
    if (job->streams && !job->service->on_chunk)
        return api_refuse(error, "unsupported_parameter", "stream",
                          "stream is not supported here; leave it out, or make it false");
    if (options && !json_is_object(options))
        return api_refuse(error, "invalid_value", "stream_options", "stream_options must be an object");
    if (check_fields(job->service, options, known_options, NULL, error))
        return error->status;
    return read_boolean_field(&job->streams_usage, options, "include_usage", error);
}

static voltaic_status read_state_path(struct job *job, struct api_error *error)
{
    if (read_string_field(&job->state_path, job->body, "save_state", error))
        return error->status;
    if (!job->state_path)
        return VOLTAIC_OK;
    if (!job->service->place_state)
        return api_refuse(error, "unsupported_parameter", "save_state", "save_state is not allowed here");
    if (!job_keep(job, field_of(job->body, "save_state")))
        return api_out_of_memory(error);
    char place[PATH_MAX];
    return job->service->place_state(job->service->user, job->state_path, place, error);
}

voltaic_status read_parameters(struct job *job, const struct known_field *own_fields, struct api_error *error)
{
    if (job->service->facts->is_reranker)
        return api_refuse(error, "invalid_value", "model",
                          "the model is a reranker, and cannot generate; use /v1/rerank");
    if (check_fields(job->service, job->body, own_fields, common_fields, error) ||
        read_sampling(&job->options, job->body, error) || read_samplers(&job->options, job->body, error) ||
        read_stops(job, "stop", error) ||
        read_integer_field(&job->n_samples, job->body, "n_cmpl", 1, MAX_SAMPLES, error) ||
        read_integer_field(&job->n_samples, job->body, "n", 1, MAX_SAMPLES, error) ||
        read_constraints(job, error) || read_stream(job, error) || read_state_path(job, error))
        return error->status;
    return VOLTAIC_OK;
}

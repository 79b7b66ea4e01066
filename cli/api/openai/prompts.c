/* The four forms of a prompt: text, token ids, and an array of either. */
#include "cli/api/openai/openai.h"

#include <stdlib.h>

static voltaic_status refuse_form(const char *name, struct api_error *error)
{
    return api_refuse(error, "invalid_value", name,
                      "%s must be a string, an array of token ids, or an array of either, and not empty",
                      name);
}

static voltaic_status read_ids(struct job_prompt *prompt, const json_t *ids, int32_t n_vocab,
                               const char *name, struct api_error *error)
{
    prompt->n_tokens = json_array_size(ids);
    if (!prompt->n_tokens)
        return refuse_form(name, error);
    prompt->tokens = calloc(prompt->n_tokens, sizeof *prompt->tokens);
    if (!prompt->tokens)
        return api_out_of_memory(error);
    for (size_t i = 0; i < prompt->n_tokens; i++) {
        int64_t id;
        if (!is_whole_number(json_array_get(ids, i), &id) || id < 0 || id >= n_vocab)
            return api_refuse(error, "invalid_value", name,
                              "token %zu of %s is not one of the model's ids, which are 0 to %d", i, name,
                              n_vocab - 1);
        prompt->tokens[i] = (voltaic_token)id;
    }
    return VOLTAIC_OK;
}

static voltaic_status read_text(struct job_prompt *prompt, const json_t *text, struct job *job,
                                uint32_t flags, const char *name, struct api_error *error)
{
    if (job_check_length(job, json_string_length(text), name, error))
        return error->status;
    if (job->echoes && !job_keep(job, text))
        return api_out_of_memory(error);
    prompt->text = text;
    voltaic_error cause;
    if (voltaic_tokenize(job->service->model, json_string_value(text), json_string_length(text), flags,
                         &prompt->tokens, &prompt->n_tokens, &cause))
        return api_library_error(error, name, &cause);
    if (!prompt->n_tokens)
        return api_refuse(error, "invalid_value", name,
                          "%s is empty, and this model adds no BOS token to start from", name);
    return VOLTAIC_OK;
}

voltaic_status read_prompts(struct job *job, const char *name, uint32_t flags, struct api_error *error)
{
    const json_t *field = field_of(job->body, name), *first = json_array_get(field, 0);
    if (!field)
        return api_refuse(error, "missing_parameter", name, "%s is missing", name);
    bool is_list = json_is_string(first) || json_is_array(first);
    size_t n_prompts = is_list ? json_array_size(field) : 1, n_samples = (size_t)job->n_samples;
    if (job_make_prompts(job, n_prompts, name, error))
        return error->status;

    const struct service *service = job->service;
    /* A response lists every alternative of every score, and is held whole. */
    size_t n_alternatives = job->options.score_prompt ? (size_t)job->options.n_alternatives : 0;
    size_t n_copies = n_samples * (n_alternatives ? n_alternatives : 1);
    for (size_t i = 0, n_tokens = 0; i < n_prompts; i++) {
        const json_t *given = is_list ? json_array_get(field, i) : field;
        struct job_prompt *prompt = &job->prompts[i];
        if (json_is_string(given) ? read_text(prompt, given, job, flags, name, error)
                                  : read_ids(prompt, given, service->facts->n_vocab, name, error))
            return error->status;
        n_tokens += prompt->n_tokens * n_copies;
        if (n_tokens > MAX_JOB_TOKENS)
            return api_refuse(error, "limit_exceeded", name,
                              "the tokens of %s, times n%s, pass the limit of %d in one request", name,
                              n_copies > n_samples ? " and logprobs" : "", MAX_JOB_TOKENS);
    }
    return VOLTAIC_OK;
}

/* A job's life: parsed, submitted, fed with events, answered. */
#include "cli/api/job.h"
#include "cli/api/fields.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* SplitMix64's finaliser, over a sum. */
uint64_t derive_seed(uint64_t seed, uint64_t salt)
{
    uint64_t bits = seed + (salt + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

uint64_t narrow_scope(uint64_t scope, const char *bytes, size_t n_bytes)
{
    for (size_t i = 0; i < n_bytes; i++)
        scope = derive_seed(scope, (unsigned char)bytes[i]);
    return derive_seed(scope, UCHAR_MAX + 1); /* which sets "ab", "c" apart from "a", "bc" */
}

/* ---- Parsing ---- */

void job_pool(struct job *job, int32_t pooling)
{
    voltaic_request_defaults(&job->options, sizeof job->options);
    job->options.skips_cache = job->service->defaults.skips_cache;
    job->options.max_tokens = 0;
    job->options.pooling = pooling;
}

voltaic_status job_make_prompts(struct job *job, size_t n_prompts, const char *field, struct api_error *error)
{
    size_t n_choices = n_prompts * (size_t)job->n_samples;
    if (n_choices > MAX_CHOICES)
        return api_refuse(error, "limit_exceeded", field, "a request for %zu results passes the limit of %d",
                          n_choices, MAX_CHOICES);
    job->prompts = calloc(n_prompts, sizeof *job->prompts);
    if (!job->prompts)
        return api_out_of_memory(error);
    job->n_prompts = n_prompts;
    return VOLTAIC_OK;
}

bool job_keep(struct job *job, const json_t *value)
{
    if (!job->kept)
        job->kept = json_array();
    return !json_array_append(job->kept, (json_t *)value);
}

void job_narrow_scope(struct job *job, const json_t *value)
{
    uint64_t *scope = &job->options.cache_scope;
    if (json_is_number(value))
        *scope = derive_seed(*scope, (uint64_t)json_integer_value(value));
    *scope = narrow_scope(*scope, json_string_value(value), json_string_length(value));
}

static voltaic_status read_scope(struct job *job, struct api_error *error)
{
    const json_t *salt = field_of(job->body, "cache_salt");
    bool uses_cache = !job->options.skips_cache;
    if (salt && !json_is_string(salt))
        return api_refuse(error, "invalid_value", "cache_salt", "cache_salt must be a string");
    job_narrow_scope(job, salt);
    if (job->service->has_users) {
        job_narrow_scope(job, field_of(job->body, "user"));
        job_narrow_scope(job, field_of(job->body, "safety_identifier")); /* OpenAI's later name for it */
    }
    if (read_boolean_field(&uses_cache, job->body, "cache_prompt", error))
        return error->status;
    job->options.skips_cache = !uses_cache;
    return VOLTAIC_OK;
}

voltaic_status job_check_length(const struct job *job, size_t n_bytes, const char *field,
                                struct api_error *error)
{
    if (!job->service->max_prompt_bytes || n_bytes <= job->service->max_prompt_bytes)
        return VOLTAIC_OK;
    return api_refuse(error, "context_length_exceeded", field,
                      "prompt is too long: a text of %zu bytes exceeds the available context size", n_bytes);
}

voltaic_status job_constrain(struct job *job, const char *field, const json_t *schema, const char *regex,
                             const char *grammar, struct api_error *error)
{
    struct job_guide *guide = &job->guide;
    if (guide->field)
        return api_refuse(error, "invalid_value", field, "give %s or %s, not both", guide->field, field);
    guide->field = field;
    guide->is_own = true;
    const char *source = regex ? regex : grammar;
    if (schema || source)
        guide->answer_text = source ? strdup(source) : json_dumps(schema, JSON_COMPACT | JSON_ENCODE_ANY);
    guide->options.json_schema = schema ? guide->answer_text : NULL;
    guide->options.regex = regex ? guide->answer_text : NULL;
    guide->options.grammar = grammar ? guide->answer_text : NULL;
    return (schema || source) && !guide->answer_text ? api_out_of_memory(error) : VOLTAIC_OK;
}

void job_compile(struct job *job)
{
    struct job_guide *guide = &job->guide;
    voltaic_error cause;
    if (!voltaic_guide_compile(&guide->compiled, job->service->model, &guide->options, &cause)) {
        job->options.guide = guide->compiled;
        return;
    }
    bool blames_tools =
        guide->tools_text && (!guide->field || !strncmp(cause.message, "tool", strlen("tool")));
    api_library_error(&job->failure, blames_tools ? "tools" : guide->field, &cause);
    if (cause.status == VOLTAIC_ERROR_UNSUPPORTED)
        job->failure.code = "unsupported_parameter";
    if (cause.status == VOLTAIC_ERROR_LIMIT)
        job->failure.code = "limit_exceeded";
}

static voltaic_status prepare_guide(struct job *job, struct api_error *error)
{
    struct job_guide *guide = &job->guide;
    const char **tool = &guide->options.required_tool;
    if (*tool && !(*tool = guide->tool_name = strdup(*tool)))
        return api_out_of_memory(error);
    if (guide->continues_answer && constrains_answer(&guide->options))
        return api_refuse(error, "invalid_value", "messages",
                          "a constraint holds for a whole answer, so the reply cannot continue the "
                          "assistant's last message");
    guide->is_pending = guide->is_own && (guide->constrains_calls || constrains_answer(&guide->options));
    if (guide->is_own && !guide->is_pending)
        job_compile(job);
    if (job->failure.status)
        *error = job->failure;
    return job->failure.status;
}

static voltaic_status make_choices(struct job *job, struct api_error *error)
{
    size_t n_choices = job->n_prompts * (size_t)job->n_samples;
    job->choices = calloc(n_choices + 1, sizeof *job->choices);
    if (!job->choices)
        return api_out_of_memory(error);
    job->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++)
        job->choices[i] = (struct choice){.job = job, .prompt = &job->prompts[i / job->n_samples]};
    return VOLTAIC_OK;
}

voltaic_status job_open(struct job **job, struct service *service, const struct endpoint *endpoint,
                        json_t *body, uint64_t identity, struct api_error *error)
{
    *job = NULL;
    struct job *made = malloc(sizeof *made);
    if (!made)
        return api_out_of_memory(error);
    *made = (struct job){.service = service,
                         .endpoint = endpoint,
                         .body = body,
                         .identity = identity,
                         .created = time(NULL),
                         .n_samples = 1,
                         .options = service->defaults,
                         .guide.options = service->guide_defaults};
    made->options.guide = service->text_guide;
    if (!service->has_fixed_seed)
        made->options.seed = derive_seed(service->defaults.seed, identity);
    if (made->endpoint->parse(made, error) || read_scope(made, error) || prepare_guide(made, error) ||
        make_choices(made, error)) {
        job_close(made);
        return error->status;
    }
    made->body = NULL;
    *job = made;
    return VOLTAIC_OK;
}

void backlog_add(struct backlog *backlog, const struct job *job)
{
    backlog->n_requests += job->n_choices;
    for (size_t i = 0; i < job->n_choices; i++)
        backlog->n_prompt_tokens += job->choices[i].prompt->n_tokens;
}

void backlog_remove(struct backlog *backlog, const struct job *job)
{
    backlog->n_requests -= job->n_choices;
    for (size_t i = 0; i < job->n_choices; i++)
        backlog->n_prompt_tokens -= job->choices[i].prompt->n_tokens;
}

/* ---- Running ---- */

static int compare_requests(const void *a, const void *b)
{
    const struct choice *first = a, *second = b;
    return (first->request > second->request) - (first->request < second->request);
}

/* Events that still come for the choice are passed over. */
static void forget(struct choice *choice)
{
    tdelete(choice, &choice->job->service->unfinished, compare_requests);
    choice->request = 0;
    choice->job->n_unfinished--;
}

static void abandon(struct job *job)
{
    for (struct choice *choice = job->choices; job->n_unfinished; choice++)
        if (choice->request) {
            voltaic_cancel(job->service->context, choice->request);
            forget(choice);
        }
}

void job_abort(struct job *job, const voltaic_error *cause)
{
    api_library_error(&job->failure, NULL, cause);
    abandon(job);
}

static voltaic_status submit_choice(struct job *job, size_t index)
{
    struct choice *choice = &job->choices[index];
    voltaic_request_options options = job->options;
    if (index) /* the first keeps the seed itself, and so equals `voltaic run -s` */
        options.seed = derive_seed(options.seed, index);
    if (job->state_path && !index)
        options.keep = job->endpoint->keep;

    voltaic_error cause;
    if (voltaic_submit(job->service->context, choice->prompt->tokens, choice->prompt->n_tokens, &options,
                       &choice->request, &cause))
        return api_library_error(&job->failure, NULL, &cause);
    job->n_unfinished++;
    if (!tsearch(choice, &job->service->unfinished, compare_requests))
        return api_out_of_memory(&job->failure);
    return VOLTAIC_OK;
}

static bool is_acceptable(const struct job *job, const struct job_prompt *prompt, int32_t n_context)
{
    for (size_t i = 0; i < prompt->n_tokens; i++)
        if (prompt->tokens[i] >= job->service->facts->n_vocab)
            return false;
    return prompt->n_tokens && prompt->n_tokens + (job->options.max_tokens != 0) <= (size_t)n_context;
}

/* The context starts requests in order, so a job that overfills it would keep all later ones waiting. A job
 * with a bad prompt is submitted whole, so that the library refuses it before anything is streamed. */
static size_t count_choices_at_once(const struct job *job)
{
    voltaic_context_info info = {.size = sizeof info};
    if (!job->service->takes_turns || voltaic_context_describe(job->service->context, &info, NULL) ||
        job->n_choices <= (size_t)info.n_parallel)
        return job->n_choices;
    for (size_t i = 0; i < job->n_prompts; i++)
        if (!is_acceptable(job, &job->prompts[i], info.n_context))
            return job->n_choices;
    return info.n_parallel > 1 ? (size_t)info.n_parallel - 1 : 1;
}

/* Submits the choices whose turn has come, or abandons a job that has failed. */
static void advance(struct job *job)
{
    while (!job->failure.status && job->n_submitted < job->n_choices && job->n_unfinished < job->n_at_once)
        submit_choice(job, job->n_submitted++);
    if (job->failure.status)
        abandon(job);
}

bool job_submit(struct job *job, void *owner)
{
    job->owner = owner;
    job->submitted_at = job->last_event_at = clock_seconds();
    job->n_at_once = count_choices_at_once(job);
    advance(job);
    return job->n_unfinished;
}

static void save_state(struct job *job, voltaic_request kept)
{
    const struct service *service = job->service;
    char place[PATH_MAX];
    voltaic_error cause;
    /* The path is checked again, since files and links may have come since the body was parsed. */
    if (service->place_state(service->user, job->state_path, place, &job->failure) ||
        !voltaic_state_save(service->context, kept, place, &cause))
        return;
    job->failure.is_disk_full =
        cause.status == VOLTAIC_ERROR_IO && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG);
    api_library_error(&job->failure, "save_state", &cause);
}

static void note_logprobs(struct choice *choice, const voltaic_event *event)
{
    voltaic_alternative own = {event->token, event->logprob}, none = {.token = -1};
    buffer_append(&choice->logprobs, &own, sizeof own);
    for (size_t i = 0; i < (size_t)choice->job->options.n_alternatives; i++)
        buffer_append(&choice->logprobs, i < event->n_alternatives ? &event->alternatives[i] : &none,
                      sizeof none);
}

static void note_failure(struct job *job, const voltaic_event *event)
{
    api_library_error(&job->failure, NULL, event->failure);
    if (event->failure->status == VOLTAIC_ERROR_LIMIT &&
        event->n_generated) /* the grammar's, not the context's */
        job->failure.code = "limit_exceeded";
}

static void note_end(struct choice *choice, const voltaic_event *event)
{
    struct job *job = choice->job;
    choice->finish = event->finish;
    choice->stop = event->stop_number ? job->options.stops[event->stop_number - 1] : NULL;
    if (event->embedding)
        buffer_append(&choice->embedding, event->embedding, event->n_embedding * sizeof *event->embedding);
    if (event->finish == VOLTAIC_FINISH_FAILURE)
        note_failure(job, event);
    else if (choice->text.is_incomplete || choice->reply.is_incomplete || choice->logprobs.is_incomplete ||
             choice->embedding.is_incomplete)
        api_out_of_memory(&job->failure);
    forget(choice);
}

static void send_chunk(struct choice *choice)
{
    struct job *job = choice->job;
    json_t *chunk = job->endpoint->next_chunk(choice);
    if (json_is_null(chunk))
        return;
    bool is_last = !job->n_unfinished && job->n_submitted == job->n_choices && !job->streams_usage;
    if (is_last && job->service->has_timings && json_is_object(chunk))
        chunk = with_timings(chunk, job);
    if (!chunk || choice->logprobs.is_incomplete || !job->service->on_chunk(job->owner, chunk))
        api_out_of_memory(&job->failure);
    json_decref(chunk);
    choice->text.length = choice->logprobs.length = 0;
    reply_mark_sent(&choice->reply);
    choice->has_sent = true;
}

void *job_collect(struct service *service, const voltaic_event *event)
{
    struct choice **found =
        tfind(&(struct choice){.request = event->request}, &service->unfinished, compare_requests);
    if (event->kind == VOLTAIC_EVENT_KEPT) {
        if (found)
            save_state((*found)->job, event->request);
        /* The next prompt may need the place. */
        voltaic_state_release(service->context, event->request, NULL);
    }
    if (!found)
        return NULL;

    struct choice *choice = *found;
    struct job *job = choice->job;
    job->last_event_at = clock_seconds();
    if (event->kind == VOLTAIC_EVENT_TOKEN && !job->first_token_at)
        job->first_token_at = job->last_event_at;
    choice->has_new_line |= memchr(event->text, '\n', event->n_text_bytes) != NULL;
    choice->n_cached = event->n_cached;
    choice->n_generated = event->n_generated;
    choice->n_rounds = event->n_rounds;
    choice->n_accepted_drafts = event->n_accepted_drafts;
    if (job->guide.options.is_chat)
        reply_add(&choice->reply, event);
    else
        buffer_append(&choice->text, event->text, event->n_text_bytes);
    if (job->lists_logprobs && (event->kind == VOLTAIC_EVENT_SCORE || event->kind == VOLTAIC_EVENT_TOKEN))
        note_logprobs(choice, event);
    if (event->kind == VOLTAIC_EVENT_DONE)
        note_end(choice, event);
    if (job->streams && !job->failure.status &&
        (event->kind == VOLTAIC_EVENT_TOKEN || event->kind == VOLTAIC_EVENT_DONE))
        send_chunk(choice);
    advance(job);
    return job->n_unfinished ? NULL : job->owner;
}

void job_close(struct job *job)
{
    if (!job)
        return;
    abandon(job);
    for (size_t i = 0; i < job->n_choices; i++) {
        free(job->choices[i].text.bytes);
        free(job->choices[i].logprobs.bytes);
        free(job->choices[i].embedding.bytes);
        reply_free(&job->choices[i].reply);
    }
    free(job->choices);
    for (size_t i = 0; i < job->n_prompts; i++)
        if (job->prompts[i].text)
            voltaic_free(job->prompts[i].tokens);
        else
            free(job->prompts[i].tokens);
    free(job->prompts);
    free(job->stops);
    free(job->biases.bytes);
    free(job->guide.answer_text);
    free(job->guide.tool_name);
    free(job->guide.tools_text);
    voltaic_guide_close(job->guide.compiled);
    json_decref(job->notes);
    json_decref(job->kept);
    free(job);
}

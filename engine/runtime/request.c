/* Turns requests into sequences for the scheduler, and cancels and releases them. */
#include "engine/runtime/context.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void request_free(struct request *request)
{
    if (!request)
        return;
    text_stream_close(request->text);
    splitter_close(request->splitter);
    constrainer_close(request->constrainer);
    voltaic_guide_close(request->guide);
    free(request->biases);
    free(request->sequence.tokens);
    free(request->sequence.sums);
    free(request->sequence.lookup.table);
    free(request->kept);
    free(request);
}

void requests_close(voltaic_context *context)
{
    for (struct request *request = TAILQ_FIRST(&context->unfinished), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        request_free(request);
    }
    for (struct kept *kept = LIST_FIRST(&context->kept), *next; kept; kept = next) {
        next = LIST_NEXT(kept, link);
        free(kept);
    }
    request_free(context->last_finished);
}

/* ---- Submitting ---- */

static enum status check_prompt(const voltaic_context *context, const voltaic_token *prompt, size_t n_prompt,
                                bool generates, struct error *err)
{
    int32_t n_context = context->settings.n_context, n_vocab = context->model->config.n_vocab;
    if (!n_prompt)
        return fail(err, ERR_ARGUMENT, "the prompt has no tokens");
    if (n_prompt > (size_t)n_context - generates)
        return fail(err, ERR_LIMIT, /* agents know both phrases, and compact their history */
                    "prompt is too long: %zu tokens > %d maximum, so the request exceeds the available "
                    "context size of %d",
                    n_prompt, n_context - generates, n_context);
    for (size_t i = 0; i < n_prompt; i++)
        if (prompt[i] < 0 || prompt[i] >= n_vocab)
            return fail(err, ERR_ARGUMENT, "token %zu of the prompt is %d, but the model's ids are 0 to %d",
                        i, prompt[i], n_vocab - 1);
    return STATUS_OK;
}

static struct sampling sampling_of(const voltaic_request_options *options, int32_t n_prompt,
                                   int32_t n_context, int32_t n_vocab)
{
    bool counts = options->presence_penalty != 0 || options->frequency_penalty != 0;
    bool has_window = options->repeat_penalty != 1 || (counts && !options->penalizes_reply);
    int32_t window = options->repeat_last_n < 0 ? n_context : options->repeat_last_n;
    return (struct sampling){.seed = options->seed,
                             .temperature = options->temperature,
                             .top_p = options->top_p,
                             .min_p = options->min_p,
                             .repeat_penalty = options->repeat_penalty,
                             .presence_penalty = options->presence_penalty,
                             .frequency_penalty = options->frequency_penalty,
                             .top_k = options->top_k,
                             .penalty_window = has_window ? window : 0,
                             .reply_start = counts && options->penalizes_reply ? n_prompt : 0,
                             .ban_stop_tokens = options->ignore_eos != 0,
                             .n_top_logprobs = min(options->n_alternatives, n_vocab)};
}

/* A turn ends with a token that would end generation, or with one that ends only a message. */
static void find_turns(struct sequence *sequence, const voltaic_model *model)
{
    int n_turns = 0;
    int32_t message_end = model->tokenizer ? tokenizer_facts(model->tokenizer)->message_end : -1;
    for (int32_t end = sequence->n_prompt; end > 0 && n_turns < MAX_TURNS; end--)
        if (ends_generation(model, sequence->tokens[end - 1]) || sequence->tokens[end - 1] == message_end)
            sequence->turns[n_turns++] = end;
}

/* A reranker's file lacks the output matrix, so its logits would be wrong. */
static enum status check_purpose(const voltaic_model *model, const voltaic_request_options *options,
                                 bool wants_logits, struct error *err)
{
    if (options->pooling == VOLTAIC_POOL_RANK && need_reranker(model, err))
        return err->status;
    if (model->rank_head && (options->max_tokens || options->score_prompt || wants_logits ||
                             options->pooling == VOLTAIC_POOL_AS_MODEL))
        return fail(err, ERR_UNSUPPORTED,
                    "the model is a reranker, which ranks documents; it cannot generate or score text, and "
                    "has no embeddings of its own");
    return STATUS_OK;
}

static enum status plan_pooling(struct request *request, const struct config *config, int32_t pooling,
                                struct error *err)
{
    struct sequence *sequence = &request->sequence;
    request->ranks = pooling == VOLTAIC_POOL_RANK;
    if (request->ranks)
        pooling = VOLTAIC_POOL_LAST;
    if (pooling == VOLTAIC_POOL_AS_MODEL) /* our numbers are GGUF's */
        pooling = config->pooling ? config->pooling : VOLTAIC_POOL_LAST;
    if (pooling > VOLTAIC_POOL_LAST)
        return fail(err, ERR_UNSUPPORTED,
                    "the model's pooling_type is %d, and only mean (1), first (2) and last (3) are supported",
                    pooling);
    sequence->first_summed = pooling == VOLTAIC_POOL_LAST ? sequence->n_prompt - 1 : 0;
    sequence->end_of_summed = pooling == VOLTAIC_POOL_FIRST ? 1 : sequence->n_prompt;
    sequence->sums = calloc(config->n_embedding, sizeof(float));
    return sequence->sums ? STATUS_OK : fail(err, ERR_MEMORY, "out of memory for an embedding");
}

static enum status follow_guide(struct request *request, const voltaic_model *model,
                                const voltaic_request_options *options, struct error *err)
{
    const struct sequence *sequence = &request->sequence;
    const voltaic_guide *guide = request->guide = options->guide ? guide_retain(options->guide) : NULL;
    enum reply_phase phase =
        guide ? phase_after_prompt(&guide->syntax, sequence->tokens, sequence->n_prompt) : AFTER_REASONING;
    if (constrain(request, model, phase, options, err) ||
        (guide && guide->is_chat && splitter_open(&request->splitter, &guide->syntax, phase, options, err)))
        return err->status;
    return text_stream_open(&request->text, options->stops, request->splitter ? 0 : options->n_stops, err);
}

static enum status equip(struct request *request, const voltaic_context *context,
                         const voltaic_request_options *options, struct error *err)
{
    const voltaic_model *model = context->model;
    if (context->capacity.is_recurrent || context->capacity.window)
        find_turns(&request->sequence, model);
    if (options->keep) {
        struct sequence *sequence = &request->sequence;
        sequence->n_kept = max(1, sequence->n_prompt - context->capacity.is_recurrent);
        if (options->keep == VOLTAIC_KEEP_TURNS && sequence->turns[0])
            sequence->n_kept = min(sequence->n_kept, sequence->turns[0]);
        request->kept = calloc(1, sizeof *request->kept);
        if (!request->kept)
            return fail(err, ERR_MEMORY, "out of memory for a request");
    }
    if (options->pooling && plan_pooling(request, &model->config, options->pooling, err))
        return err->status;
    return follow_guide(request, model, options, err);
}

enum status check_device(const voltaic_context *context, struct error *err)
{
    if (context->failure.status)
        *err = context->failure;
    return context->failure.status;
}

enum status check_outside_callback(const voltaic_context *context, struct error *err)
{
    if (context->is_in_callback)
        return fail(err, ERR_ARGUMENT, "a callback cannot submit, poll or run requests on its own context");
    return STATUS_OK;
}

enum status request_submit(voltaic_context *context, voltaic_request *id, const voltaic_token *prompt,
                           size_t n_prompt, const voltaic_request_options *given,
                           const struct logit_rows *logits, struct error *err)
{
    voltaic_request_options options;
    if (check_outside_callback(context, err) || check_device(context, err) ||
        read_request_options(&options, given, context->model, err) ||
        check_prompt(context, prompt, n_prompt, options.max_tokens != 0, err) ||
        check_purpose(context->model, &options, logits != NULL, err))
        return err->status;
    if (options.n_stops && !context->model->tokenizer)
        return fail(err, ERR_UNSUPPORTED, "stop strings need a tokenizer, and the model has none");
    struct request *request = calloc(1, sizeof *request);
    int32_t *tokens = request ? malloc(n_prompt * sizeof *tokens) : NULL;
    if (!tokens) {
        free(request);
        return fail(err, ERR_MEMORY, "out of memory for a request of %zu tokens", n_prompt);
    }

    int32_t n_context = context->settings.n_context, room = n_context - (int32_t)n_prompt;
    size_t first_output = n_prompt - (logits ? logits->n_rows : 1);
    request->sequence = (struct sequence){
        .tokens = memcpy(tokens, prompt, n_prompt * sizeof *prompt),
        .n_prompt = (int32_t)n_prompt,
        .max_tokens = options.max_tokens < 0 || options.max_tokens > room ? room : options.max_tokens,
        .first_output = options.score_prompt ? 0 : (int32_t)first_output,
        .logits = logits ? logits->values : NULL,
        .has_device_logits = logits && logits->are_on_device,
        .sampling = sampling_of(&options, (int32_t)n_prompt, n_context, context->model->config.n_vocab),
        .scope = options.cache_scope,
        .is_unshared = options.skips_cache,
        .cancelled_through = &context->cancelled_through,
    };
    if (equip(request, context, &options, err)) {
        request_free(request);
        return err->status;
    }
    request->tag = options.tag;
    *id = request->sequence.id = ++context->last_id;
    pthread_mutex_lock(&context->lock);
    TAILQ_INSERT_TAIL(&context->unfinished, request, link);
    pthread_mutex_unlock(&context->lock);
    scheduler_add(context->scheduler, &request->sequence);
    return STATUS_OK;
}

voltaic_status voltaic_submit(voltaic_context *context, const voltaic_token *prompt, size_t n_prompt,
                              const voltaic_request_options *options, voltaic_request *request,
                              voltaic_error *error)
{
    if (!context || (!prompt && n_prompt) || !request)
        return refuse_null(error, __func__);
    struct error err;
    return publish(error, request_submit(context, request, prompt, n_prompt, options, NULL, &err), &err);
}

/* ---- Cancelling and releasing ---- */

static struct request *find_request(const struct request_list *list, voltaic_request id)
{
    struct request *request = TAILQ_FIRST(list);
    while (request && request->sequence.id != id)
        request = TAILQ_NEXT(request, link);
    return request;
}

void voltaic_cancel(voltaic_context *context, voltaic_request request)
{
    if (!context)
        return;
    if (request) {
        pthread_mutex_lock(&context->lock);
        struct request *found = find_request(&context->unfinished, request);
        if (found)
            found->sequence.is_cancelled = true;
        pthread_mutex_unlock(&context->lock);
    } else {
        /* Two threads may be here at once, and the later id must win. */
        voltaic_request last = context->last_id, seen = context->cancelled_through;
        while (seen < last && !atomic_compare_exchange_weak(&context->cancelled_through, &seen, last))
            continue;
    }
    context->has_cancellations = true;
}

void apply_cancellations(voltaic_context *context)
{
    if (!atomic_exchange(&context->has_cancellations, false))
        return;
    pthread_mutex_lock(&context->lock);
    for (struct request *request = TAILQ_FIRST(&context->unfinished); request;
         request = TAILQ_NEXT(request, link))
        if (was_cancelled(&request->sequence))
            scheduler_end(context->scheduler, &request->sequence, ERR_CANCELLED);
    pthread_mutex_unlock(&context->lock);
}

enum status find_kept(voltaic_context *context, struct kept **kept, voltaic_request id, struct error *err)
{
    for (*kept = LIST_FIRST(&context->kept); *kept; *kept = LIST_NEXT(*kept, link))
        if ((*kept)->id == id)
            return STATUS_OK;
    return fail(err, ERR_ARGUMENT, "no state is kept for request %" PRIu64, id);
}

voltaic_status voltaic_state_release(voltaic_context *context, voltaic_request kept, voltaic_error *error)
{
    if (!context)
        return refuse_null(error, __func__);
    struct error err;
    struct kept *found;
    if (find_kept(context, &found, kept, &err))
        return publish(error, err.status, &err);
    scheduler_release(context->scheduler, found->slot);
    LIST_REMOVE(found, link);
    free(found);
    return VOLTAIC_OK;
}

/* Turns the scheduler's events into events with text. */
#include "engine/runtime/context.h"

#include <assert.h>

static_assert((int)VOLTAIC_MAX_ALTERNATIVES == (int)MAX_TOP_LOGPROBS, "an event holds what a step lists");

/* Gives the event the text that a piece releases, and a chat's parts. */
static enum status add_text(struct request *request, voltaic_event *event, struct gguf_string piece,
                            bool *has_stopped)
{
    struct released_text released;
    if (text_stream_push(request->text, &released, piece, event->kind == VOLTAIC_EVENT_DONE,
                         &request->failure) ||
        (request->splitter && splitter_push(request->splitter, &released, event, &request->failure)))
        return request->failure.status;
    if (!request->splitter)
        event->stop_number = (int64_t)text_stream_stop_number(request->text);
    event->text = released.text.bytes;
    event->n_text_bytes = released.text.length;
    request->is_cut = released.stopped && request->guide && request->guide->syntax.binds_answer;
    *has_stopped |= released.stopped || (request->splitter && splitter_is_over(request->splitter));
    return STATUS_OK;
}

static void add_token(voltaic_context *context, struct request *request, voltaic_event *event)
{
    const voltaic_model *model = context->model;
    bool is_over, is_end = ends_generation(model, event->token);
    enum status status = accept_token(request, event->token, &is_over);
    if (!status && !is_end && model->tokenizer)
        status = add_text(request, event, tokenizer_piece(model->tokenizer, event->token), &is_over);
    if (status || is_end || is_over)
        scheduler_end(context->scheduler, &request->sequence, status);
}

static void explain_failure(const voltaic_context *context, const struct request *request, struct error *err)
{
    const struct sequence *sequence = &request->sequence;
    const struct context_settings *settings = &context->settings;
    if (sequence->failure == request->failure.status)
        *err = request->failure;
    else if (sequence->failure == ERR_CANCELLED)
        error_set(err, ERR_CANCELLED, "the request was cancelled");
    else if (sequence->failure == ERR_NUMERIC)
        error_set(err, ERR_NUMERIC,
                  "the model produced NaN or infinity at position %d; its file may be damaged",
                  sequence->failed_at);
    else if (sequence->failure == ERR_LIMIT)
        error_set(
            err, ERR_LIMIT,
            "kept state leaves no room for a prompt of %d tokens%s, with n_context %d and n_prefixes %d; "
            "release some, or raise those",
            sequence->n_prompt, sequence->n_kept ? " to be kept" : "", settings->n_context,
            context->capacity.n_slots - settings->n_parallel);
    else
        error_set(err, sequence->failure, "out of memory for the generated text");
}

static void finish(voltaic_context *context, struct request *request, voltaic_event *event)
{
    struct sequence *sequence = &request->sequence;
    struct error err;
    bool has_stopped = sequence->ended;
    if (sequence->n_sampled && add_text(request, event, (struct gguf_string){"", 0}, &has_stopped))
        sequence->failure = request->failure.status;
    event->finish = has_stopped && !request->is_cut ? VOLTAIC_FINISH_STOP : VOLTAIC_FINISH_LENGTH;
    if (sequence->failure) {
        explain_failure(context, request, &err);
        publish(&context->last_failure, sequence->failure, &err);
        event->finish = VOLTAIC_FINISH_FAILURE;
        event->failure = &context->last_failure;
    } else if (sequence->sums) {
        for (int32_t i = 0; i < context->model->config.n_embedding; i++)
            sequence->sums[i] /= (float)(sequence->end_of_summed - sequence->first_summed);
        if (request->ranks)
            sequence->sums[0] = relevance_of(context->model, sequence->sums);
        event->embedding = sequence->sums;
        event->n_embedding = request->ranks ? 1 : context->model->config.n_embedding;
    }

    pthread_mutex_lock(&context->lock);
    TAILQ_REMOVE(&context->unfinished, request, link);
    pthread_mutex_unlock(&context->lock);
    request_free(context->last_finished);
    context->last_finished = request;
}

static void add_result(voltaic_context *context, const struct sched_event *next, voltaic_event *event)
{
    event->token = next->result.token;
    event->logprob = next->result.logprob;
    event->n_alternatives = next->sequence->sampling.n_top_logprobs;
    event->alternatives = context->last_alternatives;
    for (size_t i = 0; i < event->n_alternatives; i++)
        context->last_alternatives[i] =
            (voltaic_alternative){next->top_logprobs[i].token, next->top_logprobs[i].logprob};
}

enum status request_poll(voltaic_context *context, voltaic_event *event, struct error *err)
{
    static const int32_t kinds[] = {[EVENT_PROGRESS] = VOLTAIC_EVENT_PROGRESS,
                                    [EVENT_SCORE] = VOLTAIC_EVENT_SCORE,
                                    [EVENT_TOKEN] = VOLTAIC_EVENT_TOKEN,
                                    [EVENT_KEPT] = VOLTAIC_EVENT_KEPT,
                                    [EVENT_DONE] = VOLTAIC_EVENT_DONE};
    struct sched_event next = {.kind = EVENT_STEP};
    while (next.kind == EVENT_STEP && !context->failure.status) {
        apply_cancellations(context);
        scheduler_next(context->scheduler, &next, &context->failure);
    }
    *event = (voltaic_event){.size = sizeof *event, .kind = VOLTAIC_EVENT_IDLE, .token = -1, .text = ""};
    if (context->failure.status || next.kind == EVENT_IDLE)
        return check_device(context, err);

    struct request *request = (struct request *)next.sequence;
    event->request = request->sequence.id;
    event->tag = request->tag;
    event->n_prompt = request->sequence.n_prompt;
    event->n_cached = request->sequence.n_cached;
    event->n_generated = request->sequence.n_sampled;
    event->n_rounds = request->sequence.n_rounds;
    event->n_accepted_drafts = request->sequence.n_accepted;
    event->position = next.position;
    event->kind = kinds[next.kind];
    if (next.kind == EVENT_SCORE || next.kind == EVENT_TOKEN)
        add_result(context, &next, event);
    if (next.kind == EVENT_TOKEN)
        add_token(context, request, event);
    if (next.kind == EVENT_DONE)
        finish(context, request, event);
    if (next.kind == EVENT_KEPT) {
        *request->kept = (struct kept){.id = request->sequence.id, .slot = next.slot};
        LIST_INSERT_HEAD(&context->kept, request->kept, link);
        request->kept = NULL;
    }
    return STATUS_OK;
}

voltaic_status voltaic_poll(voltaic_context *context, voltaic_event *event, voltaic_error *error)
{
    if (!context || !event)
        return refuse_null(error, __func__);
    struct error err;
    voltaic_event ours;
    if (check_outside_callback(context, &err) || check_result(event, &err) ||
        request_poll(context, &ours, &err) || write_result(event, &ours, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

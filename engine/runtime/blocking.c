/* The calls that run one request from start to end. */
#include "engine/runtime/context.h"

#include <stdlib.h>
#include <string.h>

static enum status check_room(size_t n_floats, size_t n_needed, struct error *err)
{
    if (n_floats >= n_needed)
        return STATUS_OK;
    return fail(err, ERR_ARGUMENT, "the result needs %zu floats, but has room for %zu", n_needed, n_floats);
}

static enum status check_idle(const voltaic_context *context, struct error *err)
{
    if (check_outside_callback(context, err) || check_device(context, err))
        return err->status;
    if (!TAILQ_EMPTY(&context->unfinished))
        return fail(err, ERR_ARGUMENT, "the context has unfinished requests; poll until it is idle first");
    return STATUS_OK;
}

/* Runs one request to its end, and returns its own failure too. */
static enum status run_alone(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                             const voltaic_request_options *options, const struct logit_rows *logits,
                             voltaic_event_fn on_event, void *user, struct error *err)
{
    voltaic_request request;
    if (check_idle(context, err) || request_submit(context, &request, tokens, n_tokens, options, logits, err))
        return err->status;
    voltaic_event event;
    do {
        if (request_poll(context, &event, err))
            return err->status;
        context->is_in_callback = true;
        if (on_event && on_event(user, &event))
            voltaic_cancel(context, request);
        context->is_in_callback = false;
    } while (event.kind != VOLTAIC_EVENT_DONE);
    if (!event.failure)
        return STATUS_OK;
    error_set(err, (enum status)event.failure->status, "%s", event.failure->message);
    return err->status;
}

voltaic_status voltaic_generate(voltaic_context *context, const char *prompt, size_t n_bytes, uint32_t flags,
                                const voltaic_request_options *options, voltaic_event_fn on_event, void *user,
                                voltaic_error *error)
{
    if (!context)
        return refuse_null(error, __func__);
    voltaic_token *tokens;
    size_t n_tokens;
    voltaic_status status =
        voltaic_tokenize(context->model, prompt, n_bytes, flags, &tokens, &n_tokens, error);
    if (status)
        return status;
    struct error err;
    status = publish(error, run_alone(context, tokens, n_tokens, options, NULL, on_event, user, &err), &err);
    free(tokens);
    return status;
}

static int32_t take_score(void *logprobs, const voltaic_event *event)
{
    if (event->kind == VOLTAIC_EVENT_SCORE)
        ((float *)logprobs)[event->position - 1] = event->logprob;
    return 0;
}

static voltaic_request_options prompt_only(void)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 0;
    return options;
}

voltaic_status voltaic_score(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                             float *logprobs, size_t n_floats, voltaic_error *error)
{
    if (!context || (!tokens && n_tokens) || (!logprobs && n_tokens > 1))
        return refuse_null(error, __func__);
    voltaic_request_options options = prompt_only();
    options.score_prompt = 1;
    struct error err;
    if (check_room(n_floats, n_tokens ? n_tokens - 1 : 0, &err) ||
        run_alone(context, tokens, n_tokens, &options, NULL, take_score, logprobs, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

static size_t pooled_width(const voltaic_context *context, int32_t pooling)
{
    return pooling == VOLTAIC_POOL_RANK ? 1 : context->model->config.n_embedding;
}

/* Leaves the embedding in the last finished request's sums. */
static enum status embed(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                         int32_t pooling, size_t n_floats, struct error *err)
{
    if (pooling == VOLTAIC_POOL_NONE)
        return fail(err, ERR_ARGUMENT, "an embedding needs a pooling other than none");
    voltaic_request_options options = prompt_only();
    options.pooling = pooling;
    if (check_room(n_floats, pooled_width(context, pooling), err))
        return err->status;
    return run_alone(context, tokens, n_tokens, &options, NULL, NULL, NULL, err);
}

voltaic_status voltaic_embed(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                             int32_t pooling, float *embedding, size_t n_floats, voltaic_error *error)
{
    if (!context || (!tokens && n_tokens) || !embedding)
        return refuse_null(error, __func__);
    struct error err;
    if (embed(context, tokens, n_tokens, pooling, n_floats, &err))
        return publish(error, err.status, &err);
    memcpy(embedding, context->last_finished->sequence.sums, pooled_width(context, pooling) * sizeof(float));
    return VOLTAIC_OK;
}

static enum status compute_logits(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                                  struct logit_rows logits, size_t n_floats, struct error *err)
{
    if (!logits.n_rows || logits.n_rows > n_tokens)
        return fail(err, ERR_ARGUMENT, "%zu tokens cannot give %zu rows of logits", n_tokens, logits.n_rows);
    voltaic_request_options options = prompt_only();
    if (check_room(n_floats, logits.n_rows * context->model->config.n_vocab, err))
        return err->status;
    return run_alone(context, tokens, n_tokens, &options, &logits, NULL, NULL, err);
}

voltaic_status voltaic_logits(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                              size_t n_rows, float *logits, size_t n_floats, voltaic_error *error)
{
    if (!context || !tokens || !logits)
        return refuse_null(error, __func__);
    struct error err;
    struct logit_rows rows = {logits, n_rows, false};
    return publish(error, compute_logits(context, tokens, n_tokens, rows, n_floats, &err), &err);
}

/* ---- Results on the card ---- */

/* Returns the last stage's queue, or NULL on failure. Unless `result` is NULL, it must be that card's memory.
 */
static struct queue *borrow_queue(voltaic_context *context, const void *result, struct error *err)
{
    if (check_idle(context, err))
        return NULL;
    struct queue *queue = scheduler_last_queue(context->scheduler);
    const struct card_ops *ops = queue->device->ops->card;
    if (!ops) {
        error_set(err, ERR_UNSUPPORTED, "the context runs on the CPU, which has no stream or device memory");
        return NULL;
    }
    return result && ops->check_pointer(queue->device, result, err) ? NULL : queue;
}

voltaic_status voltaic_context_stream(voltaic_context *context, void **stream, int32_t *card,
                                      voltaic_error *error)
{
    if (!context || !stream || !card)
        return refuse_null(error, __func__);
    struct error err;
    struct queue *queue = borrow_queue(context, NULL, &err);
    if (!queue)
        return publish(error, err.status, &err);
    *stream = queue->device->ops->card->stream_of(queue);
    *card = queue->device->index;
    return VOLTAIC_OK;
}

voltaic_status voltaic_device_logits(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                                     size_t n_rows, float *logits, size_t n_floats, voltaic_error *error)
{
    if (!context || !tokens || !logits)
        return refuse_null(error, __func__);
    struct error err;
    if (!borrow_queue(context, logits, &err) ||
        compute_logits(context, tokens, n_tokens, (struct logit_rows){logits, n_rows, true}, n_floats, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

/* The host pools a prompt's chunks, so the one row that results goes back up. */
voltaic_status voltaic_device_embed(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                                    int32_t pooling, float *embedding, size_t n_floats, voltaic_error *error)
{
    if (!context || (!tokens && n_tokens) || !embedding)
        return refuse_null(error, __func__);
    struct error err;
    struct queue *queue = borrow_queue(context, embedding, &err);
    if (!queue || embed(context, tokens, n_tokens, pooling, n_floats, &err))
        return publish(error, err.status, &err);
    const struct device_api *api = queue->device->api;
    api->upload(queue, embedding, context->last_finished->sequence.sums,
                pooled_width(context, pooling) * sizeof(float));
    return publish(error, api->queue_wait(queue, &context->failure), &context->failure);
}

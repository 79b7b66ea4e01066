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

/* Runs one request to its end, and returns its own failure too. */
static enum status run_alone(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                             const voltaic_request_options *options, float *logits, size_t n_logit_rows,
                             voltaic_event_fn on_event, void *user, struct error *err)
{
    voltaic_request request;
    if (check_outside_callback(context, err))
        return err->status;
    if (!TAILQ_EMPTY(&context->unfinished) && !context->failure.status)
        return fail(err, ERR_ARGUMENT, "the context has unfinished requests; poll until it is idle first");
    if (request_submit(context, &request, tokens, n_tokens, options, logits, n_logit_rows, err))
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
    status =
        publish(error, run_alone(context, tokens, n_tokens, options, NULL, 0, on_event, user, &err), &err);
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
        run_alone(context, tokens, n_tokens, &options, NULL, 0, take_score, logprobs, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

voltaic_status voltaic_embed(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                             int32_t pooling, float *embedding, size_t n_floats, voltaic_error *error)
{
    if (!context || (!tokens && n_tokens) || !embedding)
        return refuse_null(error, __func__);
    struct error err;
    if (pooling == VOLTAIC_POOL_NONE)
        return publish(error, fail(&err, ERR_ARGUMENT, "an embedding needs a pooling other than none"), &err);
    voltaic_request_options options = prompt_only();
    options.pooling = pooling;
    if (check_room(n_floats, context->model->config.n_embedding, &err) ||
        run_alone(context, tokens, n_tokens, &options, NULL, 0, NULL, NULL, &err))
        return publish(error, err.status, &err);
    memcpy(embedding, context->last_finished->sequence.sums,
           context->model->config.n_embedding * sizeof(float));
    return VOLTAIC_OK;
}

voltaic_status voltaic_logits(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                              size_t n_rows, float *logits, size_t n_floats, voltaic_error *error)
{
    if (!context || !tokens || !logits)
        return refuse_null(error, __func__);
    struct error err;
    if (!n_rows || n_rows > n_tokens)
        return publish(
            error, fail(&err, ERR_ARGUMENT, "%zu tokens cannot give %zu rows of logits", n_tokens, n_rows),
            &err);
    voltaic_request_options options = prompt_only();
    if (check_room(n_floats, n_rows * context->model->config.n_vocab, &err) ||
        run_alone(context, tokens, n_tokens, &options, logits, n_rows, NULL, NULL, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

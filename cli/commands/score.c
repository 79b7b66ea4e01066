/* voltaic score */
#include "cli/commands/commands.h"
#include "cli/common/prompt.h"
#include "cli/common/runner.h"

#include <math.h>

static enum outcome size_context(voltaic_context_options *context, size_t n_tokens)
{
    if (n_tokens < 2)
        return complain(FAILED, "scoring needs at least 2 tokens, and the text has %zu", n_tokens);
    if (!context->n_context)
        context->n_context = n_tokens < INT32_MAX ? (int32_t)n_tokens : INT32_MAX;
    if (n_tokens > (size_t)context->n_context)
        return complain(FAILED, "a text of %zu tokens does not fit a context of %d; shorten it or raise -c",
                        n_tokens, context->n_context);
    return SUCCEEDED;
}

static enum outcome score_text(struct runner *runner, const struct prompt *text)
{
    voltaic_request_options options = runner->settings->request;
    options.max_tokens = 0;
    options.score_prompt = 1;

    double start = clock_seconds(), sum = 0;
    voltaic_event event = {0};
    enum outcome outcome = runner_submit(runner, text->tokens, text->n_tokens, &options, NULL);
    while (!outcome && event.kind != VOLTAIC_EVENT_DONE) {
        outcome = runner_poll(runner, &event);
        if (outcome || event.kind != VOLTAIC_EVENT_SCORE)
            continue;
        sum += event.logprob;
        if (runner->settings->per_token) {
            print("%d\t%.6f\n", event.token, event.logprob);
            outcome = flush_output();
        }
    }
    if (outcome)
        return outcome;

    say_rate("text", event.n_prompt, clock_seconds() - start, "");
    if (!runner->settings->per_token)
        print("tokens: %zu\nperplexity: %.4f\n", text->n_tokens, exp(-sum / (double)(text->n_tokens - 1)));
    return flush_output();
}

enum outcome command_score(const struct settings *settings, voltaic_model *model,
                           const voltaic_model_info *facts)
{
    (void)facts;
    struct prompt text;
    voltaic_context_options context = settings->context;
    enum outcome outcome = read_prompt(&text, settings, model, SPECIAL_AS_TEXT);
    if (!outcome)
        outcome = size_context(&context, text.n_tokens);
    if (!outcome) {
        struct runner runner;
        outcome = runner_open(&runner, settings, model, &context);
        if (!outcome)
            outcome = score_text(&runner, &text);
        outcome = runner_close(&runner, outcome);
    }
    voltaic_free(text.tokens);
    return outcome;
}

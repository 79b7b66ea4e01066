/* voltaic run */
#include "commands.h"
#include "prompt.h"
#include "prompt_cache.h"
#include "runner.h"

/* The library would refuse these too, but only after a load that can take minutes. */
static enum outcome check_prompt(const struct settings *settings, const voltaic_model_info *facts,
                                 size_t n_prompt)
{
    if (!n_prompt)
        return complain(FAILED, "the prompt is empty, and this model adds no BOS token to start from");

    int32_t n_context = settings->context.n_context ? settings->context.n_context : facts->n_context;
    size_t n_needed = n_prompt + (settings->request.max_tokens != 0);
    if (n_context && n_needed > (size_t)n_context)
        return complain(FAILED,
                        "a prompt of %zu tokens leaves no room in a context of %d; shorten it or raise -c",
                        n_prompt, n_context);
    return SUCCEEDED;
}

static void say_finish(const struct runner *runner, const voltaic_event *done)
{
    if (done->finish == VOLTAIC_FINISH_STOP)
        say("finish: stop");
    else if (done->n_generated == runner->settings->request.max_tokens)
        say("finish: length");
    else
        say("finish: length (the context of %d tokens is full; -c sets it)", runner->info.n_context);
}

static enum outcome generate(struct runner *runner, const struct prompt *prompt, struct prompt_cache *cache)
{
    voltaic_request_options options = runner->settings->request;
    options.seed = options.temperature > 0 ? choose_seed(runner->settings) : 0; /* or nothing is drawn */
    options.keep = cache->is_writable;

    double start = clock_seconds(), prompt_end = 0;
    voltaic_event event = {0};
    enum outcome saved = SUCCEEDED; /* its failure need not cost the text */
    enum outcome outcome = runner_submit(runner, prompt->tokens, prompt->n_tokens, &options, NULL);
    while (!outcome && event.kind != VOLTAIC_EVENT_DONE) {
        outcome = runner_poll(runner, &event);
        if (!outcome && event.kind == VOLTAIC_EVENT_KEPT) {
            saved = prompt_cache_update(cache, runner->context, &event);
            continue;
        }
        if (prompt_end == 0 && event.kind != VOLTAIC_EVENT_PROGRESS)
            prompt_end = clock_seconds();
        if (!outcome && event.n_text_bytes) {
            print_generated(event.text, event.n_text_bytes);
            outcome = flush_output();
        }
    }
    double end = clock_seconds();
    if (outcome)
        return outcome;
    if (cache->path)
        say("cached: %d of %d tokens%s", event.n_cached, event.n_prompt,
            cache->was_saved ? "; the prompt cache was updated" : "");
    say_rate("prompt", event.n_prompt - event.n_cached, prompt_end - start);
    if (event.n_generated > 1) /* the first token comes with the prompt's last step */
        say_rate("decode", event.n_generated - 1, end - prompt_end);
    say_finish(runner, &event);
    return saved;
}

enum outcome command_run(const struct settings *settings, voltaic_model *model,
                         const voltaic_model_info *facts)
{
    struct prompt prompt;
    struct prompt_cache cache;
    enum outcome outcome = read_prompt(&prompt, settings, model, SPECIAL_PARSED);
    if (!outcome)
        outcome = check_prompt(settings, facts, prompt.n_tokens);
    if (!outcome)
        outcome = check_stops(&settings->request, model);
    if (!outcome)
        outcome = prompt_cache_check(&cache, settings, model, !settings->prompt_cache_is_read_only);
    if (!outcome) {
        struct runner runner;
        voltaic_context_options options = settings->context;
        options.min_context = (int64_t)prompt.n_tokens + (settings->request.max_tokens != 0);
        if (options.min_context < cache.n_tokens)
            options.min_context = cache.n_tokens;
        outcome = runner_open(&runner, settings, model, &options);
        if (!outcome)
            outcome = prompt_cache_load(&cache, runner.context, false);
        if (!outcome)
            outcome = generate(&runner, &prompt, &cache);
        outcome = runner_close(&runner, outcome);
    }
    voltaic_free(prompt.tokens);
    return outcome;
}

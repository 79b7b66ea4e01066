/* voltaic run */
#include "commands.h"
#include "prompt.h"
#include "runner.h"

#include <inttypes.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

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

static enum outcome check_stops(const voltaic_request_options *options, const voltaic_model *model)
{
    for (size_t i = 0; i < options->n_stops; i++) {
        /* Tokenizing is the library's check for valid UTF-8. */
        const char *stop = options->stops[i];
        struct prompt unused;
        voltaic_error error;
        if (voltaic_tokenize(model, stop, strlen(stop), 0, &unused.tokens, &unused.n_tokens, &error))
            return complain(FAILED, "stop string %zu: %s", i + 1, error.message);
        voltaic_free(unused.tokens);
    }
    return SUCCEEDED;
}

static uint64_t choose_seed(const struct settings *settings)
{
    if (settings->seed >= 0)
        return (uint64_t)settings->seed;
    if (settings->request.temperature <= 0) /* nothing is drawn */
        return 0;
    uint32_t seed; /* short enough to retype */
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed)
        seed = (uint32_t)time(NULL);
    say("seed: %" PRIu32, seed);
    return seed;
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

static enum outcome generate(struct runner *runner, const struct prompt *prompt)
{
    voltaic_request_options options = runner->settings->request;
    options.seed = choose_seed(runner->settings);

    double start = clock_seconds(), prompt_end = 0;
    voltaic_event event = {0};
    enum outcome outcome = runner_submit(runner, prompt->tokens, prompt->n_tokens, &options, NULL);
    while (!outcome && event.kind != VOLTAIC_EVENT_DONE) {
        outcome = runner_poll(runner, &event);
        if (prompt_end == 0)
            prompt_end = clock_seconds();
        if (!outcome && event.n_text_bytes) {
            print_generated(event.text, event.n_text_bytes);
            outcome = flush_output();
        }
    }
    double end = clock_seconds();
    if (outcome)
        return outcome;
    say_rate("prompt", event.n_prompt, prompt_end - start);
    if (event.n_generated > 1) /* the first token comes with the prompt's last step */
        say_rate("decode", event.n_generated - 1, end - prompt_end);
    say_finish(runner, &event);
    return SUCCEEDED;
}

enum outcome command_run(const struct settings *settings, voltaic_model *model,
                         const voltaic_model_info *facts)
{
    struct prompt prompt;
    enum outcome outcome = read_prompt(&prompt, settings, model, SPECIAL_PARSED);
    if (!outcome)
        outcome = check_prompt(settings, facts, prompt.n_tokens);
    if (!outcome)
        outcome = check_stops(&settings->request, model);
    if (!outcome) {
        struct runner runner;
        voltaic_context_options options = settings->context;
        options.min_context = (int64_t)prompt.n_tokens + (settings->request.max_tokens != 0);
        outcome = runner_open(&runner, settings, model, &options);
        if (!outcome)
            outcome = generate(&runner, &prompt);
        outcome = runner_close(&runner, outcome);
    }
    voltaic_free(prompt.tokens);
    return outcome;
}

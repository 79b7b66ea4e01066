/* Scores texts as concurrent requests. Prints each one's index and log-probability as it finishes. */
#include <stdio.h>
#include <string.h>
#include <voltaic.h>

enum { MAX_TEXTS = 64 };

struct score {
    voltaic_request request;
    double logprob;
};

static int submit_texts(voltaic_context *context, const voltaic_model *model, char **texts, int n_texts,
                        struct score *scores, voltaic_error *error)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 0;
    options.score_prompt = 1;
    for (int i = 0; i < n_texts; i++) {
        voltaic_token *tokens = NULL;
        size_t n_tokens;
        int failed = voltaic_tokenize(model, texts[i], strlen(texts[i]), VOLTAIC_ADD_SPECIAL, &tokens,
                                      &n_tokens, error) ||
                     voltaic_submit(context, tokens, n_tokens, &options, &scores[i].request, error);
        voltaic_free(tokens);
        if (failed)
            return 1;
    }
    return 0;
}

static int collect_scores(voltaic_context *context, struct score *scores, int n_texts, voltaic_error *error)
{
    voltaic_event event = {.size = sizeof event};
    while (!voltaic_poll(context, &event, error)) {
        if (event.kind == VOLTAIC_EVENT_IDLE)
            return 0;
        for (int i = 0; i < n_texts; i++) {
            if (scores[i].request != event.request)
                continue;
            if (event.kind == VOLTAIC_EVENT_SCORE)
                scores[i].logprob += event.logprob;
            else if (event.kind == VOLTAIC_EVENT_DONE && event.failure)
                printf("%d\t%s\n", i, event.failure->message); /* the others go on */
            else if (event.kind == VOLTAIC_EVENT_DONE)
                printf("%d\t%f\n", i, scores[i].logprob);
        }
    }
    return 1;
}

int main(int argc, char **argv)
{
    int n_texts = argc - 2;
    if (n_texts < 1 || n_texts > MAX_TEXTS) {
        fprintf(stderr, "usage: score_many MODEL TEXT... (up to %d)\n", MAX_TEXTS);
        return 2;
    }
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    options.n_parallel = 4; /* further requests wait their turn */

    struct score scores[MAX_TEXTS] = {0};
    voltaic_model *model = NULL;
    voltaic_context *context = NULL;
    voltaic_error error;
    int failed = voltaic_model_open(&model, argv[1], &error) ||
                 voltaic_model_load(model, NULL, &options, &error) ||
                 voltaic_context_open(&context, model, &options, &error) ||
                 submit_texts(context, model, argv + 2, n_texts, scores, &error) ||
                 collect_scores(context, scores, n_texts, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return failed;
}

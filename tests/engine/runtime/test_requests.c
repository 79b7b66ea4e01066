/* Generating: alone, several at once, cancelled, and from several threads. */
#include "tests/support/session.h"

#include <pthread.h>
#include <unistd.h>

CASE(ON_BOTH | HEAVY, generated_tokens_are_the_ones_fed_back)
{
    const voltaic_token *prompt = fixture_tokens(50);
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_FIXTURES; fixture++) {
        struct session session = START(fixture, device, 0), judge = START(fixture, "CPU", 0);
        const struct outcome *outcome = run_one(&session, prompt, 50, sampled(100, 3));
        assert_int_equal(outcome->finish, VOLTAIC_FINISH_LENGTH);
        assert_int_equal(outcome->n_generated, 100);
        /* As llama.cpp's distance on what the DP4A route samples, whose 52nd token is a sensitive one. */
        struct fixture when_sampled = *fixture;
        if (fixture == MISTRAL3)
            when_sampled.with_quantized_kernels.worst_logprob = 0.4255;
        expect_consistent(&when_sampled, device, &judge, prompt, outcome);
        stop(&session);
        stop(&judge);
    }
}

CASE(ON_BOTH | HEAVY, a_seed_repeats_a_run_and_another_changes_it)
{
    const voltaic_token *prompt = fixture_tokens(9);
    struct session session = START(QWEN3, device, 0);
    const struct outcome *first = run_one(&session, prompt, 9, sampled(40, 1));
    assert_memory_not_equal(run_one(&session, prompt, 9, sampled(40, 2))->tokens, first->tokens,
                            40 * sizeof *prompt);
    expect_same_outcome(run_one(&session, prompt, 9, sampled(40, 1)), first);
    stop(&session);
}

enum { N_MIXED = SANITIZED ? 12 : 32 };

static size_t mixed_length(int i)
{
    return 1 + (size_t)i * 37 % 90;
}

static voltaic_request_options mixed_options(int i)
{
    voltaic_request_options options = sampled(1 + i * 5 % 14, i);
    options.score_prompt = i % 3 == 0;
    return options;
}

/* More requests than slots, and than the pages hold, so some wait for others. */
CASE(ON_BOTH | HEAVY, requests_together_match_requests_alone)
{
    static const struct setup setups[] = {
        {.n_context = 4096, .chunk_rows = 256, .n_parallel = N_MIXED},
        {.n_context = 256, .chunk_rows = 24, .n_parallel = 7},
        {.n_stages = 3, .n_context = 512, .chunk_rows = 5, .n_parallel = 9},
    };
    const voltaic_token *tokens = fixture_tokens(200);
    struct session judge = START(QWEN35, "CPU", 0);
    struct outcome *outcomes = temporary(N_MIXED * sizeof *outcomes);
    for (size_t s = 0; s < COUNT(setups); s++) {
        struct session session = start(open_fixture(QWEN35), device, setups[s]);
        for (int i = 0; i < N_MIXED; i++)
            submit(&session, &outcomes[i], tokens + i, mixed_length(i), mixed_options(i));
        run_all(&session, outcomes, N_MIXED);

        uint64_t n_rows = 0;
        for (int i = 0; i < N_MIXED; i++) {
            assert_int_equal(outcomes[i].n_generated, mixed_options(i).max_tokens);
            assert_int_equal(outcomes[i].n_scores, i % 3 ? 0 : mixed_length(i) - 1);
            expect_consistent(QWEN35, device, &judge, tokens + i, &outcomes[i]);
            /* A card's rounding depends on the step's size, and may tip a sample. */
            if (!is_card(device) && s == 0)
                assert_memory_equal(run_one(&judge, tokens + i, mixed_length(i), mixed_options(i))->tokens,
                                    outcomes[i].tokens, sizeof outcomes[i].tokens);
            n_rows += mixed_length(i) + outcomes[i].n_generated - 1;
        }
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_computed"), n_rows);
        stop(&session);
    }
    stop(&judge);
}

CASE(ON_BOTH, parallel_decodes_share_their_steps)
{
    enum { N_REQUESTS = 8, N_TOKENS = 20 };
    const voltaic_token *tokens = fixture_tokens(N_REQUESTS);
    struct session session = START(LLAMA, device, .n_parallel = N_REQUESTS);
    struct outcome *outcomes = temporary(N_REQUESTS * sizeof *outcomes);
    for (int i = 0; i < N_REQUESTS; i++)
        submit(&session, &outcomes[i], tokens + i, 1, sampled(N_TOKENS, i));
    run_all(&session, outcomes, N_REQUESTS);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), N_TOKENS);
    stop(&session);
}

CASE(ON_BOTH, the_next_step_is_queued_before_a_token_is_read)
{
    struct session session = START(LLAMA, device, .drafters = "none");
    struct outcome *outcome = temporary(sizeof *outcome);
    submit(&session, outcome, fixture_tokens(4), 4, greedy(10));
    for (uint64_t n_read = 1; n_read < 10; n_read++) {
        assert_int_equal(advance(&session, outcome, 1), VOLTAIC_EVENT_TOKEN);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), n_read + 1);
    }
    stop(&session); /* with a step in flight */
}

CASE(ON_CPU, each_step_of_a_prompt_gives_an_event_with_the_requests_tag)
{
    struct session session = START(LLAMA, device, .chunk_rows = 8);
    voltaic_request_options options = greedy(1);
    options.tag = UINT64_MAX - 1;
    OK(voltaic_submit(session.context, fixture_tokens(30), 30, &options, &(voltaic_request){0}, &error));
    for (int32_t step = 1; step <= 4; step++) {
        voltaic_event event = {.size = sizeof event};
        OK(voltaic_poll(session.context, &event, &error));
        assert_int_equal(event.kind, step < 4 ? VOLTAIC_EVENT_PROGRESS : VOLTAIC_EVENT_TOKEN);
        assert_int_equal(event.position, step < 4 ? 8 * step : 30);
        assert_int_equal(event.tag, options.tag);
    }
    stop(&session);
}

static void expect_cancelled(const struct outcome *outcome, int32_t n_generated)
{
    assert_int_equal(outcome->failure.status, VOLTAIC_ERROR_CANCELLED);
    assert_int_equal(outcome->n_generated, n_generated);
}

CASE(ON_BOTH, cancelling_ends_the_named_requests_only)
{
    const voltaic_token *tokens = fixture_tokens(20);
    struct session session = START(QWEN35, device, .n_parallel = 2), judge = START(QWEN35, "CPU", 0);
    struct outcome *outcomes = temporary(4 * sizeof *outcomes);
    for (int i = 0; i < 4; i++)
        submit(&session, &outcomes[i], tokens + i, 10, sampled(40, i));
    while (outcomes[0].n_generated < 5)
        advance(&session, outcomes, 4);
    voltaic_cancel(session.context, outcomes[0].request); /* running */
    voltaic_cancel(session.context, outcomes[2].request); /* waiting */
    voltaic_cancel(session.context, 12345);
    run_all(&session, outcomes, 4);

    expect_cancelled(&outcomes[0], 5);
    expect_cancelled(&outcomes[2], 0);
    for (int i = 1; i < 4; i += 2) {
        assert_int_equal(outcomes[i].n_generated, 40);
        expect_consistent(QWEN35, device, &judge, tokens + i, &outcomes[i]);
    }
    stop(&session);
    stop(&judge);
}

CASE(ON_BOTH, cancelling_all_spares_later_requests)
{
    const voltaic_token *tokens = fixture_tokens(10);
    struct session session = START(LLAMA, device, 0);
    struct outcome *outcomes = temporary(3 * sizeof *outcomes);
    submit(&session, &outcomes[0], tokens, 10, greedy(20));
    submit(&session, &outcomes[1], tokens, 10, keeping());
    advance(&session, outcomes, 2);
    voltaic_cancel(session.context, 0);
    submit(&session, &outcomes[2], tokens, 10, greedy(20));
    run_all(&session, outcomes, 3);
    expect_cancelled(&outcomes[0], 1);
    expect_cancelled(&outcomes[1], 0);
    assert_int_equal(outcomes[2].n_generated, 20);
    REFUSED(voltaic_state_release(session.context, outcomes[1].request, &error), VOLTAIC_ERROR_ARGUMENT,
            "no state");
    stop(&session);
}

static void *cancel_soon(void *context)
{
    usleep(50000);
    voltaic_cancel(context, 0);
    return NULL;
}

/* Left alone, it would take many seconds on any device. */
CASE(ON_BOTH, another_thread_cancels_a_long_prefill)
{
    enum { N_TOKENS = 100000 };
    struct session session = START(QWEN2, device, .n_stages = 2, .n_context = N_TOKENS + 1, .chunk_rows = 2);
    struct outcome *outcome = temporary(sizeof *outcome);
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    submit(&session, outcome, tokens, N_TOKENS, greedy(1));
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, cancel_soon, session.context), 0);
    run_all(&session, outcome, 1);
    pthread_join(thread, NULL);
    expect_cancelled(outcome, 0);
    assert_true(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_computed") < N_TOKENS / 2);
    expect_logprobs(QWEN2, device, score(&session, tokens, 40), reference_logprobs(QWEN2), 39);
    stop(&session);
}

CASE(ON_CPU, a_cancelled_prefill_has_no_long_chunk_queued)
{
    struct session session = START(QWEN2, device, .chunk_rows = 100);
    struct outcome *outcome = temporary(sizeof *outcome);
    submit(&session, outcome, fixture_tokens(400), 400, greedy(1));
    assert_int_equal(advance(&session, outcome, 1), VOLTAIC_EVENT_PROGRESS);
    voltaic_cancel(session.context, 0);
    run_all(&session, outcome, 1);
    expect_cancelled(outcome, 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_computed"), 100);
    stop(&session);
}

struct scorer {
    voltaic_model *model;
    voltaic_context_options options;
    const voltaic_token *tokens;
    float logprobs[N_REFERENCE_TOKENS - 1];
    voltaic_error error;
    voltaic_status status;
    pthread_t thread;
};

static void *score_in_new_contexts(void *argument)
{
    struct scorer *scorer = argument;
    for (int i = 0; i < 3 && !scorer->status; i++) {
        voltaic_context *context;
        scorer->status = voltaic_context_open(&context, scorer->model, &scorer->options, &scorer->error);
        if (!scorer->status)
            scorer->status = voltaic_score(context, scorer->tokens, N_REFERENCE_TOKENS, scorer->logprobs,
                                           COUNT(scorer->logprobs), &scorer->error);
        voltaic_context_close(context);
    }
    return NULL;
}

CASE(ON_BOTH, threads_share_a_model)
{
    const voltaic_token *tokens = fixture_tokens(N_REFERENCE_TOKENS);
    struct session session = START(QWEN35MOE, device, 0);
    const float *want = score(&session, tokens, N_REFERENCE_TOKENS);
    struct scorer scorers[3];
    for (size_t i = 0; i < COUNT(scorers); i++) {
        scorers[i] = (struct scorer){
            .model = session.model, .options = context_options((struct setup){0}), .tokens = tokens};
        assert_int_equal(pthread_create(&scorers[i].thread, NULL, score_in_new_contexts, &scorers[i]), 0);
    }
    for (size_t i = 0; i < COUNT(scorers); i++)
        pthread_join(scorers[i].thread, NULL);
    for (size_t i = 0; i < COUNT(scorers); i++) {
        assert_string_equal(scorers[i].error.message, "");
        assert_int_equal(scorers[i].status, VOLTAIC_OK);
        assert_memory_equal(scorers[i].logprobs, want, sizeof scorers[i].logprobs);
    }
    stop(&session);
}

/* Requests take pages as they need them, and share steps. */
#include "engine/runtime/context.h"
#include "tests/support/session.h"

#include <ctype.h>

enum { END_OF_TURN = 300, HUGE_LIMIT = 32000 };

static voltaic_token *random_tokens(int32_t n_tokens, unsigned short seed)
{
    voltaic_token *tokens = temporary(n_tokens * sizeof *tokens);
    unsigned short state[3] = {3, seed, 5};
    for (int32_t i = 0; i < n_tokens; i++)
        tokens[i] = (voltaic_token)(nrand48(state) % 256);
    return tokens;
}

static uint64_t counted(const struct session *session, const char *name)
{
    return reported(session, VOLTAIC_REPORT_COUNT, name);
}

CASE(ON_CPU, huge_limits_run_side_by_side_and_leave_the_cache_alone)
{
    struct session session = START(QWEN2, device, .n_context = 512, .n_parallel = 4, .reuses = true);
    const voltaic_token *cached = random_tokens(100, 9);
    run_one(&session, cached, 100, greedy(1));
    struct outcome *outcomes = temporary(4 * sizeof *outcomes);
    for (int i = 0; i < 4; i++)
        submit(&session, &outcomes[i], random_tokens(8, i), 8, greedy(i < 3 ? HUGE_LIMIT : 5));
    while (!outcomes[3].finish)
        advance(&session, outcomes, 4);
    for (int i = 0; i < 3; i++)
        assert_in_range(outcomes[i].n_generated, 4, 6);
    voltaic_cancel(session.context, 0);
    run_all(&session, outcomes, 4);
    assert_int_equal(run_one(&session, cached, 100, greedy(1))->n_cached, 99);
    stop(&session);
}

CASE(ON_CPU, a_short_request_passes_a_long_prompt)
{
    struct session session = START(QWEN2, device, .n_context = 640, .chunk_rows = 32, .n_parallel = 2);
    struct outcome *outcomes = temporary(2 * sizeof *outcomes);
    submit(&session, &outcomes[0], random_tokens(500, 1), 500, greedy(1));
    submit(&session, &outcomes[1], random_tokens(16, 2), 16, greedy(1));
    while (!outcomes[1].n_generated)
        advance(&session, outcomes, 2);
    assert_in_range(counted(&session, "steps"), 1, 3);
    run_all(&session, outcomes, 2);
    stop(&session);
}

CASE(ON_CPU, more_decodes_than_rows_take_turns)
{
    struct session session = START(QWEN2, device, .n_context = 512, .chunk_rows = 4, .n_parallel = 8);
    struct outcome *outcomes = temporary(8 * sizeof *outcomes);
    for (int i = 0; i < 8; i++)
        submit(&session, &outcomes[i], random_tokens(1, i), 1, greedy(20));
    while (!outcomes[0].finish)
        advance(&session, outcomes, 8);
    for (int i = 1; i < 8; i++)
        assert_in_range(outcomes[i].n_generated, 18, 20);
    run_all(&session, outcomes, 8);
    stop(&session);
}

CASE(ON_CPU | HEAVY, twelve_chats_in_rotation_on_a_hybrid_all_hit)
{
    enum { N_CHATS = 12, TURN = 20, N_ROUNDS = 4 };
    struct session session =
        START(QWEN35, device, .n_context = 4096, .n_parallel = 1, .n_prefixes = 16, .reuses = true);
    for (int round = 1; round <= N_ROUNDS; round++) {
        for (int chat = 0; chat < N_CHATS; chat++) {
            voltaic_token *prompt = random_tokens(round * TURN + 2, chat);
            for (int turn = 1; turn <= round; turn++)
                prompt[turn * TURN - 1] = END_OF_TURN;
            assert_in_range(run_one(&session, prompt, round * TURN + 2, greedy(2))->n_cached,
                            (round - 1) * TURN, round * TURN);
        }
    }
    stop(&session);
}

/* Returns the last few printable characters of a reply that are together nowhere earlier in it. */
static const char *late_phrase(const struct outcome *reply)
{
    enum { LENGTH = 4 };
    for (const char *at = reply->text + reply->n_text_bytes - LENGTH; at > reply->text; at--) {
        int n_printable = 0;
        while (n_printable < LENGTH && isprint((unsigned char)at[n_printable]))
            n_printable++;
        if (n_printable == LENGTH && memmem(reply->text, reply->n_text_bytes, at, LENGTH) == at)
            return memcpy(temporary(LENGTH + 1), at, LENGTH);
    }
    fail_msg("the reply has no such phrase");
    return NULL;
}

/* Each reply would fill most of the context, and the first fills all of it. */
static void crowd_out(const struct fixture *fixture, const char *device, struct setup setup)
{
    enum { N_REQUESTS = 4 };
    const char *stops[N_REQUESTS];
    struct session session = start(open_fixture(fixture), device, setup);
    struct session judge = START(fixture, "CPU", .n_context = setup.n_context);
    assert_int_equal(session.context->capacity.ring_pages, fixture == GEMMA3 ? 2 : 0);
    struct outcome *outcomes = temporary(N_REQUESTS * sizeof *outcomes);
    voltaic_request_options options[N_REQUESTS];
    for (int i = 0; i < N_REQUESTS; i++) {
        options[i] = sampled(i ? setup.n_context * 2 / 3 : -1, i);
        options[i].score_prompt = i % 2;
        options[i].n_alternatives = 2;
        options[i].presence_penalty = 2;
        options[i].repeat_penalty = 1.2f;
        options[i].repeat_last_n = i % 2 ? -1 : 24;
        if (i) {
            stops[i] = late_phrase(run_one(&judge, random_tokens(30 + i, i / 2), 30 + i, options[i]));
            options[i].stops = &stops[i];
            options[i].n_stops = 1;
        }
        submit(&session, &outcomes[i], random_tokens(30 + i, i / 2), 30 + i, options[i]);
    }
    run_all(&session, outcomes, N_REQUESTS);
    assert_true(counted(&session, "preemptions") > 0);
    assert_int_equal(outcomes[0].finish, VOLTAIC_FINISH_LENGTH);
    assert_int_equal(outcomes[0].n_generated, setup.n_context - 30);
    for (int i = 0; i < N_REQUESTS; i++) {
        const voltaic_token *prompt = random_tokens(30 + i, i / 2);
        if (is_card(device)) {
            expect_consistent(fixture, device, &judge, prompt, &outcomes[i]);
            continue;
        }
        const struct outcome *cold = run_one(&judge, prompt, 30 + i, options[i]);
        assert_int_equal(outcomes[i].finish, i ? VOLTAIC_FINISH_STOP : VOLTAIC_FINISH_LENGTH);
        expect_same_outcome(&outcomes[i], cold);
        assert_memory_equal(outcomes[i].alternatives, cold->alternatives, sizeof cold->alternatives);
        assert_memory_equal(outcomes[i].scores, cold->scores, sizeof cold->scores);
        assert_memory_equal(outcomes[i].text, cold->text, sizeof cold->text);
    }
    stop(&session);
    stop(&judge);
}

CASE(ON_BOTH, preempted_requests_match_cold_runs)
{
    for (int n_stages = THREADS_SANITIZED ? 3 : 1; n_stages <= 3; n_stages += 2) {
        struct setup setup = {n_stages,        .n_context = 192, .chunk_rows = 24,
                              .n_parallel = 4, .reuses = true,   .n_prefixes = 1};
        crowd_out(QWEN35, device, setup);
        setup.reuses = n_stages > 1;
        crowd_out(QWEN2, device, setup);
        crowd_out(GEMMA3, device,
                  (struct setup){n_stages, 448, 24, .n_parallel = 2, .reuses = true, .n_prefixes = 1});
    }
}

CASE(ON_BOTH | LENGTHY, preempted_requests_regain_their_ngrams_and_indexed_keys)
{
    crowd_out(QWEN4EXP, device, (struct setup){1, 192, 24, .n_parallel = 4, .reuses = true, .n_prefixes = 1});
    crowd_out(QWEN4EXP, device, (struct setup){3, 192, 23, .n_parallel = 4, .n_prefixes = -1});
}

CASE(ON_CPU, a_preempted_embedding_counts_each_row_once)
{
    enum { N_TOKENS = 190 };
    struct session session =
        START(QWEN2, device, .n_context = 192, .chunk_rows = 8, .n_parallel = 2, .reuses = true);
    const voltaic_token *tokens = random_tokens(N_TOKENS, 2);
    voltaic_request_options reply = greedy(20), pooled = greedy(0);
    pooled.pooling = VOLTAIC_POOL_MEAN;
    voltaic_request request;
    OK(voltaic_submit(session.context, random_tokens(60, 1), 60, &reply, &request, &error));
    OK(voltaic_submit(session.context, tokens, N_TOKENS, &pooled, &request, &error));
    voltaic_event event = {.size = sizeof event};
    while (event.request != request || event.kind != VOLTAIC_EVENT_DONE)
        OK(voltaic_poll(session.context, &event, &error));
    size_t width = event.n_embedding;
    float *got = memcpy(temporary(width * sizeof *got), event.embedding, width * sizeof *got);
    float *want = temporary(width * sizeof *want);
    assert_int_equal(counted(&session, "preemptions"), 1);
    restart(&session, (struct setup){.chunk_rows = 8});
    OK(voltaic_embed(session.context, tokens, N_TOKENS, VOLTAIC_POOL_MEAN, want, width, &error));
    for (size_t i = 0; i < width; i++) /* the rows are summed in other groups */
        assert_float_equal(got[i], want[i], 1e-5);
    stop(&session);
}

/* Sliding windows. A long context keeps them in rings. A short one, which judges it here, keeps them in the
 * shared pages. */
#include "engine/runtime/context.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <sys/stat.h>
#include <unistd.h>

enum { WINDOW = 40, RING_TOKENS = 128, REACH = RING_TOKENS - WINDOW + 1, LONG_CONTEXT = 4096 };

static struct session start_with_rings(const char *device, struct setup setup)
{
    setup.n_context = LONG_CONTEXT;
    setup.chunk_rows = setup.chunk_rows ? setup.chunk_rows : 64;
    struct session session = start(open_fixture(GEMMA3), device, setup);
    assert_int_equal(session.context->capacity.ring_pages * PAGE_TOKENS, RING_TOKENS);
    return session;
}

static struct session start_without_rings(const char *device, struct setup setup)
{
    struct session session = start(open_fixture(GEMMA3), device, setup);
    assert_int_equal(session.context->capacity.ring_pages, 0);
    return session;
}

static void expect_reuse(const struct session *session, const char *device, const voltaic_token *tokens,
                         size_t n_tokens, int32_t n_cached)
{
    struct session judge = start_without_rings("CPU", (struct setup){0});
    const struct outcome *got = run_one(session, tokens, n_tokens, greedy(3));
    assert_int_equal(got->n_cached, n_cached);
    if (is_card(device))
        expect_consistent(GEMMA3, device, &judge, tokens, got);
    else
        expect_same_outcome(got, run_one(&judge, tokens, n_tokens, greedy(3)));
    stop(&judge);
}

static const voltaic_token *parting_after(size_t n_shared)
{
    voltaic_token *tokens = fixture_tokens(400);
    tokens[n_shared] ^= 1;
    return tokens;
}

CASE(ON_BOTH | HEAVY, rings_match_the_reference_and_the_shared_pages_turn_after_turn)
{
    enum { N_TOKENS = 400 };
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    struct session judge = start_without_rings("CPU", (struct setup){0});
    const float *want = score(&judge, tokens, N_TOKENS);
    static const struct setup setups[] = {
        {.chunk_rows = 1}, {.chunk_rows = 43, .n_stages = 3}, {.chunk_rows = 64}};
    for (size_t i = 0; i < COUNT(setups); i++) {
        struct session session = start_with_rings(device, setups[i]);
        const float *got = score(&session, tokens, N_TOKENS);
        expect_logprobs(GEMMA3, device, got, reference_logprobs(GEMMA3), N_REFERENCE_TOKENS - 1);
        expect_logprobs(GEMMA3, device, got, want, N_TOKENS - 1);
        if (!is_card(device))
            assert_memory_equal(got, want, (N_TOKENS - 1) * sizeof *got);
        stop(&session);
    }
    stop(&judge);
}

/* A ring of 320 positions leaves 280 for a span. */
CASE(ON_BOTH | HEAVY, a_span_is_no_longer_than_its_ring_allows)
{
    enum { N_TOKENS = 600 };
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    struct session session = START(GEMMA3, device, .n_context = LONG_CONTEXT, .chunk_rows = 1024,
                                   .n_parallel = 4, .n_prefixes = 1);
    const float *got = last_logits(&session, tokens, N_TOKENS, 100);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), 3);
    struct session judge = start_without_rings("CPU", (struct setup){.n_context = N_TOKENS});
    const float *want = last_logits(&judge, tokens, N_TOKENS, 100);
    for (size_t r = 0; r < 100; r++) {
        float pair[] = {log_softmax_at(got + r * judge.n_vocab, judge.n_vocab, tokens[r]),
                        log_softmax_at(want + r * judge.n_vocab, judge.n_vocab, tokens[r])};
        expect_logprobs(GEMMA3, device, &pair[0], &pair[1], 1);
    }
    stop(&session);
    stop(&judge);
}

CASE(ON_BOTH | HEAVY, a_ring_serves_as_far_back_as_it_holds_a_whole_window)
{
    enum { N_ROWS = 200 };
    static const int32_t trials[][2] = {
        {N_ROWS, N_ROWS}, {N_ROWS - REACH, N_ROWS - REACH}, {N_ROWS - REACH - 1, 0}};
    for (size_t i = 0; i < COUNT(trials); i++) {
        /* Without a slot for prefixes, the ring is taken over in place. */
        struct session session =
            start_with_rings(device, (struct setup){.reuses = true, .n_prefixes = i ? 2 : -1});
        run_one(&session, fixture_tokens(N_ROWS), N_ROWS, greedy(1));
        expect_reuse(&session, device, parting_after(trials[i][0]), trials[i][0] + 5, trials[i][1]);
        stop(&session);
    }
}

CASE(ON_CPU | HEAVY, a_ring_that_was_cut_back_does_not_regain_what_it_overwrote)
{
    struct session session = start_with_rings(device, (struct setup){.reuses = true, .n_prefixes = -1});
    run_one(&session, fixture_tokens(200), 200, greedy(1));
    expect_reuse(&session, device, parting_after(120), 125, 120);
    expect_reuse(&session, device, parting_after(100), 105, 0);
    expect_reuse(&session, device, parting_after(20), 25, 20); /* that one never went round */
    stop(&session);
}

/* Two stages have three more steps in flight. Long ones overwrite the window of the rows that have landed. */
CASE(ON_BOTH | HEAVY, a_cancelled_prompt_is_reused_only_if_its_steps_in_flight_spared_the_window)
{
    enum { N_COMPLETED = 128, N_TOKENS = 400 };
    static const int32_t trials[][2] = {{16, N_COMPLETED}, {64, 0}};
    for (size_t i = 0; i < COUNT(trials); i++) {
        struct session session = start_with_rings(
            device, (struct setup){.n_stages = 2, .chunk_rows = trials[i][0], .reuses = true});
        voltaic_token *tokens = fixture_tokens(N_TOKENS);
        for (size_t t = 0; t < N_TOKENS; t++) /* an end of a turn would leave a snapshot */
            tokens[t] += ends_generation(session.model, tokens[t]);
        struct outcome *cancelled = temporary(sizeof *cancelled);
        submit(&session, cancelled, tokens, N_TOKENS, greedy(1));
        for (int32_t n_computed = 0; n_computed < N_COMPLETED; n_computed += trials[i][0])
            assert_int_equal(advance(&session, cancelled, 1), VOLTAIC_EVENT_PROGRESS);
        voltaic_cancel(session.context, cancelled->request);
        run_all(&session, cancelled, 1);
        expect_reuse(&session, device, tokens, N_COMPLETED + 5, trials[i][1]);
        stop(&session);
    }
}

CASE(ON_BOTH | HEAVY, a_turn_is_edited_after_its_reply_has_gone_round_the_ring)
{
    enum { END_OF_TURN = 2, N_TURN = 60, N_PROMPT = 70 };
    struct session session = start_with_rings(device, (struct setup){.reuses = true});
    voltaic_token *tokens = fixture_tokens(N_PROMPT);
    tokens[N_TURN - 1] = END_OF_TURN;
    run_one(&session, tokens, N_PROMPT, greedy(RING_TOKENS));
    tokens[N_TURN + 1] ^= 1;
    expect_reuse(&session, device, tokens, N_PROMPT, N_TURN);
    stop(&session);
}

CASE(ON_BOTH, prompts_that_come_together_share_a_snapshot_of_the_rings)
{
    enum { N_SHARED = 150, N_TOKENS = 260, N_PROMPTS = 3 };
    struct session session =
        start_with_rings(device, (struct setup){.n_stages = 2, .n_parallel = N_PROMPTS, .reuses = true});
    struct session judge = start_without_rings("CPU", (struct setup){0});
    struct outcome *outcomes = temporary(N_PROMPTS * sizeof *outcomes);
    voltaic_token *prompts[N_PROMPTS];
    voltaic_request_options options = greedy(2);
    options.score_prompt = 1;
    for (int i = 0; i < N_PROMPTS; i++) {
        prompts[i] = fixture_tokens(N_TOKENS);
        prompts[i][N_SHARED] = i;
        submit(&session, &outcomes[i], prompts[i], N_TOKENS, options);
    }
    run_all(&session, outcomes, N_PROMPTS);
    for (int i = 0; i < N_PROMPTS; i++) {
        assert_int_equal(outcomes[i].n_cached, i ? N_SHARED - 1 : 0);
        expect_consistent(GEMMA3, device, &judge, prompts[i], &outcomes[i]);
    }
    stop(&session);
    stop(&judge);
}

CASE(ON_BOTH, an_embedding_is_the_same_from_rings)
{
    enum { N_TOKENS = 200, WIDTH = 128 };
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    struct session sessions[] = {
        start_with_rings(device, (struct setup){0}),
        start_without_rings(device,
                            (struct setup){.n_context = LONG_CONTEXT, .chunk_rows = 64, .n_prefixes = 128})};
    float embeddings[2][WIDTH];
    for (size_t i = 0; i < COUNT(sessions); i++) {
        OK(voltaic_embed(sessions[i].context, tokens, N_TOKENS, VOLTAIC_POOL_MEAN, embeddings[i], WIDTH,
                         &error));
        stop(&sessions[i]);
    }
    /* Both run the same steps. */
    expect_within("embedding", worst_difference(embeddings[0], embeddings[1], WIDTH), 0);
}

/* Returns the file's bytes. */
static const char *save(const struct session *session, size_t n_tokens, const char *path, size_t *n_bytes)
{
    voltaic_request kept = run_one(session, fixture_tokens(n_tokens), n_tokens, keeping())->request;
    OK(voltaic_state_save(session->context, kept, path, &error));
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    *n_bytes = facts.st_size;
    return read_file(path);
}

static void try_state(const char *device, int32_t n_tokens, const char *path)
{
    enum { TOKEN_BYTES = 2 * 256 * 2, ENVELOPE_BYTES = 48 };
    struct session rings = start_with_rings(device, (struct setup){.n_stages = 2, .chunk_rows = 24});
    struct session shared = start_without_rings(device, (struct setup){0});
    size_t n_bytes, n_shared_bytes;
    const char *from_shared = save(&shared, n_tokens, path, &n_shared_bytes);
    const char *from_rings = save(&rings, n_tokens, path, &n_bytes);
    assert_int_equal(n_bytes,
                     ENVELOPE_BYTES + n_tokens * (4 + TOKEN_BYTES) + 2 * min(n_tokens, WINDOW) * TOKEN_BYTES);
    assert_int_equal(n_shared_bytes, n_bytes);
    if (!is_card(device))
        assert_memory_equal(from_rings, from_shared, n_bytes);
    stop(&rings);
    stop(&shared);

    struct session sessions[] = {start_with_rings(device, (struct setup){0}),
                                 start_without_rings(device, (struct setup){.n_stages = 3})};
    for (struct session *session = sessions; session < sessions + COUNT(sessions); session++) {
        run_one(session, fixture_tokens(201) + 1, 200, greedy(1)); /* leaves other contents in the pages */
        OK(voltaic_state_load(session->context, path, &(voltaic_request){0}, &error));
        expect_reuse(session, device, fixture_tokens(n_tokens), n_tokens, n_tokens - 1);
        expect_reuse(session, device, fixture_tokens(n_tokens + 5), n_tokens + 5, n_tokens);
        expect_reuse(session, device, parting_after(n_tokens - 2), n_tokens,
                     n_tokens > WINDOW ? 0 : n_tokens - 2);
        stop(session);
    }
}

CASE(ON_BOTH | HEAVY, a_state_holds_only_the_window_and_opens_with_rings_or_without)
{
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    try_state(device, WINDOW, path);
    try_state(device, 150, path); /* whose window has the ring's end within it */
    unlink(path);
    rmdir(folder);
}

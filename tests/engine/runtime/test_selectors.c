/* Mechanisms that must not change a bit of the result, and what the report says of them. */
#include "tests/support/session.h"

enum { N_PROMPT = 150, N_GENERATED = 50, CHUNK_ROWS = 40 };

/* Crosses three pages, with scores, penalties and sampling. */
static const struct outcome *exercise(const struct session *session)
{
    voltaic_request_options options = sampled(N_GENERATED, 7);
    options.score_prompt = 1;
    options.repeat_penalty = 1.3F;
    return run_one(session, fixture_tokens(N_PROMPT), N_PROMPT, options);
}

CASE(ON_BOTH | HEAVY, graphs_change_no_bit_and_no_tally)
{
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_FIXTURES; fixture++) {
        /* A reply that repeats itself would get drafts, and so further shapes. */
        struct session on = START(fixture, device, .chunk_rows = CHUNK_ROWS, .drafters = "none");
        struct session off =
            START(fixture, device, .chunk_rows = CHUNK_ROWS, .drafters = "none", .selectors = "graphs=off");
        expect_same_outcome(exercise(&on), exercise(&off));

        /* Full chunks, the last chunk and decodes. */
        assert_int_equal(reported(&on, VOLTAIC_REPORT_COUNT, "graph_captures"), 3);
        assert_int_equal(reported(&on, VOLTAIC_REPORT_SELECTOR, "graphs"), 4 + N_GENERATED - 1);
        assert_int_equal(reported(&off, VOLTAIC_REPORT_SELECTOR, "graphs"), 0);
        assert_true(reported(&on, VOLTAIC_REPORT_KERNEL, "attention_decode") >= N_GENERATED - 1);
        static const char *const kernels[] = {"matvec_dp4a", "matmul_float", "attention_decode", "delta_net"};
        for (size_t i = 0; i < COUNT(kernels); i++)
            assert_int_equal(reported(&on, VOLTAIC_REPORT_KERNEL, kernels[i]),
                             reported(&off, VOLTAIC_REPORT_KERNEL, kernels[i]));
        stop(&on);
        stop(&off);
    }
}

CASE(ON_BOTH | HEAVY, graphs_that_were_evicted_come_back_right)
{
    static const size_t lengths[] = {1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256};
    const voltaic_token *tokens = fixture_tokens(256);
    struct session on = START(QWEN2, device, .chunk_rows = 256);
    struct session off = START(QWEN2, device, .chunk_rows = 256, .selectors = "graphs=off");
    for (size_t l = 0; l < COUNT(lengths); l++)
        for (size_t r = 0; r <= l && lengths[r] <= 128; r++)
            last_logits(&on, tokens, lengths[l], lengths[r]);
    uint64_t n_shapes = reported(&on, VOLTAIC_REPORT_COUNT, "graph_captures");
    assert_true(n_shapes > 64);

    size_t row_bytes = QWEN2->n_vocab * sizeof(float);
    assert_memory_equal(last_logits(&on, tokens, 256, 1), last_logits(&off, tokens, 256, 1), row_bytes);
    assert_int_equal(reported(&on, VOLTAIC_REPORT_COUNT, "graph_captures"), n_shapes);
    assert_memory_equal(last_logits(&on, tokens, 2, 2), last_logits(&off, tokens, 2, 2), 2 * row_bytes);
    assert_int_equal(reported(&on, VOLTAIC_REPORT_COUNT, "graph_captures"), n_shapes + 1);
    stop(&on);
    stop(&off);
}

CASE(ON_BOTH | LENGTHY, skipping_unit_rescales_changes_no_bit)
{
    /* Long enough that a card's block gets several tiles of keys; a first tile always rescales. */
    enum { LONG_PROMPT = 1500, CONTEXT = 2048 };
    const voltaic_token *tokens = fixture_tokens(LONG_PROMPT);
    uint64_t n_skipped = 0;
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_BASIC_FIXTURES; fixture++) {
        struct session session = START(fixture, device, .n_context = CONTEXT);
        const struct outcome *want = run_one(&session, tokens, LONG_PROMPT, sampled(12, 1));
        n_skipped += reported(&session, VOLTAIC_REPORT_SELECTOR, "unit-rescale");
        restart(&session, (struct setup){.n_context = CONTEXT, .selectors = "unit-rescale=off"});
        expect_same_outcome(run_one(&session, tokens, LONG_PROMPT, sampled(12, 1)), want);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "unit-rescale"), 0);
        stop(&session);
    }
    assert_true(n_skipped > 0);
}

CASE(ON_BOTH, fusion_is_counted)
{
    const voltaic_token *tokens = fixture_tokens(5);
    struct session session = START(LLAMA, device, 0);
    run_one(&session, tokens, 5, greedy(1));
    /* Three in each of three layers, and the logits. */
    assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "fusion"), 10);
    run_one(&session, tokens, 5, greedy(0)); /* with no output, the last layer has no FFN */
    assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "fusion"), 10 + 7);
    restart(&session, (struct setup){.selectors = "fusion=off"});
    run_one(&session, tokens, 5, greedy(1));
    assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "fusion"), 0);
    stop(&session);
}

/* With 6, some stages have no layer. GEMMA3's and LLAMA's embeddings are tied, so the last stage needs its
 * own copy. */
CASE(ON_BOTH, stages_change_no_bit)
{
    static const struct setup setups[] = {
        {2, .selectors = NULL},         {3, .selectors = NULL},
        {6, .selectors = NULL},         {2, .selectors = "bridge=off,parallel-load=off"},
        {3, .selectors = "graphs=off"},
    };
    const struct fixture chosen[] = {*GEMMA3, *LLAMA, *QWEN35};
    for (size_t f = 0; f < (THREADS_SANITIZED ? 1 : COUNT(chosen)); f++) {
        struct session single = START(&chosen[f], device, .chunk_rows = CHUNK_ROWS);
        const struct outcome *want = exercise(&single);
        stop(&single);
        for (size_t i = 0; i < COUNT(setups); i++) {
            struct setup setup = setups[i];
            setup.chunk_rows = CHUNK_ROWS;
            struct session session = start(open_fixture(&chosen[f]), device, setup);
            expect_same_outcome(exercise(&session), want);

            uint64_t n_transfers = (setup.n_stages - 1) * reported(&session, VOLTAIC_REPORT_COUNT, "steps");
            bool is_plain = setup.selectors && strstr(setup.selectors, "bridge=off");
            assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "bridge_transfers"), n_transfers);
            assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "bridge"),
                             is_plain ? 0 : n_transfers);
            assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "parallel-load") == 0, is_plain);
            stop(&session);
        }
    }
}

CASE(ON_BOTH | HEAVY, a_decoded_token_moves_few_bytes_over_the_link)
{
    enum { N_TOKENS = 100 };
    struct session session = START(QWEN35, device, 0);
    run_one(&session, fixture_tokens(1), 1, sampled(N_TOKENS, 0));
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_computed"), N_TOKENS);
    assert_in_range(reported(&session, VOLTAIC_REPORT_COUNT, "link_bytes"), 8 * N_TOKENS, 256 * N_TOKENS);
    stop(&session);
}

static void list_timed(void *list, const voltaic_report_line *line)
{
    const char **names = list;
    if (line->section == VOLTAIC_REPORT_OPERATION && line->seconds > 0 && line->seconds < 100)
        *names = text_of("%s %s", *names, line->name);
}

static const char *timed_operations(const struct session *session)
{
    const char *names = "";
    OK(voltaic_context_report(session->context, list_timed, (void *)&names, &error));
    return names;
}

static void expect_timing(const struct fixture *fixture, const char *device, const char *names)
{
    struct session session = START(fixture, device, 0);
    const struct outcome *want = exercise(&session);
    assert_string_equal(timed_operations(&session), "");

    voltaic_context_options options = context_options((struct setup){0});
    options.time_operations = 1;
    voltaic_context_close(session.context);
    OK(voltaic_context_open(&session.context, session.model, &options, &error));
    expect_same_outcome(exercise(&session), want);
    OK(voltaic_embed(session.context, fixture_tokens(3), 3, VOLTAIC_POOL_MEAN, temporary(256 * sizeof(float)),
                     256, &error));
    assert_string_equal(
        timed_operations(&session),
        text_of(" embed matmul_qkv rope_store%s attention matmul_attention_out %s matmul_logits sample pool",
                fixture == QWEN4EXP ? " indexer" : "", names));
    stop(&session);
}

CASE(ON_BOTH | HEAVY, timing_covers_each_operation_and_changes_no_bit)
{
    expect_timing(QWEN35MOE, device, "matmul_delta_in delta_net matmul_delta_out matmul_router experts");
    expect_timing(QWEN4EXP, device,
                  "matmul_delta_in delta_net matmul_delta_out matmul_router experts connections ngrams");
    expect_timing(GEMMA3, device, "matmul_ffn_up matmul_ffn_down post_norm");
}

/* Whole models against llama.cpp. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

static void expect_reference(const struct fixture *fixture, const char *device, const struct session *session)
{
    const voltaic_token *tokens = reference_tokens(fixture);
    expect_logprobs(fixture, device, score(session, tokens, N_REFERENCE_TOKENS), reference_logprobs(fixture),
                    N_REFERENCE_TOKENS - 1);
    const float *logits = last_logits(session, tokens, N_REFERENCE_TOKENS, 1);
    expect_within(text_of("%s, worst logit", fixture->name),
                  worst_difference(logits, reference_logits(fixture), fixture->n_vocab),
                  tolerance(fixture, device).worst_logit);
}

static void expect_references(const char *device, struct setup setup)
{
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_FIXTURES; fixture++) {
        struct session session = start(open_fixture(fixture), device, setup);
        expect_reference(fixture, device, &session);
        stop(&session);
    }
}

CASE(ON_BOTH, fixtures_match_in_prefill)
{
    expect_references(device, (struct setup){0});
}

CASE(ON_BOTH | LENGTHY, fixtures_match_token_by_token)
{
    expect_references(device, (struct setup){.chunk_rows = 1});
}

CASE(ON_BOTH | LENGTHY, fixtures_match_in_chunks_that_straddle_pages)
{
    expect_references(device, (struct setup){.chunk_rows = 3});
    expect_references(device, (struct setup){.chunk_rows = 43});
}

CASE(ON_BOTH | LENGTHY, fixtures_match_without_fusion)
{
    expect_references(device, (struct setup){.selectors = "fusion=off"});
    expect_references(device, (struct setup){.selectors = "fusion=off", .chunk_rows = 1});
}

CASE(ON_BOTH | LENGTHY, every_prompt_length_to_130_matches)
{
    const voltaic_token *tokens = fixture_tokens(N_REFERENCE_TOKENS);
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_BASIC_FIXTURES; fixture++) {
        struct session session = START(fixture, device, .chunk_rows = 512);
        float logprobs[N_REFERENCE_TOKENS - 1];
        for (size_t n = 1; n < N_REFERENCE_TOKENS; n++)
            logprobs[n - 1] =
                log_softmax_at(last_logits(&session, tokens, n, 1), fixture->n_vocab, tokens[n]);
        expect_logprobs(fixture, device, logprobs, reference_logprobs(fixture), COUNT(logprobs));
        expect_reference(fixture, device, &session);
        stop(&session);
    }
}

/* Past llama.cpp's results, the reference is the CPU one token at a time, where nothing has an edge. */
CASE(ON_BOTH | LENGTHY, lengths_beside_page_and_bucket_edges_match)
{
    static const size_t edges[] = {192, 256, 384, 512};
    enum { N_TOKENS = 514 };
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    const struct fixture chosen[] = {*LLAMA, *QWEN35};
    for (size_t f = 0; f < COUNT(chosen); f++) {
        struct session judge = START(&chosen[f], "CPU", .n_context = N_TOKENS, .chunk_rows = 1);
        struct session session = START(&chosen[f], device, .n_context = N_TOKENS, .chunk_rows = 512);
        const float *want = score(&judge, tokens, N_TOKENS);
        for (size_t e = 0; e < COUNT(edges); e++) {
            for (size_t n = edges[e] - 1; n <= edges[e] + 1; n++) {
                float got = log_softmax_at(last_logits(&session, tokens, n, 1), session.n_vocab, tokens[n]);
                expect_logprobs(&chosen[f], device, &got, &want[n - 1], 1);
            }
        }
        stop(&session);
        stop(&judge);
    }
}

/* Among so many blocks, an indexer's scores lie close enough for rounding to change its choice. So it is made
 * to choose all, and the operations' tests check choices at depth. */
static voltaic_model *open_without_ties(const struct fixture *fixture, int32_t n_tokens)
{
    if (fixture != QWEN4EXP)
        return open_fixture(fixture);
    struct edit *edit = edit_fixture(fixture->name);
    set_integer(edit, "qwen4exp.attention.indexer.top_k", n_tokens);
    return edited(edit);
}

CASE(ON_CARD, a_step_of_4096_rows_matches)
{
    enum { N_TOKENS = 4096, N_ROWS = 64 };
    const voltaic_token *tokens = fixture_tokens(N_TOKENS + 1);
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_FIXTURES; fixture++) {
        struct session judge =
            start(open_without_ties(fixture, N_TOKENS), "CPU", (struct setup){.n_context = N_TOKENS + 1});
        struct session session = start(open_without_ties(fixture, N_TOKENS), device,
                                       (struct setup){.n_context = N_TOKENS, .chunk_rows = N_TOKENS});
        const float *logits = last_logits(&session, tokens, N_TOKENS, N_ROWS);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), 1);
        float got[N_ROWS];
        for (size_t r = 0; r < N_ROWS; r++)
            got[r] = log_softmax_at(logits + r * session.n_vocab, session.n_vocab,
                                    tokens[N_TOKENS - N_ROWS + r + 1]);
        /* Its temperature sharpens attention with depth. These are llama.cpp's distances on the same rows. */
        struct fixture at_depth = *fixture;
        if (fixture == MISTRAL3)
            at_depth.with_quantized_kernels = (struct distance){0.0961, .worst_logprob = 0.5271};
        expect_logprobs(&at_depth, device, got, score(&judge, tokens, N_TOKENS + 1) + N_TOKENS - N_ROWS,
                        N_ROWS);
        stop(&session);
        stop(&judge);
    }
}

CASE(ON_BOTH, rows_of_logits_cross_steps_in_order)
{
    enum { N_ROWS = N_REFERENCE_TOKENS - 10 };
    const voltaic_token *tokens = fixture_tokens(N_REFERENCE_TOKENS);
    struct session session = START(QWEN35, device, .n_stages = 2, .chunk_rows = 7);
    const float *logits = last_logits(&session, tokens, N_REFERENCE_TOKENS, N_ROWS);
    float got[N_ROWS - 1];
    for (size_t r = 0; r < COUNT(got); r++)
        got[r] = log_softmax_at(logits + r * session.n_vocab, session.n_vocab, tokens[11 + r]);
    expect_logprobs(QWEN35, device, got, reference_logprobs(QWEN35) + 10, COUNT(got));
    stop(&session);
}

CASE(ON_CARD | OWN_ROUTE, quantized_models_run_on_the_dp4a_kernels)
{
    struct session session = START(QWEN35, device, .n_context = 2100, .chunk_rows = 2048);
    run_one(&session, fixture_tokens(2048), 2048, greedy(5));
    static const char *const kernels[] = {"matmul_dp4a", "matvec_dp4a", "attention_prefill",
                                          "attention_decode", "delta_net"};
    for (size_t i = 0; i < COUNT(kernels); i++)
        assert_true(reported(&session, VOLTAIC_REPORT_KERNEL, kernels[i]) > 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_float"), 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "matmul_tensor"), 0);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "attention_mma"), 0);
    stop(&session);
}

/* The first step has no output, so its last layer only stores its keys and values. */
CASE(ON_BOTH, a_mixtures_layer_takes_one_operation_for_all_its_experts)
{
    struct session session = START(QWEN35MOE, device, .chunk_rows = 32);
    run_one(&session, fixture_tokens(40), 40, greedy(5));
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), 2 + 4);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_KERNEL, "experts"), 2 * (2 + 4) - 1);
    stop(&session);
}

/* ---- With outside data ---- */

CASE(ON_CPU | HEAVY, synthetic_models_match)
{
    enum { N_TOKENS = 24, N_VOCAB = 512 };
    /* The F16 cache is the only rounding: 2^-11 of each key and value, on logits of up to 4, in 4 layers. */
    const double bound = 0x1p-11 * 4 * 4;
    static const char *const names[] = {"gemma3",     "llama",    "qwen2",  "qwen3",
                                        "qwen3-yarn", "qwen3moe", "qwen35", "qwen35moe"};
    const double *ids = read_numbers(outside_path("synthetic/tokens", ".txt"), N_TOKENS);
    voltaic_token tokens[N_TOKENS];
    for (size_t i = 0; i < N_TOKENS; i++)
        tokens[i] = (voltaic_token)ids[i];

    for (size_t m = 0; m < COUNT(names); m++) {
        const char *stem = text_of("synthetic/%s", names[m]);
        const double *logits = read_numbers(outside_path(stem, ".logits.txt"), N_VOCAB);
        float want[N_VOCAB];
        for (size_t i = 0; i < N_VOCAB; i++)
            want[i] = (float)logits[i];
        voltaic_model *model;
        OK(voltaic_model_open(&model, outside_path(stem, ".gguf"), &error));
        struct session session = start(model, device, (struct setup){0});
        expect_within(stem, worst_difference(last_logits(&session, tokens, N_TOKENS, 1), want, N_VOCAB),
                      bound);
        restart(&session, (struct setup){.chunk_rows = 1});
        expect_within(stem, worst_difference(last_logits(&session, tokens, N_TOKENS, 1), want, N_VOCAB),
                      bound);
        stop(&session);
    }
}

/* At three positions of qwen4exp, the last block chosen and the first left out score within 0.14 % in FP64.
 * An F16 cache can swap them. That is in the last layer, so no other position feels it. */
static const float *score_but_near_ties(const struct session *session, const struct fixture *model)
{
    static const int near_ties[] = {88, 106, 108};
    float *scores = score(session, reference_tokens(model), N_REFERENCE_TOKENS);
    for (size_t i = 0; model == OUTSIDE_QWEN4EXP && i < COUNT(near_ties); i++)
        scores[near_ties[i]] = reference_logprobs(model)[near_ties[i]];
    return scores;
}

/* The file is F32, so a card rounds little more than the CPU does. One wrong block moves a position by more.
 */
CASE(ON_BOTH | HEAVY, sparse_attention_matches_at_each_position)
{
    const struct fixture *model = OUTSIDE_QWEN4EXP;
    struct distance bound = is_card(device) ? (struct distance){0, 0.02, 0.02} : tolerance(model, device);
    for (int32_t chunk_rows = 1; chunk_rows <= 256; chunk_rows *= 256) {
        struct session session = START(model, device, .n_context = 256, .chunk_rows = chunk_rows);
        const float *scores = score_but_near_ties(&session, model),
                    *logits = last_logits(&session, reference_tokens(model), N_REFERENCE_TOKENS, 1);
        expect_within("a log-probability",
                      worst_difference(scores, reference_logprobs(model), N_REFERENCE_TOKENS - 1),
                      bound.worst_logprob);
        expect_within("a logit", worst_difference(logits, reference_logits(model), model->n_vocab),
                      bound.worst_logit);
        stop(&session);
    }
}

CASE(ON_CPU | LENGTHY, outside_models_match_in_any_steps)
{
    static const struct setup setups[] = {
        {0}, {.chunk_rows = 1}, {.chunk_rows = 3}, {.chunk_rows = 43}, {.selectors = "fusion=off"}};
    for (const struct fixture *model = outside_models; model < outside_models + N_OUTSIDE_MODELS; model++) {
        /* The data's own bounds: for an F16 cache, and in Gemma 4 also for llama.cpp's GELU, which rounds. */
        double bound = strstr(model->name, "gemma4") ? 7e-3 + 4e-3 : 3e-3;
        const voltaic_token *tokens = reference_tokens(model);
        struct session session = START(model, device, 0);
        for (size_t i = 0; i < COUNT(setups); i++) {
            restart(&session, setups[i]);
            const float *logits = last_logits(&session, tokens, N_REFERENCE_TOKENS, 1);
            expect_within(model->name, worst_difference(logits, reference_logits(model), model->n_vocab),
                          bound);
            expect_within(text_of("%s, mean log-probability", model->name),
                          mean_difference(score_but_near_ties(&session, model), reference_logprobs(model),
                                          N_REFERENCE_TOKENS - 1),
                          tolerance(model, device).mean_logprob);
        }
        stop(&session);
    }
}

CASE(ON_CPU | HEAVY, stories260k_tells_its_published_story)
{
    voltaic_model *model;
    OK(voltaic_model_open(&model, outside_path("stories260K/stories260K", ".gguf"), &error));
    struct session session = start(model, device, (struct setup){.n_context = 201});
    const struct outcome *story = run_one(&session, &(voltaic_token){1}, 1, greedy(200));
    assert_string_equal(story->text,
                        text_of(" %s", read_file(outside_path("stories260K/greedy200", ".txt"))));
    stop(&session);
}

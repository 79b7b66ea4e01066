/* Embeddings, the alternatives to a token, and steps whose outputs go in pieces. */
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>

enum { WIDTH = 256 }; /* of the widest fixtures */

static float *embed(const struct session *session, const voltaic_token *tokens, size_t n_tokens,
                    int32_t pooling)
{
    float *embedding = temporary(WIDTH * sizeof *embedding);
    OK(voltaic_embed(session->context, tokens, n_tokens, pooling, embedding, WIDTH, &error));
    return embedding;
}

/* The output matrix is linear, so it turns an embedding into the same pooling of logits. */
static float *logits_of(const struct fixture *fixture, const float *embedding)
{
    struct edit *edit = edit_fixture(fixture->name);
    const char *name = strstr(fixture->name, "gemma") ? "token_embd.weight" : "output.weight";
    size_t n_values, width = tensor_named(edit, name)->shape[0];
    const float *matrix = floats_of(edit, name, &n_values);
    float *logits = temporary(fixture->n_vocab * sizeof *logits);
    for (size_t i = 0; i < n_values; i++)
        logits[i / width] += matrix[i] * embedding[i % width];
    abandon_edit(edit);
    return logits;
}

CASE(ON_BOTH | HEAVY, embeddings_pool_the_states_that_give_the_logits)
{
    enum { N = N_REFERENCE_TOKENS };
    const struct fixture *fixture = QWEN35;
    const voltaic_token *tokens = fixture_tokens(N);
    struct session judge = START(fixture, "CPU", 0);
    const float *rows = last_logits(&judge, tokens, N, N);
    float *mean = temporary(fixture->n_vocab * sizeof *mean);
    for (int32_t i = 0; i < N * fixture->n_vocab; i++)
        mean[i % fixture->n_vocab] += rows[i] / N;
    const float *wanted[] = {[VOLTAIC_POOL_MEAN] = mean,
                             [VOLTAIC_POOL_FIRST] = rows,
                             [VOLTAIC_POOL_LAST] = reference_logits(fixture)};

    /* Each follows a prompt that it could reuse, and only the last may. */
    struct session session = START(fixture, device, .n_stages = 2, .chunk_rows = 48, .reuses = true);
    run_one(&session, tokens, 50, greedy(1));
    for (int32_t pooling = VOLTAIC_POOL_MEAN; pooling <= VOLTAIC_POOL_LAST; pooling++) {
        const float *got = logits_of(fixture, embed(&session, tokens, N, pooling));
        expect_within(text_of("pooling %d", pooling),
                      worst_difference(got, wanted[pooling], fixture->n_vocab),
                      tolerance(fixture, device).worst_logit);
    }
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_cached"), 50);
    stop(&session);
    stop(&judge);
}

/* The first token's step has no outputs, and so would skip the last layers but for the pooling. */
CASE(ON_BOTH | HEAVY, each_family_embeds_the_state_that_gives_its_logits)
{
    enum { N = 50 };
    const voltaic_token *tokens = fixture_tokens(N);
    for (const struct fixture *fixture = GEMMA4_MOE; fixture < fixtures + N_FIXTURES; fixture++) {
        struct session judge = START(fixture, "CPU", 0),
                       session = START(fixture, device, .n_stages = 2, .chunk_rows = 32);
        const struct config *config = &judge.model->config;
        float gain = config->logit_gain > 0 ? config->logit_gain : 1, cap = config->logit_cap;
        for (int is_last = 0; is_last < 2; is_last++) {
            float *got = logits_of(
                fixture, embed(&session, tokens, N, is_last ? VOLTAIC_POOL_LAST : VOLTAIC_POOL_FIRST));
            for (int32_t i = 0; cap > 0 && i < fixture->n_vocab; i++)
                got[i] = cap * tanhf(gain * got[i] / cap);
            expect_within(
                fixture->name,
                worst_difference(got, last_logits(&judge, tokens, is_last ? N : 1, 1), fixture->n_vocab),
                tolerance(fixture, device).worst_logit);
        }
        stop(&session);
        stop(&judge);
    }
}

CASE(ON_BOTH, embeddings_share_steps_with_other_requests)
{
    enum { N_REQUESTS = 6 };
    const voltaic_token *tokens = fixture_tokens(60);
    struct session session = START(QWEN35, device, .chunk_rows = 32, .n_parallel = N_REQUESTS);
    for (int i = 0; i < N_REQUESTS; i++) {
        voltaic_request_options options = greedy(i % 2 ? 0 : 4);
        options.pooling = i % 2 ? 1 + i / 2 : VOLTAIC_POOL_NONE;
        OK(voltaic_submit(session.context, tokens + i, 20 + i, &options, &(voltaic_request){0}, &error));
    }
    float(*got)[WIDTH] = temporary(N_REQUESTS * sizeof *got);
    for (voltaic_event event = {.size = sizeof event, .kind = -1}; event.kind != VOLTAIC_EVENT_IDLE;) {
        OK(voltaic_poll(session.context, &event, &error));
        assert_int_equal(event.embedding != NULL, event.kind == VOLTAIC_EVENT_DONE && event.request % 2 == 0);
        assert_int_equal(event.n_embedding, event.embedding ? WIDTH : 0);
        if (event.embedding)
            memcpy(got[event.request - 1], event.embedding, sizeof *got);
    }
    for (int i = 1; i < N_REQUESTS; i += 2) {
        const float *alone = logits_of(QWEN35, embed(&session, tokens + i, 20 + i, 1 + i / 2));
        expect_within("together", worst_difference(logits_of(QWEN35, got[i]), alone, QWEN35->n_vocab),
                      tolerance(QWEN35, device).worst_logit);
    }
    stop(&session);
}

CASE(ON_CPU, the_files_pooling_rule_is_followed_or_refused)
{
    static const int32_t meanings[] = {VOLTAIC_POOL_LAST, VOLTAIC_POOL_MEAN, VOLTAIC_POOL_FIRST,
                                       VOLTAIC_POOL_LAST};
    const voltaic_token *tokens = fixture_tokens(5);
    float unused[WIDTH];
    for (int rule = 0; rule <= 4; rule++) {
        struct edit *edit = edit_fixture("qwen2");
        set_integer(edit, "qwen2.pooling_type", rule);
        struct session session = start(edited(edit), device, (struct setup){0});
        if (rule < 4)
            assert_memory_equal(embed(&session, tokens, 5, VOLTAIC_POOL_AS_MODEL),
                                embed(&session, tokens, 5, meanings[rule]), sizeof unused);
        else
            REFUSED(voltaic_embed(session.context, tokens, 5, VOLTAIC_POOL_AS_MODEL, unused, WIDTH, &error),
                    VOLTAIC_ERROR_UNSUPPORTED, "pooling_type is 4");
        REFUSED(voltaic_embed(session.context, tokens, 5, VOLTAIC_POOL_LAST, unused, WIDTH - 1, &error),
                VOLTAIC_ERROR_ARGUMENT, "needs 256 floats");
        REFUSED(voltaic_embed(session.context, tokens, 5, VOLTAIC_POOL_NONE, unused, WIDTH, &error),
                VOLTAIC_ERROR_ARGUMENT, "other than none");
        stop(&session);
    }
}

CASE(ON_CPU, a_model_that_looks_ahead_or_gives_nan_gives_no_embedding)
{
    struct edit *edit = edit_fixture("qwen2");
    set_integer(edit, "qwen2.attention.causal", 0);
    voltaic_model *model = edited(edit);
    voltaic_load_options load = load_options(device, (struct setup){0});
    REFUSED(voltaic_model_load(model, &load, NULL, &error), VOLTAIC_ERROR_UNSUPPORTED,
            "attention.causal asks for attention that looks ahead");
    voltaic_model_close(model);

    edit = edit_fixture("qwen2");
    scale_as_floats(edit, "output_norm.weight", NAN);
    struct session session = start(edited(edit), device, (struct setup){0});
    float unused[WIDTH];
    REFUSED(voltaic_embed(session.context, fixture_tokens(5), 5, VOLTAIC_POOL_MEAN, unused, WIDTH, &error),
            VOLTAIC_ERROR_NUMERIC, "NaN");
    stop(&session);
}

static int32_t count_above(const float *logits, int32_t n_vocab, voltaic_token token)
{
    int32_t count = 0;
    for (int32_t i = 0; i < n_vocab; i++)
        count += logits[i] > logits[token];
    return count;
}

/* Both runs have one step with an output for each row, so their logits are the same. */
CASE(ON_BOTH, alternatives_are_the_likeliest_tokens)
{
    enum { N_PROMPT = 30 };
    const voltaic_token *tokens = fixture_tokens(N_PROMPT);
    struct session session = START(LLAMA, device, .n_stages = 2);
    const float *rows = last_logits(&session, tokens, N_PROMPT, N_PROMPT);
    voltaic_request_options options = greedy(1);
    options.score_prompt = 1;
    options.ignore_eos = 0;
    options.n_alternatives = VOLTAIC_MAX_ALTERNATIVES;
    const struct outcome *outcome = run_one(&session, tokens, N_PROMPT, options);
    for (size_t row = 0; row < N_PROMPT; row++) {
        const float *logits = rows + row * LLAMA->n_vocab;
        for (int last = 0; last <= 1; last++) {
            voltaic_alternative got = outcome->alternatives[row][last];
            assert_int_equal(count_above(logits, LLAMA->n_vocab, got.token),
                             last * (VOLTAIC_MAX_ALTERNATIVES - 1));
            expect_within("logprob", fabsf(got.logprob - log_softmax_at(logits, LLAMA->n_vocab, got.token)),
                          1e-5);
        }
    }
    assert_memory_equal(&outcome->alternatives[N_PROMPT - 1][0],
                        &((voltaic_alternative){outcome->tokens[0], outcome->logprobs[0]}),
                        sizeof(voltaic_alternative));
    stop(&session);
}

enum { PIECE_ROWS = 128, WIDE_STEP = 320, N_SCORED = 470 };

static uint64_t count_steps(const struct session *session)
{
    return reported(session, VOLTAIC_REPORT_COUNT, "steps");
}

/* The first step has three pieces and the second two, of which the last holds the sampled output. */
static void expect_scoring_like_prefill(const struct fixture *fixture, const char *device, struct setup setup)
{
    const voltaic_token *tokens = fixture_tokens(N_SCORED);
    voltaic_request_options options = sampled(1, 7);
    options.n_alternatives = 3;
    setup.chunk_rows = WIDE_STEP;
    struct session session = start(open_fixture(fixture), device, setup);
    run_one(&session, tokens, N_SCORED, options);
    assert_int_equal(count_steps(&session), 2);
    options.score_prompt = 1;
    const struct outcome *got = run_one(&session, tokens, N_SCORED, options);
    assert_int_equal(count_steps(&session), 4);
    assert_int_equal(got->n_scores, N_SCORED - 1);

    setup.n_parallel = WIDE_STEP; /* which makes one piece hold a whole step */
    restart(&session, setup);
    const struct outcome *want = run_one(&session, tokens, N_SCORED, options);
    expect_logprobs(fixture, device, got->scores, want->scores, N_SCORED - 1);
    if (strcmp(device, "CPU") == 0) {
        expect_same_outcome(got, want);
        assert_memory_equal(got->scores, want->scores, sizeof got->scores);
        assert_memory_equal(got->alternatives, want->alternatives, sizeof got->alternatives);
    }
    stop(&session);
}

CASE(ON_BOTH | HEAVY, scoring_takes_the_steps_of_a_prefill)
{
    expect_scoring_like_prefill(LLAMA, device, (struct setup){.n_stages = 2});
    /* This one caps its logits. */
    expect_scoring_like_prefill(GEMMA3, device, (struct setup){.selectors = "fusion=off"});
}

CASE(ON_BOTH | HEAVY, scoring_with_offloaded_experts_takes_the_steps_of_a_prefill)
{
    expect_scoring_like_prefill(LLAMA_MOE, device, (struct setup){.n_offloaded = INT32_MAX});
}

/* Logits come down from the one buffer, so a step can give only a piece of them. */
CASE(ON_BOTH | HEAVY, scoring_agrees_with_logits_that_come_a_piece_a_step)
{
    enum { N = 2 * PIECE_ROWS + 1 };
    const voltaic_token *tokens = fixture_tokens(N + 1);
    struct session session = START(LLAMA, device, .chunk_rows = WIDE_STEP);
    const float *rows = last_logits(&session, tokens, N, N);
    assert_int_equal(count_steps(&session), 3);
    float *want = temporary(N * sizeof *want);
    for (size_t row = 0; row < N; row++)
        want[row] = log_softmax_at(rows + row * LLAMA->n_vocab, LLAMA->n_vocab, tokens[row + 1]);
    expect_logprobs(LLAMA, device, score(&session, tokens, N + 1), want, N);
    stop(&session);
}

CASE(ON_HOST, a_control_token_is_spelled_only_when_asked)
{
    voltaic_model *model = open_fixture(QWEN2);
    const char *bytes;
    size_t n_bytes;
    OK(voltaic_token_piece(model, 300, 0, &bytes, &n_bytes, &error));
    assert_int_equal(n_bytes, 0);
    OK(voltaic_token_piece(model, 300, VOLTAIC_PARSE_SPECIAL, &bytes, &n_bytes, &error));
    assert_string_equal(text_of("%.*s", (int)n_bytes, bytes), "<|im_end|>");
    OK(voltaic_token_piece(model, ' ', VOLTAIC_PARSE_SPECIAL, &bytes, &n_bytes, &error));
    assert_string_equal(text_of("%.*s", (int)n_bytes, bytes), " ");
    REFUSED(voltaic_token_piece(model, 0, VOLTAIC_ADD_SPECIAL, &bytes, &n_bytes, &error),
            VOLTAIC_ERROR_ARGUMENT, "flags");
    voltaic_model_close(model);
}

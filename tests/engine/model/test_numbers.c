/* Extreme values, and very many pages. */
#include "gguf/bits.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>

#define UP "blk.2.ffn_up.weight"
#define DOWN "blk.2.ffn_down.weight"

enum { LONG_TEXT = 512 };

/* The activations of LLAMA's last FFN, which are near 1, then pass FP16's largest value. Each block of its
 * types begins with the scale. */
static struct edit *with_huge_activations(void)
{
    struct edit *edit = edit_fixture(LLAMA->name);
    struct tensor *up = tensor_named(edit, UP);
    uint8_t *blocks = memcpy(temporary(up->bytes), up->data, up->bytes);
    for (size_t at = 0; at < up->bytes; at += type_info(up->type)->block_bytes) {
        uint16_t scale = float_to_half(load_half(blocks + at) * 0x1p17F);
        memcpy(blocks + at, &scale, sizeof scale);
    }
    up->data = blocks;
    return edit;
}

/* The scored text is short, so the last logits are what exercises a step of 512. */
static void expect_match_at_each_width(struct session *session, const char *device, struct session *judge)
{
    static const int32_t widths[] = {1, 63, 64, 65, LONG_TEXT};
    const voltaic_token *tokens = fixture_tokens(LONG_TEXT);
    const float *want = score(judge, tokens, N_REFERENCE_TOKENS);
    const float *want_logits = last_logits(judge, tokens, LONG_TEXT, 1);
    for (size_t i = 0; i < COUNT(widths); i++) {
        restart(session, (struct setup){.chunk_rows = widths[i]});
        expect_logprobs(LLAMA, device, score(session, tokens, N_REFERENCE_TOKENS), want,
                        N_REFERENCE_TOKENS - 1);
        expect_within(
            text_of("logits at %d rows", widths[i]),
            worst_difference(last_logits(session, tokens, LONG_TEXT, 1), want_logits, LLAMA->n_vocab),
            tolerance(LLAMA, device).worst_logit);
    }
    stop(session);
    stop(judge);
}

CASE(ON_BOTH | LENGTHY, huge_activations_that_a_float_matrix_undoes_change_nothing)
{
    struct edit *edit = with_huge_activations();
    scale_as_floats(edit, DOWN, 0x1p-17F);
    struct session session = start(edited(edit), device, (struct setup){0});
    struct session judge = START(LLAMA, "CPU", 0);
    expect_match_at_each_width(&session, device, &judge);
}

CASE(ON_CARD, huge_activations_into_a_quantized_matrix_match_fp32)
{
    struct session session = start(edited(with_huge_activations()), device, (struct setup){0});
    struct session judge = start(edited(with_huge_activations()), "CPU", (struct setup){0});
    expect_match_at_each_width(&session, device, &judge);
}

static voltaic_model *with_bf16_ffn(float factor)
{
    struct edit *edit = edit_fixture(LLAMA->name);
    scale_as_floats(edit, UP, factor);
    scale_as_floats(edit, DOWN, 1 / factor);
    make_bf16(edit, UP);
    make_bf16(edit, DOWN);
    return edited(edit);
}

/* Weights near 0.05 become 1e5 in one matrix and 2e-8 in the next. */
CASE(ON_BOTH | LENGTHY, bf16_weights_outside_the_range_of_fp16_match)
{
    struct session session = start(with_bf16_ffn(0x1p21F), device, (struct setup){0});
    struct session judge = start(with_bf16_ffn(1), "CPU", (struct setup){0});
    expect_match_at_each_width(&session, device, &judge);
}

CASE(ON_BOTH | HEAVY, nan_fails_one_request_and_spares_the_others)
{
    /* The poison is the end token, which the others are forbidden to sample. */
    enum { POISON = 300, N_PROMPT = 70, VICTIM = 1, N_REQUESTS = 3 };
    struct edit *edit = edit_fixture(QWEN35->name);
    size_t n_values;
    float *table = floats_of(edit, "token_embd.weight", &n_values);
    table[n_values / QWEN35->n_vocab * POISON] = NAN;
    struct setup setup = {.n_parallel = N_REQUESTS};
    struct session session = start(edited(edit), device, setup);

    /* The victim asks for one token, so that the steps are the same whether it fails or not. */
    struct outcome(*outcomes)[N_REQUESTS] = temporary(2 * sizeof *outcomes);
    const struct outcome *next[2];
    const voltaic_token *healthy = fixture_tokens(400) + N_REFERENCE_TOKENS;
    voltaic_token victim[N_PROMPT];
    for (int poisoned = 0; poisoned <= 1; poisoned++) {
        restart(&session, setup);
        memcpy(victim, healthy + 100, sizeof victim);
        victim[20] = poisoned ? POISON : 0;
        for (int i = 0; i < N_REQUESTS; i++)
            submit(&session, &outcomes[poisoned][i], i == VICTIM ? victim : healthy + i, N_PROMPT,
                   sampled(i == VICTIM ? 1 : 20, i));
        run_all(&session, outcomes[poisoned], N_REQUESTS);
        /* Between them, these take every slot again, and the pages that hold NaN. */
        struct outcome *later = temporary(N_REQUESTS * sizeof *later);
        for (int i = 0; i < N_REQUESTS; i++)
            submit(&session, &later[i], healthy + i, 5, sampled(80, i));
        run_all(&session, later, N_REQUESTS);
        next[poisoned] = later;
    }

    const struct outcome *failed = &outcomes[1][VICTIM];
    assert_int_equal(failed->failure.status, VOLTAIC_ERROR_NUMERIC);
    assert_int_equal(failed->n_generated, 0);
    expect_phrase(failed->failure.message, "NaN or infinity at position 69");
    for (int i = 0; i < N_REQUESTS; i++) {
        if (i != VICTIM)
            expect_same_outcome(&outcomes[1][i], &outcomes[0][i]);
        expect_same_outcome(&next[1][i], &next[0][i]);
    }

    float *results = temporary(QWEN35->n_vocab * sizeof *results);
    REFUSED(voltaic_score(session.context, victim, N_PROMPT, results, N_PROMPT - 1, &error),
            VOLTAIC_ERROR_NUMERIC, "NaN");
    REFUSED(voltaic_logits(session.context, victim, N_PROMPT, 1, results, QWEN35->n_vocab, &error),
            VOLTAIC_ERROR_NUMERIC, "NaN");
    assert_int_equal(run_one(&session, victim, N_PROMPT, sampled(50, 0))->failure.status,
                     VOLTAIC_ERROR_NUMERIC);
    stop(&session);
}

/* A request reserves its pages without touching them, so the first one only pushes the second's far out. */
CASE(ON_BOTH, pages_past_65535_match)
{
    enum { N_RESERVED = 65536 * 64 };
    struct setup setup = {.n_context = N_RESERVED + 256, .chunk_rows = 128, .n_parallel = 2};
    voltaic_model *model = open_fixture(QWEN2);
    voltaic_load_options load = load_options(device, setup);
    voltaic_context_options options = context_options(setup);
    if (voltaic_model_plan(model, &load, &options, NULL, NULL, NULL) == VOLTAIC_ERROR_MEMORY) {
        voltaic_model_close(model);
        skip();
    }
    struct session session = start(model, device, setup);
    const voltaic_token *tokens = fixture_tokens(N_REFERENCE_TOKENS);
    struct outcome *outcomes = temporary(2 * sizeof *outcomes);
    voltaic_request_options scoring = greedy(0);
    scoring.score_prompt = 1;
    submit(&session, &outcomes[0], tokens, 1, greedy(N_RESERVED));
    submit(&session, &outcomes[1], tokens, N_REFERENCE_TOKENS, scoring);
    while (!outcomes[1].finish)
        advance(&session, outcomes, 2);
    assert_int_equal(outcomes[0].finish, VOLTAIC_FINISH_NONE);
    expect_logprobs(QWEN2, device, outcomes[1].scores, reference_logprobs(QWEN2), N_REFERENCE_TOKENS - 1);
    stop(&session);
}

/* The bounds are a quarter above the figures in docs/limits.md, so that those stay true. */
CASE(ON_BOTH | HEAVY, a_quantized_cache_diverges_as_documented)
{
    static const double documented[][N_BASIC_FIXTURES] = {{0.034, 0.081, 0.032, 0.009},
                                                          {0.48, 1.02, 0.50, 0.14}};
    const voltaic_token *tokens = fixture_tokens(N_REFERENCE_TOKENS);
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_BASIC_FIXTURES; fixture++) {
        struct session session = START(fixture, device, 0);
        const float *with_f16 = score(&session, tokens, N_REFERENCE_TOKENS);
        for (size_t i = 0; i < COUNT(documented); i++) {
            restart(&session, (struct setup){.cache_type = i ? "q4_0" : "q8_0"});
            double moved = mean_difference(score(&session, tokens, N_REFERENCE_TOKENS), with_f16,
                                           N_REFERENCE_TOKENS - 1);
            assert_true(moved > 0);
            /* On a card, any change also rounds the later activations differently. */
            double noise = is_card(device) ? tolerance(fixture, device).mean_logprob : 0;
            expect_within(fixture->name, moved, 1.25 * documented[i][fixture - fixtures] + noise);
        }
        stop(&session);
    }
}

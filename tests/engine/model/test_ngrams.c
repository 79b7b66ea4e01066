/* The table of n-grams, which stays in its file. test_changed_file.c changes that file under it. */
#include "tests/support/refusal.h"
#include "tests/support/session.h"

#define TABLE "per_layer_token_embd.weight"

enum { N_TOKENS = 24, N_HEADS = 4, ROW_LENGTH = 32 };

struct run {
    const float *scores;
    voltaic_stage_info stage;
    uint64_t n_uploaded, link_bytes;
};

static void take_stage(void *run, const voltaic_stage_info *stage)
{
    ((struct run *)run)->stage = *stage;
}

static int32_t take_progress(void *run, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)done_bytes;
    ((struct run *)run)->n_uploaded = total_bytes;
    return 0;
}

/* With offloaded experts, so that the plan has pinned memory too. */
static struct run run_edited(struct edit *edit, const char *device)
{
    struct run run = {0};
    struct setup setup = {.n_context = 64, .n_offloaded = INT32_MAX};
    struct session session = {.model = edited(edit)};
    voltaic_load_options load = load_options(device, setup);
    voltaic_context_options options = context_options(setup);
    load.progress = take_progress;
    load.user = &run;
    OK(voltaic_model_plan(session.model, &load, &options, take_stage, &run, &error));
    OK(voltaic_model_load(session.model, &load, &options, &error));
    restart(&session, setup);
    run.scores = score(&session, fixture_tokens(N_TOKENS + 1), N_TOKENS + 1);
    run.link_bytes = reported(&session, VOLTAIC_REPORT_COUNT, "link_bytes");
    stop(&session);
    return run;
}

/* The rows move behind a hole of 72 GiB, so that neither their numbers nor their offsets fit 32 bits. */
CASE(ON_BOTH, a_huge_table_is_neither_uploaded_nor_pinned)
{
    const uint64_t n_skipped = (uint64_t)1 << 32;
    struct edit *edit = edit_fixture(QWEN4EXP->name);
    struct tensor *table = tensor_named(edit, TABLE);
    table->hole_bytes = n_skipped * type_bytes(table->type, ROW_LENGTH);
    table->shape[1] += (int64_t)n_skipped;
    const uint64_t offsets[N_HEADS] = {n_skipped, n_skipped + 101, n_skipped + 204, n_skipped + 311};
    set_long_integers(edit, "qwen4exp.ple.head_offsets", offsets, N_HEADS);

    struct run huge = run_edited(edit, device), small = run_edited(edit_fixture(QWEN4EXP->name), device);
    assert_memory_equal(huge.scores, small.scores, N_TOKENS * sizeof(float));
    assert_true(small.n_uploaded > 0 && small.stage.host_bytes > 0);
    assert_int_equal(huge.n_uploaded, small.n_uploaded);
    assert_int_equal(huge.stage.weight_bytes, small.stage.weight_bytes);
    assert_int_equal(huge.stage.host_bytes, small.stage.host_bytes);
    assert_int_equal(huge.link_bytes, small.link_bytes);
}

CASE(ON_BOTH, a_table_may_be_quantized_or_have_a_scale)
{
    const float *want = run_edited(edit_fixture(QWEN4EXP->name), device).scores;
    for (int has_scale = 0; has_scale < 2; has_scale++) {
        struct edit *edit = edit_fixture(QWEN4EXP->name);
        assert_int_equal(tensor_named(edit, TABLE)->type, TYPE_IQ4_NL);
        scale_as_floats(edit, TABLE, 0.25F);
        if (has_scale)
            *add_floats(edit, "per_layer_token_embd.scale", 1, 1, 1) = 4;
        assert_int_equal(worst_difference(run_edited(edit, device).scores, want, N_TOKENS) == 0, has_scale);
    }
}

CASE(ON_HOST, a_table_that_lacks_a_row_is_refused)
{
    struct edit *edit = edit_fixture(QWEN4EXP->name);
    tensor_named(edit, TABLE)->shape[1]--;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, TABLE " has the shape [32, 419], expected at least [32, 420]");

    static const struct {
        const char *key;
        uint64_t numbers[N_HEADS];
        const char *phrase;
    } cases[] = {
        {"head_offsets", {0, INT64_MAX, 0, 0}, "expected at least [32, 9223372036854775910]"},
        {"head_offsets", {0, UINT64_MAX, 0, 0}, "head_offsets must have 4 whole numbers from 0 up"},
        {"head_vocab_sizes", {1, 1, 0, 1}, "head_vocab_sizes must have 4 whole numbers from 1 up"},
        {"layers", {0, 1, 2, 3}, "ple.layers has several layers"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        edit = edit_fixture(QWEN4EXP->name);
        set_long_integers(edit, text_of("qwen4exp.ple.%s", cases[i].key), cases[i].numbers, N_HEADS);
        expect_refusal(edit,
                       strcmp(cases[i].key, "layers") ? VOLTAIC_ERROR_FORMAT : VOLTAIC_ERROR_UNSUPPORTED,
                       cases[i].phrase);
    }
}

/* One stage otherwise queues nothing behind a long step. */
CASE(ON_BOTH | HEAVY, a_prompts_rows_are_looked_up_a_step_ahead)
{
    int32_t n_rows = is_card(device) ? 768 : 96;
    for (int has_table = 0; has_table < 2; has_table++) {
        struct session session = START(has_table ? QWEN4EXP : QWEN3NEXT, device, .n_context = 3 * n_rows,
                                       .chunk_rows = n_rows, .selectors = "short-steps=off");
        voltaic_request_options options = greedy(0);
        options.score_prompt = 1;
        struct outcome *outcome = temporary(sizeof *outcome);
        submit(&session, outcome, fixture_tokens((size_t)3 * n_rows), (size_t)3 * n_rows, options);
        while (!outcome->n_scores)
            advance(&session, outcome, 1);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "steps"), 1 + has_table);
        stop(&session);
    }
}

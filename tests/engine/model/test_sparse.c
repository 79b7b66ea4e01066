/* Sparse attention pools its indexer's keys by blocks of four, and an n-gram reaches two tokens back. Neither
 * may notice where a step, a stage or a prefix ends. */
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

/* A prefix is whole chunks, and ends with three keys of a block. */
enum { CHUNK_ROWS = 25, N_PREFIX = 3 * CHUNK_ROWS, N_PROMPT = N_PREFIX + 20, N_GENERATED = 10 };
enum { NGRAM_LAYER = 2, N_CONTEXT = 512 };
enum { MARKED_TOKEN = 8 }; /* one of the few whose key the fixture's indexer would miss */

/* The body sees `fixture` and `device`. */
#define SPARSE_CASES(places, name)                                                                           \
    static void name(const struct fixture *fixture, const char *device);                                     \
    CASE((places) | HEAVY, name##_of_sparse_attention)                                                       \
    {                                                                                                        \
        name(QWEN4EXP, device);                                                                              \
    }                                                                                                        \
    CASE((places) | LENGTHY, name##_of_an_outside_sparse_model)                                              \
    {                                                                                                        \
        name(OUTSIDE_QWEN4EXP, device);                                                                      \
    }                                                                                                        \
    static void name(const struct fixture *fixture, const char *device)

/* Those of any two variants differ after the prefix. None has the end of a turn. */
static const voltaic_token *prompt(int variant)
{
    voltaic_token *tokens = fixture_tokens(N_PROMPT);
    for (int i = N_PREFIX; i < N_PROMPT; i++)
        tokens[i] += variant;
    for (int i = 0; i < N_PROMPT; i++)
        tokens[i] = 3 + tokens[i] % 250;
    tokens[N_PREFIX - 1] = MARKED_TOKEN;
    return tokens;
}

static const struct outcome *reply(const struct session *session, int variant)
{
    return run_one(session, prompt(variant), N_PROMPT, sampled(N_GENERATED, 7));
}

static struct setup completed(struct setup setup)
{
    setup.n_context = N_CONTEXT;
    setup.chunk_rows = setup.chunk_rows ? setup.chunk_rows : CHUNK_ROWS;
    return setup;
}

static void expect_same_replies(const struct fixture *fixture, const char *device, const struct setup *setups,
                                size_t n_setups)
{
    const struct outcome *want = NULL;
    for (size_t i = 0; i < n_setups; i++) {
        struct session session = start(open_fixture(fixture), device, completed(setups[i]));
        if (setups[i].split)
            assert_int_equal(session.model->plan.stages[0].range.end_layer, (int)setups[i].split[0]);
        const struct outcome *got = reply(&session, 0);
        want = want ? want : got;
        expect_same_outcome(got, want);
        stop(&session);
    }
}

/* The n-grams join in the middle of the first stage, as the second begins, and in its middle. */
SPARSE_CASES(ON_BOTH, stages_and_graphs_change_no_bit)
{
    const struct setup setups[] = {
        {.drafters = "none", .selectors = "graphs=off"},
        {.n_stages = 2, .split = (float[]){NGRAM_LAYER + 1, 1}},
        {.n_stages = 3, .split = (float[]){NGRAM_LAYER, 1, 1}},
        {.n_stages = 3, .split = (float[]){NGRAM_LAYER, 1, 1}, .selectors = "bridge=off"},
        {.n_stages = 3, .split = (float[]){NGRAM_LAYER - 1, 2, 1}, .draft_depth = 3},
    };
    expect_same_replies(fixture, device, setups, COUNT(setups));
}

SPARSE_CASES(ON_CPU, chunks_and_fusion_change_no_bit)
{
    static const struct setup setups[] = {{.chunk_rows = 128},
                                          {.chunk_rows = 1},
                                          {.chunk_rows = 2},
                                          {.chunk_rows = 7},
                                          {.selectors = "fusion=off"}};
    expect_same_replies(fixture, device, setups, COUNT(setups));
}

/* The first request leaves a checkpoint for the others, and then all share steps. */
SPARSE_CASES(ON_CPU, a_checkpoint_and_other_sequences_change_no_bit)
{
    enum { N_REQUESTS = 3 };
    struct setup setup = {.n_stages = 2, .chunk_rows = 32, .n_parallel = N_REQUESTS, .reuses = true};
    struct session session = start(open_fixture(fixture), device, completed(setup));
    struct outcome *outcomes = temporary(N_REQUESTS * sizeof *outcomes);
    for (int i = 0; i < N_REQUESTS; i++)
        submit(&session, &outcomes[i], prompt(i), N_PROMPT, sampled(N_GENERATED, 7));
    run_all(&session, outcomes, N_REQUESTS);
    restart(&session, completed((struct setup){0}));
    for (int i = 0; i < N_REQUESTS; i++) {
        assert_int_equal(outcomes[i].n_cached, i ? N_PREFIX : 0);
        expect_same_outcome(&outcomes[i], reply(&session, i));
    }
    stop(&session);
}

/* The outside model has an MTP block, which the state and the context each have or lack. */
SPARSE_CASES(ON_BOTH, a_state_that_ends_within_a_block_changes_no_bit)
{
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    struct session saving = start(open_fixture(fixture), device, completed((struct setup){0}));
    struct session loading = start(open_fixture(fixture), device, completed((struct setup){.n_stages = 3}));
    const struct outcome *cold = reply(&saving, 0);
    static const char *const drafters[] = {"none", NULL};
    for (size_t i = 0; i < COUNT(drafters); i++) {
        restart(&saving, completed((struct setup){.drafters = drafters[i]}));
        voltaic_request kept = run_one(&saving, prompt(0), N_PREFIX + 1, keeping())->request;
        OK(voltaic_state_save(saving.context, kept, path, &error));
        for (size_t j = 0; j < COUNT(drafters); j++) {
            restart(&loading, completed((struct setup){.drafters = drafters[j], .draft_depth = 2}));
            OK(voltaic_state_load(loading.context, path, NULL, &error));
            const struct outcome *got = reply(&loading, 0);
            assert_int_equal(got->n_cached, N_PREFIX);
            expect_same_outcome(got, cold);
        }
    }
    stop(&saving);
    stop(&loading);
    assert_int_equal(remove(path) || remove(folder), 0);
}

/* Without this, the cases above and the comparison with llama.cpp could pass with dense attention. */
CASE(ON_BOTH, keys_are_left_out_from_the_first_block_past_the_budget)
{
    enum { N_TOKENS = 60, N_DENSE = 24 + 3 };
    struct edit *edit = edit_fixture(QWEN4EXP->name);
    set_integer(edit, "qwen4exp.attention.indexer.top_k", 64);
    struct session dense = start(edited(edit), device, (struct setup){0});
    const float *got = score(&dense, fixture_tokens(N_TOKENS), N_TOKENS),
                *want = reference_logprobs(QWEN4EXP);
    expect_logprobs(QWEN4EXP, device, got, want, N_DENSE);
    assert_true(worst_difference(got, want, N_TOKENS - 1) > 2 * tolerance(QWEN4EXP, device).worst_logprob);
    stop(&dense);
}

/* Stages, state files, prefixes and offloading change no bit, whatever a family's layers keep or pass on. */
#include "engine/runtime/context.h"
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <unistd.h>

/* A prefix is whole chunks, so that a cold run takes the same steps. It goes round a ring of two pages. */
enum { CHUNK_ROWS = 48, N_PREFIX = 3 * CHUNK_ROWS, N_PROMPT = N_PREFIX + 9, N_GENERATED = 4 };
enum { SHORT_CONTEXT = 192, LONG_CONTEXT = 4096 };

/* The body sees `fixture` and `device`. The older fixtures have cases of their own beside each mechanism. */
#define FAMILY_CASES(name)                                                                                   \
    static void name(const struct fixture *fixture, const char *device);                                     \
    CASE(ON_BOTH | HEAVY, name##_of_any_family)                                                              \
    {                                                                                                        \
        for (const struct fixture *fixture = GEMMA4_MOE; fixture < fixtures + N_FIXTURES; fixture++)         \
            name(fixture, device);                                                                           \
    }                                                                                                        \
    CASE(ON_BOTH | LENGTHY, name##_of_an_outside_model)                                                      \
    {                                                                                                        \
        for (int i = 0; i < N_OUTSIDE_MODELS; i++)                                                           \
            name(&outside_models[i], device);                                                                \
    }                                                                                                        \
    static void name(const struct fixture *fixture, const char *device)

/* With no end of a turn, at which a checkpoint would cut a chunk. */
static const voltaic_token *prompt(void)
{
    voltaic_token *tokens = fixture_tokens(N_PROMPT);
    for (size_t i = 0; i < N_PROMPT; i++)
        tokens[i] = 3 + tokens[i] % 250;
    return tokens;
}

static const struct outcome *reply(const struct session *session, size_t n_prompt)
{
    return run_one(session, prompt(), n_prompt, sampled(N_GENERATED, 7));
}

/* Whole chunks, a short one and decodes. */
static const struct outcome *run_once(const struct fixture *fixture, const char *device, struct setup setup)
{
    setup.n_context = SHORT_CONTEXT;
    setup.chunk_rows = CHUNK_ROWS;
    struct session session = start(open_fixture(fixture), device, setup);
    const struct outcome *outcome = reply(&session, CHUNK_ROWS + 9);
    bool has_offloaded =
        setup.n_offloaded > session.model->config.n_dense_layers && session.model->config.experts.n_experts;
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "expert_misses") > 0, has_offloaded);
    stop(&session);
    return outcome;
}

FAMILY_CASES(stages_and_offloading_change_no_bit)
{
    static const struct setup setups[] = {{.n_stages = 3},
                                          {.n_offloaded = 1},
                                          {.n_offloaded = 2},
                                          {.n_offloaded = INT32_MAX},
                                          {.n_offloaded = INT32_MAX, .n_stages = 3}};
    const struct outcome *want = run_once(fixture, device, (struct setup){0});
    voltaic_model *model = open_fixture(fixture);
    size_t n_setups = model->config.experts.n_experts ? COUNT(setups) : 1;
    voltaic_model_close(model);
    for (size_t i = 0; i < n_setups; i++)
        expect_same_outcome(run_once(fixture, device, setups[i]), want);
}

/* Windows are in rings in a long context, and in the shared pages in a short one. */
static struct session start_with(const struct fixture *fixture, const char *device, struct setup setup)
{
    setup.chunk_rows = CHUNK_ROWS;
    struct session session = start(open_fixture(fixture), device, setup);
    assert_int_equal(session.context->capacity.ring_pages > 0,
                     session.context->capacity.window && setup.n_context == LONG_CONTEXT);
    return session;
}

static void expect_reuse(const struct session *session, const struct outcome *cold)
{
    const struct outcome *got = reply(session, N_PROMPT);
    assert_int_equal(got->n_cached, N_PREFIX);
    expect_same_outcome(got, cold);
}

static void save_and_restore(const struct fixture *fixture, const char *device, const char *cache_type,
                             int32_t n_saving, int32_t n_restoring)
{
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    struct session session =
        start_with(fixture, device, (struct setup){.n_context = n_saving, .cache_type = cache_type});
    const struct outcome *cold = reply(&session, N_PROMPT);
    size_t n_kept =
        N_PREFIX + session.context->capacity.is_recurrent; /* a hybrid leaves out its last token */
    OK(voltaic_state_save(session.context, run_one(&session, prompt(), n_kept, keeping())->request, path,
                          &error));
    stop(&session);

    session = start_with(fixture, device,
                         (struct setup){.n_stages = 3, .n_context = n_restoring, .cache_type = cache_type});
    OK(voltaic_state_load(session.context, path, NULL, &error));
    expect_reuse(&session, cold);
    stop(&session);
    unlink(path);
    rmdir(folder);
}

FAMILY_CASES(a_restored_state_changes_no_bit)
{
    save_and_restore(fixture, device, "f16", LONG_CONTEXT, SHORT_CONTEXT);
    save_and_restore(fixture, device, "q8_0", SHORT_CONTEXT, LONG_CONTEXT);
    if (!SANITIZED)
        save_and_restore(fixture, device, "q4_0", LONG_CONTEXT, LONG_CONTEXT);
}

FAMILY_CASES(a_reused_prefix_changes_no_bit)
{
    struct setup setup = {.n_stages = 2, .n_context = LONG_CONTEXT, .chunk_rows = CHUNK_ROWS, .reuses = true};
    struct session session = start_with(fixture, device, setup);
    const struct outcome *cold = reply(&session, N_PROMPT);
    restart(&session, setup);
    run_one(&session, prompt(), N_PREFIX, greedy(1));
    expect_reuse(&session, cold);
    stop(&session);
}

/* Its last four layers use two caches between them. */
CASE(ON_BOTH, a_split_never_parts_layers_that_share_a_cache)
{
    struct setup setup = {.n_stages = 3, .split = (float[]){1, 4, 1}};
    expect_same_outcome(run_once(GEMMA4_E, device, setup), run_once(GEMMA4_E, device, (struct setup){0}));
}

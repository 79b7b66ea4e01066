/* Fails each allocation of a public call in turn. The call must recover, or say so and succeed when
 * repeated. It must then give what an undisturbed call gives, and leave nothing held. */
#include "tests/allocation/calls.h"
#include "tests/allocation/faults.h"
#include "tests/allocation/tiny_model.h"

#include <limits.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

enum { MAX_STEPS = 7 };

/* Lists end at a NULL. */
struct scenario {
    const char *name;
    call_fn *before[MAX_STEPS], *call, *after[MAX_STEPS];
};

#define LOADED open_model, load_model
#define READY LOADED, open_context

static voltaic_status reopen_context(struct trial *trial)
{
    voltaic_context_close(trial->context);
    return open_context(trial);
}

static const struct scenario scenarios[] = {
    {"open", {NULL}, open_model, {tokenize}},
    {"tokenize", {open_model}, tokenize, {NULL}},
    {"load", {open_model}, load_model, {open_context, score}},
    {"context", {LOADED}, open_context, {score}},
    {"generate", {READY}, generate, {NULL}},
    {"guide", {READY}, follow_guide, {NULL}},
    {"score", {READY}, score, {NULL}},
    {"embed", {READY}, embed, {NULL}},
    {"keep", {READY}, keep_prompt, {continue_prompt}},
    {"save", {READY, keep_prompt}, save_state, {describe_state}},
    {"replace", {READY, keep_prompt, save_state}, save_state, {describe_state}},
    {"describe", {READY, keep_prompt, save_state}, describe_state, {NULL}},
    {"restore", {READY, keep_prompt, save_state, reopen_context}, load_state, {continue_prompt}},
};

/* A long context of a model with a sliding window has one more table, a mixture's load pins its experts, and
 * a table of n-grams needs buffers for its rows. */
static const struct setting {
    struct scenario scenario;
    const char *fixture; /* NULL: the tiny model */
    const char *devices;
    int32_t n_context;
} specials[] = {
    {{"rings", {LOADED}, open_context, {score}}, "gemma3.gguf", "CPU", 1024},
    {{"experts", {open_model}, load_model, {open_context, score}}, "llama-moe.gguf", "CPU,CPU", 128},
    {{"n-grams", {LOADED}, open_context, {score}}, "qwen4exp.gguf", "CPU", 128},
};

struct allocation_case {
    char name[32];
    struct setting setting;
};

static void run_all(struct trial *trial, call_fn *const *calls, long doomed)
{
    for (; *calls; calls++)
        if ((*calls)(trial))
            fail_msg("around the failure of allocation %ld: %s", doomed, trial->error.message);
}

static void close_all(struct trial *trial)
{
    voltaic_context_close(trial->context);
    voltaic_model_close(trial->model);
    trial->context = NULL;
    trial->model = NULL;
    unlink(trial->state_path);
}

/* A queued command that cannot be stored is a failure of the device, which is final for the context. */
static bool has_lost_context(const struct trial *trial)
{
    voltaic_event event = {.size = sizeof event};
    if (!trial->context)
        return false;
    if (voltaic_poll(trial->context, &event, NULL))
        return true;
    assert_int_equal(event.kind, VOLTAIC_EVENT_IDLE);
    return false;
}

static void retry(struct trial *trial, const struct scenario *scenario, long doomed)
{
    if (has_lost_context(trial)) {
        close_all(trial);
        run_all(trial, scenario->before, doomed);
    }
    run_all(trial, (call_fn *[]){scenario->call, NULL}, doomed);
}

/* Returns whether the call made that many allocations. */
static bool run_trial(struct trial *trial, const struct scenario *scenario, long doomed)
{
    long held_before = count_held();
    run_all(trial, scenario->before, doomed);
    fail_request(doomed);
    voltaic_status status = scenario->call(trial);
    bool was_reached = stop_failing();
    if (status && (status != VOLTAIC_ERROR_MEMORY || !was_reached))
        fail_msg("allocation %ld gave status %d: %s", doomed, status, trial->error.message);
    if (status) {
        assert_int_equal(trial->error.status, status);
        assert_true(trial->error.message[0]);
        retry(trial, scenario, doomed);
    }
    run_all(trial, scenario->after, doomed);
    close_all(trial);
    if (count_held() != held_before)
        fail_msg("allocation %ld left %ld things held", doomed, count_held() - held_before);
    return was_reached;
}

static void link_fixture(const char *path, const char *name)
{
    const char *folder = getenv("VOLTAIC_FIXTURES");
    char relative[PATH_MAX], target[PATH_MAX];
    snprintf(relative, sizeof relative, "%s/%s", folder ? folder : "tests/fixtures", name);
    assert_non_null(realpath(relative, target));
    assert_int_equal(symlink(target, path), 0);
}

static void fail_each_allocation(void **state)
{
    const struct setting *c = *state;
    char folder[] = "/tmp/voltaic-allocation-XXXXXX", model_path[PATH_MAX], state_path[PATH_MAX];
    assert_non_null(mkdtemp(folder));
    snprintf(model_path, sizeof model_path, "%s/model", folder);
    snprintf(state_path, sizeof state_path, "%s/state", folder);
    if (c->fixture)
        link_fixture(model_path, c->fixture);
    else
        write_tiny_model(model_path);
    const struct trial fresh = {
        .model_path = model_path, .state_path = state_path, .devices = c->devices, .n_context = c->n_context};

    struct trial undisturbed = fresh;
    assert_false(run_trial(&undisturbed, &c->scenario, LONG_MAX));
    long doomed = 1;
    for (struct trial trial = fresh; run_trial(&trial, &c->scenario, doomed); trial = fresh, doomed++)
        for (int i = 0; i < MAX_OUTCOME; i++)
            if (!(fabsf(trial.outcome[i] - undisturbed.outcome[i]) <= 1e-3F))
                fail_msg("after allocation %ld, value %d is %g, not %g", doomed, i, trial.outcome[i],
                         undisturbed.outcome[i]);
    assert_true(doomed > 1);
    assert_int_equal(unlink(model_path), 0);
    assert_int_equal(rmdir(folder), 0); /* no save left a temporary file */
}

/* The one argument is a cmocka filter. */
int main(int argc, char **argv)
{
    enum {
        N_USUAL = 2 * sizeof scenarios / sizeof *scenarios,
        N_CASES = N_USUAL + sizeof specials / sizeof *specials
    };
    struct allocation_case cases[N_CASES];
    struct CMUnitTest tests[N_CASES];
    for (int i = 0; i < N_CASES; i++) {
        struct allocation_case *c = &cases[i];
        c->setting = i < N_USUAL ? (struct setting){scenarios[i / 2], NULL, i % 2 ? "CPU,CPU" : "CPU", 128}
                                 : specials[i - N_USUAL];
        snprintf(c->name, sizeof c->name, "%s on %s", c->setting.scenario.name, c->setting.devices);
        tests[i] = (struct CMUnitTest){c->name, fail_each_allocation, .initial_state = &c->setting};
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

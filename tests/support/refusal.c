#include "tests/support/refusal.h"

#include "tests/support/session.h"

static int32_t forbid_upload(void *n_calls, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)done_bytes, (void)total_bytes;
    return ++*(int *)n_calls;
}

void expect_refusal_on(const char *device, struct edit *edit, voltaic_status status, const char *phrase)
{
    voltaic_model *model = edited(edit);
    int n_calls = 0;
    voltaic_load_options load = load_options(device, (struct setup){0});
    voltaic_context_options options = context_options((struct setup){0});
    load.progress = forbid_upload;
    load.user = &n_calls;
    REFUSED(voltaic_model_plan(model, &load, &options, NULL, NULL, &error), status, phrase);
    REFUSED(voltaic_model_load(model, &load, &options, &error), status, phrase);
    assert_int_equal(n_calls, 0);
    voltaic_model_close(model);
}

void expect_refusal(struct edit *edit, voltaic_status status, const char *phrase)
{
    expect_refusal_on("CPU", edit, status, phrase);
}

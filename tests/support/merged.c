#include "tests/support/merged.h"

enum { N_TOKENS = 40 };

void expect_as_merged(const struct fixture *fixture, voltaic_model *model, struct edit *whole,
                      const char *device, struct setup setup)
{
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    struct session session = start(edited(whole), "CPU", (struct setup){0});
    const float *want = score(&session, tokens, N_TOKENS);
    stop(&session);
    assert_true(mean_difference(want, reference_logprobs(fixture), N_TOKENS - 1) >
                2 * tolerance(fixture, "CUDA0").mean_logprob); /* or ignoring the change could pass */

    session = start(model, device, setup);
    expect_logprobs(fixture, device, score(&session, tokens, N_TOKENS), want, N_TOKENS - 1);
    setup.chunk_rows = 1;
    restart(&session, setup);
    expect_logprobs(fixture, device, score(&session, tokens, N_TOKENS), want, N_TOKENS - 1);
    stop(&session);
}

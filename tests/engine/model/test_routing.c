/* DeepSeek's groups of experts, and its bias on their choice. A score is below 1, so a large bias decides. */
#include "tests/support/refusal.h"
#include "tests/support/session.h"

enum { N_EXPERTS = 6, N_LAYERS = 3, N_TOKENS = 20, SCORE_BYTES = (N_TOKENS - 1) * sizeof(float) };

static struct edit *with_groups(int n_groups, int n_used_groups)
{
    struct edit *edit = edit_fixture("deepseek2");
    set_integer(edit, "deepseek2.expert_group_count", n_groups);
    set_integer(edit, "deepseek2.expert_group_used_count", n_used_groups);
    return edit;
}

/* Without a bias, the file has no tensor for it. */
static const float *scores_with(const char *device, struct edit *edit, const float *bias)
{
    for (int layer = 1; layer < N_LAYERS; layer++) {
        const char *name = text_of("blk.%d.exp_probs_b.bias", layer);
        if (bias)
            memcpy(floats_of(edit, name, &(size_t){0}), bias, N_EXPERTS * sizeof *bias);
        else
            drop_tensor(edit, name);
    }
    struct session session = start(edited(edit), device, (struct setup){.chunk_rows = 16});
    const float *scores = score(&session, fixture_tokens(N_TOKENS), N_TOKENS);
    stop(&session);
    return scores;
}

#define SCORES(n_groups, n_used_groups, ...)                                                                 \
    scores_with(device, with_groups(n_groups, n_used_groups), (float[]){__VA_ARGS__})

CASE(ON_BOTH, a_bias_chooses_experts_and_does_not_weigh_them)
{
    const float *plain = scores_with(device, with_groups(1, 1), NULL),
                *biased = SCORES(1, 1, 2, 4, 0, 0, 0, 0);
    assert_memory_equal(SCORES(1, 1, 3, 3, 3, 3, 3, 3), plain, SCORE_BYTES);
    assert_memory_equal(SCORES(1, 1, 2, 9, 0, 0, 0, 0), biased, SCORE_BYTES);
    assert_memory_not_equal(biased, plain, SCORE_BYTES);
}

CASE(ON_BOTH, a_group_is_chosen_by_its_two_best_experts)
{
    const float *want = SCORES(1, 1, 0, 0, 0, 8, 8, 0);
    assert_memory_equal(SCORES(2, 1, 10, 3, 3, 8, 8, -9), want,
                        SCORE_BYTES); /* not by its best, nor by all */
    assert_memory_not_equal(SCORES(2, 2, 10, 3, 3, 8, 8, -9), want, SCORE_BYTES);
    assert_memory_equal(SCORES(3, 2, 12, -12, 2, 8, 8, 2), want, SCORE_BYTES);
}

CASE(ON_HOST, groups_that_cannot_be_formed_are_refused)
{
    expect_refusal(with_groups(4, 2), VOLTAIC_ERROR_FORMAT, "6 experts cannot form 4 groups");
    expect_refusal(with_groups(6, 2), VOLTAIC_ERROR_FORMAT, "6 experts cannot form 6 groups");
    expect_refusal(with_groups(2, 0), VOLTAIC_ERROR_FORMAT, "expert_group_used_count is 0");
    expect_refusal(with_groups(2, 3), VOLTAIC_ERROR_LIMIT, "expert_group_used_count is 3");
    struct edit *edit = with_groups(3, 1);
    set_integer(edit, "deepseek2.expert_used_count", 3);
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "of which 1 give a token its 3");
}

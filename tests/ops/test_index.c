/* The indexer, and sparse attention over its choice. */
#include "tests/ops/attention.h"

#include "tests/ops/harness.h"

#include <math.h>
#include <string.h>

/* Qwen3.8-Flash-Next's. */
static struct index_plan plan_for(int32_t n_chosen, const struct step_plan *step)
{
    return (struct index_plan){.heads = {{4, 1, 128, false, TYPE_F16, .value_type = TYPE_F16},
                                         .n_pairs = 32,
                                         .halves = true,
                                         .normed = true,
                                         .magnitude = 1,
                                         .step = *step,
                                         .sparsity = {4, n_chosen}}};
}

static void try_index(struct index_plan plan)
{
    const struct attention_plan *heads = &plan.heads;
    begin_trial(
        "%d heads of %d, %d pairs, data %d, period %d, jitter %g; %d blocks of %d; rows@position %s%s",
        heads->shape.n_heads, heads->shape.head_size, heads->n_pairs, heads->data, plan.period, plan.jitter,
        heads->sparsity.n_chosen, heads->sparsity.block_size, describe_plan(&heads->step),
        plan.follows_rejection ? ", after a rejection" : "");
    check_indexer(&plan, assign_pages(&heads->step, 0));
}

/* A card's tile of 16 rows has several sequences, or part of one. With 16 blocks, rows have fewer than that,
 * as many and more. */
static const struct step_plan mixed_step = {
    {{1, 0, 4}, {1, 63, 2}, {1, 700, 6}, {1, 67, 0}, {2, 2, 7}, {37, 45, 3}, {5, 1021, 1}, {20, 510, 5}}, 3};

static void test_steps(int follows_rejection)
{
    const struct step_plan steps[] = {mixed_step, {.spans = {{130, 0, 0}}}, {{{1, 3, 1}}, 20}};
    for (int i = 0; i < 2 * COUNT(steps); i++) {
        struct index_plan plan = plan_for(i % 2 ? 16 : 1, &steps[i / 2]);
        plan.follows_rejection = follows_rejection;
        try_index(plan);
    }
}

/* A sixteenth of the scores are 0, so a row that leaves out only a few blocks chooses among those. */
static void test_full_lists(int n_chosen)
{
    try_index(plan_for(n_chosen, &(struct step_plan){.spans = {{1, 9000, 0}, {40, 4 * n_chosen - 6, 1}}}));
}

enum ties { ALL_ZERO, FEW_KEYS, NEARLY_FEW_KEYS };

/* Unrotated keys that repeat have the same scores. */
static struct index_plan with_ties(struct index_plan plan, enum ties ties)
{
    plan.heads.data = ties == ALL_ZERO ? CENSUS : RANDOM;
    plan.heads.n_pairs = 0;
    plan.period = 28;
    plan.jitter = ties == NEARLY_FEW_KEYS ? 1e-5F : 0;
    return plan;
}

static void test_ties(int ties)
{
    try_index(with_ties(plan_for(16, &mixed_step), ties));
    try_index(with_ties(plan_for(1000, &(struct step_plan){.spans = {{3, 20000, 0}}}), ties));
}

/* Near ties would show any sum whose order depends on the step. */
static void test_narrow(int position)
{
    struct index_plan plan = plan_for(16, &(struct step_plan){.spans = {{8, position, 1}}});
    plan.heads.row_by_row = true;
    try_index(plan);
    try_index(with_ties(plan, NEARLY_FEW_KEYS));
}

/* A card's scratch holds the scores of only 32 rows of such a table. */
static void test_pieces(int pages_per_slot)
{
    struct index_plan plan = plan_for(16, &mixed_step);
    plan.pages_per_slot = pages_per_slot;
    try_index(plan);
}

static void test_any_shape(int block_size)
{
    struct index_plan plan = plan_for(3, &mixed_step);
    plan.heads.shape.n_heads = 3;
    plan.heads.shape.head_size = 24;
    plan.heads.n_pairs = 5;
    plan.heads.halves = block_size > 1;
    plan.heads.sparsity.block_size = block_size;
    try_index(plan);
}

/* ---- A whole layer, deep in a context ---- */

enum { DEPTH = 250000, N_ROWS = 4, N_HEADS = 24, HEAD_SIZE = 256, WIDTH = N_HEADS * HEAD_SIZE };

static struct attended attend_at_depth(void)
{
    struct index_plan indexer = plan_for(512, &(struct step_plan){.spans = {{N_ROWS, DEPTH, 0}}});
    struct attention_plan plan = indexer.heads;
    plan.shape = (struct attention_shape){N_HEADS, 2, HEAD_SIZE, true, TYPE_F16, .value_type = TYPE_F16};
    plan.indexer = &indexer;
    return try_attention(&plan);
}

/* The back ends round a few keys to different halves. That may turn a near tie, which the oracle has judged,
 * and it moves a score, and so an output, by a few of F16's roundings. */
static void test_depth(int unused)
{
    (void)unused;
    static float out[N_ROWS][WIDTH];
    static bool chosen[N_ROWS][DEPTH / 4];
    struct attended card = attend_at_depth();
    if (!tested.device->is_card)
        return;
    memcpy(out, card.out, sizeof out);
    for (int r = 0; r < N_ROWS; r++)
        memcpy(chosen[r], card.choices.is_chosen + r * card.choices.max_blocks, sizeof *chosen);

    move_to_cpu();
    struct attended cpu = attend_at_depth();
    struct comparison c = {.name = "the card against the CPU", .axes = {"row", "column"}};
    for (int r = 0; r < N_ROWS; r++, cpu.out += WIDTH) {
        int n_different = 0;
        for (int b = 0; b < COUNT(*chosen); b++)
            n_different += chosen[r][b] != cpu.choices.is_chosen[r * cpu.choices.max_blocks + b];
        EXPECT(n_different <= 2, "row %d: only one back end chose %d blocks", r, n_different);
        float greatest = 0;
        for (int i = 0; i < WIDTH; i++)
            greatest = fmaxf(greatest, fabsf(cpu.out[i]));
        for (int i = 0; !n_different && i < WIDTH; i++)
            compare(&c, (struct element){{r, i}, out[r][i], cpu.out[i], 0x1p-9 * greatest});
    }
    conclude(&c);
}

void add_index_cases(void)
{
    add_case(ON_BOTH, test_steps, false, "index/steps");
    add_case(ON_BOTH, test_steps, true, "index/after_rejections");
    add_case(ON_BOTH, test_full_lists, 512, "index/lists_of_512");
    add_case(ON_BOTH, test_full_lists, 1100, "index/lists_of_1100");
    add_case(ON_BOTH, test_ties, ALL_ZERO, "index/zero_scores");
    add_case(ON_BOTH, test_ties, FEW_KEYS, "index/ties");
    add_case(ON_BOTH, test_ties, NEARLY_FEW_KEYS, "index/near_ties");
    add_case(ON_BOTH, test_narrow, 61, "index/narrow_at_61");
    add_case(ON_BOTH, test_narrow, 2043, "index/narrow_at_2043");
    add_case(ON_BOTH, test_pieces, 32768, "index/pieces");
    for (int size = 1; size <= PAGE_TOKENS; size *= 8)
        add_case(ON_CPU, test_any_shape, size, "index/blocks_of_%d", size);
    add_case(ON_BOTH, test_depth, 0, "sparse/large_250000");
}

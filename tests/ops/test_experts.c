#include "tests/ops/experts_trial.h"
#include "tests/ops/harness.h"

static void test_type(int type)
{
    struct experts_shape shape = {5, 2, 43, 40};
    if (is_quantized(type))
        shape = (struct experts_shape){5, 2, 256 + type_info(type)->block_values, odd_blocks_from(type, 96)};
    static const int32_t counts[][2] = {{1, 0}, {1, 1}, {45, 3}, {11, 1}};
    for (int i = 0; i < COUNT(counts); i++)
        try_experts(
            (struct experts_plan){shape, type, type, type, counts[i][0], counts[i][1], .has_shared = i % 2});
}

/* A card takes up to 8 rows as they come, up to 24 in pairs, and more in tiles. */
static void test_scores(int scores)
{
    static const int32_t counts[][2] = {{1, 0}, {5, 3},  {8, 0},  {9, 3},   {12, 0}, {0, 12},
                                        {0, 2}, {0, 16}, {16, 0}, {17, 15}, {130, 0}};
    for (int i = 0; i < COUNT(counts); i++)
        try_experts((struct experts_plan){{12, 3, 64, 32},
                                          TYPE_Q8_0,
                                          TYPE_Q8_0,
                                          TYPE_Q4_0,
                                          counts[i][0],
                                          counts[i][1],
                                          scores,
                                          .has_shared = i % 2});
}

static void test_counts(int n_rows)
{
    static const int32_t counts[][2] = {{1, 1},  {8, 1},   {8, 8},
                                        {33, 5}, {256, 8}, {MAX_EXPERTS, MAX_USED_EXPERTS}};
    for (int i = 0; i < COUNT(counts); i++)
        try_experts((struct experts_plan){
            {counts[i][0], counts[i][1], 8, 8}, TYPE_F32, TYPE_F32, TYPE_F32, .n_rows = n_rows});
    try_experts(
        (struct experts_plan){{MAX_EXPERTS, 15, 32, 32}, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, .n_rows = n_rows});
}

static void test_mixed_types(int n_rows)
{
    static const enum tensor_type types[][3] = {{TYPE_Q4_K, TYPE_IQ2_S, TYPE_Q6_K},
                                                {TYPE_IQ1_M, TYPE_MXFP4, TYPE_F16},
                                                {TYPE_BF16, TYPE_Q5_K, TYPE_Q4_1}};
    for (int i = 0; i < COUNT(types); i++)
        try_experts((struct experts_plan){
            {4, 2, 256, 256}, types[i][0], types[i][1], types[i][2], n_rows, .has_shared = true});
}

static void test_model_shape(int n_rows)
{
    try_experts((struct experts_plan){
        {64, 8, 2048, 512}, TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, n_rows, .has_shared = true});
}

static void test_many_tiles(int n_tiles)
{
    try_experts((struct experts_plan){{20, 16, 32, 32}, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, .n_rows = n_tiles});
}

/* With 16 experts and 4 used, these are two narrow steps, a paired one and a tiled one. */
static void try_steps(struct experts_plan plan)
{
    static const int32_t counts[][2] = {{1, 0}, {7, 1}, {11, 1}, {45, 3}};
    plan.also_cached = true;
    for (int i = 0; i < COUNT(counts); i++) {
        plan.n_rows = counts[i][0], plan.padding_rows = counts[i][1];
        try_experts(plan);
    }
}

static struct experts_plan of_type(struct experts_plan plan, enum tensor_type type)
{
    plan.gate = plan.up = plan.down = type;
    return plan;
}

/* Floats leave a bound that shows a slightly wrong weight, and Q8_0 reaches a card's narrow kernels. */
static void test_routings(int scores)
{
    static const struct experts_plan plans[] = {
        {.routing = {.is_sigmoid = true}},
        {.routing = {.keeps_sum = true}},
        {.routing = {.gain = 2.5F}},
        {.has_choice_bias = true},
        {.routing = {true, true, .gain = 1.8F}, .has_choice_bias = true},
        {.routing = {false, true, 16, 4, 2}},
        {.routing = {true, false, 2.5F, 2, 1}, .has_choice_bias = true},
    };
    for (int i = 0; i < 2 * COUNT(plans); i++) {
        struct experts_plan plan = of_type(plans[i / 2], i % 2 ? TYPE_Q8_0 : TYPE_F32);
        plan.shape = (struct experts_shape){16, 4, 32, 32};
        plan.scores = scores;
        try_steps(plan);
    }
}

static void test_groups(int scores)
{
    /* Experts, those used, groups, and those used. */
    static const int32_t counts[][4] = {
        {256, 8, 8, 4}, {160, 6, 8, 3}, {6, 2, 3, 1}, {MAX_EXPERTS, MAX_USED_EXPERTS, MAX_EXPERT_GROUPS, 5}};
    for (int i = 0; i < COUNT(counts); i++)
        try_experts((struct experts_plan){{counts[i][0], counts[i][1], 32, 8},
                                          .n_rows = 12,
                                          .scores = scores,
                                          .has_choice_bias = true,
                                          .routing = {true, false, 2.5F, counts[i][2], counts[i][3]}});
}

static const struct {
    const char *name;
    struct experts_plan plan;
} features[] = {
    {"biases", {.has_shared = true, .extras.bias = 1}},
    {"scales", {.has_shared = true, .extras.scaled = true}},
    {"clamped", {.activation = ACTIVATION_CLAMPED, .extras.bias = 4}},
    {"unscored_shared", {.has_shared = true, .lacks_shared_scores = true, .activation = ACTIVATION_GELU}},
    {"overwrites", {.overwrites = true, .activation = ACTIVATION_SIGMOID}},
    {"joined", {.is_joined = true, .has_shared = true, .extras = {1, .scaled = true}}},
    {"adapters", {.has_shared = true, .extras = {1, true, 2, TYPE_F16}}},
    {"joined_adapters", {.is_joined = true, .overwrites = true, .extras = {0, false, 2, TYPE_F32}}},
    {"quantized_adapters", {.extras = {0, false, 1, TYPE_Q8_0}}},
};

static void test_feature(int feature)
{
    static const enum tensor_type types[] = {TYPE_F16, TYPE_Q8_0, TYPE_Q4_K};
    for (int i = 0; i < COUNT(types); i++) {
        struct experts_plan plan = of_type(features[feature].plan, types[i]);
        bool has_wide_blocks = rounding_width(types[i]) == 256;
        plan.shape = (struct experts_shape){16, 4, has_wide_blocks ? 256 : 160, has_wide_blocks ? 256 : 64};
        try_steps(plan);
    }
}

static void test_gpt_oss(int n_experts)
{
    try_steps((struct experts_plan){{n_experts, 4, 2880, 2880},
                                    TYPE_MXFP4,
                                    TYPE_MXFP4,
                                    TYPE_MXFP4,
                                    .activation = ACTIVATION_CLAMPED,
                                    .extras.bias = 3});
}

static void test_gemma(int n_experts)
{
    try_steps((struct experts_plan){{n_experts, 8, 2816, 704},
                                    TYPE_Q4_K,
                                    TYPE_Q4_K,
                                    TYPE_Q5_0,
                                    .is_joined = true,
                                    .overwrites = true,
                                    .activation = ACTIVATION_GELU,
                                    .extras.scaled = true});
}

void add_experts_cases(void)
{
    for (int i = 0; i < COUNT(tensor_types); i++)
        add_case(ON_BOTH, test_type, tensor_types[i], "experts/%s", type_info(tensor_types[i])->name);
    add_case(ON_BOTH, test_scores, AT_RANDOM, "experts/rows");
    add_case(ON_BOTH, test_scores, LOPSIDED, "experts/one_gets_all_rows_and_one_none");
    add_case(ON_BOTH, test_scores, TIED, "experts/ties");
    add_case(ON_BOTH, test_scores, WITH_NAN_SCORES, "experts/nan_scores");
    for (int n_rows = 1; n_rows <= 40; n_rows += 39) {
        add_case(ON_BOTH, test_counts, n_rows, "experts/counts_rows_%d", n_rows);
        add_case(ON_BOTH, test_mixed_types, n_rows, "experts/mixed_rows_%d", n_rows);
    }
    add_case(ON_BOTH, test_mixed_types, 10, "experts/mixed_rows_10");
    static const char *const scores[] = {"random", "lopsided", "ties", "nan"};
    for (int i = 0; i < COUNT(scores); i++) {
        add_case(ON_BOTH, test_routings, i, "experts/routings/%s", scores[i]);
        add_case(ON_BOTH, test_groups, i, "experts/groups/%s", scores[i]);
    }
    for (int i = 0; i < COUNT(features); i++)
        add_case(ON_BOTH, test_feature, i, "experts/%s", features[i].name);
    add_case(ON_BOTH, test_gpt_oss, 8, "experts/large_gpt_oss");
    add_case(ON_BOTH, test_gemma, 16, "experts/large_gemma");
    add_case(ON_CARD, test_model_shape, 1, "experts/large_model_rows_1");
    add_case(ON_CARD, test_model_shape, 32, "experts/large_model_rows_32");
    add_case(ON_CARD, test_model_shape, 512, "experts/large_model_rows_512");
    add_case(ON_CARD, test_many_tiles, 66000, "experts/large_66000_tiles");
}

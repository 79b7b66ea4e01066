#include "tests/ops/attention.h"

#include "tests/ops/harness.h"

#include <stdio.h>

/* Each size has the options of the models that use it: Llama, Qwen3, Qwen3.5, Gemma 4, Mistral 4 and GLM. */
static const struct attention_plan models[] = {
    {{6, 2, .head_size = 64}, .n_pairs = 32},
    {{4, 2, .head_size = 128}, .n_pairs = 64, .halves = true, .normed = true},
    {{8, 2, 256, .gated = true}, .n_pairs = 32, .halves = true, .normed = true},
    {{4, 2, .head_size = 512}, .n_pairs = 256, .halves = true, .normed = true},
    {{8, 1, 256, .tail_size = 64}, .n_pairs = 32, .normed = true},
    {{5, 1, 512, .tail_size = 64}, .n_pairs = 32, .normed = true},
};

/* A kind is a model, a type of keys and a type of values. */
enum { N_TYPES = 3, N_KINDS = COUNT(models) * N_TYPES * N_TYPES };
static const enum tensor_type types[N_TYPES] = {TYPE_F16, TYPE_Q8_0, TYPE_Q4_0};
static const char *const type_names[N_TYPES] = {"f16", "q8_0", "q4_0"};
static struct attention_shape kinds[N_KINDS];

static const struct step_plan mixed_step = {{{1, 5, 2}, {1, 200, 0}, {33, 31, 3}, {7, 150, 1}}, 3};

static struct attention_plan plan_for(int kind, const struct step_plan *step)
{
    struct attention_plan plan = models[kind / N_TYPES / N_TYPES];
    plan.shape = kinds[kind];
    plan.magnitude = 1;
    plan.step = *step;
    return plan;
}

/* Random data test the arithmetic, and a census that each row sees just the tokens that it should. */
static void try_both_ways(struct attention_plan plan)
{
    try_attention(&plan);
    plan.data = CENSUS;
    plan.normed &= !plan.shape.tail_size; /* which keeps the values exact */
    try_attention(&plan);
}

static void test_decodes(int kind)
{
    static const int32_t positions[] = {0, 1, 62, 63, 64, 65, 126, 127, 128, 129, 300};
    struct step_plan step = {.padding_rows = 5};
    for (int i = 0; i < COUNT(positions); i++)
        step.spans[i] = (struct span_plan){1, positions[i], i * 5 % 13};
    try_both_ways(plan_for(kind, &step));
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{1, 0, 0}}}));
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{1, 700, 1}}}));
}

static void test_chunks(int kind)
{
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{65, 0, 0}}}));
    try_both_ways(
        plan_for(kind, &(struct step_plan){{{2, 0, 3}, {16, 112, 0}, {3, 63, 1}, {17, 128, 4}}, 26}));
}

static void test_mixed(int kind)
{
    try_both_ways(plan_for(kind, &mixed_step));
    for (int32_t n_rows = 1; n_rows <= 2; n_rows++) {
        struct attention_plan plan = plan_for(kind, &(struct step_plan){{{n_rows, 70, 1}}, 14});
        plan.general_shape = true;
        try_attention(&plan);
    }
}

static void test_chunk_edges(int kind)
{
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{63, 0, 1}, {64, 1, 0}, {129, 0, 2}}}));
    try_both_ways(plan_for(kind, &(struct step_plan){{{64, 64, 2}, {62, 65, 0}, {32, 127, 1}}, 98}));
}

static void test_deep(int kind)
{
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{1, 999, 2}, {1, 5000, 0}, {70, 1000, 1}}}));
    try_both_ways(plan_for(kind, &(struct step_plan){.spans = {{5, 4995, 0}}}));
}

static void test_full_steps(int kind)
{
    struct step_plan decodes = {0};
    for (int i = 0; i < 70; i++)
        decodes.spans[i] = (struct span_plan){1, i * 37 % 140, 69 - i};
    struct attention_plan plan = plan_for(kind, &decodes);
    try_attention(&plan);
    plan = plan_for(kind, &(struct step_plan){.spans = {{512, 300, 0}}});
    try_attention(&plan);
}

static void test_groups(int kind)
{
    static const int32_t groups[] = {1, 2, 3, 4, 6, 7, 8, 16};
    for (int i = 0; i < COUNT(groups); i++) {
        struct attention_plan plan = plan_for(kind, &(struct step_plan){{{1, 70, 1}, {19, 50, 0}}, i % 2});
        plan.shape.n_kv_heads = groups[i] < 3 ? 3 : groups[i] < 16 ? 2 : 1;
        plan.shape.n_heads = groups[i] * plan.shape.n_kv_heads;
        plan.shape.gated = (i + kind) % 2;
        try_attention(&plan);
    }
}

/* A block has 32 queries, so a row's heads share one, straddle two, or fill several. */
static void test_groups_in_strips(int kind)
{
    static const int32_t groups[] = {2, 8, 16, 20, 40, 128};
    static const struct step_plan steps[] = {{{{1, 70, 1}, {1, 3, 2}, {11, 58, 0}}, 1},
                                             {.spans = {{8, 60, 0}}}};
    for (int i = 0; i < 2 * COUNT(groups); i++) {
        struct attention_plan plan = plan_for(kind, &steps[i % 2]);
        plan.shape.n_kv_heads = groups[i / 2] < 16 ? plan.shape.n_kv_heads : 1;
        plan.shape.n_heads = groups[i / 2] * plan.shape.n_kv_heads;
        plan.row_by_row = i % 2;
        try_attention(&plan);
    }
}

static void test_rotations(int kind)
{
    int32_t size = kinds[kind].tail_size ? kinds[kind].tail_size : kinds[kind].head_size;
    const int32_t pairs[] = {size / 2, size / 8, 10, 0};
    for (int i = 0; i < 2 * COUNT(pairs); i++) {
        struct attention_plan plan = plan_for(kind, &(struct step_plan){.spans = {{1, 66, 1}, {5, 20, 0}}});
        plan.n_pairs = pairs[i / 2];
        plan.halves = i % 2;
        plan.normed = i % 3 == 0;
        plan.magnitude = i % 4 < 2 ? 1.2F : 1;
        plan.shape.gated = !is_in_strips(&plan.shape) && (i % 4 == 1 || i % 4 == 2);
        try_attention(&plan);
    }
}

/* As Gemma 4's layers have them, of which some read another's cache. */
static void test_stores(int kind)
{
    for (int i = 0; i < 4; i++) {
        struct attention_plan plan = plan_for(kind, &(struct step_plan){{{1, 66, 1}, {9, 20, 0}}, 2});
        plan.normed = i < 3;
        plan.normalises_values = i < 2;
        plan.values_are_keys = i == 1;
        plan.stores_apart = i != 1;
        try_attention(&plan);
    }
}

/* These data need the last values of a head to be left as they are. */
static struct attention_plan unrotated_tail(int kind, const struct step_plan *step, enum attention_data data)
{
    struct attention_plan plan = plan_for(kind, step);
    plan.n_pairs = 16;
    plan.normed = false;
    plan.data = data;
    return plan;
}

static void test_extremes(int kind)
{
    for (enum attention_data data = RISING; data <= LARGE_VALUES; data++) {
        struct attention_plan plan = unrotated_tail(kind, &mixed_step, data);
        try_attention(&plan);
    }
}

static void test_repeats(int kind)
{
    /* Deep enough that a block still gets several tiles when the keys are dealt out over a whole card. */
    struct attention_plan plan =
        unrotated_tail(kind, &(struct step_plan){{{1, 9000, 1}, {20, 400, 0}}, 1}, SINK);
    plan.repeat = true;
    try_attention(&plan);
    plan.data = RANDOM;
    try_attention(&plan);
}

static void try_window(int kind, int32_t window, const struct step_plan *step)
{
    struct attention_plan plan = plan_for(kind, step);
    plan.window = window;
    try_both_ways(plan);
}

/* Windows that start on, before and after the edge of a tile, and that have only just left position 0. */
static void test_windows(int kind)
{
    static const int32_t windows[] = {1, 5, 63, 64, 65, INT32_MAX};
    for (int i = 0; i < COUNT(windows); i++) {
        int32_t w = windows[i] < INT32_MAX ? windows[i] : 9;
        struct step_plan step = {{{1, w - 1, 5},
                                  {1, w, 2},
                                  {1, w + 62, 0},
                                  {1, w + 63, 7},
                                  {1, w + 64, 8},
                                  {1, w + 100, 3},
                                  {w + 3, 0, 1},
                                  {37, w + 50, 4},
                                  {2, w + 126, 6}},
                                 3};
        try_window(kind, windows[i], &step);
    }
}

/* Few spans, so that a card splits each window among blocks; and one chunk longer than its window. */
static void test_deep_windows(int kind)
{
    try_window(kind, 512, &(struct step_plan){.spans = {{1, 131071, 1}}});
    try_window(kind, 1024, &(struct step_plan){.spans = {{1, 700, 2}, {1, 5000, 0}, {20, 100030, 1}}});
    try_window(kind, 512, &(struct step_plan){.spans = {{70, 480, 0}}});
    try_window(kind, 40, &(struct step_plan){{{200, 9001, 0}}, 56});
}

static void test_window_extremes(int kind)
{
    for (enum attention_data data = RISING; data <= LARGE_VALUES; data++) {
        struct attention_plan plan = unrotated_tail(kind, &mixed_step, data);
        plan.window = 24;
        plan.repeat = data == RISING;
        try_attention(&plan);
    }
}

/* The smaller the group, the more rows a block has, and the more keys that only some of them see. */
static void test_window_groups(int kind)
{
    static const int32_t groups[] = {1, 3, 16};
    for (int i = 0; i < COUNT(groups); i++) {
        struct attention_plan plan =
            plan_for(kind, &(struct step_plan){.spans = {{1, 170, 1}, {70, 150, 0}}});
        plan.shape.n_kv_heads = 1;
        plan.shape.n_heads = groups[i];
        plan.window = 7;
        try_both_ways(plan);
    }
}

/* A card splits the deep spans among blocks, of which only one may count the sink. */
static void test_sinks(int kind)
{
    const struct step_plan steps[] = {mixed_step,
                                      {.spans = {{1, 0, 0}}},
                                      {.spans = {{1, 2500, 1}, {9, 1200, 0}}},
                                      {.spans = {{8, 380, 0}}}};
    for (int i = 0; i < 2 * COUNT(steps); i++) {
        struct attention_plan plan = plan_for(kind, &steps[i / 2]);
        plan.has_sinks = true;
        plan.window = i % 2 ? 128 : 0;
        plan.row_by_row = plan.step.spans[0].n_rows > 1;
        try_attention(&plan);
    }
    /* A kernel that shifts the keys must shift the sinks too. */
    static const enum attention_data data[] = {CENSUS, KEY_BIAS, LARGE_VALUES};
    for (int i = 0; i < COUNT(data); i++) {
        struct attention_plan plan = unrotated_tail(kind, &mixed_step, data[i]);
        plan.has_sinks = true;
        try_attention(&plan);
    }
}

/* So many blocks that a card splits no keys. */
static void test_unsplit_sinks(int kind)
{
    struct attention_plan plan = plan_for(kind, &(struct step_plan){.spans = {{512, 0, 0}}});
    plan.shape.n_heads = 64;
    plan.shape.n_kv_heads = plan.shape.tail_size ? 1 : 8;
    plan.has_sinks = true;
    plan.window = 40;
    try_attention(&plan);
}

static void test_temperatures(int kind)
{
    struct attention_plan plan =
        plan_for(kind, &(struct step_plan){.spans = {{1, 49, 1}, {1, 50, 2}, {1, 262143, 3}, {5, 147, 0}}});
    plan.window = 100;
    plan.temperature = 0.1F;
    plan.temperature_period = 50;
    try_attention(&plan);
}

static void test_longest_context(int kind)
{
    enum { CONTEXT = 262144 };
    bool is_f16 = kinds[kind].key_type == TYPE_F16;
    for (int32_t n_rows = 1; n_rows <= 20; n_rows += 19) {
        struct attention_plan plan =
            plan_for(kind, &(struct step_plan){.spans = {{n_rows, CONTEXT - n_rows, 0}}});
        plan.shape.n_kv_heads = 1;
        plan.shape.n_heads = 2;
        plan.normed = false;
        plan.n_pairs = 8;
        plan.data = (n_rows == 1) == is_f16 ? RANDOM : CENSUS;
        try_attention(&plan);
    }
}

static void test_far_pages(int kind)
{
    const size_t far = (size_t)1 << 32;
    size_t free_bytes, total_bytes;
    struct error err;
    require_ok(tested.api->memory(tested.device, &free_bytes, &total_bytes, &err), &err);
    if (free_bytes < 2 * far + far / 8)
        skip_case();
    struct attention_plan plan = plan_for(kind, &mixed_step);
    plan.first_page = (int32_t)(far / kv_page_bytes(&plan.shape, plan.shape.key_type));
    try_attention(&plan);
}

/* The rows cross a page, a tile of keys and the edge of a window. */
static void test_narrow(int kind)
{
    static const int32_t positions[] = {0, 60, 381, 4093};
    for (int i = 0; i < COUNT(positions) * 2; i++) {
        struct attention_plan plan =
            plan_for(kind, &(struct step_plan){.spans = {{i % 3 ? 8 : 3, positions[i / 2], 1}}});
        plan.window = i % 2 ? 100 : 0;
        plan.row_by_row = true;
        try_attention(&plan);
    }
}

/* With the heads of Qwen3.8-Flash-Next. */
static struct attention_plan sparse_plan(int kind, int32_t n_chosen, const struct step_plan *step)
{
    struct attention_plan plan = plan_for(kind, step);
    plan.shape.n_heads = 24;
    plan.sparsity = (struct sparsity){4, n_chosen};
    return plan;
}

/* Rows with fewer blocks than are chosen, as many and more, and with each length of incomplete block. A card
 * takes blocks in pairs, so their number is odd and even. */
static void test_sparse(int kind)
{
    static const struct step_plan steps[] = {
        {{{1, 0, 3}, {1, 2, 1}, {1, 3, 0}, {1, 63, 2}, {1, 300, 5}, {1, 301, 4}, {1, 302, 7}, {1, 303, 6}},
         3},
        {{{1, 200, 1}, {70, 0, 2}, {19, 250, 0}}, 2},
    };
    for (int i = 0; i < 2 * COUNT(steps); i++)
        try_both_ways(sparse_plan(kind, i % 2 ? 16 : 5, &steps[i / 2]));
}

/* A card splits these rows' lists among blocks. */
static void test_sparse_narrow(int kind)
{
    static const struct span_plan spans[] = {{1, 3001, 1}, {8, 252, 0}, {3, 46, 1}};
    for (int i = 0; i < COUNT(spans); i++) {
        struct attention_plan plan =
            sparse_plan(kind, i ? 63 : 512, &(struct step_plan){.spans = {spans[i]}});
        plan.row_by_row = i > 0;
        try_both_ways(plan);
    }
}

static void test_any_block_size(int size)
{
    struct attention_plan plan = plan_for(0, &mixed_step);
    plan.sparsity = (struct sparsity){size, 2};
    try_both_ways(plan);
}

static void test_any_head_size(int size)
{
    struct attention_plan plan = plan_for(0, &mixed_step);
    plan.shape.head_size = size;
    plan.shape.key_type = size % 32 ? TYPE_F16 : TYPE_Q8_0;
    plan.shape.gated = plan.normed = plan.halves = size % 2;
    plan.n_pairs = size / 2;
    try_both_ways(plan);
}

void add_attention_cases(void)
{
    for (int kind = 0; kind < N_KINDS; kind++) {
        int keys = kind / N_TYPES % N_TYPES, values = kind % N_TYPES;
        struct attention_shape *shape = &kinds[kind];
        *shape = models[kind / N_TYPES / N_TYPES].shape;
        shape->key_type = types[keys], shape->value_type = types[values];
        if (shape->tail_size && keys != values)
            continue;
        char name[32];
        snprintf(name, sizeof name, keys == values ? "%s%d_%s" : "%s%d_%s+%s",
                 shape->tail_size ? "latent" : "D", shape->head_size, type_names[keys], type_names[values]);
        add_case(ON_BOTH, test_mixed, kind, "attention/%s/mixed", name);
        if (shape->gated) {
            add_case(keys <= values ? ON_BOTH : ON_CARD, test_sparse, kind, "sparse/%s/steps", name);
            add_case(keys == values ? ON_BOTH : ON_CARD, test_sparse_narrow, kind, "sparse/%s/narrow", name);
        }
        /* The CPU has one kernel for all sizes, so there each of the costly ones takes just one type. */
        bool is_own_type = keys == values && keys == kind / N_TYPES / N_TYPES % N_TYPES;
        enum where where = is_own_type || !is_in_strips(shape) ? ON_BOTH : ON_CARD;
        add_case(where, test_narrow, kind, "attention/%s/narrow", name);
        if (keys != values && (types[keys] == TYPE_Q4_0 || types[values] == TYPE_Q4_0))
            continue;
        add_case(where, test_decodes, kind, "attention/%s/decodes", name);
        add_case(where, test_chunks, kind, "attention/%s/chunks", name);
        add_case(where, test_deep, kind, "attention/%s/large_depths", name);
        add_case(where, test_deep_windows, kind, "attention/%s/deep_windows", name);
        if (keys != values)
            continue;
        if (!shape->tail_size)
            add_case(where, test_stores, kind, "attention/%s/stores", name);
        add_case(is_own_type ? ON_BOTH : ON_CARD, test_sinks, kind, "attention/%s/sinks", name);
        add_case(shape->head_size == 64 ? ON_BOTH : ON_CARD, test_unsplit_sinks, kind,
                 "attention/%s/large_sinks", name);
        add_case(where, is_in_strips(shape) ? test_groups_in_strips : test_groups, kind,
                 "attention/%s/groups", name);
        add_case(where, test_rotations, kind, "attention/%s/rotations", name);
        add_case(where, test_extremes, kind, "attention/%s/extremes", name);
        add_case(where, test_repeats, kind, "attention/%s/repeats", name);
        add_case(where, test_windows, kind, "attention/%s/windows", name);
        add_case(where, test_window_groups, kind, "attention/%s/window_groups", name);
        add_case(where, test_window_extremes, kind, "attention/%s/window_extremes", name);
        add_case(where, test_temperatures, kind, "attention/%s/temperatures", name);
        add_case(where, test_chunk_edges, kind, "attention/%s/large_chunks", name);
        add_case(where, test_full_steps, kind, "attention/%s/large_steps", name);
        if (is_in_strips(shape) ? shape->key_type == TYPE_F16 : shape->head_size != 128)
            add_case(shape->head_size == 64 ? ON_CPU : ON_CARD, test_longest_context, kind,
                     "attention/%s/large_262144", name);
        if (shape->head_size == 256)
            add_case(ON_CARD, test_far_pages, kind, "attention/%s/large_past_4GiB", name);
    }
    static const int sizes[] = {8, 33, 80, 96};
    for (int i = 0; i < COUNT(sizes); i++)
        add_case(ON_CPU, test_any_head_size, sizes[i], "attention/any_size/D%d", sizes[i]);
    for (int size = 1; size <= PAGE_TOKENS; size *= 8)
        add_case(ON_CPU, test_any_block_size, size, "sparse/blocks_of_%d", size);
}

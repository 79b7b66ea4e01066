/* The oracle follows each rounding to int8 through an expert as a variance, as matmul_trial.c does for one
 * product. That allows about a tenth of a typical result, and a wrong expert makes several times more. */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/weights.h"

#include <math.h>
#include <string.h>

enum scores {
    AT_RANDOM,
    LOPSIDED, /* the last expert gets every row, and the first none */
    TIED,     /* among a few values, with zeros of both signs */
    WITH_NAN_SCORES,
};

struct experts_plan {
    struct experts_shape shape;
    enum tensor_type gate, up, down;
    int32_t n_rows, padding_rows;
    enum scores scores;
    bool has_shared;
};

struct estimate {
    double value, variance;
};

struct oracle {
    const struct experts_plan *plan;
    struct test_input input;
    struct weights *gate, *up, *down;  /* [expert] */
    struct weights shared[3];          /* likewise */
    const struct estimate **of_expert; /* [input pattern][expert], or NULL until it is needed */
};

static struct estimate *multiply(const struct weights *w, const double *x, const double *variances)
{
    int width = w->matrix.n_in, block = rounding_width(w->matrix.type);
    bool rounds_input = tested.device->is_card && is_quantized(w->matrix.type);
    struct estimate of_pattern[WEIGHT_PATTERNS] = {0}, *out = HOST_ARRAY(struct estimate, w->matrix.n_out);
    double rounding = 0;
    for (int i = 0; i < width; i++) {
        if (rounds_input && i % block == 0)
            rounding = int8_rounding_variance(x + i, block);
        double variance = rounding + (variances ? variances[i] : 0) + pow(x[i] * FLOAT_ROUNDING, 2) * width;
        for (int p = 0; p < w->n_patterns; p++) {
            double weight = w->patterns[(size_t)p * width + i];
            of_pattern[p].value += weight * x[i];
            of_pattern[p].variance += weight * weight * variance;
        }
    }
    for (int o = 0; o < w->matrix.n_out; o++)
        out[o] = of_pattern[w->pattern_of[o]];
    return out;
}

/* The shared expert follows the others. */
static const struct estimate *expert_result(const struct oracle *oracle, int row, int expert)
{
    const struct experts_shape *shape = &oracle->plan->shape;
    bool is_shared = expert == shape->n_experts;
    int n_hidden = is_shared ? oracle->shared[0].matrix.n_out : shape->n_hidden;
    size_t pattern = oracle->input.pattern_of[row];
    const struct estimate **known = &oracle->of_expert[pattern * (shape->n_experts + 1) + expert];
    if (*known)
        return *known;
    const double *x = oracle->input.formed + pattern * shape->width;
    const struct estimate *gate = multiply(is_shared ? &oracle->shared[0] : &oracle->gate[expert], x, NULL),
                          *up = multiply(is_shared ? &oracle->shared[1] : &oracle->up[expert], x, NULL);
    double *hidden = HOST_ARRAY(double, n_hidden), *variances = HOST_ARRAY(double, n_hidden);
    for (int i = 0; i < n_hidden; i++) {
        double sigmoid = 1 / (1 + exp(-gate[i].value)), silu = gate[i].value * sigmoid;
        double slope = (sigmoid + silu * (1 - sigmoid)) * up[i].value;
        hidden[i] = silu * up[i].value;
        variances[i] = slope * slope * gate[i].variance + silu * silu * up[i].variance;
    }
    return *known = multiply(is_shared ? &oracle->shared[2] : &oracle->down[expert], hidden, variances);
}

/* Adds a row's routed experts to `sums`. */
static void add_routed(struct estimate *sums, const struct oracle *oracle, int row, const float *scores)
{
    const struct experts_shape *shape = &oracle->plan->shape;
    double weights[MAX_EXPERTS], total = 0;
    for (int e = 0; e < shape->n_experts; e++) {
        int n_better = 0;
        for (int other = 0; other < shape->n_experts; other++)
            n_better += scores[other] > scores[e] || (scores[other] == scores[e] && other < e);
        weights[e] = n_better < shape->n_used ? exp((double)scores[e]) : 0;
        total += weights[e];
    }
    for (int e = 0; e < shape->n_experts; e++) {
        const struct estimate *result = weights[e] ? expert_result(oracle, row, e) : NULL;
        for (int i = 0; result && i < shape->width; i++) {
            sums[i].value += weights[e] / total * result[i].value;
            sums[i].variance += pow(weights[e] / total, 2) * result[i].variance;
        }
    }
}

static float *make_scores(const struct experts_plan *plan)
{
    size_t n_experts = plan->shape.n_experts;
    float *all = random_normals((plan->n_rows + plan->padding_rows) * n_experts, 0.5F);
    for (int r = 0; r < plan->n_rows + plan->padding_rows; r++) {
        float *scores = all + r * n_experts;
        for (size_t e = 0; plan->scores == TIED && e < n_experts; e++)
            scores[e] = copysignf((float)(random_below(n_experts) == 0), scores[e]);
        if (plan->scores == LOPSIDED) {
            scores[0] = -INFINITY;
            scores[n_experts - 1] = 2.5F;
        }
        if (r >= plan->n_rows || (plan->scores == WITH_NAN_SCORES && r % 3 == 1))
            scores[random_below(n_experts)] = r % 2 ? NAN : -NAN;
    }
    return all;
}

/* What an operation is given, on the host. */
struct operands {
    const float *before, *scores, *shared_scores;
};

static void check_rows(const float *got, const struct oracle *oracle, struct operands in)
{
    const struct experts_plan *plan = oracle->plan;
    size_t width = plan->shape.width;
    struct estimate *sums = HOST_ARRAY(struct estimate, width);
    struct comparison c = {.name = "out", .axes = {"row", "column"}};
    for (int r = 0; r < plan->n_rows; r++) {
        memset(sums, 0, width * sizeof *sums);
        add_routed(sums, oracle, r, in.scores + (size_t)r * plan->shape.n_experts);
        double shared_weight = plan->has_shared / (1 + exp(-(double)in.shared_scores[r]));
        const struct estimate *of_shared =
            plan->has_shared ? expert_result(oracle, r, plan->shape.n_experts) : NULL;
        for (size_t i = 0, at = r * width; i < width; i++, at++) {
            double shared = of_shared ? shared_weight * of_shared[i].value : 0;
            sums[i].variance += of_shared ? shared_weight * shared_weight * of_shared[i].variance : 0;
            double sums_bound =
                (8 + plan->shape.n_used) * FLOAT_ROUNDING * (fabsf(in.before[at]) + fabs(shared));
            compare(&c, (struct element){{r, (int)i},
                                         got[at],
                                         in.before[at] + sums[i].value + shared,
                                         sums_bound + DEVIATIONS * sqrt(sums[i].variance)});
        }
    }
    if (plan->n_rows)
        conclude(&c);
}

static void try_experts(struct experts_plan plan)
{
    struct experts_shape shape = plan.shape;
    begin_trial("%d of %d experts, %d to %d, %s %s %s, rows %d and %d more, scores %d%s", shape.n_used,
                shape.n_experts, shape.width, shape.n_hidden, type_info(plan.gate)->name,
                type_info(plan.up)->name, type_info(plan.down)->name, plan.n_rows, plan.padding_rows,
                plan.scores, plan.has_shared ? ", shared" : "");
    struct oracle oracle = {.plan = &plan};
    oracle.input = random_input(
        &(struct input_plan){plan.n_rows, plan.padding_rows, shape.width, .norm_width = shape.width});
    oracle.gate = random_stack(plan.gate, shape.width, shape.n_hidden, shape.n_experts);
    oracle.up = random_stack(plan.up, shape.width, shape.n_hidden, shape.n_experts);
    oracle.down = random_stack(plan.down, shape.n_hidden, shape.width, shape.n_experts);
    oracle.of_expert = HOST_ARRAY(const struct estimate *, INPUT_PATTERNS *(shape.n_experts + 1));
    int32_t n_shared = 2 * shape.n_hidden; /* in other types than the stacks, where their blocks allow */
    bool are_alike = type_info(plan.gate)->block_values > type_info(plan.down)->block_values;
    oracle.shared[0] = random_weights(plan.up, shape.width, n_shared, false);
    oracle.shared[1] = random_weights(plan.gate, shape.width, n_shared, false);
    oracle.shared[2] = random_weights(are_alike ? plan.down : plan.gate, n_shared, shape.width, false);
    if (plan.scores == LOPSIDED)
        poison_device(oracle.down->matrix.data, tested.ops->matrix_bytes(&oracle.down->matrix));

    size_t max_rows = oracle.input.input.max_rows, n_values = max_rows * shape.width,
           bytes = n_values * sizeof(float);
    struct operands in = {.before = read_device(oracle.input.input.x, bytes), .scores = make_scores(&plan)};
    in.shared_scores = random_normals(max_rows, 2);
    size_t scratch_bytes = tested.ops->experts_scratch_bytes(&shape, (int32_t)max_rows),
           matmul_bytes = tested.ops->matmul_scratch_bytes((int32_t)max_rows, n_shared);
    scratch_bytes = plan.has_shared && matmul_bytes > scratch_bytes ? matmul_bytes : scratch_bytes;
    struct experts_op op = {
        .out = device_output("out", bytes),
        .input = oracle.input.input,
        .choices = device_output("choices", tested.ops->choices_bytes(&shape, (int32_t)max_rows)),
        .gate.weight = oracle.gate->matrix,
        .up.weight = oracle.up->matrix,
        .down.weight = oracle.down->matrix,
        .shared_gate = {device_output("gate", max_rows * n_shared * sizeof(float)),
                        .weight = oracle.shared[0].matrix},
        .shared_up = {device_output("up", max_rows * n_shared * sizeof(float)),
                      .weight = oracle.shared[1].matrix},
        .shared_down = {device_output("down", bytes), .weight = oracle.shared[2].matrix},
        .has_shared = plan.has_shared,
        .shared_scores = plan.has_shared ? device_input(in.shared_scores, max_rows * sizeof(float)) : NULL,
        .shape = shape,
        .scratch = device_output("scratch", scratch_bytes),
    };
    op.input.x = op.out;
    op.scores = device_input(in.scores, max_rows * shape.n_experts * sizeof(float));

    const char *runs[2];
    for (int run = 0; run < 2; run++) {
        write_device(op.out, in.before, bytes);
        tested.ops->experts(tested.queue, &op);
        runs[run] = read_device(op.out, bytes);
    }
    check_rows((const float *)runs[0], &oracle, in);
    size_t used = (size_t)plan.n_rows * shape.width * sizeof(float);
    EXPECT(memcmp(runs[0] + used, (const char *)in.before + used, bytes - used) == 0, "padding was written");
    EXPECT(memcmp(runs[0], runs[1], bytes) == 0, "a second run gave other bytes");
}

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
        try_experts((struct experts_plan){
            {12, 3, 64, 32}, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q4_0, counts[i][0], counts[i][1], scores, i % 2});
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
    add_case(ON_CARD, test_model_shape, 1, "experts/large_model_rows_1");
    add_case(ON_CARD, test_model_shape, 32, "experts/large_model_rows_32");
    add_case(ON_CARD, test_model_shape, 512, "experts/large_model_rows_512");
    add_case(ON_CARD, test_many_tiles, 66000, "experts/large_66000_tiles");
}

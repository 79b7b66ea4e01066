/* In a narrow step, a row's bits do not depend on the count of rows. Other files check those bits' values. */
#include "tests/ops/compare.h"
#include "tests/ops/experts_trial.h"
#include "tests/ops/harness.h"
#include "tests/ops/matmul_trial.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

static const int32_t widths[] = {2, 3, 4, 8};

/* Rows from `first` on, as a step of their own. */
static struct input some_rows(struct input all, int32_t first, int32_t n_rows)
{
    all.picks = all.picks ? all.picks + first : NULL;
    all.x += all.picks ? 0 : (size_t)first * all.width;
    all.gate = all.gate ? all.gate + (size_t)first * all.width : NULL;
    all.max_rows = n_rows;
    all.n_rows = device_input(&n_rows, sizeof n_rows);
    return all;
}

/* Takes n_rows from `first` on, with `before` as their outputs' values, and returns those outputs. */
typedef const float *rows_function(const void *op, int32_t first, int32_t n_rows, const float *before);

static void compare_widths(rows_function *run, const void *op, size_t n_out)
{
    const float *before = random_normals(NARROW_ROWS * n_out, 1), *alone[NARROW_ROWS];
    for (int32_t r = 0; r < NARROW_ROWS; r++)
        alone[r] = run(op, r, 1, before + r * n_out);
    for (const int32_t *width = widths; width < widths + COUNT(widths); width++) {
        int32_t first = NARROW_ROWS - *width;
        const float *together = run(op, first, *width, before + first * n_out);
        for (int32_t r = 0; r < *width; r++)
            expect_same_bits("a row among others", together + r * n_out, alone[first + r], n_out);
    }
}

/* Only the first product is compared. */
static const float *multiply_rows(const void *whole, int32_t first, int32_t n_rows, const float *before)
{
    struct matmul_op op = *(const struct matmul_op *)whole;
    size_t bytes = (size_t)n_rows * op.products[0].weight.n_out * sizeof(float);
    op.input = some_rows(op.input, op.n_heads ? first * op.n_heads : first, n_rows);
    op.scratch = matmul_scratch(&op);
    op.products[0].out = device_input(before, bytes);
    tested.ops->matmul(tested.queue, &op);
    return read_device(op.products[0].out, bytes);
}

static void try_matmul_widths(enum tensor_type type, struct input_plan input, int32_t n_out)
{
    struct extras extras = {1, input.picked, input.norm_width == 128, TYPE_F16};
    input.n_rows = NARROW_ROWS;
    begin_trial("%s; %d %s", describe_input(&input), n_out, type_info(type)->name);
    struct matmul_op op = {.input = random_input(&input).input, .n_products = 2};
    op.products[0] = random_product(random_stack(type, input.width, n_out, 1), 1, extras).product;
    op.products[0].accumulate = input.gated;
    op.reduced = reduced_rows(extras, NARROW_ROWS);
    /* Its input is rounded in the other form, as with DeltaNet's gates. */
    enum tensor_type other = rounding_width(type) == 256 ? TYPE_Q8_0 : TYPE_Q4_K;
    op.products[1] = (struct product){device_output("out", sizeof(float[NARROW_ROWS][40])),
                                      .weight = random_weights(other, input.width, 40, false).matrix};
    compare_widths(multiply_rows, &op, n_out);
    op.reads_once = true;
    if (n_out < 100)
        compare_widths(multiply_rows, &op, n_out);
}

static void try_inputs(enum tensor_type type, int32_t width, int32_t n_out)
{
    try_matmul_widths(type, (struct input_plan){.width = width, .norm_width = width, .picked = true}, n_out);
    try_matmul_widths(type, (struct input_plan){.width = width, .gated = true}, n_out);
    try_matmul_widths(type, (struct input_plan){.width = width, .norm_width = 128, .gated = true}, n_out);
}

static void test_small_matrices(int type)
{
    try_inputs(type, 768, 70);
}

static void test_heads(int type)
{
    enum { N_HEADS = 3, N_OUT = N_HEADS * MATRIX_CUT_ROWS };
    for (int32_t width = 192; width <= 512; width += 320) {
        if (width % type_info(type)->block_values)
            continue;
        begin_trial("heads of %d, %s", width, type_info(type)->name);
        struct matmul_op op = {.n_products = 1, .n_heads = N_HEADS};
        op.input = random_input(&(struct input_plan){NARROW_ROWS, .width = N_HEADS * width}).input;
        op.input.width = width;
        op.products[0].weight = random_weights(type, width, N_OUT, false).matrix;
        compare_widths(multiply_rows, &op, N_OUT);
    }
}

/* These are past the size at which a card reads them once for all rows. */
static void test_large_matrices(int type)
{
    try_inputs(type, 9472, 2100);
    try_matmul_widths(type, (struct input_plan){.width = 2048, .norm_width = 2048}, 20000);
}

static const float *mix_rows(const void *whole, int32_t first, int32_t n_rows, const float *before)
{
    struct experts_op op = *(const struct experts_op *)whole;
    size_t bytes = (size_t)n_rows * op.shape.width * sizeof(float);
    op.input = some_rows(op.input, first, n_rows);
    op.out = device_input(before, bytes);
    op.shared_scores += first;
    op.scores += (size_t)first * op.shape.n_experts;
    tested.ops->experts(tested.queue, &op);
    return read_device(op.out, bytes);
}

static void try_experts_widths(enum tensor_type type, struct experts_shape shape)
{
    static const struct experts_plan plans[] = {
        {.is_joined = false},
        {.is_joined = true,
         .routing.is_sigmoid = true,
         .has_choice_bias = true,
         .extras = {1, .scaled = true}},
        {.extras = {.n_adapters = 2, .adapter_type = TYPE_F16}},
    };
    for (int i = 0; i < COUNT(plans); i++) {
        struct experts_plan plan = plans[i];
        plan.shape = shape;
        plan.gate = plan.up = plan.down = type;
        plan.n_rows = NARROW_ROWS;
        plan.has_shared = true;
        struct experts_op op = begin_experts(plan);
        compare_widths(mix_rows, &op, shape.width);
    }
}

static void test_experts(int type)
{
    try_experts_widths(type, (struct experts_shape){4, 2, 256, 256}); /* few, so that rows share them */
}

static void test_large_experts(int type)
{
    try_experts_widths(type, (struct experts_shape){24, 8, 2048, 512});
}

void add_narrow_cases(void)
{
    for (int i = 0; i < COUNT(tensor_types); i++) {
        add_case(ON_BOTH, test_small_matrices, tensor_types[i], "narrow/%s/small",
                 type_info(tensor_types[i])->name);
        add_case(ON_BOTH, test_heads, tensor_types[i], "narrow/%s/heads", type_info(tensor_types[i])->name);
        add_case(ON_CARD, test_large_matrices, tensor_types[i], "narrow/%s/large",
                 type_info(tensor_types[i])->name);
    }
    add_case(ON_BOTH, test_experts, TYPE_Q4_K, "narrow/experts/Q4_K");
    add_case(ON_BOTH, test_experts, TYPE_F16, "narrow/experts/F16");
    add_case(ON_CARD, test_large_experts, TYPE_Q4_K, "narrow/experts/large");
}

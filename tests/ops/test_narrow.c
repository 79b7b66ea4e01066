/* In a narrow step, a row's bits do not depend on the count of rows. Other files check those bits' values. */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/weights.h"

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
    op.input = some_rows(op.input, first, n_rows);
    op.scratch = device_output("scratch", tested.ops->matmul_scratch_bytes(n_rows, op.input.width));
    op.products[0].out = device_input(before, bytes);
    tested.ops->matmul(tested.queue, &op);
    return read_device(op.products[0].out, bytes);
}

static void try_matmul_widths(enum tensor_type type, struct input_plan input, int32_t n_out)
{
    input.n_rows = NARROW_ROWS;
    begin_trial("%s; %d %s", describe_input(&input), n_out, type_info(type)->name);
    struct matmul_op op = {.input = random_input(&input).input, .n_products = 2};
    op.products[0] = (struct product){NULL, random_weights(type, input.width, n_out, false).matrix,
                                      device_input(random_normals(n_out, 1), n_out * sizeof(float)),
                                      .accumulate = input.gated};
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

/* These are past the size at which a card reads them once for all rows. */
static void test_large_matrices(int type)
{
    try_inputs(type, 9472, 2100);
    try_matmul_widths(type, (struct input_plan){.width = 2048, .norm_width = 2048}, 20000);
}

struct mixture {
    struct experts_op op;
    const float *scores;
};

static const float *mix_rows(const void *whole, int32_t first, int32_t n_rows, const float *before)
{
    const struct mixture *mixture = whole;
    struct experts_op op = mixture->op;
    size_t bytes = (size_t)n_rows * op.shape.width * sizeof(float);
    op.input = some_rows(op.input, first, n_rows);
    op.out = device_input(before, bytes);
    op.shared_scores += first;
    op.choices = device_output("choices", tested.ops->choices_bytes(&op.shape, n_rows));
    op.scratch = device_output("scratch", tested.ops->experts_scratch_bytes(&op.shape, n_rows));
    op.scores = mixture->scores + (size_t)first * op.shape.n_experts;
    tested.ops->experts(tested.queue, &op);
    return read_device(op.out, bytes);
}

static struct product random_product(int32_t n_in, int32_t n_out)
{
    return (struct product){device_output("out", sizeof(float) * NARROW_ROWS * n_out),
                            .weight = random_weights(TYPE_Q8_0, n_in, n_out, false).matrix};
}

static void try_experts_widths(enum tensor_type type, struct experts_shape shape)
{
    begin_trial("%d of %d %s experts of %d x %d", shape.n_used, shape.n_experts, type_info(type)->name,
                shape.n_hidden, shape.width);
    size_t n_scores = (size_t)NARROW_ROWS * shape.n_experts;
    struct mixture mixture = {
        {.input =
             random_input(&(struct input_plan){NARROW_ROWS, .width = shape.width, .norm_width = shape.width})
                 .input,
         .gate.weight = random_stack(type, shape.width, shape.n_hidden, shape.n_experts)->matrix,
         .up.weight = random_stack(type, shape.width, shape.n_hidden, shape.n_experts)->matrix,
         .down.weight = random_stack(type, shape.n_hidden, shape.width, shape.n_experts)->matrix,
         .has_shared = true,
         .shared_scores = device_input(random_normals(NARROW_ROWS, 1), sizeof(float[NARROW_ROWS])),
         .shared_gate = random_product(shape.width, shape.n_hidden),
         .shared_up = random_product(shape.width, shape.n_hidden),
         .shared_down = random_product(shape.n_hidden, shape.width),
         .shape = shape},
        device_input(random_normals(n_scores, 1), n_scores * sizeof(float))};
    compare_widths(mix_rows, &mixture, shape.width);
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
        add_case(ON_CARD, test_large_matrices, tensor_types[i], "narrow/%s/large",
                 type_info(tensor_types[i])->name);
    }
    add_case(ON_BOTH, test_experts, TYPE_Q4_K, "narrow/experts/Q4_K");
    add_case(ON_BOTH, test_experts, TYPE_F16, "narrow/experts/F16");
    add_case(ON_CARD, test_large_experts, TYPE_Q4_K, "narrow/experts/large");
}

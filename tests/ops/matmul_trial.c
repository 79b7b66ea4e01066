/* An output may differ from the oracle's for two reasons:
 *   - FP32. Each addition rounds a partial sum of at most Σ|w x|, and the errors add as a random walk.
 *   - On a card, with quantized weights, each x is rounded to int8, with one scale for each 32 or 256
 *     columns. Those errors are uniform and independent: their variance is Σ w² step² / 12.
 * The second allows about 5 % of a typical output. Whole-number inputs are spared it, and leave a bound
 * below the effect of one wrong weight. On the tensor route, x and w are each rounded to FP16 instead. */
#include "tests/ops/matmul_trial.h"

#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"
#include "tests/ops/weights.h"

#include <math.h>
#include <stdio.h>

static const double HALF_VARIANCE = 0x1p-22 / 3;

struct dot {
    double value, bound;
};

struct test_product {
    struct weights weights;
    const float *bias, *before; /* [n_out], [row][n_out]; or NULL */
};

static struct dot oracle_dot(const float *w, const double *x, const double *x_variances, int width, int block,
                             bool in_half)
{
    double sum = 0, magnitude = 0, variance = 0;
    for (int first = 0; first < width; first += block) {
        double squares = 0;
        for (int i = first; i < first + block; i++) {
            sum += w[i] * x[i];
            magnitude += fabs(w[i] * x[i]);
            squares += (double)w[i] * w[i];
            variance += in_half ? 2 * HALF_VARIANCE * (w[i] * x[i]) * (w[i] * x[i]) : 0;
        }
        variance += squares * x_variances[first / block];
    }
    const double roundings = 32 + 2 * sqrt(width); /* the 32 are for forming x and applying scales */
    return (struct dot){sum, roundings * FLOAT_ROUNDING * magnitude + DEVIATIONS * sqrt(variance)};
}

/* [input pattern][weight pattern] */
static const struct dot *oracle_dots(const struct weights *w, const struct test_input *t, bool is_lossless)
{
    int width = w->matrix.n_in;
    bool rounds_input =
        tested.device->is_card && !tested.on_tensor_cores && is_quantized(w->matrix.type) && !is_lossless;
    int block = rounds_input ? rounding_width(w->matrix.type) : width;
    struct dot *dots = HOST_ARRAY(struct dot, INPUT_PATTERNS * WEIGHT_PATTERNS);
    double *variances = HOST_ARRAY(double, width / block);
    for (int i = 0; i < t->n_patterns; i++) {
        const double *x = t->formed + (size_t)i * width;
        for (int first = 0; rounds_input && first < width; first += block)
            variances[first / block] = int8_rounding_variance(x + first, block);
        for (int j = 0; j < w->n_patterns; j++)
            dots[i * WEIGHT_PATTERNS + j] =
                oracle_dot(w->patterns + (size_t)j * width, x, variances, width, block,
                           tested.on_tensor_cores && w->matrix.type != TYPE_F32);
    }
    return dots;
}

static void check_product(int index, const float *out, const struct test_product *p,
                          const struct test_input *t, const struct input_plan *plan)
{
    size_t n_out = p->weights.matrix.n_out, row_bytes = n_out * sizeof(float);
    const float *got = read_device(out, t->input.max_rows * row_bytes);
    char name[32];
    snprintf(name, sizeof name, "product %d", index);
    if (!tested.on_tensor_cores)
        expect_unwritten(name, got, plan->n_rows, t->input.max_rows, row_bytes);
    if (!plan->n_rows)
        return;

    const struct dot *dots = oracle_dots(&p->weights, t, plan->activations == WHOLE_NUMBERS);
    /* A back end may start its sum from these, and then rounds them at every addition. */
    double addend_bound = (2 + 2 * sqrt(plan->width)) * FLOAT_ROUNDING;
    struct comparison c = {.name = name, .axes = {"row", "column"}};
    for (int r = 0; r < plan->n_rows; r++) {
        for (int o = 0; o < (int)n_out; o++) {
            struct dot dot = dots[t->pattern_of[r] * WEIGHT_PATTERNS + p->weights.pattern_of[o]];
            double bias = p->bias ? p->bias[o] : 0, before = p->before ? p->before[r * n_out + o] : 0;
            compare(&c, (struct element){{r, o},
                                         got[r * n_out + o],
                                         dot.value + bias + before,
                                         dot.bound + addend_bound * (fabs(bias) + fabs(before))});
        }
    }
    conclude(&c);
}

static struct test_product make_product(struct product *product, const struct product_plan *plan,
                                        const struct input_plan *input)
{
    size_t n_out = plan->n_out, row_bytes = n_out * sizeof(float);
    struct test_product p = {
        .weights = random_weights(plan->type, input->width, plan->n_out, plan->extreme_weights),
        .bias = plan->bias ? random_normals(n_out, 1) : NULL,
        .before = plan->accumulate ? random_normals(input->n_rows * n_out, 1) : NULL,
    };
    *product = (struct product){
        .out = device_output("out", (input->n_rows + input->padding_rows) * row_bytes),
        .weight = p.weights.matrix,
        .bias = p.bias ? device_input(p.bias, row_bytes) : NULL,
        .accumulate = plan->accumulate,
        .is_late = plan->is_late,
    };
    if (p.before)
        write_device(product->out, p.before, input->n_rows * row_bytes);
    return p;
}

/* A step without spans computes nothing. */
static void complete_late_products(void)
{
    struct test_step step = new_step((struct step_shape){.max_rows = 1, .max_spans = 1});
    tested.ops->delta_net(tested.queue,
                          &(struct delta_net_op){.shape = {1, 1, .head_size = 128}, .step = step.device});
}

void try_matmul(struct matmul_plan plan)
{
    struct matmul_op op = {.blas = tested_blas()};
    char products[256] = "";
    plan.input.scale_width = 32;
    for (size_t length = 0; op.n_products < MAX_PRODUCTS && plan.products[op.n_products].n_out;) {
        const struct product_plan *product = &plan.products[op.n_products++];
        const struct type_info *type = type_info(product->type);
        if (rounding_width(product->type) > plan.input.scale_width)
            plan.input.scale_width = rounding_width(product->type);
        length += snprintf(products + length, sizeof products - length, "; %d %s%s%s%s", product->n_out,
                           type->name, product->extreme_weights ? " extreme" : "",
                           product->bias ? " bias" : "", product->accumulate ? " accumulate" : "");
    }
    begin_trial("%s%s", describe_input(&plan.input), products);

    struct test_input t = random_input(&plan.input);
    struct test_product made[MAX_PRODUCTS];
    int n_products = op.n_products;
    for (int i = 0; i < n_products; i++)
        made[i] = make_product(&op.products[i], &plan.products[i], &plan.input);
    op.input = t.input;
    op.reads_once = random_below(2);
    op.scratch = device_output("scratch", tested.ops->matmul_scratch_bytes(t.input.max_rows, t.input.width));
    tested.ops->matmul(tested.queue, &op);
    for (int i = 0; i < n_products; i++) {
        if (op.products[i].is_late)
            complete_late_products();
        check_product(i, op.products[i].out, &made[i], &t, &plan.input);
    }
}

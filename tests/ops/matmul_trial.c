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

#include <math.h>
#include <stdio.h>

static const double HALF_VARIANCE = 0x1p-22 / 3;

struct dot {
    double value, bound;
};

struct patterns {
    const double *values;
    int count;
    size_t pitch;
    bool is_lossless; /* as int8 */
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
static struct dot *oracle_dots(const struct weights *w, struct patterns in)
{
    int width = w->matrix.n_in;
    bool rounds_input =
        tested.device->is_card && !tested.on_tensor_cores && is_quantized(w->matrix.type) && !in.is_lossless;
    int block = rounds_input ? rounding_width(w->matrix.type) : width;
    struct dot *dots = HOST_ARRAY(struct dot, INPUT_PATTERNS * WEIGHT_PATTERNS);
    double *variances = HOST_ARRAY(double, width / block);
    for (int i = 0; i < in.count; i++) {
        const double *x = in.values + i * in.pitch;
        for (int first = 0; rounds_input && first < width; first += block)
            variances[first / block] = int8_rounding_variance(x + first, block);
        for (int j = 0; j < w->n_patterns; j++)
            dots[i * WEIGHT_PATTERNS + j] =
                oracle_dot(w->patterns + (size_t)j * width, x, variances, width, block,
                           tested.on_tensor_cores && w->matrix.type != TYPE_F32);
    }
    return dots;
}

/* Of b · (a · x), where each of the reduced values brings its own error. */
static const struct dot *oracle_term(const struct test_adapter *adapter, struct patterns in)
{
    size_t rank = adapter->a->matrix.n_out;
    const struct dot *first = oracle_dots(adapter->a, in);
    double *reduced = HOST_ARRAY(double, rank *in.count);
    for (size_t i = 0; i < rank * in.count; i++)
        reduced[i] = first[i / rank * WEIGHT_PATTERNS + i % rank].value;
    struct dot *second = oracle_dots(adapter->b, (struct patterns){reduced, in.count, .pitch = rank});
    for (int i = 0; i < in.count; i++) {
        for (int j = 0; j < adapter->b->n_patterns; j++) {
            double squares = 0;
            for (size_t k = 0; k < rank; k++)
                squares += pow(adapter->b->patterns[j * rank + k] * first[i * WEIGHT_PATTERNS + k].bound, 2);
            second[i * WEIGHT_PATTERNS + j].bound += sqrt(squares);
        }
    }
    return second;
}

struct made_product {
    struct test_product parts;
    const float *before; /* [row][n_out], or NULL */
};

static void check_head(struct comparison *c, const float *got, const struct made_product *made,
                       const struct test_input *t, const struct matmul_plan *plan, int head)
{
    const struct test_product *p = &made->parts;
    int width = p->weights->matrix.n_in, n_out = p->weights->matrix.n_out, each = n_out / plan->n_heads;
    struct patterns in = {t->formed + (size_t)head * width, t->n_patterns, plan->input.width,
                          plan->input.activations == WHOLE_NUMBERS};
    const struct dot *dots = oracle_dots(p->weights, in), *terms[MAX_TESTED_ADAPTERS] = {0};
    for (int i = 0; i < p->product.n_adapters; i++)
        terms[i] = oracle_term(&p->adapters[i], in);
    /* A back end may start a sum from what it adds that to, and then rounds it at every addition. */
    double addend_bound = (2 + 2 * sqrt(width)) * FLOAT_ROUNDING;
    for (int r = 0; r < plan->input.n_rows; r++) {
        for (int o = head * each, first = t->pattern_of[r] * WEIGHT_PATTERNS; o < (head + 1) * each; o++) {
            size_t at = (size_t)r * n_out + o;
            struct dot dot = dots[first + p->weights->pattern_of[o]];
            double bias = p->biases[o], before = made->before ? made->before[at] : 0;
            double want = *p->scales * dot.value + bias + before;
            double bound = fabsf(*p->scales) * dot.bound + addend_bound * (fabs(bias) + fabs(before));
            for (int i = 0; i < p->product.n_adapters; i++) {
                dot = terms[i][first + p->adapters[i].b->pattern_of[o]];
                bound += fabsf(*p->adapters[i].scales) * dot.bound + addend_bound * fabs(want);
                want += *p->adapters[i].scales * dot.value;
            }
            compare(c, (struct element){{r, o}, got[at], want, bound});
        }
    }
}

static void check_product(int index, const struct made_product *made, const struct test_input *t,
                          const struct matmul_plan *plan)
{
    size_t row_bytes = made->parts.product.weight.n_out * sizeof(float);
    const float *got = read_device(made->parts.product.out, t->input.max_rows * row_bytes);
    char name[32];
    snprintf(name, sizeof name, "product %d", index);
    if (!tested.on_tensor_cores)
        expect_unwritten(name, got, plan->input.n_rows, t->input.max_rows, row_bytes);
    if (!plan->input.n_rows)
        return;
    struct comparison c = {.name = name, .axes = {"row", "column"}};
    for (int head = 0; head < plan->n_heads; head++)
        check_head(&c, got, made, t, plan, head);
    conclude(&c);
}

static struct extras extras_of(const struct product_plan *plan, const struct matmul_plan *whole)
{
    return (struct extras){plan->bias, plan->scaled, plan->adapted ? MAX_TESTED_ADAPTERS : 0,
                           whole->adapter_type};
}

static struct made_product make_product(const struct product_plan *plan, const struct matmul_plan *whole)
{
    const struct input_plan *input = &whole->input;
    size_t n_out = plan->n_out, row_bytes = n_out * sizeof(float);
    struct weights *weights = HOST_ARRAY(struct weights, 1);
    *weights = random_weights(plan->type, input->width / whole->n_heads, plan->n_out, plan->extreme_weights);
    struct made_product made = {.parts = random_product(weights, 1, extras_of(plan, whole))};
    struct product *product = &made.parts.product;
    product->out = device_output("out", (input->n_rows + input->padding_rows) * row_bytes);
    product->accumulate = plan->accumulate;
    product->is_late = plan->is_late;
    if (plan->accumulate) {
        made.before = random_normals(input->n_rows * n_out, 1);
        write_device(product->out, made.before, input->n_rows * row_bytes);
    }
    return made;
}

void *matmul_scratch(const struct matmul_op *op)
{
    int32_t width = op->n_heads > 1 ? op->n_heads * ((op->input.width + 255) / 256 * 256) : op->input.width;
    return device_output("scratch", tested.ops->matmul_scratch_bytes(op->input.max_rows, width));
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
    struct matmul_op op = {.blas = tested_blas(), .n_heads = plan.n_heads};
    plan.n_heads += !plan.n_heads;
    char products[384] = "";
    plan.input.scale_width = 32;
    for (size_t length = 0; op.n_products < MAX_PRODUCTS && plan.products[op.n_products].n_out;) {
        const struct product_plan *product = &plan.products[op.n_products++];
        const struct type_info *type = type_info(product->type);
        if (rounding_width(product->type) > plan.input.scale_width)
            plan.input.scale_width = rounding_width(product->type);
        length +=
            snprintf(products + length, sizeof products - length, "; %d %s%s%s%s", product->n_out, type->name,
                     product->extreme_weights ? " extreme" : "", describe_extras(extras_of(product, &plan)),
                     product->accumulate ? " accumulate" : "");
    }
    begin_trial("%s%s%s", describe_input(&plan.input), op.n_heads ? ", by heads" : "", products);

    struct test_input t = random_input(&plan.input);
    struct made_product made[MAX_PRODUCTS];
    int n_products = op.n_products;
    for (int i = 0; i < n_products; i++) {
        made[i] = make_product(&plan.products[i], &plan);
        op.products[i] = made[i].parts.product;
        if (plan.products[i].adapted)
            op.reduced = reduced_rows(extras_of(&plan.products[i], &plan), t.input.max_rows);
    }
    op.input = t.input;
    op.input.width /= plan.n_heads;
    op.reads_once = random_below(2);
    op.scratch = matmul_scratch(&op);
    tested.ops->matmul(tested.queue, &op);
    for (int i = 0; i < n_products; i++) {
        if (op.products[i].is_late)
            complete_late_products();
        check_product(i, &made[i], &t, &plan);
    }
}

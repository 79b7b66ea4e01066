#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"

#include <math.h>

/* A gate of g costs about 2g roundings, since exp(−g) has g's absolute error; a norm costs its sum's.
 * The exponent reaches 7, or 36 for GELU and the clamped gate, where it takes up to four roundings to form.
 */
static double bound_of(double want, const struct input_plan *plan)
{
    bool is_clamped = plan->gated && plan->activation == ACTIVATION_CLAMPED;
    double of_gate = is_clamped || plan->activation == ACTIVATION_GELU ? 256 : 32;
    double of_norm = plan->norm_width ? 8 + sqrt(plan->norm_width) : 0;
    double cancelled = is_clamped ? of_norm * CLAMPED_LIMIT : 0; /* u + 1 keeps all of u's error */
    return FLOAT_ROUNDING * ((of_gate * plan->gated + of_norm) * fabs(want) + cancelled) + 0x1p-126;
}

static const float *check_formed(float *out, const struct input *input, const struct test_input *t,
                                 const struct input_plan *plan)
{
    size_t width = plan->width, row_bytes = width * sizeof(float);
    tested.ops->form_input(tested.queue, out, input);
    const float *got = read_device(out, input->max_rows * row_bytes);
    struct comparison c = {.name = out == input->x ? "in place" : "out", .axes = {"row", "column"}};
    for (int r = 0; r < plan->n_rows; r++) {
        for (int i = 0; i < plan->width; i++) {
            double want = t->formed[t->pattern_of[r] * width + i];
            compare(&c, (struct element){{r, i}, got[r * width + i], want, bound_of(want, plan)});
        }
    }
    conclude(&c);
    expect_unwritten(c.name, got, plan->n_rows, input->max_rows, row_bytes);
    return got;
}

static void try_input(struct input_plan plan)
{
    begin_trial("%s", describe_input(&plan));
    struct test_input t = random_input(&plan);
    size_t width = plan.width, row_bytes = width * sizeof(float);
    float *out = device_output("out", t.input.max_rows * row_bytes);
    const float *formed = check_formed(out, &t.input, &t, &plan), *before = formed;

    static const float scales[] = {1, -0.7F};
    for (int s = 0; s < COUNT(scales); s++) {
        tested.ops->add_input(tested.queue, out, &t.input,
                              s ? device_input(&scales[s], sizeof(float)) : NULL);
        const float *got = read_device(out, t.input.max_rows * row_bytes);
        struct comparison c = {.name = s ? "added and scaled" : "added", .axes = {"index"}};
        for (size_t i = 0; i < plan.n_rows * width; i++) {
            double want = scales[s] * ((double)before[i] + formed[i]);
            compare(&c, (struct element){
                            {(int)i}, got[i], want, (2 + s) * FLOAT_ROUNDING * fabs(want) + 0x1p-126});
        }
        conclude(&c);
        expect_unwritten(c.name, got, plan.n_rows, t.input.max_rows, row_bytes);
        before = got;
    }

    if (plan.picked || plan.x_gap)
        return;
    struct input in_place = t.input;
    tested.api->copy(tested.queue, out, in_place.x, plan.n_rows * row_bytes);
    in_place.x = out;
    check_formed(out, &in_place, &t, &plan);
}

enum norm { NO_NORM, WHOLE_ROW, BY_HEAD };

static void test_shapes(int norm)
{
    static const int32_t any_widths[] = {1, 64, 172, 4096, 5120}, head_widths[] = {128, 256, 384, 4096, 6144};
    static const int32_t rows[] = {1, 3, 8, 21};
    for (int w = 0; w < COUNT(any_widths); w++) {
        int32_t width = norm == BY_HEAD ? head_widths[w] : any_widths[w];
        for (int options = 0; options < 10; options++)
            try_input((struct input_plan){
                .n_rows = rows[(w + options) % COUNT(rows)],
                .padding_rows = w % 3,
                .width = width,
                .norm_width = norm == BY_HEAD     ? 128
                              : norm == WHOLE_ROW ? width
                                                  : 0,
                .gated = options % 2 || options >= 4,
                .activation = options < 4 ? ACTIVATION_SILU : (enum activation)(options / 2 - 1),
                .x_gap = options % 3 == 2 ? 12 : 0,
                .gate_gap = w % 2 * 20,
                .picked = options == 2 || options == 3 || options == 7,
            });
    }
}

static void test_extremes(int norm_width)
{
    for (enum activations activations = NEAR_1E5; activations <= WITH_NAN; activations++)
        for (enum activation activation = ACTIVATION_SILU; activation <= ACTIVATION_CLAMPED;
             activation += ACTIVATION_CLAMPED)
            try_input((struct input_plan){.n_rows = 7,
                                          .width = 768,
                                          .norm_width = norm_width,
                                          .gated = true,
                                          .activation = activation,
                                          .activations = activations});
}

/* A card's block holds 2048, 4096 or 8192 values, and reads a longer run twice. */
static void test_long_runs(int length)
{
    for (int32_t run = length; run <= length + 1; run++) {
        try_input((struct input_plan){.n_rows = 3, .padding_rows = 1, .width = run});
        try_input((struct input_plan){.n_rows = 3, .padding_rows = 1, .width = run, .norm_width = run});
        try_input((struct input_plan){.n_rows = 2, .width = 2 * run, .norm_width = run, .gated = true});
    }
}

static void test_many_rows(int n_rows)
{
    try_input((struct input_plan){.n_rows = n_rows, .padding_rows = 2, .width = 32, .norm_width = 32});
}

void add_form_input_cases(void)
{
    add_case(ON_BOTH, test_shapes, NO_NORM, "form_input/no_norm");
    add_case(ON_BOTH, test_shapes, WHOLE_ROW, "form_input/row_norm");
    add_case(ON_BOTH, test_shapes, BY_HEAD, "form_input/head_norm");
    add_case(ON_BOTH, test_extremes, 768, "form_input/row_norm_extremes");
    add_case(ON_BOTH, test_extremes, 128, "form_input/head_norm_extremes");
    for (int length = 2048; length <= 16384; length *= 2)
        add_case(ON_BOTH, test_long_runs, length, "form_input/runs_of_%d", length);
    add_case(ON_BOTH, test_many_rows, 66000, "form_input/large_66000_rows");
}

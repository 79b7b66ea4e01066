#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"

#include <math.h>

/* A gate of g costs about 2g roundings, since exp(−g) has g's absolute error; a norm costs its sum's.
 * GELU's exponent reaches 36 where SiLU's reaches 7, and takes four roundings to form. */
static double relative_bound(const struct input_plan *plan)
{
    return FLOAT_ROUNDING * ((plan->gelu    ? 256
                              : plan->gated ? 32
                                            : 0) +
                             (plan->norm_width ? 8 + sqrt(plan->norm_width) : 0));
}

static void try_input(struct input_plan plan)
{
    begin_trial("%s", describe_input(&plan));
    struct test_input t = random_input(&plan);
    size_t width = plan.width, row_bytes = width * sizeof(float);
    float *out = device_output("out", t.input.max_rows * row_bytes);
    tested.ops->form_input(tested.queue, out, &t.input);

    const float *got = read_device(out, t.input.max_rows * row_bytes);
    const double underflow = 0x1p-126, relative = relative_bound(&plan);
    struct comparison c = {.name = "out", .axes = {"row", "column"}};
    for (int r = 0; r < plan.n_rows; r++) {
        for (int i = 0; i < plan.width; i++) {
            double want = t.formed[t.pattern_of[r] * width + i];
            compare(&c,
                    (struct element){{r, i}, got[r * width + i], want, relative * fabs(want) + underflow});
        }
    }
    conclude(&c);
    expect_unwritten("out", got, plan.n_rows, t.input.max_rows, row_bytes);

    tested.ops->add_input(tested.queue, out, &t.input, NULL);
    const float *twice = read_device(out, t.input.max_rows * row_bytes);
    c = (struct comparison){.name = "added", .axes = {"index"}};
    for (size_t i = 0; i < plan.n_rows * width; i++)
        compare(&c, (struct element){
                        {(int)i}, twice[i], 2.0 * got[i], 4 * FLOAT_ROUNDING * fabsf(got[i]) + underflow});
    conclude(&c);
    expect_unwritten("added", twice, plan.n_rows, t.input.max_rows, row_bytes);
}

enum norm { NO_NORM, WHOLE_ROW, BY_HEAD };

static void test_shapes(int norm)
{
    static const int32_t any_widths[] = {1, 64, 172, 4096, 5120}, head_widths[] = {128, 256, 384, 4096, 6144};
    static const int32_t rows[] = {1, 3, 8, 21};
    for (int w = 0; w < COUNT(any_widths); w++) {
        int32_t width = norm == BY_HEAD ? head_widths[w] : any_widths[w];
        for (int options = 0; options < 6; options++)
            try_input((struct input_plan){
                .n_rows = rows[(w + options) % COUNT(rows)],
                .padding_rows = w % 3,
                .width = width,
                .norm_width = norm == BY_HEAD     ? 128
                              : norm == WHOLE_ROW ? width
                                                  : 0,
                .gated = options & 5,
                .gelu = options & 4,
                .picked = options & 2,
            });
    }
}

static void test_extremes(int norm_width)
{
    for (enum activations activations = NEAR_1E5; activations <= WITH_NAN; activations++)
        try_input((struct input_plan){
            .n_rows = 7, .width = 768, .norm_width = norm_width, .gated = true, .activations = activations});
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
    add_case(ON_BOTH, test_many_rows, 66000, "form_input/large_66000_rows");
}

#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"

#include <math.h>

static void test_sums(int width)
{
    static const struct step_plan plan = {{{1, 9, 2}, {1, 0, 4}, {130, 62, 0}, {7, 0, 1}, {5, 3, 3}}, 3};
    static const int32_t summed[][2] = {{0, 1}, {0, 0}, {0, 130}, {6, 1}, {1, 3}};
    begin_trial("width %d", width);
    struct step_shape shape = shape_of(&plan, 0);
    struct test_step step = new_step(shape);
    plan_step(&step, &plan);
    for (int s = 0; s < COUNT(summed); s++) {
        step.host.spans[s].first_summed = summed[s][0];
        step.host.spans[s].n_summed = summed[s][1];
    }
    send_step(&step);
    size_t row_bytes = width * sizeof(float);
    const float *x = random_normals((size_t)shape.max_rows * width, 1);
    struct sum_rows_op op = {device_output("sums", shape.max_spans * row_bytes),
                             device_input(x, shape.max_rows * row_bytes), width, step.device};
    tested.ops->sum_rows(tested.queue, &op);

    const float *got = read_device(op.sums, shape.max_spans * row_bytes);
    struct comparison c = {.name = "sums", .axes = {"span", "column"}};
    for (int s = 0; s < COUNT(summed); s++) {
        for (int i = 0; i < width; i++) {
            double want = 0, bound = 0;
            for (int r = summed[s][0]; r < summed[s][0] + summed[s][1]; r++) {
                want += x[(step.host.spans[s].first_row + r) * width + i];
                bound += FLOAT_ROUNDING * fabs(want);
            }
            compare(&c, (struct element){{s, i}, got[s * width + i], want, bound});
        }
    }
    conclude(&c);
    expect_unwritten("sums", got, COUNT(summed), shape.max_spans, row_bytes);
}

void add_sum_rows_cases(void)
{
    static const int widths[] = {1, 192, 4096};
    for (int i = 0; i < COUNT(widths); i++)
        add_case(ON_BOTH, test_sums, widths[i], "sum_rows/width_%d", widths[i]);
}

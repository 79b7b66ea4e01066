#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <math.h>

static void try_rescale(float gain, float scale, float cap, int32_t n_rows, int32_t width)
{
    begin_trial("gain %g, scale %g, cap %g, %d rows of %d", gain, scale, cap, n_rows, width);
    size_t count = (size_t)n_rows * width, row_bytes = width * sizeof(float);
    float *x = random_normals(count, 20);
    x[0] = 1e30F, x[1] = NAN, x[2] = -INFINITY;
    struct rescale_op op = {device_output("x", (n_rows + 2) * row_bytes),
                            gain,
                            cap,
                            width,
                            n_rows + 2,
                            device_input(&n_rows, sizeof n_rows),
                            scale != 1 ? device_input(&scale, sizeof scale) : NULL};
    write_device(op.x, x, n_rows * row_bytes);
    tested.ops->rescale(tested.queue, &op);

    const float *got = read_device(op.x, op.max_rows * row_bytes);
    EXPECT(isnan(got[1]) && got[2] == -INFINITY, "values that are not finite became %g and %g", got[1],
           got[2]);
    struct comparison c = {.name = "x", .axes = {"index"}};
    for (size_t i = 0; i < count; i++) {
        double scaled = (double)gain * scale * x[i], want = cap ? cap * tanh(scaled / cap) : scaled;
        if (isfinite(x[i]))
            compare(&c, (struct element){{(int)i}, got[i], want, 12 * FLOAT_ROUNDING * fabs(want)});
    }
    conclude(&c);
    expect_unwritten("x", got, n_rows, op.max_rows, row_bytes);
}

static void test_rescale(int cap)
{
    try_rescale(1, 1, (float)cap, 1, 262144);
    try_rescale(50.6F, 1, (float)cap, 5, 300);
    try_rescale(2, 0.3F, (float)cap, 5, 300);
    try_rescale(0.5F, 1, (float)cap, 66000, 3);
}

void add_rescale_cases(void)
{
    add_case(ON_BOTH, test_rescale, 0, "rescale/gain");
    add_case(ON_BOTH, test_rescale, 30, "rescale/cap");
}

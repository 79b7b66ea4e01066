/* Repacking and embedding: together they must give back every weight that the file holds. */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"
#include "tests/ops/weights.h"

#include <math.h>

enum { N_SLOTS = 4 };

/* Only scale · code − min is ever rounded, and a fused multiply-add may round it differently. */
static double row_bound(const float *row, const struct matrix *table)
{
    double greatest = 0;
    for (int i = 0; is_quantized(table->type) && i < table->n_in; i++)
        greatest = fmax(greatest, fabsf(row[i]));
    return 4 * FLOAT_ROUNDING * greatest;
}

static void try_table(enum tensor_type type, int32_t width, int32_t n_tokens, bool extreme)
{
    begin_trial("%d tokens of %d %s values%s", n_tokens, width, type_info(type)->name,
                extreme ? ", extreme" : "");
    struct weights table = random_weights(type, width, n_tokens, extreme);
    struct step_plan plan = {{{1, 9, 3}, {1, 70, 1}, {n_tokens + 1, 0, 0}}, .padding_rows = 3};
    struct test_step step = new_step(shape_of(&plan, 0));
    plan_step(&step, &plan);
    int32_t n_rows = step.host.counts->n_rows, max_rows = step.host.shape.max_rows;
    const int32_t next_tokens[N_SLOTS][NARROW_ROWS] = {[1] = {0, n_tokens - 1}, [3] = {n_tokens / 2}},
                  *order = random_order(n_tokens);
    for (int r = 0; r < n_rows; r++)
        step.host.rows[r].token = r < 2 ? TOKEN_LAST_SAMPLED - r : order[r % n_tokens];
    send_step(&step);

    size_t row_bytes = width * sizeof(float);
    struct embed_op op = {device_output("out", max_rows * row_bytes), table.matrix,
                          device_input(next_tokens, sizeof next_tokens), step.device};
    tested.ops->embed(tested.queue, &op);

    const float *got = read_device(op.out, max_rows * row_bytes);
    struct comparison c = {.name = "out", .axes = {"row", "token", "column"}};
    for (int r = 0; r < n_rows; r++) {
        struct step_row row = step.host.rows[r];
        int token = r < 2 ? next_tokens[row.slot][r] : row.token;
        const float *want = table.patterns + (size_t)table.pattern_of[token] * width;
        double bound = row_bound(want, &table.matrix);
        for (int i = 0; i < width; i++)
            compare(&c, (struct element){{r, token, i}, got[(size_t)r * width + i], want[i], bound});
    }
    conclude(&c);
    expect_unwritten("out", got, n_rows, max_rows, row_bytes);
}

static void test_type(int type)
{
    int32_t block = type_info(type)->block_values;
    try_table(type, block, 1, false);
    try_table(type, block > 1 ? 3 * block : 172, 33, false);
    try_table(type, block == 256 ? 512 : block == 128 ? 640 : 576, 131, false);
    try_table(type, 5120, 64, false);
    if (!is_quantized(type))
        try_table(type, 63, 5, true);
}

static void test_many_rows(int n_tokens)
{
    try_table(TYPE_Q8_0, 32, n_tokens, false);
}

void add_embed_cases(void)
{
    for (int i = 0; i < COUNT(tensor_types); i++)
        add_case(ON_BOTH, test_type, tensor_types[i], "embed/%s", type_info(tensor_types[i])->name);
    add_case(ON_BOTH, test_many_rows, 66000, "embed/large_66000_rows");
}

/* The routed experts of one layer of Qwen3.5 35B-A3B, with scores at random. */
#include "tools/bench/kernels/bench.h"

#include <math.h>

static const struct experts_shape shape = {.n_experts = 256, .n_used = 8, .width = 2048, .n_hidden = 512};

/* One row reads few enough experts to find them in L2, so launches take turns on sets of scores. */
enum { N_SCORE_SETS = 32 };

static void enqueue_experts(struct queue *queue, const void *context, int copy)
{
    struct experts_op op = *(const struct experts_op *)context;
    op.scores += (size_t)copy * op.input.max_rows * shape.n_experts;
    queue->device->ops->experts(queue, &op);
}

static struct matrix make_stack(struct bench *bench, struct matrix matrix)
{
    size_t pitch = stack_pitch(bench->device->ops->matrix_bytes(&matrix));
    char *first = device_zeros(bench, shape.n_experts * pitch);
    const void *file_rows =
        device_random_blocks(bench, matrix.type, matrix.n_out * type_bytes(matrix.type, matrix.n_in));
    for (int expert = shape.n_experts - 1; expert >= 0; expert--) {
        matrix.data = first + expert * pitch;
        bench->device->ops->repack(bench->queue, &matrix, file_rows, 0, matrix.n_out);
    }
    return matrix;
}

static void run(struct bench *bench, enum tensor_type type, int32_t n_rows)
{
    if (!begin_case(bench, "experts/%s/rows_%d", type_info(type)->name, n_rows))
        return;
    size_t n_values = (size_t)n_rows * shape.width, n_weights = (size_t)3 * shape.width * shape.n_hidden;
    struct experts_op op = {
        .out = device_zeros(bench, n_values * sizeof(float)),
        .input = {.x = device_normals(bench, n_values, 1),
                  .norm = device_normals(bench, shape.width, 1),
                  .width = shape.width,
                  .norm_width = shape.width,
                  .epsilon = 1e-6F,
                  .max_rows = n_rows,
                  .n_rows = device_copy_of(bench, &n_rows, sizeof n_rows)},
        .choices = device_zeros(bench, bench->device->ops->choices_bytes(&shape, n_rows)),
        .gate.weight =
            make_stack(bench, (struct matrix){.type = type, .n_in = shape.width, .n_out = shape.n_hidden}),
        .up.weight =
            make_stack(bench, (struct matrix){.type = type, .n_in = shape.width, .n_out = shape.n_hidden}),
        .down.weight =
            make_stack(bench, (struct matrix){.type = type, .n_in = shape.n_hidden, .n_out = shape.width}),
        .shape = shape,
        .scratch = device_zeros(bench, bench->device->ops->experts_scratch_bytes(&shape, n_rows)),
    };
    op.scores = device_normals(bench, (size_t)N_SCORE_SETS * n_rows * shape.n_experts, 1);
    double n_read =
        shape.n_experts * (1 - pow(1 - (double)shape.n_used / shape.n_experts, n_rows)); /* expected */
    measure(bench, &(struct work){enqueue_experts, &op, N_SCORE_SETS,
                                  2.0 * (double)n_weights * shape.n_used * n_rows,
                                  n_read * (double)type_bytes(type, n_weights), UNIT_DP4A});
}

void bench_experts(struct bench *bench)
{
    for (int32_t n_rows = 1; n_rows <= 4096; n_rows *= 2)
        run(bench, TYPE_Q4_K, n_rows);
}

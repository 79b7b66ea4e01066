/* Gated DeltaNet with the heads of Qwen3.5 9B. */
#include "tools/bench/kernels/bench.h"

static const struct delta_shape shape = {16, 32, .head_size = 128};
/* For each element of the state and each row: the decay, and a multiply-add in M k, the update and M q. */
enum { OPERATIONS_EACH = 7 };

struct delta_work {
    struct delta_net_op op;
    struct copies states;
};

static void enqueue_delta_net(struct queue *queue, const void *context, int copy)
{
    const struct delta_work *work = context;
    struct delta_net_op op = work->op;
    op.state = copy_at(work->states, copy);
    queue->device->ops->delta_net(queue, &op);
}

static void run(struct bench *bench, int32_t n_spans, int32_t n_rows)
{
    if (!begin_case(bench, "delta_net/%s_%d", n_spans > 1 ? "spans" : "rows", n_spans * n_rows))
        return;
    size_t n_heads = shape.n_value_heads, row_heads = n_heads * n_spans * n_rows;
    float decay[32];
    for (int head = 0; head < COUNT(decay); head++)
        decay[head] = -0.1F;
    struct delta_work work = {
        .op = {.out = device_zeros(bench, row_heads * shape.head_size * sizeof(float)),
               .qkv = device_normals(bench, delta_channels(&shape) * n_spans * n_rows, 1),
               .alpha = device_normals(bench, row_heads, 1),
               .beta = device_normals(bench, row_heads, 1),
               .conv = device_normals(bench, delta_channels(&shape) * CONV_TAPS, 0.5F),
               .decay = device_copy_of(bench, decay, sizeof decay),
               .alpha_bias = device_normals(bench, n_heads, 1),
               .epsilon = 1e-6F,
               .shape = shape,
               .step = device_step(bench, n_spans, n_rows, 100, (struct sampling){0})},
        .states = device_copies(bench, delta_state_floats(&shape, 0) * n_spans * sizeof(float)),
    };
    double head_floats = shape.head_size * shape.head_size;
    double read_and_written = 2 * sizeof(float) * head_floats * (double)n_heads * n_spans;
    measure(bench,
            &(struct work){enqueue_delta_net, &work, work.states.count,
                           OPERATIONS_EACH * head_floats * (double)row_heads, read_and_written, UNIT_FFMA});
}

void bench_delta_net(struct bench *bench)
{
    for (int32_t n_rows = 1; n_rows <= 512; n_rows *= 8)
        run(bench, 1, n_rows);
    run(bench, 32, 1);
}

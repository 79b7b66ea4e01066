/* Matmuls on the shapes of Qwen3.5 9B, named outputs × inputs. A time includes rounding the input to int8. */
#include "tools/bench/kernels/bench.h"

#include <stdio.h>
#include <string.h>

enum { WIDTH = 4096, FEED_FORWARD = 12288, VOCABULARY = 248320, FILE_ROWS = 4096 };

enum role {
    PLAIN,
    GATE_AND_UP, /* two products of a normed input */
    DOWN,        /* of a gated input, added to the output */
};

struct matmul_case {
    enum tensor_type type;
    int32_t n_out, n_in, n_rows;
    enum role role;
};

enum { BLAS_WEIGHTS = WIDTH * FEED_FORWARD };

struct matmul_work {
    struct matmul_op op;
    struct copies weights[2];
};

static void enqueue_matmul(struct queue *queue, const void *context, int copy)
{
    const struct matmul_work *work = context;
    struct matmul_op op = work->op;
    for (int i = 0; i < op.n_products; i++)
        op.products[i].weight.data = copy_at(work->weights[i], copy);
    queue->device->ops->matmul(queue, &op);
}

static struct copies make_weights(struct bench *bench, struct matrix matrix)
{
    const struct op_table *ops = bench->device->ops;
    struct copies copies = device_copies(bench, ops->matrix_bytes(&matrix));
    const void *file_rows =
        device_random_blocks(bench, matrix.type, FILE_ROWS * type_bytes(matrix.type, matrix.n_in));
    for (int copy = 0; copy < copies.count; copy++) {
        matrix.data = copy_at(copies, copy);
        for (int32_t row = 0; row < matrix.n_out; row += FILE_ROWS)
            ops->repack(bench->queue, &matrix, file_rows, row,
                        matrix.n_out - row < FILE_ROWS ? matrix.n_out - row : FILE_ROWS);
    }
    return copies;
}

static struct blas *open_blas(struct bench *bench)
{
    const struct card_ops *card = bench->device->ops->card;
    size_t bytes = card->blas_memory_bytes(BLAS_WEIGHTS);
    struct blas *blas;
    struct error err;
    if (card->blas_open(bench->device, &blas, device_zeros(bench, bytes), bytes, &err))
        printf("%-40s skipped: %s\n", bench->name, err.message);
    return blas;
}

static void run(struct bench *bench, const char *group, struct matmul_case c)
{
    const struct type_info *type = type_info(c.type);
    if (!begin_case(bench, "%s/%s/%dx%d/rows_%d", group, type->name, c.n_out, c.n_in, c.n_rows))
        return;
    bool on_tensor_cores = strcmp(group, "tensor") == 0;
    struct blas *blas = on_tensor_cores ? open_blas(bench) : NULL;
    if (on_tensor_cores && !blas)
        return;
    size_t n_inputs = (size_t)c.n_rows * c.n_in;
    struct input input = {
        .x = device_normals(bench, n_inputs, 1),
        .norm = c.role == GATE_AND_UP ? device_normals(bench, c.n_in, 1) : NULL,
        .gate = c.role == DOWN ? device_normals(bench, n_inputs, 1) : NULL,
        .width = c.n_in,
        .norm_width = c.n_in,
        .epsilon = 1e-6F,
        .max_rows = c.n_rows,
        .n_rows = device_copy_of(bench, &c.n_rows, sizeof c.n_rows),
    };
    struct matmul_work work = {
        .op = {.input = input,
               .blas = blas,
               .n_products = c.role == GATE_AND_UP ? 2 : 1,
               .scratch = device_zeros(bench, bench->device->ops->matmul_scratch_bytes(c.n_rows, c.n_in))},
    };
    for (int i = 0; i < work.op.n_products; i++) {
        struct matrix matrix = {.type = c.type, .n_in = c.n_in, .n_out = c.n_out};
        work.op.products[i] = (struct product){device_zeros(bench, sizeof(float) * c.n_rows * c.n_out),
                                               matrix, .accumulate = c.role == DOWN};
        work.weights[i] = make_weights(bench, matrix);
    }
    size_t n_weights = (size_t)work.op.n_products * c.n_out * c.n_in;
    measure(bench, &(struct work){enqueue_matmul, &work, work.weights[0].count,
                                  2.0 * (double)n_weights * c.n_rows, (double)type_bytes(c.type, n_weights),
                                  blas                     ? N_UNITS
                                  : type->block_values > 1 ? UNIT_DP4A
                                                           : UNIT_FFMA});
    if (blas)
        bench->device->ops->card->blas_close(bench->device, blas);
}

#define X(name, id, values, bytes) TYPE_##name,
static const enum tensor_type quantized[] = {QUANTIZED_TYPES(X)}, floats[] = {FLOAT_TYPES(X)};
#undef X

void bench_matmul(struct bench *bench)
{
    static const int32_t shapes[][2] = {
        {FEED_FORWARD, WIDTH}, {WIDTH, FEED_FORWARD}, {WIDTH, WIDTH}, {2 * WIDTH, WIDTH}, {WIDTH / 4, WIDTH}};
    enum { GEMV_SHAPES = 3 };

    for (int t = 0; t < COUNT(quantized); t++) {
        run(bench, "gemm", (struct matmul_case){quantized[t], FEED_FORWARD, WIDTH, 2048, PLAIN});
        for (int s = 0; s < COUNT(shapes); s++)
            run(bench, "gemm", (struct matmul_case){quantized[t], shapes[s][0], shapes[s][1], 512, PLAIN});
    }
    for (int t = 0; t < COUNT(floats); t++)
        run(bench, "gemm", (struct matmul_case){floats[t], FEED_FORWARD, WIDTH, 512, PLAIN});

    for (int32_t n_rows = 1; n_rows <= 2048; n_rows *= 2)
        run(bench, "sweep/router", (struct matmul_case){TYPE_F32, 256, WIDTH / 2, n_rows, PLAIN});
    for (int32_t n_rows = 1; n_rows <= 512; n_rows *= 2)
        run(bench, "sweep/up", (struct matmul_case){TYPE_Q4_K, FEED_FORWARD, WIDTH, n_rows, GATE_AND_UP});
    for (int32_t n_rows = 1; n_rows <= 512; n_rows *= 2)
        run(bench, "sweep/down", (struct matmul_case){TYPE_Q4_K, WIDTH, FEED_FORWARD, n_rows, DOWN});

    for (int t = 0; t < COUNT(quantized); t++) {
        run(bench, "gemv", (struct matmul_case){quantized[t], VOCABULARY, WIDTH, 1, PLAIN});
        for (int s = 0; s < GEMV_SHAPES; s++)
            run(bench, "gemv", (struct matmul_case){quantized[t], shapes[s][0], shapes[s][1], 1, PLAIN});
    }
    for (int t = 0; t < COUNT(floats); t++)
        run(bench, "gemv", (struct matmul_case){floats[t], VOCABULARY, WIDTH, 1, PLAIN});
}

struct expand_work {
    struct matrix matrix;
    struct copies from, to;
};

static void enqueue_expand(struct queue *queue, const void *context, int copy)
{
    const struct expand_work *work = context;
    struct matrix matrix = work->matrix;
    matrix.data = copy_at(work->from, copy);
    void *to = copy_at(work->to, copy % work->to.count);
    if (matrix.type == TYPE_F16)
        queue->device->api->copy(queue, to, matrix.data, type_bytes(TYPE_F16, BLAS_WEIGHTS));
    else
        queue->device->ops->card->expand(queue, to, &matrix);
}

/* Counts the bytes read and written. F16 is the plain copy that the others are to be held against. */
static void run_expand(struct bench *bench, enum tensor_type type)
{
    if (!begin_case(bench, "%s/%s/%dx%d", type == TYPE_F16 ? "copy" : "expand", type_info(type)->name,
                    FEED_FORWARD, WIDTH))
        return;
    size_t half_bytes = type_bytes(TYPE_F16, BLAS_WEIGHTS);
    struct expand_work work = {.matrix = {.type = type, .n_in = WIDTH, .n_out = FEED_FORWARD},
                               .to = device_copies(bench, half_bytes)};
    work.from = make_weights(bench, work.matrix);
    measure(bench, &(struct work){enqueue_expand, &work, work.from.count, 0,
                                  (double)(type_bytes(type, BLAS_WEIGHTS) + half_bytes), N_UNITS});
}

void bench_tensor_route(struct bench *bench)
{
    run_expand(bench, TYPE_F16);
    for (int t = 0; t < COUNT(quantized); t++)
        run_expand(bench, quantized[t]);
    for (int32_t n_rows = 32; n_rows <= 2048; n_rows *= 2) {
        run(bench, "tensor", (struct matmul_case){TYPE_Q4_K, FEED_FORWARD, WIDTH, n_rows, GATE_AND_UP});
        run(bench, "tensor", (struct matmul_case){TYPE_Q4_K, WIDTH, FEED_FORWARD, n_rows, DOWN});
    }
    run(bench, "tensor", (struct matmul_case){TYPE_F16, FEED_FORWARD, WIDTH, 512, PLAIN});
}

/* The operations on weight matrices, which stay in the file's layout. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"
#include "kernels/drafts.h"

#include <string.h>

/* A task decodes TASK_OUTPUTS weight rows, SLICE_VALUES columns at a time, and takes each slice through all
 * the step's rows while it is in the cache. A slice is a whole number of blocks of every type. */
enum { TASK_OUTPUTS = 32, SLICE_VALUES = 1024 };

static size_t row_bytes(const struct matrix *matrix)
{
    return type_bytes(matrix->type, matrix->n_in);
}

static const char *matrix_row(const struct matrix *matrix, size_t row)
{
    return (const char *)matrix->data + row * row_bytes(matrix);
}

size_t cpu_matrix_bytes(const struct matrix *matrix)
{
    return matrix->n_out * row_bytes(matrix);
}

struct repack {
    struct matrix matrix;
    const void *file_rows;
    int32_t first_row, n_rows;
};

static enum status run_repack(struct cpu_device *device, const void *args, struct error *err)
{
    const struct repack *op = args;
    int32_t end = op->first_row + op->n_rows;
    size_t bytes = op->n_rows * row_bytes(&op->matrix);
    if (op->first_row < 0 || op->n_rows < 0 || end > op->matrix.n_out || op->first_row % MATRIX_ROW_GROUP ||
        (end % MATRIX_ROW_GROUP && end != op->matrix.n_out))
        return fail(err, ERR_DEVICE, "repack: rows %d to %d are not whole groups of a matrix of %d",
                    op->first_row, end, op->matrix.n_out);
    if (CHECK_REGIONS(device, "repack", err,
                      {"matrix", op->matrix.data, op->matrix.is_on_host ? 0 : cpu_matrix_bytes(&op->matrix)},
                      {"file_rows", op->file_rows, bytes}))
        return err->status;
    memcpy((char *)op->matrix.data + op->first_row * row_bytes(&op->matrix), op->file_rows, bytes);
    return STATUS_OK;
}

void cpu_repack(struct queue *queue, const struct matrix *matrix, const void *file_rows, int32_t first_row,
                int32_t n_rows)
{
    struct repack op = {*matrix, file_rows, first_row, n_rows};
    cpu_enqueue(queue, run_repack, &op, sizeof op);
}

static enum status run_embed(struct cpu_device *device, const void *args, struct error *err)
{
    const struct embed_op *op = args;
    size_t width = op->table.n_in;
    if (cpu_check_step(device, "embed", &op->step, err) ||
        CHECK_REGIONS(device, "embed", err, {"out", op->out, op->step.shape.max_rows * width * sizeof(float)},
                      {"table", op->table.data, cpu_matrix_bytes(&op->table)}))
        return err->status;
    for (int32_t r = 0; r < op->step.counts->n_rows; r++) {
        struct step_row row = op->step.rows[r];
        if (row.token < 0 && row.token >= -NARROW_ROWS) {
            size_t n_tokens = (size_t)row.slot * NARROW_ROWS - row.token;
            if (CHECK_REGIONS(device, "embed", err,
                              {"next_tokens", op->next_tokens, n_tokens * sizeof(int32_t)}))
                return err->status;
            row.token = token_of_row(row, op->next_tokens);
        }
        if (row.token < 0 || row.token >= op->table.n_out)
            return fail(err, ERR_DEVICE, "embed: token %d is not in a table of %d", row.token,
                        op->table.n_out);
        decode_blocks(op->out + r * width, op->table.type, matrix_row(&op->table, row.token), width);
    }
    return STATUS_OK;
}

void cpu_embed(struct queue *queue, const struct embed_op *op)
{
    cpu_enqueue(queue, run_embed, op, sizeof *op);
}

struct multiplying {
    const struct product *product;
    const float *input;
    size_t n_rows;
};

static void multiply_outputs(const void *context, size_t task, float *decoded)
{
    const struct multiplying *m = context;
    const struct product *product = m->product;
    const struct matrix *weight = &product->weight;
    size_t n_in = weight->n_in, n_out = weight->n_out;
    size_t first = task * TASK_OUTPUTS, count = min_size(TASK_OUTPUTS, n_out - first);

    for (size_t r = 0; r < m->n_rows; r++) {
        float *out = product->out + r * n_out;
        for (size_t o = first; o < first + count; o++)
            out[o] = (product->accumulate ? out[o] : 0) + (product->bias ? product->bias[o] : 0);
    }
    for (size_t column = 0; column < n_in; column += SLICE_VALUES) {
        size_t length = min_size(SLICE_VALUES, n_in - column), offset = type_bytes(weight->type, column);
        for (size_t o = 0; o < count; o++)
            decode_blocks(decoded + o * length, weight->type, matrix_row(weight, first + o) + offset, length);
        add_dots(product->out + first, n_out, (struct vectors){m->input + column, m->n_rows, n_in},
                 (struct vectors){decoded, count, length}, length);
    }
}

enum status cpu_multiply(struct cpu_device *device, struct product product, const float *input, size_t n_rows,
                         struct error *err)
{
    size_t n_tasks = n_rows ? (product.weight.n_out + TASK_OUTPUTS - 1) / TASK_OUTPUTS : 0;
    return thread_pool_run(device->pool, multiply_outputs, &(struct multiplying){&product, input, n_rows},
                           n_tasks, (size_t)TASK_OUTPUTS * SLICE_VALUES, err);
}

static enum status run_matmul(struct cpu_device *device, const void *args, struct error *err)
{
    const struct matmul_op *op = args;
    if (cpu_form_rows(device, op->scratch, &op->input, err))
        return err->status;
    for (int32_t i = 0; i < op->n_products && *op->input.n_rows; i++) {
        const struct product *product = &op->products[i];
        size_t n_out = product->weight.n_out;
        if (product->weight.n_in != op->input.width)
            return fail(err, ERR_DEVICE, "matmul: the input has %d columns and weight %d has %d",
                        op->input.width, i, product->weight.n_in);
        if (CHECK_REGIONS(device, "matmul", err,
                          {"out", product->out, op->input.max_rows * n_out * sizeof(float)},
                          {"weight", product->weight.data, cpu_matrix_bytes(&product->weight)},
                          {"bias", product->bias, product->bias ? n_out * sizeof(float) : 0}) ||
            cpu_multiply(device, *product, op->scratch, *op->input.n_rows, err))
            return err->status;
    }
    return STATUS_OK;
}

size_t cpu_matmul_scratch_bytes(int32_t max_rows, int32_t width)
{
    return (size_t)max_rows * width * sizeof(float);
}

void cpu_matmul(struct queue *queue, const struct matmul_op *op)
{
    queue->tallies[TALLY_matmul_float]++;
    queue->tallies[TALLY_FUSED] += op->input.norm || op->input.gate;
    cpu_enqueue(queue, run_matmul, op, sizeof *op);
}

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

/* Of one head, or of all if there is only one. */
struct multiplying {
    const struct product *product;
    struct vectors input;
    size_t first_output, end_output;
};

static void multiply_outputs(const void *context, size_t task, float *decoded)
{
    const struct multiplying *m = context;
    const struct product *product = m->product;
    const struct matrix *weight = &product->weight;
    size_t n_in = weight->n_in, n_out = weight->n_out;
    size_t first = m->first_output + task * TASK_OUTPUTS,
           count = min_size(TASK_OUTPUTS, m->end_output - first);

    for (size_t r = 0; r < m->input.count; r++) {
        float *out = product->out + r * n_out;
        for (size_t o = first; o < first + count; o++)
            out[o] = (product->accumulate ? out[o] : 0) + (product->bias ? product->bias[o] : 0);
    }
    for (size_t column = 0; column < n_in; column += SLICE_VALUES) {
        size_t length = min_size(SLICE_VALUES, n_in - column), offset = type_bytes(weight->type, column);
        for (size_t o = 0; o < count; o++)
            decode_blocks(decoded + o * length, weight->type, matrix_row(weight, first + o) + offset, length);
        for (size_t i = 0; product->scale && i < count * length; i++)
            decoded[i] *= *product->scale;
        add_dots(product->out + first, n_out,
                 (struct vectors){m->input.values + column, m->input.count, m->input.pitch},
                 (struct vectors){decoded, count, length}, length);
    }
}

static enum status multiply_heads(struct cpu_device *device, struct product product, const float *input,
                                  size_t n_rows, size_t n_heads, struct error *err)
{
    size_t n_in = product.weight.n_in, each = product.weight.n_out / n_heads;
    for (size_t h = 0; n_rows && h < n_heads; h++) {
        struct multiplying m = {
            &product, {input + h * n_in, n_rows, n_heads * n_in}, h * each, (h + 1) * each};
        if (thread_pool_run(device->pool, multiply_outputs, &m, (each + TASK_OUTPUTS - 1) / TASK_OUTPUTS,
                            (size_t)TASK_OUTPUTS * SLICE_VALUES, err))
            return err->status;
    }
    return STATUS_OK;
}

static struct matrix in_stack(struct matrix first, int32_t index)
{
    first.data = (char *)first.data + index * stack_pitch(cpu_matrix_bytes(&first));
    return first;
}

enum status cpu_multiply(struct cpu_device *device, struct product product, int32_t expert,
                         const float *input, size_t n_rows, float *reduced, struct error *err)
{
    product = of_expert(product, expert);
    if (multiply_heads(device, product, input, n_rows, 1, err))
        return err->status;
    for (int32_t i = 0; i < product.n_adapters; i++) {
        const struct low_rank *term = &product.adapters[i];
        struct product first = {reduced, .weight = in_stack(term->a, expert)};
        struct product second = {product.out, in_stack(term->b, expert), .accumulate = true,
                                 .scale = term->scale + expert};
        if (CHECK_REGIONS(device, "matmul", err, {"reduced", reduced, n_rows * term->a.n_out * sizeof(float)},
                          {"an adapter", first.weight.data, cpu_matrix_bytes(&first.weight)}) ||
            multiply_heads(device, first, input, n_rows, 1, err) ||
            multiply_heads(device, second, reduced, n_rows, 1, err))
            return err->status;
    }
    return STATUS_OK;
}

static enum status run_matmul(struct cpu_device *device, const void *args, struct error *err)
{
    const struct matmul_op *op = args;
    struct input all_heads = op->input;
    all_heads.width *= op->n_heads > 1 ? op->n_heads : 1;
    if (cpu_form_rows(device, op->scratch, &all_heads, err))
        return err->status;
    size_t n_rows = *op->input.n_rows;
    for (int32_t i = 0; i < op->n_products && n_rows; i++) {
        const struct product *product = &op->products[i];
        size_t n_out = product->weight.n_out;
        if (product->weight.n_in != op->input.width)
            return fail(err, ERR_DEVICE, "matmul: the input has %d columns and weight %d has %d",
                        op->input.width, i, product->weight.n_in);
        if (CHECK_REGIONS(device, "matmul", err,
                          {"out", product->out, op->input.max_rows * n_out * sizeof(float)},
                          {"weight", product->weight.data, cpu_matrix_bytes(&product->weight)},
                          {"scale", product->scale, product->scale ? sizeof(float) : 0},
                          {"bias", product->bias, product->bias ? n_out * sizeof(float) : 0}) ||
            (op->n_heads > 1 ? multiply_heads(device, *product, op->scratch, n_rows, op->n_heads, err)
                             : cpu_multiply(device, *product, 0, op->scratch, n_rows, op->reduced, err)))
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

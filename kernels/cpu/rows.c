/* The operations on rows of activations that need no weight matrix. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"

#include <string.h>

struct forming {
    float *out;
    struct input input;
    bool accumulate;
    const float *scale;
};

static size_t rows_bytes(size_t n_rows, size_t width, size_t gap)
{
    return n_rows ? (n_rows * (width + gap) - gap) * sizeof(float) : 0;
}

static enum status check_forming(struct cpu_device *device, const struct forming *op, struct error *err)
{
    const struct input *in = &op->input;
    size_t max_rows = in->max_rows, bytes = in->width * sizeof(float);
    if (CHECK_REGIONS(device, "input", err, {"n_rows", in->n_rows, sizeof(int32_t)},
                      {"picks", in->picks, in->picks ? max_rows * sizeof *in->picks : 0},
                      {"norm", in->norm, in->norm ? in->norm_width * sizeof(float) : 0},
                      {"gate", in->gate, in->gate ? rows_bytes(max_rows, in->width, in->gate_gap) : 0},
                      {"scale", op->scale, op->scale ? sizeof(float) : 0},
                      {"out or scratch", op->out, max_rows * bytes}))
        return err->status;
    if (*in->n_rows < 0 || *in->n_rows > in->max_rows)
        return fail(err, ERR_DEVICE, "input: %d rows exceed the bound of %d", *in->n_rows, in->max_rows);
    if (in->norm && (in->norm_width < 1 || in->width % in->norm_width))
        return fail(err, ERR_DEVICE, "input: a norm of %d values does not divide %d", in->norm_width,
                    in->width);
    size_t x_rows = in->picks ? 0 : max_rows;
    for (int32_t r = 0; in->picks && r < *in->n_rows; r++)
        if ((uint32_t)in->picks[r].row >= x_rows)
            x_rows = (size_t)(uint32_t)in->picks[r].row + 1;
    return CHECK_REGIONS(device, "input", err, {"x", in->x, rows_bytes(x_rows, in->width, in->x_gap)});
}

static void form_row(const void *context, size_t row, float *formed)
{
    const struct forming *op = context;
    const struct input *in = &op->input;
    size_t width = in->width;
    const float *x = in->x + (in->picks ? (size_t)in->picks[row].row : row) * (width + in->x_gap);
    if (in->norm)
        for (size_t i = 0; i < width; i += in->norm_width)
            normalize_rms(formed + i, x + i, in->norm, in->norm_width, in->epsilon);
    else
        memcpy(formed, x, width * sizeof(float));
    for (size_t i = 0; in->gate && i < width; i++)
        formed[i] = activated(formed[i], in->gate[row * (width + in->gate_gap) + i], in->activation);
    float *out = op->out + row * width;
    for (size_t i = 0; i < width; i++)
        out[i] = (op->accumulate ? out[i] + formed[i] : formed[i]) * (op->scale ? *op->scale : 1);
}

static enum status run_forming(struct cpu_device *device, const void *args, struct error *err)
{
    const struct forming *op = args;
    if (check_forming(device, op, err))
        return err->status;
    return thread_pool_run(device->pool, form_row, op, *op->input.n_rows, op->input.width, err);
}

enum status cpu_form_rows(struct cpu_device *device, float *out, const struct input *input, struct error *err)
{
    return run_forming(device, &(struct forming){out, *input, .accumulate = false}, err);
}

void cpu_form_input(struct queue *queue, float *out, const struct input *input)
{
    struct forming op = {out, *input, .accumulate = false};
    cpu_enqueue(queue, run_forming, &op, sizeof op);
}

void cpu_add_input(struct queue *queue, float *out, const struct input *input, const float *scale)
{
    struct forming op = {out, *input, .accumulate = true, .scale = scale};
    cpu_enqueue(queue, run_forming, &op, sizeof op);
}

static enum status run_rescale(struct cpu_device *device, const void *args, struct error *err)
{
    const struct rescale_op *op = args;
    if (CHECK_REGIONS(device, "rescale", err, {"n_rows", op->n_rows, sizeof(int32_t)},
                      {"scale", op->scale, op->scale ? sizeof(float) : 0},
                      {"x", op->x, (size_t)op->max_rows * op->width * sizeof(float)}))
        return err->status;
    for (size_t i = 0; i < (size_t)*op->n_rows * op->width; i++) {
        float value = op->gain * (op->scale ? *op->scale : 1) * op->x[i];
        op->x[i] = op->cap && isfinite(value) ? op->cap * tanhf(value / op->cap) : value;
    }
    return STATUS_OK;
}

void cpu_rescale(struct queue *queue, const struct rescale_op *op)
{
    cpu_enqueue(queue, run_rescale, op, sizeof *op);
}

static enum status run_sum_rows(struct cpu_device *device, const void *args, struct error *err)
{
    const struct sum_rows_op *op = args;
    const struct step *step = &op->step;
    size_t width = op->width, row_bytes = width * sizeof(float);
    if (cpu_check_step(device, "sum_rows", step, err) ||
        CHECK_REGIONS(device, "sum_rows", err, {"sums", op->sums, step->shape.max_spans * row_bytes},
                      {"x", op->x, step->shape.max_rows * row_bytes}))
        return err->status;
    for (int32_t s = 0; s < step->counts->n_spans; s++) {
        const struct step_span *span = &step->spans[s];
        if (span->first_summed < 0 || span->n_summed < 0 ||
            span->first_summed + span->n_summed > span->n_rows)
            return fail(err, ERR_DEVICE, "sum_rows: span %d sums rows that are not its own", s);
        float *sum = memset(op->sums + s * width, 0, row_bytes);
        const float *row = op->x + (span->first_row + span->first_summed) * width;
        for (int32_t r = 0; r < span->n_summed; r++, row += width)
            for (size_t i = 0; i < width; i++)
                sum[i] += row[i];
    }
    return STATUS_OK;
}

void cpu_sum_rows(struct queue *queue, const struct sum_rows_op *op)
{
    cpu_enqueue(queue, run_sum_rows, op, sizeof *op);
}

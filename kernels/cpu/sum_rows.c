/* Pools rows into embeddings. */
#include "kernels/cpu/cpu.h"

#include <string.h>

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

/* The operations that only an MTP block needs. */
#include "kernels/drafts.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"

#include <string.h>

static enum status run_follow(struct cpu_device *device, const void *args, struct error *err)
{
    const struct follow_op *op = args;
    if (CHECK_REGIONS(device, "follow", err, {"to", op->to.counts, step_bytes(op->to.shape)},
                      {"from", op->from.counts, step_bytes(op->from.shape)}))
        return err->status;
    if (op->from.counts->n_spans > op->to.shape.max_spans)
        return fail(err, ERR_DEVICE, "follow: a step of %d spans exceeds its shape",
                    op->from.counts->n_spans);
    for (int32_t i = 0; i < op->from.counts->n_spans; i++)
        follow_span(op, i);
    return STATUS_OK;
}

void cpu_follow(struct queue *queue, const struct follow_op *op)
{
    cpu_enqueue(queue, run_follow, op, sizeof *op);
}

static size_t count_streams(const struct join_op *op)
{
    return op->n_streams ? op->n_streams : 1;
}

static float *log_row(const struct join_op *op, const struct step_span *span, int32_t parity, int32_t row,
                      size_t stream)
{
    size_t index = ((size_t)span->slot * 2 + parity) * (1 + op->max_logged) + row;
    return op->log + (index * count_streams(op) + stream) * op->width;
}

/* One stream of the hidden state before row t of a span. */
static void hidden_before(float *h, const struct join_op *op, const struct step_span *span, int32_t t,
                          size_t stream)
{
    size_t width = op->width;
    if (t > 0 || !op->log) {
        memcpy(h, op->x + ((span->first_row + t - (op->log != NULL)) * count_streams(op) + stream) * width,
               width * sizeof *h);
        if (op->norm)
            normalize_rms(h, h, op->norm, width, op->epsilon);
    } else if (span->position) {
        memcpy(h, log_row(op, span, span->parity, span->n_pending, stream), width * sizeof *h);
    } else {
        memset(h, 0, width * sizeof *h);
    }
}

static void join_stream(const struct join_op *op, const struct step_span *span, size_t stream)
{
    size_t width = op->width;
    for (int32_t t = 0; t < span->n_rows; t++) {
        size_t row = span->first_row + t;
        float *out = op->out + (row * count_streams(op) + stream) * 2 * width;
        normalize_rms(out, op->embedded + row * width, op->embedding_norm, width, op->epsilon);
        hidden_before(out + width, op, span, t, stream);
        normalize_rms(out + width, out + width, op->hidden_norm + stream * width, width, op->epsilon);
    }
    for (int32_t i = 0; op->x && op->log && i <= span->n_logged; i++)
        hidden_before(log_row(op, span, 1 - span->parity, i, stream), op, span,
                      span->n_rows - span->n_logged + i, stream);
}

static enum status run_join(struct cpu_device *device, const void *args, struct error *err)
{
    const struct join_op *op = args;
    size_t max_rows = op->step.shape.max_rows, stream_bytes = op->width * sizeof(float),
           row_bytes = count_streams(op) * stream_bytes;
    if (cpu_check_step(device, "join", &op->step, err) ||
        CHECK_REGIONS(device, "join", err, {"out", op->out, 2 * max_rows * row_bytes},
                      {"embedded", op->embedded, max_rows * stream_bytes},
                      {"x", op->x, op->x ? max_rows * row_bytes : 0},
                      {"norm", op->norm, op->x && op->norm ? stream_bytes : 0},
                      {"embedding_norm", op->embedding_norm, stream_bytes},
                      {"hidden_norm", op->hidden_norm, row_bytes},
                      {"n_out", op->n_out, op->n_out ? sizeof *op->n_out : 0}))
        return err->status;
    if (op->n_out)
        *op->n_out = op->step.counts->n_rows * (int32_t)count_streams(op);
    for (const struct step_span *span = op->step.spans; span < op->step.spans + op->step.counts->n_spans;
         span++) {
        if (op->log &&
            cpu_check_log(device, "join", span, op->max_logged,
                          (struct region){"log", op->log, row_bytes * 2 * (1 + op->max_logged)}, err))
            return err->status;
        for (size_t stream = 0; stream < count_streams(op); stream++)
            join_stream(op, span, stream);
    }
    return STATUS_OK;
}

void cpu_join(struct queue *queue, const struct join_op *op)
{
    cpu_enqueue(queue, run_join, op, sizeof *op);
}

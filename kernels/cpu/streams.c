/* The operations on several residual streams: hyper-connections, and the embedding of n-grams. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"

/* Of one stream of all rows, and of all streams of one row. */
static size_t stream_bytes(const struct streams *all)
{
    return sizeof(float) * all->step.shape.max_rows * all->width;
}

static size_t row_bytes(const struct streams *all)
{
    return sizeof(float) * all->n_streams * all->width;
}

/* `alike` is laid out as the streams are, or NULL. */
static enum status check_streams(struct cpu_device *device, const char *command, const struct streams *all,
                                 const float *alike, struct error *err)
{
    size_t bytes = stream_bytes(all) * all->n_streams;
    if (cpu_check_step(device, command, &all->step, err))
        return err->status;
    return CHECK_REGIONS(device, command, err, {"streams", all->values, bytes},
                         {"rows like them", alike, alike ? bytes : 0});
}

static enum status run_inject(struct cpu_device *device, const void *args, struct error *err)
{
    const struct inject_op *op = args;
    const struct streams *all = &op->streams;
    size_t width = all->width, n_streams = all->n_streams;
    if (check_streams(device, "inject", all, op->norm ? op->normed : NULL, err) ||
        CHECK_REGIONS(device, "inject", err, {"result", op->result, op->result ? stream_bytes(all) : 0},
                      {"scores", op->scores, op->scores ? stream_bytes(all) / width * n_streams : 0},
                      {"norm", op->norm, op->norm ? row_bytes(all) : 0}))
        return err->status;
    for (size_t s = 0; s < all->step.counts->n_rows * n_streams; s++) {
        float *x = all->values + s * width, weight = op->scores ? 2 * sigmoid(op->scores[s]) : 1;
        for (size_t i = 0; op->result && i < width; i++)
            x[i] = (op->scores ? x[i] : 0) + weight * op->result[s / n_streams * width + i];
        if (op->norm)
            normalize_rms(op->normed + s * width, x, op->norm + s % n_streams * width, width, all->epsilon);
    }
    return STATUS_OK;
}

void cpu_inject(struct queue *queue, const struct inject_op *op)
{
    cpu_enqueue(queue, run_inject, op, sizeof *op);
}

static enum status run_blend(struct cpu_device *device, const void *args, struct error *err)
{
    const struct blend_op *op = args;
    const struct streams *all = &op->streams;
    size_t width = all->width, n_streams = all->n_streams;
    if (check_streams(device, "blend", all, op->gates, err) ||
        CHECK_REGIONS(device, "blend", err, {"out", op->out, stream_bytes(all)}))
        return err->status;
    for (size_t s = 0; s < all->step.counts->n_rows * n_streams; s++) {
        float *out = op->out + s / n_streams * width;
        for (size_t i = 0, at = s * width; i < width; i++, at++)
            out[i] = (s % n_streams ? out[i] : 0) + sigmoid(op->gates[at]) * all->values[at];
    }
    return STATUS_OK;
}

void cpu_blend(struct queue *queue, const struct blend_op *op)
{
    cpu_enqueue(queue, run_blend, op, sizeof *op);
}

/* A task is one stream of one row. */
static void gate_stream(const void *context, size_t s, float *query)
{
    const struct ngram_op *op = context;
    const struct streams *all = &op->streams;
    size_t width = all->width, first = s % all->n_streams * width;
    float *x = all->values + s * width, *keys = op->keys + s * width, a = 0;
    normalize_rms(query, x, op->query_norm + first, width, all->epsilon);
    normalize_rms(keys, keys, op->key_norm + first, width, all->epsilon);
    add_dots(&a, 0, (struct vectors){query, 1, 0}, (struct vectors){keys, 1, 0}, width);
    a /= sqrtf((float)width);
    float gate = sigmoid(a == 0 ? 0 : copysignf(sqrtf(fabsf(a) < 1e-6F ? 1e-6F : fabsf(a)), a));
    for (size_t i = 0; i < width; i++)
        x[i] += keys[i] = gate * op->values[s / all->n_streams * width + i];
    normalize_rms(keys, keys, op->conv_norm + first, width, all->epsilon);
}

static void convolve_span(const struct ngram_op *op, const struct step_span *span)
{
    size_t width = row_bytes(&op->streams) / sizeof(float);
    for (int32_t t = 0; t < span->n_rows; t++) {
        for (size_t c = 0; c < width; c++) {
            float sum = 0;
            for (int32_t i = 0; i < CONV_TAPS; i++)
                sum += op->conv[c * CONV_TAPS + i] *
                       ngram_input(op, span, t - (CONV_TAPS - 1 - i) * op->dilation, c);
            op->streams.values[(span->first_row + t) * width + c] += silu(sum);
        }
    }
    for (int32_t i = (1 - CONV_TAPS) * op->dilation; i < span->n_logged; i++)
        for (size_t c = 0; c < width; c++)
            ngram_log_row(op, span, 1 - span->parity, i)[c] =
                ngram_input(op, span, span->n_rows - span->n_logged + i, c);
}

static enum status run_ngram(struct cpu_device *device, const void *args, struct error *err)
{
    const struct ngram_op *op = args;
    const struct streams *all = &op->streams;
    size_t bytes = row_bytes(all), slot_bytes = 2 * bytes * ((CONV_TAPS - 1) * op->dilation + op->max_logged);
    if (check_streams(device, "ngram", all, op->keys, err) ||
        CHECK_REGIONS(device, "ngram", err, {"values", op->values, stream_bytes(all)},
                      {"key_norm", op->key_norm, bytes}, {"query_norm", op->query_norm, bytes},
                      {"conv_norm", op->conv_norm, bytes}, {"conv", op->conv, bytes * CONV_TAPS}) ||
        thread_pool_run(device->pool, gate_stream, op, (size_t)all->step.counts->n_rows * all->n_streams,
                        all->width, err))
        return err->status;
    for (const struct step_span *span = all->step.spans; span < all->step.spans + all->step.counts->n_spans;
         span++) {
        if (cpu_check_log(device, "ngram", span, op->max_logged, (struct region){"log", op->log, slot_bytes},
                          err))
            return err->status;
        convolve_span(op, span);
    }
    return STATUS_OK;
}

void cpu_ngram(struct queue *queue, const struct ngram_op *op)
{
    cpu_enqueue(queue, run_ngram, op, sizeof *op);
}

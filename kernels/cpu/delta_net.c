/* Gated DeltaNet, as the plain recurrence. A task takes one value head through the rows of one span. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"

#include <string.h>

enum { HISTORY_ROWS = CONV_TAPS - 1 };

static float *slot_state(const struct delta_net_op *op, const struct step_span *span)
{
    return op->state + span->slot * delta_state_floats(&op->shape, op->max_logged);
}

/* Row t of a half of the log. Those that the state has taken in count back from 0. */
static float *logged_qkv(const struct delta_net_op *op, const struct step_span *span, int32_t parity,
                         int32_t t)
{
    size_t size = op->shape.head_size;
    return slot_state(op, span) + op->shape.n_value_heads * size * size +
           parity * delta_log_floats(&op->shape, op->max_logged) +
           delta_channels(&op->shape) * (HISTORY_ROWS + t);
}

static float *logged_gates(const struct delta_net_op *op, const struct step_span *span, int32_t parity,
                           int32_t t)
{
    return logged_qkv(op, span, parity, op->max_logged) + (size_t)t * 2 * op->shape.n_value_heads;
}

/* Row t of the span's qkv, where t may reach back into the log. NULL stands for zeros. */
static const float *qkv_row(const struct delta_net_op *op, const struct step_span *span, int32_t t)
{
    if (t >= 0)
        return op->qkv + (span->first_row + t) * delta_channels(&op->shape);
    return span->position ? logged_qkv(op, span, span->parity, span->n_pending + t) : NULL;
}

/* Likewise, of alpha or else beta. */
static const float *gate_row(const struct delta_net_op *op, const struct step_span *span, int32_t t,
                             bool is_beta)
{
    size_t n_heads = op->shape.n_value_heads;
    if (t >= 0)
        return (is_beta ? op->beta : op->alpha) + (span->first_row + t) * n_heads;
    return logged_gates(op, span, span->parity, span->n_pending + t) + is_beta * n_heads;
}

/* `head` counts through the q, k and v heads of a row. */
static void convolve_head(float *y, const struct delta_net_op *op, const struct step_span *span, int32_t t,
                          size_t head)
{
    size_t size = op->shape.head_size, first = head * size;
    memset(y, 0, size * sizeof(float));
    for (int32_t tap = 0; tap < CONV_TAPS; tap++) {
        const float *row = qkv_row(op, span, t - HISTORY_ROWS + tap);
        for (size_t i = 0; row && i < size; i++)
            y[i] += op->conv[(first + i) * CONV_TAPS + tap] * row[first + i];
    }
    for (size_t i = 0; i < size; i++)
        y[i] = silu(y[i]);
}

static void scale_to_length(float *x, size_t size, float length, float epsilon)
{
    float scale = length / sqrtf(sum_of_squares(x, size) + epsilon);
    for (size_t i = 0; i < size; i++)
        x[i] *= scale;
}

static void multiply_state(float *out, const float *state, const float *x, size_t size)
{
    memset(out, 0, size * sizeof(float));
    add_dots(out, 0, (struct vectors){x, 1, 0}, (struct vectors){state, size, size}, size);
}

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static void run_head(const void *context, size_t task, float *workspace)
{
    const struct delta_net_op *op = context;
    size_t size = op->shape.head_size, n_keys = op->shape.n_key_heads, n_values = op->shape.n_value_heads;
    const struct step_span *span = &op->step.spans[task / n_values];
    size_t head = task % n_values,
           key_head = op->shape.groups_heads ? head * n_keys / n_values : head % n_keys;
    float *state = slot_state(op, span) + head * size * size;
    float *q = workspace, *k = q + size, *v = k + size, *recalled = v + size;

    if (span->position == 0)
        memset(state, 0, size * size * sizeof(float));
    for (int32_t t = -span->n_pending; t < span->n_rows; t++) {
        if (t == span->n_rows - span->n_logged) /* the logged rows change only a copy */
            state = memcpy(recalled + size, state, size * size * sizeof(float));
        convolve_head(q, op, span, t, key_head);
        convolve_head(k, op, span, t, n_keys + key_head);
        convolve_head(v, op, span, t, 2 * n_keys + head);
        scale_to_length(q, size, 1 / sqrtf((float)size), op->epsilon);
        scale_to_length(k, size, 1, op->epsilon);

        float kept =
            expf(op->decay[head] * softplus(gate_row(op, span, t, false)[head] + op->alpha_bias[head]));
        float rate = sigmoid(gate_row(op, span, t, true)[head]);
        multiply_state(recalled, state, k, size);
        for (size_t i = 0; i < size; i++) {
            float delta = rate * (v[i] - kept * recalled[i]);
            for (size_t j = 0; j < size; j++)
                state[i * size + j] = kept * state[i * size + j] + delta * k[j];
        }
        if (t >= 0)
            multiply_state(op->out + ((span->first_row + t) * n_values + head) * size, state, q, size);
    }
}

static void write_log(const struct delta_net_op *op, const struct step_span *span)
{
    size_t n_channels = delta_channels(&op->shape), n_heads = op->shape.n_value_heads;
    int32_t first = span->n_rows - span->n_logged;
    for (int32_t t = -HISTORY_ROWS; t < span->n_logged; t++) {
        float *to = logged_qkv(op, span, 1 - span->parity, t);
        const float *from = qkv_row(op, span, first + t);
        for (size_t c = 0; c < n_channels; c++)
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): op->state is never NULL */
            to[c] = from ? from[c] : 0;
        for (int is_beta = 0; t >= 0 && is_beta < 2; is_beta++)
            memcpy(logged_gates(op, span, 1 - span->parity, t) + is_beta * n_heads,
                   gate_row(op, span, first + t, is_beta), n_heads * sizeof(float));
    }
}

static enum status run_delta_net(struct cpu_device *device, const void *args, struct error *err)
{
    const struct delta_net_op *op = args;
    size_t max_rows = op->step.shape.max_rows, size = op->shape.head_size;
    size_t heads_bytes = op->shape.n_value_heads * sizeof(float);
    size_t channels_bytes = delta_channels(&op->shape) * sizeof(float);
    size_t slot_bytes = delta_state_floats(&op->shape, op->max_logged) * sizeof(float);
    if (cpu_check_step(device, "delta_net", &op->step, err) ||
        CHECK_REGIONS(
            device, "delta_net", err, {"out", op->out, max_rows * heads_bytes * size},
            {"qkv", op->qkv, max_rows * channels_bytes}, {"alpha", op->alpha, max_rows * heads_bytes},
            {"beta", op->beta, max_rows * heads_bytes}, {"conv", op->conv, channels_bytes * CONV_TAPS},
            {"decay", op->decay, heads_bytes}, {"alpha_bias", op->alpha_bias, heads_bytes}))
        return err->status;
    size_t n_spans = op->step.counts->n_spans;
    for (size_t i = 0; i < n_spans; i++) {
        const struct step_span *span = &op->step.spans[i];
        if (cpu_check_log(device, "delta_net", span, op->max_logged,
                          (struct region){"state", op->state, slot_bytes}, err))
            return err->status;
        write_log(op, span);
    }
    return thread_pool_run(device->pool, run_head, op, n_spans * op->shape.n_value_heads, (4 + size) * size,
                           err);
}

void cpu_delta_net(struct queue *queue, const struct delta_net_op *op)
{
    queue->tallies[TALLY_delta_net]++;
    cpu_enqueue(queue, run_delta_net, op, sizeof *op);
}

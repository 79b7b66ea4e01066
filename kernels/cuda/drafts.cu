// The operations that only an MTP block needs.
#include "kernels/cuda/lanes.cuh"
#include "kernels/drafts.h"

namespace
{

constexpr int THREADS = 512;

__global__ void __launch_bounds__(WARP) follow(const __grid_constant__ follow_op op)
{
    for (int span = threadIdx.x; span < op.from.counts->n_spans; span += WARP)
        follow_span(&op, span);
}

// A row of values, each of which may yet be multiplied by a norm's weight and by a factor.
struct Row {
    const float *values, *weights; // no values: zeros
    float factor;

    INLINE float operator[](int i) const
    {
        return values ? values[i] * factor * (weights ? weights[i] : 1) : 0;
    }

    // By the whole block.
    INLINE float norm_factor(const join_op &op) const
    {
        float sum = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < op.width; i += THREADS)
            sum = fmaf((*this)[i], (*this)[i], sum);
        return rsqrtf(reduce_block<Sum, THREADS>(sum) * reciprocal(op.width) + op.epsilon);
    }

    INLINE void store(float *out, const float *norm, const join_op &op) const
    {
        float outer = norm ? norm_factor(op) : 1;
#pragma unroll 4
        for (int i = threadIdx.x; i < op.width; i += THREADS)
            out[i] = (*this)[i] * outer * (norm ? norm[i] : 1);
    }
};

INLINE size_t own_stream(size_t row)
{
    return row * gridDim.z + blockIdx.z;
}

INLINE float *log_row(const join_op &op, const step_span &span, int parity, int row)
{
    return op.log + own_stream((size_t(span.slot) * 2 + parity) * (1 + op.max_logged) + row) * op.width;
}

// The hidden state before row t of a span.
INLINE Row hidden_before(const join_op &op, const step_span &span, int t)
{
    if (t == 0 && op.log)
        return {span.position ? log_row(op, span, span.parity, span.n_pending) : nullptr, nullptr, 1};
    const float *x = op.x + own_stream(span.first_row + t - (op.log != nullptr)) * op.width;
    return {x, op.norm, op.norm ? Row{x, nullptr, 1}.norm_factor(op) : 1};
}

// Of the blocks of a row's stream, the first two each write a half. The others log the hidden states before
// and after it.
__global__ void __launch_bounds__(THREADS) join(const __grid_constant__ join_op op)
{
    int row = blockIdx.x, part = blockIdx.y;
    step_counts counts = *op.step.counts;
    if (op.n_out && row + part + blockIdx.z + threadIdx.x == 0)
        *op.n_out = counts.n_rows * gridDim.z;
    if (row >= counts.n_rows)
        return;
    float *out = op.out + own_stream(row) * 2 * op.width;
    if (part == 0)
        return Row{op.embedded + size_t(row) * op.width, nullptr, 1}.store(out, op.embedding_norm, op);

    const step_span span = span_of_row(op.step, row);
    int t = row - span.first_row + (part == 3), logged = t - (span.n_rows - span.n_logged);
    if (part == 1)
        hidden_before(op, span, t).store(out + op.width, op.hidden_norm + blockIdx.z * op.width, op);
    else if (logged >= 0 && (part == 3 || t == 0))
        hidden_before(op, span, t).store(log_row(op, span, 1 - span.parity, logged), nullptr, op);
}

} // namespace

void cuda_follow(queue *queue, const follow_op *op)
{
    launch(queue, follow, {1, WARP}, *op);
}

void cuda_join(queue *queue, const join_op *op)
{
    launch(queue, join,
           {dim3(op->step.shape.max_rows, op->x && op->log ? 4 : 2, max(1, op->n_streams)), THREADS}, *op);
}

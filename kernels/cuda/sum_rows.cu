// Pools rows into embeddings. A thread has one column of one span.
#include "kernels/cuda/lanes.cuh"

namespace
{

constexpr int THREADS = 128;

__global__ void __launch_bounds__(THREADS) sum_rows(sum_rows_op op)
{
    int column = blockIdx.y * THREADS + threadIdx.x;
    if (blockIdx.x >= op.step.counts->n_spans || column >= op.width)
        return;
    const step_span span = op.step.spans[blockIdx.x];
    const float *x = op.x + size_t(span.first_row + span.first_summed) * op.width + column;
    float sum = 0;
    for (int r = 0; r < span.n_summed; r++)
        sum += x[size_t(r) * op.width];
    op.sums[size_t(blockIdx.x) * op.width + column] = sum;
}

} // namespace

void cuda_sum_rows(queue *queue, const sum_rows_op *op)
{
    launch(queue, sum_rows, {dim3(op->step.shape.max_spans, ceil_div(op->width, THREADS)), THREADS}, *op);
}

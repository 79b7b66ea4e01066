// The operations on several residual streams: hyper-connections, and the embedding of n-grams.
#include "kernels/cuda/lanes.cuh"

namespace
{

constexpr int THREADS = 256;
using Four = Vector<float, 4>;

INLINE bool is_padding(const streams &all)
{
    return blockIdx.x >= all.step.counts->n_rows;
}

// Where a block's stream starts, if it has one stream of one row.
INLINE size_t own_stream(const streams &all)
{
    return (size_t(blockIdx.x) * all.n_streams + blockIdx.y) * all.width;
}

// By the whole block.
INLINE float rms_factor(const streams &all, float squares)
{
    return rsqrtf(reduce_block<Sum, THREADS>(squares) * reciprocal(all.width) + all.epsilon);
}

__global__ void __launch_bounds__(THREADS, 4) inject(const __grid_constant__ inject_op op)
{
    const streams &all = op.streams;
    float *__restrict__ x = all.values + own_stream(all), *__restrict__ normed = op.normed + own_stream(all);
    const float *__restrict__ result = op.result + size_t(blockIdx.x) * all.width;
    const float *__restrict__ norm = op.norm + blockIdx.y * all.width;
    float weight = op.scores ? 2 * sigmoid(op.scores[blockIdx.x * all.n_streams + blockIdx.y]) : 1,
          squares = 0;
    if (is_padding(all))
        return;
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < all.width; i += 4 * THREADS) {
        Four values = op.result && !op.scores ? Four() : load_vector<4>(x + i);
        if (op.result) {
            add_scaled(values, load_vector<4>(result + i), weight);
            store_vector(x + i, values);
        }
        squares += sum_of_squares(values);
    }
    if (!op.norm)
        return;
    float factor = rms_factor(all, squares);
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < all.width; i += 4 * THREADS) {
        Four values = load_vector<4>(x + i), weights = load_vector<4>(norm + i);
        UNROLL
        for (int j = 0; j < 4; j++)
            values[j] *= factor * weights[j];
        store_vector(normed + i, values);
    }
}

// A thread has four columns.
__global__ void __launch_bounds__(THREADS) blend(const __grid_constant__ blend_op op)
{
    const streams &all = op.streams;
    int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (column >= all.width)
        return;
    Four sum = {};
#pragma unroll 4
    for (int s = 0; s < all.n_streams; s++) {
        size_t at = (size_t(blockIdx.x) * all.n_streams + s) * all.width + column;
        Four values = load_vector<4>(all.values + at), gates = load_vector<4>(op.gates + at);
        UNROLL
        for (int j = 0; j < 4; j++)
            sum[j] = fmaf(sigmoid(gates[j]), values[j], sum[j]);
    }
    if (!is_padding(all))
        store_vector(op.out + size_t(blockIdx.x) * all.width + column, sum);
}

__global__ void __launch_bounds__(THREADS) gate_ngrams(const __grid_constant__ ngram_op op)
{
    const streams &all = op.streams;
    if (is_padding(all))
        return;
    float *x = all.values + own_stream(all), *keys = op.keys + own_stream(all);
    const float *values = op.values + size_t(blockIdx.x) * all.width;
    int first = blockIdx.y * all.width;
    float of_x = 0, of_keys = 0, of_values = 0, dot = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < all.width; i += THREADS) {
        of_x = fmaf(x[i], x[i], of_x), of_keys = fmaf(keys[i], keys[i], of_keys);
        of_values = fmaf(values[i], values[i], of_values);
        dot = fmaf(keys[i] * op.key_norm[first + i], x[i] * op.query_norm[first + i], dot);
    }
    float a = reduce_block<Sum, THREADS>(dot) * rms_factor(all, of_keys) * rms_factor(all, of_x) *
              rsqrtf(all.width);
    float size = fabsf(a) < 1e-6F ? 1e-6F : fabsf(a);
    float gate = sigmoid(a == 0 ? 0 : copysignf(size * rsqrtf(size), a));
    float factor = rms_factor(all, of_values * gate * gate);
#pragma unroll 4
    for (int i = threadIdx.x; i < all.width; i += THREADS) {
        float z = gate * values[i];
        x[i] += z;
        keys[i] = z * factor * op.conv_norm[first + i];
    }
}

// A thread has one channel of one row. Those of a span's first row also write its log.
__global__ void __launch_bounds__(THREADS) convolve_ngrams(const __grid_constant__ ngram_op op)
{
    const streams &all = op.streams;
    int width = all.n_streams * all.width, c = blockIdx.y * THREADS + threadIdx.x;
    if (is_padding(all) || c >= width)
        return;
    const step_span span = span_of_row(all.step, blockIdx.x);
    int t = blockIdx.x - span.first_row;
    Four taps = load_vector<CONV_TAPS>(op.conv + c * CONV_TAPS);
    float sum = 0;
    UNROLL
    for (int i = 0; i < CONV_TAPS; i++)
        sum = fmaf(taps[i], ngram_input(&op, &span, t - (CONV_TAPS - 1 - i) * op.dilation, c), sum);
    all.values[size_t(blockIdx.x) * width + c] += silu(sum);
    for (int i = (1 - CONV_TAPS) * op.dilation; t == 0 && i < span.n_logged; i++)
        ngram_log_row(&op, &span, 1 - span.parity, i)[c] =
            ngram_input(&op, &span, span.n_rows - span.n_logged + i, c);
}

Grid by_row(const streams &all, int n_blocks)
{
    return {dim3(all.step.shape.max_rows, n_blocks), THREADS};
}

} // namespace

void cuda_inject(queue *queue, const inject_op *op)
{
    launch(queue, inject, by_row(op->streams, op->streams.n_streams), *op);
}

void cuda_blend(queue *queue, const blend_op *op)
{
    launch(queue, blend, by_row(op->streams, ceil_div(op->streams.width, 4 * THREADS)), *op);
}

void cuda_ngram(queue *queue, const ngram_op *op)
{
    const streams &all = op->streams;
    launch(queue, gate_ngrams, by_row(all, all.n_streams), *op);
    launch(queue, convolve_ngrams, by_row(all, ceil_div(all.n_streams * all.width, THREADS)), *op);
}

// The operations that change rows of activations without weight matrices.
#include "kernels/cuda/activations.cuh"

namespace
{

constexpr int THREADS = 256, UNNORMED_RUN = 4 * THREADS;

struct Forming {
    float *out;
    input in;
    bool accumulate;
};

// A block forms one run of one row, in FP32. Any width will do.
__global__ void __launch_bounds__(THREADS) form_rows(Forming args)
{
    const input &in = args.in;
    int row = blockIdx.x, run = in.norm ? in.norm_width : UNNORMED_RUN, first = blockIdx.y * run;
    if (row >= *in.n_rows)
        return;
    const float *x = source_row(in, row) + first;
    float factor = in.norm ? run_norm_factor<THREADS>(in, x) : 1;
    size_t at = size_t(row) * in.width + first;
    for (int i = threadIdx.x; i < min(run, in.width - first); i += THREADS) {
        float value = in.norm ? x[i] * (factor * in.norm[i]) : x[i];
        value = in.gate ? value * activate(in, in.gate[at + i]) : value;
        args.out[at + i] = args.accumulate ? args.out[at + i] + value : value;
    }
}

void form(queue *queue, Forming args)
{
    const input &in = args.in;
    dim3 blocks(in.max_rows, ceil_div(in.width, in.norm ? in.norm_width : UNNORMED_RUN));
    launch(queue, form_rows, {blocks, THREADS}, args);
}

__global__ void __launch_bounds__(THREADS) rescale(rescale_op op)
{
    int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= *op.n_rows || column >= op.width)
        return;
    float &x = op.x[size_t(row) * op.width + column], value = op.gain * x;
    x = op.cap && isfinite(value) ? op.cap * tanhf(value * reciprocal(op.cap)) : value;
}

} // namespace

void cuda_form_input(queue *queue, float *out, const input *in)
{
    form(queue, {out, *in, false});
}

void cuda_add_input(queue *queue, float *out, const input *in)
{
    form(queue, {out, *in, true});
}

void cuda_rescale(queue *queue, const rescale_op *op)
{
    launch(queue, rescale, {dim3(op->max_rows, ceil_div(op->width, THREADS)), THREADS}, *op);
}

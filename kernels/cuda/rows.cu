// The operations that change rows of activations without weight matrices.
#include "kernels/cuda/activations.cuh"

namespace
{

constexpr int THREADS = 256, HELD = 8; // values of a thread

struct Forming {
    float *out;
    input in;
    bool accumulate;
    const float *scale;
};

// A block forms one run of one row, in FP32. Any width will do. A decode waits for this one block, so all of
// a thread's loads are under way before it sums the squares, and only a longer run is read twice.
template <int Threads>
__global__ void __launch_bounds__(Threads) form_rows(Forming args)
{
    const input &in = args.in;
    int row = blockIdx.x, run = in.norm ? in.norm_width : HELD * Threads, first = blockIdx.y * run;
    if (row >= *in.n_rows)
        return;
    run = min(run, in.width - first);
    const float *x = source_row(in, row) + first;
    float *out = args.out + size_t(row) * in.width + first, scale = args.scale ? *args.scale : 1, factor = 1;
    for (int start = 0; start < run; start += HELD * Threads) {
        Vector<float, HELD> values = {}, norm = {}, gates = {}, before = {};
        UNROLL
        for (int i = 0; i < HELD; i++) {
            if (int at = start + i * Threads + threadIdx.x; at < run) {
                values[i] = x[at];
                norm[i] = in.norm ? in.norm[at] : 1;
                gates[i] = in.gate ? gate_row(in, row)[first + at] : 0;
                before[i] = args.accumulate ? out[at] : 0;
            }
        }
        if (in.norm && start == 0)
            factor = run > HELD * Threads
                         ? run_norm_factor<Threads>(in, x)
                         : norm_factor(in, reduce_block<Sum, Threads>(sum_of_squares(values)));
        UNROLL
        for (int i = 0; i < HELD; i++)
            values[i] *= factor * norm[i];
        if (in.gate)
            activate(values, gates, in.activation);
        UNROLL
        for (int i = 0; i < HELD; i++)
            if (int at = start + i * Threads + threadIdx.x; at < run)
                out[at] = (before[i] + values[i]) * scale;
    }
}

template <int Threads>
void form_with(queue *queue, Forming args)
{
    const input &in = args.in;
    dim3 blocks(in.max_rows, ceil_div(in.width, in.norm ? in.norm_width : HELD * Threads));
    launch(queue, form_rows<Threads>, {blocks, Threads}, args);
}

void form(queue *queue, Forming args)
{
    int run = args.in.norm ? args.in.norm_width : 0;
    (run <= HELD * THREADS       ? form_with<THREADS>
     : run <= 2 * HELD * THREADS ? form_with<2 * THREADS>
                                 : form_with<4 * THREADS>)(queue, args);
}

__global__ void __launch_bounds__(THREADS) rescale(rescale_op op)
{
    int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= *op.n_rows || column >= op.width)
        return;
    float &x = op.x[size_t(row) * op.width + column], value = op.gain * (op.scale ? *op.scale : 1) * x;
    x = op.cap && isfinite(value) ? op.cap * tanhf(value * reciprocal(op.cap)) : value;
}

} // namespace

void cuda_form_input(queue *queue, float *out, const input *in)
{
    form(queue, {out, *in, false});
}

void cuda_add_input(queue *queue, float *out, const input *in, const float *scale)
{
    form(queue, {out, *in, true, scale});
}

void cuda_rescale(queue *queue, const rescale_op *op)
{
    launch(queue, rescale, {dim3(op->max_rows, ceil_div(op->width, THREADS)), THREADS}, *op);
}

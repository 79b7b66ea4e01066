// The matmul operation: prepares the input in each form that its weights need, and picks their kernels.
#include "kernels/cuda/matmul.cuh"

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/formats.cuh"

namespace
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int UNNORMED_RUN = 4 * THREADS;

template <class Out>
struct Prepare {
    Out *out;
    input in;
};

INLINE float run_norm_factor(const input &in, const float *run)
{
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < in.norm_width; i += THREADS)
        sum = fmaf(run[i], run[i], sum);
    return norm_factor(in, reduce_block<Sum, THREADS>(sum));
}

// A block forms one run of one row, in FP32. Any width will do.
__global__ void __launch_bounds__(THREADS) form_rows(Prepare<float> args)
{
    const input &in = args.in;
    int row = blockIdx.x, run = in.norm ? in.norm_width : UNNORMED_RUN, first = blockIdx.y * run;
    if (row >= *in.n_rows)
        return;
    const float *x = source_row(in, row) + first;
    float factor = in.norm ? run_norm_factor(in, x) : 1;
    size_t at = size_t(row) * in.width + first;
    for (int i = threadIdx.x; i < min(run, in.width - first); i += THREADS) {
        float value = in.norm ? x[i] * (factor * in.norm[i]) : x[i];
        args.out[at + i] = in.gate ? value * silu(in.gate[at + i]) : value;
    }
}

// A warp forms and rounds one unit of one row.
template <bool Wide>
__global__ void __launch_bounds__(THREADS) quantize_rows(Prepare<ActivationTile> args)
{
    const input &in = args.in;
    int row = blockIdx.x, unit = blockIdx.y * WARPS + warp_id(), n_units = ceil_div(in.width, UNIT_COLUMNS);
    if (row >= *in.n_rows)
        return;
    InputColumns columns(in, row, unit);
    float factor = normalises_rows(in) ? run_norm_factor(in, source_row(in, row)) : 1;
    if (unit < n_units)
        quantize_unit<Wide>(args.out[size_t(row / TILE_ROWS) * n_units + unit], row % TILE_ROWS,
                            columns.form(in), factor);
}

enum class Form { FLOAT, INT8_BY_SLICE, INT8_BY_UNIT };

Form form_for(const product &product)
{
    Form form = Form::FLOAT;
    visit_quantized(product.weight.type,
                    [&](auto format) { form = format.wide ? Form::INT8_BY_UNIT : Form::INT8_BY_SLICE; });
    return form;
}

void prepare_input(queue *queue, const matmul_op &op, Form form)
{
    if (form == Form::FLOAT)
        return cuda_form_input(queue, static_cast<float *>(op.scratch), &op.input);
    dim3 blocks(op.input.max_rows, ceil_div(op.input.width, WARPS * UNIT_COLUMNS));
    launch(queue, form == Form::INT8_BY_UNIT ? quantize_rows<true> : quantize_rows<false>, {blocks, THREADS},
           {static_cast<ActivationTile *>(op.scratch), op.input});
}

} // namespace

size_t cuda_matmul_scratch_bytes(int32_t max_rows, int32_t width)
{
    size_t floats = size_t(max_rows) * width * sizeof(float);
    size_t tiles =
        size_t(ceil_div(max_rows, TILE_ROWS)) * ceil_div(width, UNIT_COLUMNS) * sizeof(ActivationTile);
    return floats > tiles ? floats : tiles;
}

void cuda_form_input(queue *queue, float *out, const input *in)
{
    dim3 blocks(in->max_rows, ceil_div(in->width, in->norm ? in->norm_width : UNNORMED_RUN));
    launch(queue, form_rows, {blocks, THREADS}, {out, *in});
}

void cuda_matmul(queue *queue, const matmul_op *op)
{
    queue->tallies[TALLY_FUSED] += op->input.norm || op->input.gate;
    bool fused = op->input.max_rows == 1;
    matmul_op for_matvec = *op;
    for_matvec.n_products = 0;

    for (Form form : {Form::FLOAT, Form::INT8_BY_SLICE, Form::INT8_BY_UNIT}) {
        bool prepared = fused && form != Form::FLOAT;
        for (int i = 0; i < op->n_products; i++) {
            const product &product = op->products[i];
            if (form_for(product) != form)
                continue;
            if (!prepared)
                prepare_input(queue, *op, form);
            prepared = true;
            if (form == Form::FLOAT)
                run_matmul_float(queue, *op, product);
            else if (matmul_dp4a_fills_card(queue->device, *op, product))
                run_matmul_dp4a(queue, *op, product);
            else
                for_matvec.products[for_matvec.n_products++] = product;
        }
        // The next form will overwrite the scratch, which only a fused GEMV does without.
        if (for_matvec.n_products && (!fused || form == Form::INT8_BY_UNIT)) {
            run_matvec_dp4a(queue, for_matvec);
            for_matvec.n_products = 0;
        }
    }
}

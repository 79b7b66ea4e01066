// The tensor route's matmul: FP16 activations and weights, and cuBLAS with FP32 sums.
//
// Activations are multiplied by a fixed gain, which lifts small ones out of FP16's subnormals. A row that is
// then too large or too small is divided by a power of two, which is exact. cuBLAS writes straight to the
// outputs, and only such rows, or a bias, cost another pass over them.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/weights.cuh"

namespace
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TOP_EXPONENT = 14; // of a scaled greatest value, which then cannot round up to infinity
constexpr float GAIN = 128;

struct Rows {
    matmul_op op;
    half *halves;
    float *scales; // that undo the division
    BlasHeader *header;
};

INLINE int exponent_of(uint32_t magnitude_bits)
{
    return int(magnitude_bits >> 23) - 127;
}

INLINE float power_of_two(int exponent)
{
    return __int_as_float((exponent + 127) << 23);
}

// Returns the bits of the greatest magnitude that the thread saw, before the division.
INLINE uint32_t write_halves(half *out, const input &in, int row, float factor, float inverse_scale)
{
    uint32_t greatest = 0;
#pragma unroll 2
    for (int unit = warp_id(); unit * UNIT_COLUMNS < in.width; unit += WARPS) {
        Vector<float, 8> values = InputColumns(in, row, unit).form(in);
        UNROLL
        for (int i = 0; i < 8; i++) {
            values[i] *= factor;
            greatest = max(greatest, __float_as_uint(values[i]) & INT32_MAX);
            values[i] *= inverse_scale;
        }
        if (int column = unit * UNIT_COLUMNS + 8 * lane_id(); column < in.width)
            *reinterpret_cast<Halves *>(out + column) = to_halves(values);
    }
    return greatest;
}

// A block a row.
__global__ void __launch_bounds__(THREADS) narrow_rows(const __grid_constant__ Rows args)
{
    constexpr int LEAST_UNSCALED = 3, LEAST_SHIFT = -80; // the latter keeps a scaled residual finite
    const input &in = args.op.input;
    int row = blockIdx.x;
    half *out = args.halves + size_t(row) * in.width;
    if (row == 0 && threadIdx.x < args.op.n_products) {
        const float *scale = args.op.products[threadIdx.x].scale;
        args.header->alphas[threadIdx.x] = (scale ? *scale : 1) / GAIN;
        if (threadIdx.x == 0)
            args.header->zero = 0, args.header->one = 1;
    }
    if (row >= *in.n_rows) // cuBLAS multiplies whatever is there, but no row affects another
        return;
    float factor = GAIN * (normalises_rows(in) ? run_norm_factor<THREADS>(in, source_row(in, row)) : 1);
    uint32_t greatest = reduce_block<Max, THREADS>(write_halves(out, in, row, factor, 1));

    int exponent = exponent_of(greatest);
    bool fits = greatest == 0 || exponent > 127 || (exponent >= LEAST_UNSCALED && exponent <= TOP_EXPONENT);
    int shift = fits ? 0 : max(exponent - TOP_EXPONENT, LEAST_SHIFT);
    if (threadIdx.x == 0)
        args.scales[row] = power_of_two(shift);
    if (fits)
        return;
    write_halves(out, in, row, factor, power_of_two(-shift));
    for (int i = 0; i < args.op.n_products; i++) {
        const product &to = args.op.products[i];
        for (int output = threadIdx.x; to.accumulate && output < to.weight.n_out; output += THREADS)
            to.out[size_t(row) * to.weight.n_out + output] *= power_of_two(-shift);
    }
}

__global__ void __launch_bounds__(THREADS) finish_rows(const __grid_constant__ Rows args)
{
    int row = blockIdx.x;
    if (row >= *args.op.input.n_rows)
        return;
    float scale = args.scales[row];
    for (int i = 0; i < args.op.n_products; i++) {
        const product &to = args.op.products[i];
        if (scale == 1 && !to.bias)
            continue;
        float *out = to.out + size_t(row) * to.weight.n_out;
        for (int output = threadIdx.x; output < to.weight.n_out; output += THREADS)
            out[output] = fmaf(out[output], scale, to.bias ? to.bias[output] : 0);
    }
}

struct Choose {
    Bf16Choice *choice;
    const Magnitudes *groups;
    int n_groups;
    const int32_t *n_rows;
    const float *alpha;
};

// FP16 keeps a matrix's range if, with its greatest weight at the top, the least does not become 0.
__global__ void __launch_bounds__(THREADS) choose_bf16_scale(Choose args)
{
    constexpr int HALF_LEAST_EXPONENT = -24, MAX_SHIFT = 100;
    uint32_t greatest = 0, inverted_least = 0;
    for (int i = threadIdx.x; i < args.n_groups; i += THREADS) {
        greatest = max(greatest, args.groups[i].greatest);
        inverted_least = max(inverted_least, ~args.groups[i].least_nonzero);
    }
    int shift = exponent_of(reduce_block<Max, THREADS>(greatest)) - TOP_EXPONENT;
    int least = exponent_of(~reduce_block<Max, THREADS>(inverted_least));
    bool fits = abs(shift) <= MAX_SHIFT && least - shift >= HALF_LEAST_EXPONENT;
    if (threadIdx.x == 0)
        *args.choice = fits ? Bf16Choice{power_of_two(-shift), power_of_two(shift) * *args.alpha, 0}
                            : Bf16Choice{0, 0, *args.n_rows};
}

struct ExpandFloats {
    Halves *out;
    const void *from;
    size_t count;
    const Bf16Choice *choice; // or NULL, since FP16 holds every F8 value
};

template <class Float>
__global__ void __launch_bounds__(THREADS) expand_floats(ExpandFloats args)
{
    size_t i = size_t(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= args.count)
        return;
    auto weights = load_vector<8>(static_cast<const Float *>(args.from) + 8 * i);
    Vector<float, 8> values;
    UNROLL
    for (int j = 0; j < 8; j++)
        values[j] = weights[j] * (args.choice ? args.choice->to_half : 1);
    args.out[i] = to_halves(values);
}

void multiply(queue *queue, const Rows &rows, int index)
{
    blas &blas = *rows.op.blas;
    const product &to = rows.op.products[index];
    const matrix &weight = to.weight;
    HalfGemm gemm = {to.out,
                     weight.n_out,
                     static_cast<const half *>(weight.data),
                     rows.halves,
                     rows.op.input.max_rows,
                     weight.n_out,
                     weight.n_in,
                     &blas.header->alphas[index],
                     to.accumulate ? &blas.header->one : &blas.header->zero};
    if (weight.type == TYPE_F16)
        return blas_multiply(queue, blas, gemm);

    Bf16Choice *choice = weight.type == TYPE_BF16 ? &blas.header->choices[index] : nullptr;
    if (choice) {
        launch(queue, choose_bf16_scale, {1, THREADS},
               {choice, magnitudes_of(weight), ceil_div<int>(weight.n_out, MATRIX_ROW_GROUP),
                rows.op.input.n_rows, gemm.alpha});
        gemm.alpha = &choice->from_half;
    }
    gemm.weights = blas.weights;
    int n_tiles = ceil_div(weight.n_out, TILE_OUTPUTS),
        fitting = int(blas.max_weights / TILE_OUTPUTS / weight.n_in);
    int piece = ceil_div(n_tiles, ceil_div(n_tiles, fitting)) * TILE_OUTPUTS;
    for (int first = 0; first < weight.n_out; first += piece) {
        gemm.out = to.out + first;
        gemm.n_out = min(piece, weight.n_out - first);
        if (choice || weight.type == TYPE_F8_E4M3) {
            size_t count = size_t(gemm.n_out) * weight.n_in / 8;
            auto *from =
                static_cast<const char *>(weight.data) + first * type_bytes(weight.type, weight.n_in);
            launch(queue, choice ? expand_floats<BF16> : expand_floats<F8_E4M3>,
                   {ceil_div<size_t>(count, THREADS), THREADS},
                   {reinterpret_cast<Halves *>(blas.weights), from, count, choice});
        } else {
            expand_quantized(queue, blas.weights, weight, first, gemm.n_out);
        }
        blas_multiply(queue, blas, gemm);
    }
}

// Adds the product that cuBLAS left at 0. For most matrices there are no rows to do, and every block exits.
void multiply_wide_bf16(queue *queue, matmul_op op, int index)
{
    product &to = op.products[0] = op.products[index];
    op.n_products = 1;
    to.bias = nullptr;
    to.accumulate = true;
    op.input.n_rows = &op.blas->header->choices[index].float_rows;
    run_matmul_float(queue, op, {});
}

} // namespace

bool suits_tensor_cores(const matrix &weight)
{
    return weight.type != TYPE_F32 && weight.n_in % 8 == 0;
}

void run_matmul_tensor(queue *queue, const matmul_op &op)
{
    if (op.n_products == 0)
        return;
    auto *halves = static_cast<half *>(op.scratch);
    Rows rows = {op, halves, reinterpret_cast<float *>(halves + size_t(op.input.max_rows) * op.input.width),
                 op.blas->header};
    launch(queue, narrow_rows, {op.input.max_rows, THREADS}, rows);
    for (int i = 0; i < op.n_products; i++)
        multiply(queue, rows, i);
    launch(queue, finish_rows, {op.input.max_rows, THREADS}, rows);
    for (int i = 0; i < op.n_products; i++)
        if (op.products[i].weight.type == TYPE_BF16)
            multiply_wide_bf16(queue, op, i);
    queue->tallies[TALLY_matmul_tensor] += op.n_products;
}

// Matmuls with F32, F16 and BF16 weights. The arithmetic is FP32, so no activation or weight can overflow.
#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int NARROW_ROWS = 8, NARROW_OUTPUTS = THREADS / WARP;
constexpr int TILE = 64, TILE_DEPTH = 32, EACH = 4; // a thread has EACH × EACH results

struct FloatGemm {
    product to;
    const float *x;
    const int32_t *n_rows;
    int n_row_tiles;
    Routing routing;
    size_t expert_bytes;
};

INLINE void store_result(const product &to, int row, int output, float sum)
{
    float &out = to.out[size_t(row) * to.weight.n_out + output];
    out = sum + (to.bias ? to.bias[output] : 0) + (to.accumulate ? out : 0);
}

// A warp takes one output of up to Rows rows, Width columns a lane at a time.
template <class Float, int Width, int Rows>
__global__ void __launch_bounds__(THREADS) matvec_float(FloatGemm args)
{
    constexpr int AHEAD = Rows == 1 ? 8 : 2; // loads of weights in flight
    const matrix &weight = args.to.weight;
    int first_row = blockIdx.x % args.n_row_tiles * Rows, n_rows = *args.n_rows - first_row;
    int output = blockIdx.x / args.n_row_tiles * NARROW_OUTPUTS + warp_id();
    const Routing &routing = args.routing;
    if (output >= weight.n_out || ((Rows > 1 || routing.experts) && n_rows <= 0))
        return;
    size_t expert_offset =
        routing.experts ? routing.experts[first_row / routing.group_rows] * args.expert_bytes : 0;
    const Float *weights = static_cast<const Float *>(weight.data) + expert_offset / sizeof(Float) +
                           size_t(output) * weight.n_in;
    float sums[Rows] = {};
    for (int first = lane_id() * Width; first < weight.n_in; first += AHEAD * WARP * Width) {
        Vector<Float, Width> w[AHEAD];
        UNROLL
        for (int a = 0; a < AHEAD; a++)
            w[a] = load_vector<Width>(weights + min(first + a * WARP * Width, weight.n_in - Width));
        UNROLL
        for (int i = 0; i < AHEAD * Rows; i++) {
            int row = i % Rows, column = first + i / Rows * WARP * Width;
            bool exists = column < weight.n_in && (Rows == 1 || row < n_rows);
            auto x = exists ? load_vector<Width>(args.x + size_t(first_row + row) * weight.n_in + column)
                            : Vector<float, Width>();
            UNROLL
            for (int j = 0; j < Width; j++)
                sums[row] = fmaf(w[i / Rows][j], x[j], sums[row]);
        }
    }
    UNROLL
    for (int row = 0; row < Rows; row++) {
        float sum = reduce_lanes<Sum>(sums[row]);
        if (row < n_rows && lane_id() == 0)
            store_result(args.to, first_row + row, output, sum);
    }
}

using Operand = float[TILE][TILE_DEPTH + 4]; // the padding spreads 16-byte reads of 8 rows over all banks

// A thread's share of the next operand, which is on its way while the present one is multiplied.
template <class Float>
struct Fetched {
    static constexpr int WARPS = THREADS / WARP;
    Float values[TILE / WARPS];

    INLINE void fetch(const Float *rows, int n_rows, int width, int first_column)
    {
        int column = first_column + lane_id();
        UNROLL
        for (int i = 0; i < TILE / WARPS; i++) {
            int row = warp_id() + i * WARPS;
            values[i] = row < n_rows && column < width ? rows[size_t(row) * width + column] : Float();
        }
    }
    INLINE void store(Operand &to) const
    {
        UNROLL
        for (int i = 0; i < TILE / WARPS; i++)
            to[warp_id() + i * WARPS][lane_id()] = values[i];
    }
};

template <class Float>
__global__ void __launch_bounds__(THREADS, 2) matmul_float(FloatGemm args)
{
    constexpr int STRIDE = TILE / EACH;
    __shared__ alignas(16) Operand x, w;
    const matrix &weight = args.to.weight;
    int first_row = blockIdx.x % args.n_row_tiles * TILE, first_output = blockIdx.x / args.n_row_tiles * TILE;
    int n_rows = *args.n_rows - first_row, n_outputs = weight.n_out - first_output;
    if (n_rows <= 0)
        return;
    // Neighbouring lanes read the same weights, which halves the cost of a 16-byte read.
    int row = 2 * warp_id() + lane_id() % 2, output = lane_id() / 2;

    Fetched<float> next_x;
    Fetched<Float> next_w;
    auto fetch = [&](int first) {
        next_x.fetch(args.x + size_t(first_row) * weight.n_in, n_rows, weight.n_in, first);
        next_w.fetch(static_cast<const Float *>(weight.data) + size_t(first_output) * weight.n_in, n_outputs,
                     weight.n_in, first);
    };
    fetch(0);
    float sums[EACH][EACH] = {};
    for (int first = 0; first < weight.n_in; first += TILE_DEPTH) {
        next_x.store(x);
        next_w.store(w);
        fetch(first + TILE_DEPTH);
        __syncthreads(); // the operands are written
#pragma unroll 2
        for (int k = 0; k < TILE_DEPTH; k += 4) {
            UNROLL
            for (int i = 0; i < EACH * EACH; i++) {
                auto a = load_vector<4>(&x[row + i / EACH * STRIDE][k]),
                     b = load_vector<4>(&w[output + i % EACH * STRIDE][k]);
                UNROLL
                for (int j = 0; j < 4; j++)
                    sums[i / EACH][i % EACH] += a[j] * b[j];
            }
        }
        __syncthreads(); // and have been read
    }
    UNROLL
    for (int i = 0; i < EACH * EACH; i++) {
        int r = row + i / EACH * STRIDE, o = output + i % EACH * STRIDE;
        if (r < n_rows && o < n_outputs)
            store_result(args.to, first_row + r, first_output + o, sums[i / EACH][i % EACH]);
    }
}

} // namespace

void run_matmul_float(queue *queue, const matmul_op &op, const product &product, Routing routing)
{
    int max_rows = op.input.max_rows, n_out = product.weight.n_out;
    bool narrow = routing.experts || max_rows <= 2 * NARROW_ROWS || n_out < TILE;
    bool by_row = (routing.experts ? routing.group_rows : max_rows) == 1;
    FloatGemm args = {product,         static_cast<const float *>(op.scratch),
                      op.input.n_rows, ceil_div(max_rows, by_row ? 1 : narrow ? NARROW_ROWS : TILE),
                      routing,         stack_pitch(cuda_matrix_bytes(&product.weight))};
    Grid grid = {args.n_row_tiles * ceil_div(n_out, narrow ? NARROW_OUTPUTS : TILE), THREADS};
    visit_float(product.weight.type, [&](auto type) {
        using Float = decltype(type);
        constexpr int WIDTH = sizeof(uint4) / sizeof(Float);
        auto ragged = by_row ? matvec_float<Float, 1, 1> : matvec_float<Float, 1, NARROW_ROWS>;
        auto aligned = by_row ? matvec_float<Float, WIDTH, 1> : matvec_float<Float, WIDTH, NARROW_ROWS>;
        auto matvec = op.input.width % WIDTH ? ragged : aligned;
        launch(queue, narrow ? matvec : matmul_float<Float>, grid, args);
    });
    queue->tallies[TALLY_matmul_float]++;
}

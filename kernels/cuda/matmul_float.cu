// Matmuls with float weights. The arithmetic is FP32, so no activation or weight can overflow.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int NARROW_OUTPUTS = THREADS / WARP, LONG_ROW = 4096;
constexpr int LARGE_TILE = 64, SMALL_TILE = 32, EACH = 4; // a thread has EACH × EACH results

struct FloatGemv {
    matmul_op op; // whose input has no gate, and a norm or picks only in a narrow step or row by row
    OutputGroups groups;
    int n_row_tiles;
    ExpertMap map;
    Stacks stacks;
    Heads heads;
};

struct FloatGemm {
    product to;
    const float *x;
    const int32_t *n_rows;
    int n_row_tiles;
    Heads heads;
};

INLINE void store_result(const product &to, int row, int output, float sum)
{
    float &out = to.out[size_t(row) * to.weight.n_out + output];
    out = sum * (to.scale ? *to.scale : 1) + (to.bias ? to.bias[output] : 0) + (to.accumulate ? out : 0);
}

// Of a warp. A single row would cost more to read than weights of one byte do, so several outputs share it.
template <class Float>
constexpr __host__ __device__ int warp_outputs(int n_rows)
{
    return sizeof(Float) == 1 && n_rows == 1 ? 4 : 1;
}

template <int Team>
INLINE float sum_team(float value)
{
    return Team == WARP ? reduce_lanes<Sum>(value) : reduce_block<Sum, Team>(value);
}

// A team, which is a warp or the block, takes its outputs of up to Rows rows, Width columns a lane at a time.
// A single row needs half an SM's registers to have its loads in flight together.
template <class Float, int Width, int Rows, int Team = WARP>
__global__ void __launch_bounds__(THREADS, Rows == 1 ? 2 : 0)
    matvec_float(const __grid_constant__ FloatGemv args)
{
    constexpr int AHEAD = Rows > 1 ? 2 : Width > 4 ? 4 : 8; // loads of an output's weights in flight
    constexpr int OUTPUTS = warp_outputs<Float>(Rows);
    const input &in = args.op.input;
    const int32_t *experts = args.map.experts;
    int first_row = blockIdx.x % args.n_row_tiles * Rows, n_rows = *in.n_rows - first_row;
    int group = blockIdx.x / args.n_row_tiles, index = args.groups.find(group);
    int output = (group * (blockDim.x / Team) + threadIdx.x / Team) * OUTPUTS, lane = threadIdx.x % Team;
    const product &to = args.op.products[index];
    if (output >= to.weight.n_out || ((Rows > 1 || experts) && n_rows <= 0))
        return;
    matrix weight =
        args.stacks.weight(args.op, index, experts ? args.map.frames[first_row / args.map.group_rows] : 0);
    const Float *weights = static_cast<const Float *>(weight.data) + size_t(output) * in.width;
    const float *rows[Rows], *norm = in.norm;
    UNROLL
    for (int row = 0; row < Rows; row++)
        rows[row] = source_row(in, args.heads.input_of(first_row + row, output));

    float sums[Rows][OUTPUTS] = {}, squares[Rows] = {};
    for (int first = lane * Width; first < in.width; first += AHEAD * Team * Width) {
        auto column_at = [&](int a) { return min(first + a * Team * Width, in.width - Width); };
        Vector<Float, Width> w[AHEAD][OUTPUTS];
        UNROLL
        for (int i = 0; i < AHEAD * OUTPUTS; i++) {
            int a = i / OUTPUTS, o = i % OUTPUTS;
            w[a][o] = load_vector<Width>(weights + (o && output + o < weight.n_out ? o * in.width : 0) +
                                         column_at(a));
        }
        UNROLL
        for (int i = 0; i < AHEAD * Rows; i++) {
            int row = i % Rows, a = i / Rows;
            bool exists = first + a * Team * Width < in.width && (Rows == 1 || row < n_rows);
            auto x = exists ? load_vector<Width>(rows[row] + column_at(a)) : Vector<float, Width>();
            auto factors = norm ? load_vector<Width>(norm + column_at(a)) : Vector<float, Width>();
            UNROLL
            for (int j = 0; j < Width; j++) {
                squares[row] = fmaf(x[j], x[j], squares[row]);
                UNROLL
                for (int o = 0; o < OUTPUTS; o++)
                    sums[row][o] = fmaf(w[a][o][j], norm ? x[j] * factors[j] : x[j], sums[row][o]);
            }
        }
    }
    UNROLL
    for (int i = 0; i < Rows * OUTPUTS; i++) {
        int row = i / OUTPUTS, o = i % OUTPUTS;
        float sum = sum_team<Team>(sums[row][o]);
        float factor = norm ? norm_factor(in, sum_team<Team>(squares[row])) : 1;
        if (row < n_rows && lane == 0 && (!o || output + o < weight.n_out))
            store_result(of_expert(to, experts ? experts[first_row / args.map.group_rows] : 0),
                         first_row + row, output + o, sum * factor);
    }
}

// A tile that needs only some of a block's threads is split along K among teams of them.
template <int Tile>
constexpr int TEAMS = THREADS / (Tile / EACH * Tile / EACH);

template <int Tile>
using Operand =
    float[Tile][TEAMS<Tile> * WARP + 4]; // the padding spreads 16-byte reads of 8 rows over all banks

// A thread's share of the next operand, which is on its way while the present one is multiplied.
template <class Float, int Tile>
struct Fetched {
    static constexpr int WARPS = THREADS / WARP, COUNT = Tile / WARPS * TEAMS<Tile>;
    Float values[COUNT];

    static INLINE int row(int i) { return warp_id() + i / TEAMS<Tile> * WARPS; }
    static INLINE int column(int i) { return lane_id() + i % TEAMS<Tile> * WARP; }

    INLINE void fetch(const Float *rows, int n_rows, int width, int pitch, int first)
    {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = row(i) < n_rows && first + column(i) < width
                            ? rows[size_t(row(i)) * pitch + first + column(i)]
                            : Float();
    }
    INLINE void store(Operand<Tile> &to) const
    {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            to[row(i)][column(i)] = values[i];
    }
};

template <class Float, int Tile>
__global__ void __launch_bounds__(THREADS, 2) matmul_float(FloatGemm args)
{
    constexpr int STRIDE = Tile / EACH, N_TEAMS = TEAMS<Tile>, DEPTH = N_TEAMS * WARP;
    __shared__ alignas(16) Operand<Tile> x, w;
    const matrix &weight = args.to.weight;
    int first_row = blockIdx.x % args.n_row_tiles * Tile, first_output = blockIdx.x / args.n_row_tiles * Tile;
    int n_rows = *args.n_rows - first_row, n_outputs = weight.n_out - first_output;
    if (n_rows <= 0)
        return;
    // Neighbouring lanes read the same weights, which halves the cost of a 16-byte read.
    int team = threadIdx.x / (STRIDE * STRIDE) % N_TEAMS, output = threadIdx.x / 2 % STRIDE;
    int row = threadIdx.x / (2 * STRIDE) * 2 % STRIDE + threadIdx.x % 2;

    Fetched<float, Tile> next_x;
    Fetched<Float, Tile> next_w;
    auto fetch = [&](int first) {
        next_x.fetch(args.x + size_t(args.heads.input_of(first_row, first_output)) * weight.n_in, n_rows,
                     weight.n_in, args.heads.input_of(1, 0) * weight.n_in, first);
        next_w.fetch(static_cast<const Float *>(weight.data) + size_t(first_output) * weight.n_in, n_outputs,
                     weight.n_in, weight.n_in, first);
    };
    fetch(0);
    float sums[EACH][EACH] = {};
    for (int first = 0; first < weight.n_in; first += DEPTH) {
        next_x.store(x);
        next_w.store(w);
        fetch(first + DEPTH);
        __syncthreads(); // the operands are written
#pragma unroll 2
        for (int k = 0; k < WARP; k += 4) {
            UNROLL
            for (int i = 0; i < EACH * EACH; i++) {
                auto a = load_vector<4>(&x[row + i / EACH * STRIDE][team * WARP + k]),
                     b = load_vector<4>(&w[output + i % EACH * STRIDE][team * WARP + k]);
                UNROLL
                for (int j = 0; j < 4; j++)
                    sums[i / EACH][i % EACH] = fmaf(a[j], b[j], sums[i / EACH][i % EACH]);
            }
        }
        __syncthreads(); // and have been read
    }
    if constexpr (N_TEAMS > 1) {
        UNROLL
        for (int i = 0; i < EACH * EACH; i++)
            x[row + i / EACH * STRIDE][team * Tile + output + i % EACH * STRIDE] = sums[i / EACH][i % EACH];
        __syncthreads(); // the teams' sums are written
    }
    UNROLL
    for (int n = 0; n < EACH * EACH / N_TEAMS; n++) {
        int i = n * N_TEAMS + team, r = row + i / EACH * STRIDE, o = output + i % EACH * STRIDE;
        float sum = N_TEAMS > 1 ? 0 : sums[n / EACH][n % EACH];
        UNROLL
        for (int t = 0; N_TEAMS > 1 && t < N_TEAMS; t++)
            sum += x[r][t * Tile + o];
        if (r < n_rows && o < n_outputs)
            store_result(args.to, first_row + r, first_output + o, sum);
    }
}

template <class Float>
void multiply(queue *queue, const matmul_op &op, ExpertMap map)
{
    constexpr int WIDTH = sizeof(Float) < 4 ? 8 : 4;
    const input &in = op.input;
    matmul_op narrow = op;
    narrow.n_products = 0;
    for (int i = 0; i < op.n_products; i++) {
        const product &to = op.products[i];
        auto count_tiles = [&](int tile) {
            return ceil_div(in.max_rows, tile) * ceil_div(to.weight.n_out, tile);
        };
        // A router's large tiles would not fill the card, and with few rows neither would its small ones.
        int n_sms = queue->device->n_cores, tile = count_tiles(LARGE_TILE) < n_sms ? SMALL_TILE : LARGE_TILE;
        auto kernel = tile == SMALL_TILE ? matmul_float<Float, SMALL_TILE> : matmul_float<Float, LARGE_TILE>;
        if (map.experts || in.max_rows <= 2 * NARROW_ROWS || to.weight.n_out < SMALL_TILE ||
            count_tiles(tile) <= n_sms / 8)
            narrow.products[narrow.n_products++] = to;
        else // beside the GEMV
            run_on_branch(queue, SIDE_BRANCH, [&] {
                launch(queue, kernel, {count_tiles(tile), THREADS},
                       {to, in.x, in.n_rows, ceil_div(in.max_rows, tile), Heads(op)});
            });
    }
    if (narrow.n_products == 0)
        return;
    // A router's few outputs would leave most of the card idle, so each row gets blocks of its own while
    // there is room.
    int n_groups = OutputGroups(narrow, NARROW_OUTPUTS).count;
    bool by_row = map.experts ? map.group_rows < NARROW_ROWS
                              : in.max_rows == 1 || n_groups * in.max_rows <= 8 * queue->device->n_cores;
    auto ragged = by_row ? matvec_float<Float, 1, 1> : matvec_float<Float, 1, NARROW_ROWS>;
    auto aligned = by_row ? matvec_float<Float, WIDTH, 1> : matvec_float<Float, WIDTH, NARROW_ROWS>;
    int n_row_tiles = ceil_div(in.max_rows, by_row ? 1 : NARROW_ROWS), warps = NARROW_OUTPUTS;
    int each = warp_outputs<Float>(by_row ? 1 : NARROW_ROWS);
    while (warps > 1 && n_row_tiles * OutputGroups(narrow, warps * each).count * 2 <= queue->device->n_cores)
        warps /= 2;
    auto kernel = in.width % WIDTH ? ragged : aligned;
    int block_outputs = warps * each;
    // A few long rows of weights would each take a warp many waits.
    if (in.max_rows <= NARROW_ROWS && !map.experts && n_groups == 1 && in.width >= LONG_ROW &&
        in.width % WIDTH == 0)
        kernel = matvec_float<Float, WIDTH, 1, THREADS>, warps = THREADS / WARP, block_outputs = each;
    FloatGemv args = {narrow,   OutputGroups(narrow, block_outputs), n_row_tiles, map, Stacks(narrow, map),
                      Heads(op)};
    launch(queue, kernel, {n_row_tiles * args.groups.count, warps * WARP}, args);
}

} // namespace

void run_matmul_float(queue *queue, matmul_op op, ExpertMap map)
{
    // With few rows the GEMV applies a whole row's norm itself, which saves a router a launch.
    input &in = op.input;
    if (in.gate ||
        (has_few_rows(op, map) ? in.norm && in.norm_width != in.width : in.norm || in.picks || in.x_gap)) {
        auto *formed = static_cast<float *>(op.scratch);
        cuda_form_input(queue, formed, &in);
        in = {.x = formed, .width = in.width, .max_rows = in.max_rows, .n_rows = in.n_rows};
    }
    visit_float(op.products[0].weight.type, [&](auto type) { multiply<decltype(type)>(queue, op, map); });
    if (!map.experts)
        join_branch(queue, SIDE_BRANCH);
    queue->tallies[TALLY_matmul_float]++;
}

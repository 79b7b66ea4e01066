// The DP4A GEMV, for up to 8 rows at a time. One launch serves all the matrices that share an input.
//
// A block owns one panel, and its warps take turns at the 256-column units. A warp asks for a whole unit of
// weights at once, and prepares its activations while they arrive. With one or two rows it forms and rounds
// them itself, which saves a launch; the norm's factor is applied at the end.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int MAX_ROWS = 8, MAX_WARPS = 16;

struct Gemv {
    matmul_op op;
    int first_panel[MAX_PRODUCTS]; // of each product, counted over all of them
    int n_row_groups;
};

template <int Rows>
union WarpMemory {
    ActivationUnit<Rows> activations;
    struct {
        float results[Rows][PANEL_ROWS];
        float sums_of_squares[Rows];
    };
};

// Fetches a warp's activations from FP32 rows, or from the tiles in scratch memory.
template <int Rows, bool Fused = Rows <= MAX_FUSED_ROWS>
struct Fetch;

template <int Rows>
struct Fetch<Rows, true> {
    InputColumns first;
    int unit;

    INLINE Fetch(const matmul_op &op, int, int unit) : first(op.input, 0, unit), unit(unit) {}

    template <bool Wide>
    INLINE void store(ActivationUnit<Rows> &to, float (&squares)[Rows], const input &in) const
    {
        UNROLL
        for (int row = 0; row < Rows; row++) {
            InputColumns columns = row ? InputColumns(in, min(row, *in.n_rows - 1), unit) : first;
            squares[row] += columns.sum_of_squares();
            quantize_unit<Wide>(to, row, columns.form(in), 1);
        }
    }
};

template <int Rows>
struct Fetch<Rows, false> {
    static constexpr int VECTORS = sizeof(ActivationUnit<Rows>) / sizeof(uint4), TURNS = ceil_div(VECTORS, WARP);
    uint4 vectors[TURNS];

    INLINE Fetch(const matmul_op &op, int first_row, int unit)
    {
        size_t tile = size_t(first_row / TILE_ROWS) * ceil_div(op.input.width, UNIT_COLUMNS) + unit;
        const uint4 *from = static_cast<const ActivationTile *>(op.scratch)[tile].slices[0][first_row % TILE_ROWS].codes;
        UNROLL
        for (int turn = 0; turn < TURNS; turn++) {
            int i = min(turn * WARP + lane_id(), VECTORS - 1);
            vectors[turn] = __ldg(from + i / (2 * Rows) * (2 * TILE_ROWS) + i % (2 * Rows));
        }
    }

    template <bool Wide>
    INLINE void store(ActivationUnit<Rows> &to, float (&)[Rows], const input &) const
    {
        UNROLL
        for (int turn = 0; turn < TURNS; turn++)
            if (int i = turn * WARP + lane_id(); i < VECTORS)
                reinterpret_cast<uint4 *>(&to)[i] = vectors[turn];
    }
};

template <class Format, int Rows>
INLINE void multiply_panel(WarpMemory<Rows> &memory, const matmul_op &op, const matrix &weight, int panel, int first_row)
{
    const int lane = lane_id(), n_slices = weight.n_in / SLICE_COLUMNS;
    DotProducts<Format, 1, Rows> products;
    float squares[Rows] = {};

    ROLLED
    for (int unit = warp_id(); unit * UNIT_SLICES < n_slices; unit += blockDim.x / WARP) {
        auto has_slice = [&](int s) { return Format::wide || unit * UNIT_SLICES + s < n_slices; };
        Fetch<Rows> fetch(op, first_row, unit);
        const uint8_t *records = Panel<Format>::unit(weight, panel, unit);
        typename Format::Head head[1];
        typename Format::Slice slices[UNIT_SLICES];
        head[0].template move<ReadOnce>(records, lane);
        UNROLL
        for (int s = 0; s < UNIT_SLICES; s++)
            if (has_slice(s))
                slices[s].template move<ReadOnce>(records + Panel<Format>::slice_offset(s), lane);

        fetch.template store<Format::wide>(memory.activations, squares, op.input);
        __syncwarp(); // the activations are written
        UNROLL
        for (int s = 0; s < UNIT_SLICES; s++) {
            UnpackedSlice<Format> weights[1];
            weights[0].unpack(head[0], slices[s], s);
            if (has_slice(s))
                products.add_slice(weights, memory.activations.slices[s], memory.activations.scales, s);
        }
        products.end_unit(head, memory.activations.scales);
        __syncwarp(); // and have been read
    }

    UNROLL
    for (int row = 0; row < Rows; row++) {
        memory.results[row][lane] = products.result(0, row);
        if (Rows <= MAX_FUSED_ROWS && normalises_rows(op.input)) {
            float sum = reduce_lanes<Sum>(squares[row]);
            if (lane == 0)
                memory.sums_of_squares[row] = sum;
        }
    }
}

template <int Rows>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) matvec_dp4a(const __grid_constant__ Gemv args)
{
    extern __shared__ uint4 shared[];
    auto *memory = reinterpret_cast<WarpMemory<Rows> *>(shared);
    const input &in = args.op.input;
    int panel = blockIdx.x, first_row = 0, n_warps = blockDim.x / WARP;
    if constexpr (Rows == MAX_ROWS) {
        panel = blockIdx.x / args.n_row_groups;
        first_row = blockIdx.x % args.n_row_groups * Rows;
    }
    int n_rows = *in.n_rows;
    if ((first_row || in.picks) && first_row >= n_rows) // otherwise nothing need wait for the count
        return;
    int index = 0;
    UNROLL
    for (int i = 1; i < MAX_PRODUCTS; i++)
        index += panel >= args.first_panel[i];
    const product &to = args.op.products[index];
    panel -= args.first_panel[index];

    // Warp r will finish row r. It asks now for what it must add, so as not to wait for it then.
    int output = panel * PANEL_ROWS + lane_id(), row = first_row + warp_id();
    bool finishes = warp_id() < Rows && row < in.max_rows && output < to.weight.n_out;
    float *out = to.out + size_t(row) * to.weight.n_out + output;
    float earlier = finishes && to.accumulate ? *out : 0, bias = finishes && to.bias ? to.bias[output] : 0;

    visit_quantized(to.weight.type, [&](auto format) {
        multiply_panel<decltype(format)>(memory[warp_id()], args.op, to.weight, panel, first_row);
    });
    __syncthreads(); // every warp's results are written
    if (!finishes || row >= n_rows)
        return;
    bool scales = Rows <= MAX_FUSED_ROWS && normalises_rows(in);
    float sum = 0, squares = 0;
    UNROLL
    for (int warp = 0; warp < MAX_WARPS; warp++) {
        if (warp < n_warps) {
            sum += memory[warp].results[warp_id()][lane_id()];
            squares += scales ? memory[warp].sums_of_squares[warp_id()] : 0;
        }
    }
    *out = (scales ? sum * norm_factor(in, squares) : sum) + bias + earlier;
}

template <int Rows>
void run(queue *queue, Gemv args, int n_panels)
{
    args.n_row_groups = ceil_div(args.op.input.max_rows, Rows);
    int blocks = n_panels * args.n_row_groups, n_units = ceil_div(args.op.input.width, UNIT_COLUMNS);
    // Few panels need many warps each to keep memory busy; with many, small blocks hide each other's waits.
    int wanted = blocks > queue->device->n_cores ? MAX_WARPS / 2 : MAX_WARPS;
    int warps = ceil_div(n_units, ceil_div(n_units, wanted));
    warps = warps < Rows ? Rows : warps;
    launch(queue, matvec_dp4a<Rows>, {blocks, warps * WARP, warps * sizeof(WarpMemory<Rows>)}, args);
}

} // namespace

void run_matvec_dp4a(queue *queue, const matmul_op &op)
{
    Gemv args = {op};
    int n_panels = 0, max_rows = op.input.max_rows;
    for (int i = 0; i < MAX_PRODUCTS; i++) {
        args.first_panel[i] = n_panels;
        n_panels += i < op.n_products ? ceil_div(op.products[i].weight.n_out, PANEL_ROWS) : 0;
    }
    (max_rows == 1 ? run<1> : max_rows == 2 ? run<2> : max_rows <= 4 ? run<4> : run<MAX_ROWS>)(queue, args, n_panels);
    queue->tallies[TALLY_matvec_dp4a]++;
}

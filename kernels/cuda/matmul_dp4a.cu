// The DP4A GEMM. A warp computes 128 outputs × 16 rows by itself, so the main loop has no block barrier.
//
// Weights go from global memory straight to registers, a slice ahead of their use: the panel layout gives
// each lane its own rows, and unpacking costs only ALU slots, which DP4A leaves free. Activations pass
// through a buffer of the warp's own. The warps of a block take the same weights for different rows, and
// share them in L1. Where there are too few tiles for the card, they split K instead.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int PANELS = TILE_OUTPUTS / PANEL_ROWS;
constexpr int MIN_WARPS = 4, MAX_WARPS = 8; // of a block; an SM has registers for 8

struct Gemm {
    product to;
    const ActivationTile *activations;
    const int32_t *n_rows;
    size_t panel_bytes;
    int n_row_blocks;
    int splits; // warps that share a tile
};

union WarpMemory {
    struct {
        ActivationPart codes[2][TILE_ROWS];
        ActivationPart scales[TILE_ROWS];
    };
    float results[TILE_ROWS][TILE_OUTPUTS];
};
static_assert(MAX_WARPS * sizeof(WarpMemory) <= VOLTA_SHARED_BYTES);

// A tile's part is 512 bytes: 16 for each lane.
INLINE uint4 &lane_share(const ActivationPart *rows)
{
    return const_cast<uint4 *>(rows->codes)[lane_id()];
}

template <class Format>
INLINE void multiply_tile(WarpMemory &memory, const Gemm &args, int first_panel,
                          const ActivationTile *activations, int first_unit, int end_unit)
{
    using Layout = Panel<Format>;
    const int lane = lane_id(), n_slices = args.to.weight.n_in / SLICE_COLUMNS;
    const uint8_t *panels = Layout::unit(args.to.weight, first_panel, 0);

    typename Format::Head next_heads[PANELS];
    typename Format::Slice next_slices[PANELS];
    uint4 next_codes, next_scales;
    auto fetch_unit = [&](int unit) {
        UNROLL
        for (int p = 0; p < PANELS; p++)
            next_heads[p].template move<ReadShared>(panels + unit * Layout::UNIT_BYTES + p * args.panel_bytes,
                                                    lane);
        next_scales = __ldg(&lane_share(activations[unit].scales));
    };
    auto fetch_slice = [&](unsigned index) {
        unsigned unit = index / UNIT_SLICES;
        unsigned offset = index * Layout::SLICE_BYTES + (unit + 1) * Layout::HEAD_BYTES;
        UNROLL
        for (int p = 0; p < PANELS; p++)
            next_slices[p].template move<ReadShared>(panels + offset + p * args.panel_bytes, lane);
        next_codes = __ldg(&lane_share(activations->slices[0]) + (index + unit) * WARP);
    };

    DotProducts<Format, PANELS, TILE_ROWS> products;
    if (first_unit < end_unit) {
        fetch_unit(first_unit);
        fetch_slice(first_unit * UNIT_SLICES);
    }
    for (int unit = first_unit; unit < end_unit; unit++) {
        typename Format::Head heads[PANELS];
        UNROLL
        for (int p = 0; p < PANELS; p++)
            heads[p] = next_heads[p];
        lane_share(memory.scales) = next_scales;

        int unit_slices = Format::wide ? UNIT_SLICES : min(UNIT_SLICES, n_slices - unit * UNIT_SLICES);
        ROLLED
        for (int s = 0; s < unit_slices; s++) {
            lane_share(memory.codes[s % 2]) = next_codes;
            UnpackedSlice<Format> weights[PANELS];
            UNROLL
            for (int p = 0; p < PANELS; p++)
                weights[p].unpack(heads[p], next_slices[p], s);
            fetch_slice(min(unit * UNIT_SLICES + s + 1, n_slices - 1));
            __syncwarp(); // this slice's codes are written, and the last one's have been read
            products.add_slice(weights, memory.codes[s % 2], memory.scales, s);
        }
        fetch_unit(min(unit + 1, end_unit - 1));
        products.end_unit(heads, memory.scales);
        __syncwarp(); // the scales have been read
    }

    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL
        for (int p = 0; p < PANELS; p++)
            memory.results[row][p * PANEL_ROWS + lane] = products.result(p, row);
    }
}

// Sums two rows of a tile over its splits, in order. All loads precede the stores, so they overlap.
INLINE void store_rows(const Gemm &args, const WarpMemory *splits, int tile_row, int first_row, int n_rows,
                       int first_output)
{
    const product &to = args.to;
    float sums[2][PANELS];
    auto for_each_output = [&](auto visit) {
        UNROLL
        for (int r = 0; r < 2; r++) {
            UNROLL
            for (int p = 0; p < PANELS; p++) {
                int row = first_row + tile_row + r, column = p * PANEL_ROWS + lane_id(),
                    output = first_output + column;
                if (row < n_rows && output < to.weight.n_out)
                    visit(sums[r][p], to.out[size_t(row) * to.weight.n_out + output], tile_row + r, column);
            }
        }
    };
    for_each_output([&](float &sum, float &out, int, int column) {
        sum = (to.accumulate ? out : 0) + (to.bias ? to.bias[first_output + column] : 0);
    });
    ROLLED
    for (int split = 0; split < args.splits; split++)
        for_each_output(
            [&](float &sum, float &, int row, int column) { sum += splits[split].results[row][column]; });
    for_each_output([](float &sum, float &out, int, int) { out = sum; });
}

template <class Format>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) matmul_dp4a(Gemm args)
{
    extern __shared__ WarpMemory memory[];
    const int warp = uniform_warp_id();
    int block_tiles = blockDim.x / WARP / args.splits, split = warp % args.splits;
    int tile = blockIdx.x % args.n_row_blocks * block_tiles + warp / args.splits;
    int first_panel = blockIdx.x / args.n_row_blocks * PANELS;
    int n_units = ceil_div(args.to.weight.n_in, UNIT_COLUMNS);

    bool has_rows = tile * TILE_ROWS < *args.n_rows;
    if (has_rows)
        multiply_tile<Format>(memory[warp], args, first_panel, args.activations + size_t(tile) * n_units,
                              n_units * split / args.splits, n_units * (split + 1) / args.splits);
    __syncthreads(); // every split's results are written
    for (int row = 2 * split; has_rows && row < TILE_ROWS; row += 2 * args.splits)
        store_rows(args, memory + warp - split, row, tile * TILE_ROWS, *args.n_rows,
                   first_panel * PANEL_ROWS);
}

int count_tiles(const matmul_op &op, const product &product)
{
    return ceil_div(product.weight.n_out, TILE_OUTPUTS) * ceil_div(op.input.max_rows, TILE_ROWS);
}

int block_warps(int splits)
{
    return splits > MIN_WARPS ? splits : MIN_WARPS;
}

// The split under which the busiest SM finishes first.
int choose_splits(int n_sms, int n_columns, int n_row_tiles, int n_units)
{
    constexpr float START_UNITS = 0.25F;   // a warp's start and finish, in units of its main loop
    constexpr float LONE_WARP_RATE = 0.8F; // of a scheduler that has one warp, not two
    int best = 1;
    float best_time = INFINITY;
    for (int splits = 1; splits <= MAX_WARPS; splits *= 2) {
        int warps = block_warps(splits), blocks = n_columns * ceil_div(n_row_tiles, warps / splits);
        int turns = ceil_div(blocks, n_sms) * warps / MIN_WARPS;
        float time =
            (turns - turns % 2 + turns % 2 / LONE_WARP_RATE) * (ceil_div(n_units, splits) + START_UNITS);
        if (time < best_time)
            best = splits, best_time = time;
    }
    return best;
}

} // namespace

bool matmul_dp4a_fills_card(const device *device, const matmul_op &op, const product &product)
{
    // Below half a card, or with most of a tile empty, the GEMV's finer grain wins.
    return op.input.max_rows >= TILE_ROWS && product.weight.n_out >= TILE_OUTPUTS / 2 &&
           count_tiles(op, product) * 2.1F >= device->n_cores;
}

void run_matmul_dp4a(queue *queue, const matmul_op &op, const product &product)
{
    int n_columns = ceil_div(product.weight.n_out, TILE_OUTPUTS),
        n_row_tiles = ceil_div(op.input.max_rows, TILE_ROWS);
    int splits =
        choose_splits(queue->device->n_cores, n_columns, n_row_tiles, ceil_div(op.input.width, UNIT_COLUMNS));
    splits = TUNE("GEMM_SPLITS", splits);
    int warps = block_warps(splits), n_row_blocks = ceil_div(n_row_tiles, warps / splits);
    Gemm args = {product,         static_cast<const ActivationTile *>(op.scratch),
                 op.input.n_rows, PANEL_ROWS * type_bytes(product.weight.type, op.input.width),
                 n_row_blocks,    splits};
    Grid grid = {n_columns * n_row_blocks, warps * WARP, warps * sizeof(WarpMemory)};
    visit_quantized(product.weight.type,
                    [&](auto format) { launch(queue, matmul_dp4a<decltype(format)>, grid, args); });
    queue->tallies[TALLY_matmul_dp4a]++;
}

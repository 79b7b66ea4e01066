// The DP4A GEMM. A warp computes 128 outputs × 16 rows by itself, so the main loop has no block barrier.
//
// Weights go from global memory straight to registers, a slice ahead of their use: the panel layout gives
// each lane its own rows, and unpacking costs only ALU cycles, which DP4A leaves free. Activations pass
// through a buffer of the warp's own. The warps of a block take the same weights for different rows, and
// share them in L1. Where there are too few tiles for the card, they split K instead.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int PANELS = TILE_PANELS;
constexpr int MIN_WARPS = 4, MAX_WARPS = 8; // of a block; an SM has registers for 8

struct Gemm {
    matmul_op op;
    OutputGroups columns; // of tiles
    int n_row_blocks;
    int splits;                  // warps that share a tile
    const int32_t *tile_experts; // or NULL
    Stacks stacks;
};

union WarpMemory {
    struct {
        ActivationPart codes[2][TILE_ROWS];
        ActivationPart scales[TILE_ROWS];
        uint8_t heads[PANELS][sizeof(uint4) * WARP]; // wait here for the unit's end, to spare registers
    };
    float results[TILE_ROWS][TILE_OUTPUTS];
};
static_assert(MAX_WARPS * sizeof(WarpMemory) + MAX_WARPS / MIN_WARPS * MAX_CODEBOOK_BYTES <=
              VOLTA_SHARED_BYTES);

// A tile's part is 512 bytes: 16 for each lane.
INLINE uint4 &lane_share(const ActivationPart *rows)
{
    return const_cast<uint4 *>(rows->codes)[lane_id()];
}

template <class Format>
INLINE void multiply_tile(WarpMemory &memory, const matrix &weight, int column,
                          const ActivationTile *activations, int first_unit, int end_unit,
                          const uint32_t *codebook)
{
    using Layout = Panel<Format>;
    const int lane = lane_id(), n_slices = weight.n_in / SLICE_COLUMNS;
    const uint8_t *records = Layout::unit(weight, column * PANELS, 0);

    typename Format::Head next_heads[PANELS];
    typename Format::Slice next_slices[PANELS];
    uint4 next_codes, next_scales;
    auto fetch_unit = [&](int unit) {
        UNROLL
        for (int p = 0; p < PANELS; p++)
            next_heads[p].template move<Read>(records + unit * Layout::UNIT_STRIDE + p * Layout::BLOCK_BYTES,
                                              lane);
        Read()(next_scales, &lane_share(activations[unit].scales));
    };
    auto fetch_slice = [&](unsigned index) {
        UNROLL
        for (int p = 0; p < PANELS; p++)
            next_slices[p].template move<Read>(
                records + Layout::slice_offset(index) + p * Layout::BLOCK_BYTES, lane);
        Read()(next_codes, &lane_share(activations->slices[0]) + (index + index / UNIT_SLICES) * WARP);
    };

    DotProducts<Format, PANELS, TILE_ROWS> products;
    if (first_unit < end_unit) {
        fetch_unit(first_unit);
        fetch_slice(first_unit * UNIT_SLICES);
    }
    for (int unit = first_unit; unit < end_unit; unit++) {
        typename Format::Head heads[PANELS];
        UNROLL
        for (int p = 0; p < PANELS; p++) {
            heads[p] = next_heads[p];
            heads[p].template move<Write>(memory.heads[p], lane);
        }
        lane_share(memory.scales) = next_scales;

        int unit_slices = Format::wide ? UNIT_SLICES : min(UNIT_SLICES, n_slices - unit * UNIT_SLICES);
        ROLLED // so that it fits Volta's first instruction cache
            for (int s = 0; s < unit_slices; s++)
        {
            lane_share(memory.codes[s % 2]) = next_codes;
            UnpackedSlice<Format> weights[PANELS];
            UNROLL
            for (int p = 0; p < PANELS; p++)
                weights[p].unpack(heads[p], next_slices[p], s, codebook);
            fetch_slice(min(unit * UNIT_SLICES + s + 1, n_slices - 1));
            __syncwarp(); // this slice's codes are written, and the last one's have been read
            products.add_slice(weights, memory.codes[s % 2], memory.scales, s);
        }
        UNROLL
        for (int p = 0; p < PANELS; p++)
            heads[p].template move<Read>(memory.heads[p], lane);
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

// Sums a tile over its splits, in order. Each split's warp takes an equal share of the rows.
template <int Splits>
INLINE void store_tile(const product &to, const WarpMemory *memory, int split, int tile_row, int n_rows,
                       int column)
{
    constexpr int ROWS = TILE_ROWS / Splits;
    int first = split * ROWS, output = column * TILE_OUTPUTS + lane_id(), n_out = to.weight.n_out;
    float *out = to.out + size_t(tile_row + first) * n_out + output, sums[ROWS][PANELS] = {};
    auto for_each_output = [&](auto visit) {
        UNROLL
        for (int i = 0; i < ROWS * PANELS; i++)
            if (int r = i / PANELS, p = i % PANELS;
                tile_row + first + r < n_rows && output + p * PANEL_ROWS < n_out)
                visit(sums[r][p], out[size_t(r) * n_out + p * PANEL_ROWS]);
    };
    if (to.accumulate)
        for_each_output([](float &sum, float &out) { sum = out; });
    UNROLL
    for (int p = 0; p < PANELS; p++) {
        float bias = to.bias && output + p * PANEL_ROWS < n_out ? to.bias[output + p * PANEL_ROWS] : 0;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float sum = bias;
            UNROLL
            for (int s = 0; s < Splits; s++)
                sum += memory[s].results[first + r][p * PANEL_ROWS + lane_id()];
            sums[r][p] += sum;
        }
    }
    for_each_output([](float &sum, float &out) { out = sum; });
}

template <class Format>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) matmul_dp4a(const __grid_constant__ Gemm args)
{
    extern __shared__ WarpMemory memory[];
    const int warp = uniform_warp_id(), splits = args.splits, split = warp % splits;
    const uint32_t *codebook = stage_codebook<Format>(memory + blockDim.x / WARP);
    // Neighbouring blocks share weights. Experts have few rows for theirs, so there they share activations.
    const int32_t *experts = args.tile_experts;
    int n_near = experts ? args.columns.count : args.n_row_blocks, near = blockIdx.x % n_near,
        far = blockIdx.x / n_near;
    int tile = ((experts ? far : near) * (blockDim.x / WARP) + warp) / splits;
    int column = experts ? near : far, n_rows = *args.op.input.n_rows, index = args.columns.find(column);
    const product &to = args.op.products[index];
    int n_units = ceil_div(args.op.input.width, UNIT_COLUMNS);

    if (tile * TILE_ROWS < n_rows)
        multiply_tile<Format>(memory[warp], args.stacks.weight(args.op, index, experts ? experts[tile] : 0),
                              column,
                              static_cast<const ActivationTile *>(args.op.scratch) + size_t(tile) * n_units,
                              n_units * split / splits, n_units * (split + 1) / splits, codebook);
    __syncthreads(); // every split's results are written
    if (tile * TILE_ROWS >= n_rows)
        return;
    switch (const WarpMemory *results = memory + warp - split; splits) {
    case 1:
        return store_tile<1>(to, results, split, tile * TILE_ROWS, n_rows, column);
    case 2:
        return store_tile<2>(to, results, split, tile * TILE_ROWS, n_rows, column);
    case 4:
        return store_tile<4>(to, results, split, tile * TILE_ROWS, n_rows, column);
    default:
        return store_tile<MAX_WARPS>(to, results, split, tile * TILE_ROWS, n_rows, column);
    }
}

struct Schedule {
    int splits, warps, n_row_blocks;
    float efficiency; // useful work over the busiest SM's time
};

Schedule choose_schedule(const device *device, const matmul_op &op)
{
    // In units of a warp's main loop. Its start and finish hide behind another block's, if there is one.
    constexpr float HIDDEN_START = 0.05F, BARE_START = 0.25F;
    constexpr float LONE_LOSS =
        0.15F; // of the last warp on a scheduler, which has no other to hide its waits
    int n_columns = OutputGroups(op, TILE_OUTPUTS).count, n_units = ceil_div(op.input.width, UNIT_COLUMNS);
    float work = 0;
    for (int i = 0; i < op.n_products; i++)
        work += float(op.products[i].weight.n_out) / TILE_OUTPUTS * op.input.max_rows / TILE_ROWS * n_units;

    Schedule best = {};
    for (int splits = 1; splits <= MAX_WARPS; splits *= 2) {
        int warps = max(splits, MIN_WARPS),
            n_row_blocks = ceil_div(op.input.max_rows, warps / splits * TILE_ROWS);
        int turns = ceil_div(n_columns * n_row_blocks, device->n_cores) * warps / MIN_WARPS;
        float time = (turns + LONE_LOSS) *
                     (ceil_div(n_units, splits) + (warps > MIN_WARPS ? BARE_START : HIDDEN_START));
        float efficiency = work / (time * device->n_cores * MIN_WARPS);
        if (efficiency > best.efficiency)
            best = {splits, warps, n_row_blocks, efficiency};
    }
    return best;
}

} // namespace

bool matmul_dp4a_is_faster(const device *device, const matmul_op &op)
{
    constexpr float GEMV_EFFICIENCY = 0.58F; // its finer grain fills any card
    return choose_schedule(device, op).efficiency > GEMV_EFFICIENCY;
}

void run_matmul_dp4a(queue *queue, const matmul_op &op, ExpertMap map)
{
    Schedule schedule = choose_schedule(queue->device, op);
    Gemm args = {op,
                 OutputGroups(op, TILE_OUTPUTS),
                 schedule.n_row_blocks,
                 schedule.splits,
                 map.experts,
                 Stacks(op, map)};
    Grid grid = {args.columns.count * args.n_row_blocks, schedule.warps * WARP,
                 schedule.warps * sizeof(WarpMemory) + codebook_bytes(op)};
    visit_quantized(op.products[0].weight.type,
                    [&](auto format) { launch(queue, matmul_dp4a<decltype(format)>, grid, args); });
    queue->tallies[TALLY_matmul_dp4a]++;
}

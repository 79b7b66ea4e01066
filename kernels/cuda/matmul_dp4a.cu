// The DP4A GEMM. A warp computes 128 outputs × 16 rows by itself, so the main loop has no block barrier.
//
// Weights go from global memory straight to registers, a slice ahead of their use: the panel layout gives
// each lane its own rows, and unpacking costs only ALU cycles, which DP4A leaves free. Activations pass
// through a buffer of the warp's own. The warps of a block take the same weights for different rows, and
// share them in L1. Where there are too few tiles for the card, they split K instead, and so may
// several blocks.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int PANELS = TILE_PANELS;
constexpr int RAGGED_ROWS = 4;              // are skipped together
constexpr int MIN_WARPS = 4, MAX_WARPS = 8; // of a block; an SM has registers for 8

struct Gemm {
    matmul_op op;
    OutputGroups columns; // of tiles
    int n_row_blocks;
    int splits; // warps that share a tile
    ExpertMap map;
    Stacks stacks;
    Heads heads;
    Partials *partials;
    int first_partial;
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

template <class Format, bool Ragged>
INLINE void multiply_tile(WarpMemory &memory, const matrix &weight, int column,
                          const ActivationTile *activations, int first_unit, int end_unit,
                          const uint32_t *codebook, int n_rows)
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
            products.template add_slice<Ragged ? RAGGED_ROWS : TILE_ROWS>(weights, memory.codes[s % 2],
                                                                          memory.scales, s, n_rows);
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
INLINE void store_tile(const product &to, int expert, const WarpMemory *memory, int split, int tile_row,
                       int n_rows, int column)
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
    float scale = to.scale ? to.scale[expert] : 1;
    UNROLL
    for (int p = 0; p < PANELS; p++) {
        float bias = to.bias && output + p * PANEL_ROWS < n_out
                         ? to.bias[expert * n_out + output + p * PANEL_ROWS]
                         : 0;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float sum = bias;
            UNROLL
            for (int s = 0; s < Splits; s++)
                sum = fmaf(memory[s].results[first + r][p * PANEL_ROWS + lane_id()], scale, sum);
            sums[r][p] += sum;
        }
    }
    for_each_output([](float &sum, float &out) { out = sum; });
}

// Each block of a tile leaves its sum in global memory. Only the last to do so goes on, and it takes all of
// them in place of its own warps' results, so the order of summing does not depend on which that is.
INLINE bool gather_parts(WarpMemory *memory, const Gemm &args)
{
    constexpr int FOURS = TILE_ROWS * TILE_OUTPUTS / 4;
    int first = args.first_partial + blockIdx.x * gridDim.y;
    auto result = [&](int split, int i) -> float4 & {
        return reinterpret_cast<float4 *>(memory[split].results)[i];
    };
    for (int i = threadIdx.x; i < FOURS; i += blockDim.x) {
        float4 sum = {};
        for (int split = 0; split < args.splits; split++) {
            float4 term = result(split, i);
            sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
        args.partials->sums[first + blockIdx.y][i] = sum;
    }
    __syncthreads(); // the block's sum is written
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(&args.partials->n_arrived[first], 1) == gridDim.y - 1;
        __threadfence();
    }
    if (!__syncthreads_or(is_last))
        return false;
    for (int i = threadIdx.x; i < FOURS; i += blockDim.x) {
        UNROLL
        for (int part = 0; part < MAX_WARPS; part++)
            if (part < args.splits)
                result(part, i) = part < gridDim.y ? __ldcg(&args.partials->sums[first + part][i]) : float4();
    }
    __syncthreads(); // the parts are in place
    return true;
}

// The Ragged kernel serves experts, heads and few rows: it skips the rows that a tile lacks, and lets blocks
// share a tile. It is a kernel apart because that code costs whole tiles about 1 %.
template <class Format, bool Ragged>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 1) matmul_dp4a(const __grid_constant__ Gemm args)
{
    extern __shared__ WarpMemory memory[];
    const int warp = uniform_warp_id(), splits = args.splits, split = warp % splits;
    const uint32_t *codebook = stage_codebook<Format>(memory + blockDim.x / WARP);
    // Neighbouring blocks share weights. Experts have few rows for theirs, so there they share activations.
    const int32_t *experts = args.map.experts;
    int n_near = experts ? args.columns.count : args.n_row_blocks, near = blockIdx.x % n_near,
        far = blockIdx.x / n_near;
    int tile = ((experts ? far : near) * (blockDim.x / WARP) + warp) / splits;
    int column = experts ? near : far, n_rows = *args.op.input.n_rows, index = args.columns.find(column);
    const product &to = args.op.products[index];
    int n_units = ceil_div(args.op.input.width, UNIT_COLUMNS);
    int n_parts = Ragged ? gridDim.y : 1, share = (Ragged ? blockIdx.y : 0) * splits + split,
        n_shares = n_parts * splits;

    size_t input = Ragged ? args.heads.input_of(tile, column * TILE_OUTPUTS) : tile;
    if (tile * TILE_ROWS < n_rows)
        multiply_tile<Format, Ragged>(
            memory[warp], args.stacks.weight(args.op, index, experts ? args.map.frames[tile] : 0), column,
            static_cast<const ActivationTile *>(args.op.scratch) + input * n_units,
            n_units * share / n_shares, n_units * (share + 1) / n_shares, codebook,
            !Ragged ? TILE_ROWS
                    : __shfl_sync(ALL_LANES, experts ? args.map.sizes[tile] : n_rows - tile * TILE_ROWS, 0));
    __syncthreads(); // every split's results are written
    if (tile * TILE_ROWS >= n_rows || (n_parts > 1 && !gather_parts(memory, args)))
        return;
    int expert = Ragged && experts && (to.scale || to.bias) ? experts[tile] : 0;
    switch (const WarpMemory *results = memory + warp - split; splits) {
    case 1:
        return store_tile<1>(to, expert, results, split, tile * TILE_ROWS, n_rows, column);
    case 2:
        return store_tile<2>(to, expert, results, split, tile * TILE_ROWS, n_rows, column);
    case 4:
        return store_tile<4>(to, expert, results, split, tile * TILE_ROWS, n_rows, column);
    default:
        return store_tile<MAX_WARPS>(to, expert, results, split, tile * TILE_ROWS, n_rows, column);
    }
}

struct Schedule {
    int splits, warps, n_row_blocks;
    int parts;        // blocks that share a tile
    float efficiency; // useful work over the busiest SM's time
};

Schedule choose_schedule(const device *device, const matmul_op &op, int n_free_partials)
{
    // In units of a warp's main loop. Its start and finish hide behind another block's, if there is one.
    constexpr float HIDDEN_START = 0.05F, BARE_START = 0.4F, GATHER = 0.15F;
    // Of the last warp on a scheduler, which has no other to hide its waits.
    constexpr float LONE_LOSS = 0.35F;
    int n_columns = OutputGroups(op, TILE_OUTPUTS).count, n_units = ceil_div(op.input.width, UNIT_COLUMNS);
    float work = 0;
    for (int i = 0; i < op.n_products; i++)
        work += float(op.products[i].weight.n_out) / TILE_OUTPUTS * op.input.max_rows / TILE_ROWS * n_units;

    Schedule best = {};
    for (int splits = 1; splits <= MAX_WARPS; splits *= 2) {
        int warps = max(splits, MIN_WARPS),
            n_row_blocks = ceil_div(op.input.max_rows, warps / splits * TILE_ROWS),
            n_blocks = n_columns * n_row_blocks;
        // A single tile of rows does better on the GEMV.
        int max_parts = splits == warps && op.input.max_rows > TILE_ROWS
                            ? max(1, min(splits, n_free_partials / n_blocks))
                            : 1;
        for (int parts = 1; parts <= max_parts; parts++) {
            int turns = ceil_div(n_blocks * parts, device->n_cores);
            float start = (warps > MIN_WARPS ? BARE_START : HIDDEN_START) + (parts > 1 ? GATHER : 0);
            float time = (warps > MIN_WARPS ? 2 * turns : turns + LONE_LOSS) *
                         (ceil_div(n_units, splits * parts) + start);
            float efficiency = work / (time * device->n_cores * MIN_WARPS);
            if (efficiency > best.efficiency)
                best = {splits, warps, n_row_blocks, parts, efficiency};
        }
    }
    return best;
}

} // namespace

bool matmul_dp4a_is_faster(const device *device, const matmul_op &op)
{
    constexpr float GEMV_EFFICIENCY = 0.58F; // its finer grain fills any card
    return choose_schedule(device, op, Partials::MAX_BLOCKS).efficiency > GEMV_EFFICIENCY;
}

void run_matmul_dp4a(queue *queue, const matmul_op &op, ExpertMap map, Partials *partials, int &n_taken)
{
    Schedule schedule = choose_schedule(queue->device, op, map.experts ? 0 : Partials::MAX_BLOCKS - n_taken);
    Gemm args = {op,
                 OutputGroups(op, TILE_OUTPUTS),
                 schedule.n_row_blocks,
                 schedule.splits,
                 map,
                 Stacks(op, map),
                 Heads(op),
                 partials,
                 n_taken};
    int n_blocks = args.columns.count * args.n_row_blocks;
    n_taken += schedule.parts > 1 ? n_blocks * schedule.parts : 0;
    Grid grid = {dim3(n_blocks, schedule.parts), schedule.warps * WARP,
                 schedule.warps * sizeof(WarpMemory) + codebook_bytes(op)};
    bool is_ragged =
        map.experts || op.n_heads > 1 || schedule.parts > 1 || op.input.max_rows <= 2 * TILE_ROWS;
    visit_quantized(op.products[0].weight.type, [&](auto format) {
        using Format = decltype(format);
        launch(queue, is_ragged ? matmul_dp4a<Format, true> : matmul_dp4a<Format, false>, grid, args);
    });
    queue->tallies[TALLY_matmul_dp4a]++;
}

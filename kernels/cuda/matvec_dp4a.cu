// The DP4A GEMV, for up to 8 rows at a time. One launch serves all the matrices that share an input.
//
// A block owns one panel, and its warps take turns at the 256-column units. A warp asks for a whole unit of
// weights at once, and prepares its activations while they arrive. Going row by row, it forms and rounds them
// itself, which saves a launch.
//
// In a narrow step, a row's bits do not depend on the count of rows. The matrices' shapes alone set the count
// of warps, and so the order of summing, and a norm's factor is always applied at the end.
#include "kernels/cuda/matvec_dp4a.cuh"

namespace
{

constexpr int MIN_WARPS = 4;
constexpr int MIN_CODEBOOK_WARPS = 2;    // fewer warps then wait while a block copies the table
constexpr int EXPERT_WARP_UNITS = 4;     // with fewer, ending a block would take much of its time
constexpr int BY_ROW_UNITS_PER_SM = 24;  // which its warps take in a turn and a half
constexpr int ROUNDED_UNITS_PER_SM = 80; // from which a launch to round a single row of tiny codes pays

// With so few bits, rounding a single row again for each panel would take as long as multiplying it.
constexpr uint64_t TINY_SET = 1ULL << TYPE_Q1_0 | 1ULL << TYPE_Q2_0;

struct Gemv {
    matmul_op op;
    OutputGroups panels;
    int n_row_groups;
    const int32_t *experts, *frames; // [group], or NULL
    Stacks stacks;
    Heads heads;
    Warming warming;
    const float *factors; // [row], of a norm that was left out of the rounded input
};

__shared__ int parked_row, parked_panel; // of a block, where no registers are left for them

template <class Format, bool ByGroup, bool IsRounded, int Rows>
INLINE void run_block(WarpMemory<Rows> *memory, const Gemv &args, const product &to, const matrix &weight,
                      int panel, int first_row)
{
    const matmul_op &op = args.op;
    int n_rows = *op.input.n_rows - first_row, output = panel * PANEL_ROWS + lane_id();
    if (Rows == NARROW_ROWS && n_rows <= 0) // fewer rows do not wait for the count until the end
        return;
    bool has_output = output < to.weight.n_out;
    auto out = [&](int row) -> float & { return to.out[size_t(first_row + row) * to.weight.n_out + output]; };
    auto expert = [&] { return ByGroup && args.experts ? args.experts[blockIdx.y] : 0; };
    auto earlier_of = [&](int row) { return to.accumulate ? out(row) : 0; };
    auto factor_of = [&](int row) { return IsRounded && args.factors ? args.factors[row] : 1; };
    // Nor for these, of a warp's first row, if there are registers to spare.
    constexpr bool IS_TIGHT = Rows == NARROW_ROWS || (Rows == 1 && IsRounded);
    bool reads_early = !IS_TIGHT && has_output && warp_id() < (Rows == 1 ? 1 : op.input.max_rows);
    float earlier = reads_early ? earlier_of(warp_id()) : 0, factor = reads_early ? factor_of(warp_id()) : 1;

    if (Rows == 1)
        prefetch_unit<Format>(weight, panel, warp_id());
    if (IS_TIGHT && threadIdx.x == 0)
        parked_row = first_row, parked_panel = panel;
    const uint32_t *codebook = stage_codebook<Format>(memory + blockDim.x / WARP);
    int input = ByGroup && Rows == 1 ? args.heads.input_of(first_row, panel * PANEL_ROWS) : first_row;
    multiply_panel<Format, !ByGroup, IsRounded>(memory[warp_id()], op.input, op.scratch, input, weight, panel,
                                                uniform_warp_id(), blockDim.x / WARP, codebook);
    float bias = 0, scale = 1;
    auto load_terms = [&] {
        bias = to.bias && has_output ? to.bias[expert() * to.weight.n_out + output] : 0;
        scale = to.scale ? to.scale[expert()] : 1;
    };
    if (!IS_TIGHT)
        load_terms();
    __syncthreads(); // every warp's results are written
    if (IS_TIGHT) {
        first_row = parked_row, n_rows = __ldg(op.input.n_rows) - first_row;
        output = parked_panel * PANEL_ROWS + lane_id(), has_output = output < to.weight.n_out;
        load_terms();
    }
    ROLLED
    for (int row = warp_id(); has_output && row < min(Rows, n_rows); row += blockDim.x / WARP) {
        if (IS_TIGHT || (Rows > 1 && row != warp_id()))
            earlier = earlier_of(row), factor = factor_of(row);
        float sum =
            sum_warps(memory, blockDim.x / WARP, [&](auto &warp) { return warp.results[row][lane_id()]; });
        if constexpr (!IsRounded)
            factor = normalises_rows(op.input) ? row_norm_factor(memory, blockDim.x / WARP, op.input) : 1;
        out(row) = fmaf(sum, factor * scale, bias) + earlier;
        if (Rows == 1) // which the compiler does not see
            break;
    }
    if (Rows > 1 || first_row == 0)
        args.warming.prefetch(blockIdx.x);
}

// The compiler would make a jump table of comparisons, and waiting for that costs more than these tests.
template <class Visit>
INLINE void visit_common(tensor_type type, Visit visit)
{
    unsigned bit = 1U << type;
    asm volatile("" : "+r"(bit));
#define VISIT_IF_SET(name) bit & 1 << TYPE_##name ? visit(name()):
    COMMON_TYPES(VISIT_IF_SET) __builtin_unreachable();
}

// With ByGroup, each group of so many rows has blocks of its own, and may have an expert.
template <int Rows, bool ByGroup, bool IsRounded, uint64_t Types>
__global__ void __launch_bounds__(SM_WARPS *WARP, Types == TINY_SET ? 2 : 1)
    matvec_dp4a(const __grid_constant__ Gemv args)
{
    extern __shared__ uint4 shared[];
    int n_row_groups = Rows == NARROW_ROWS ? args.n_row_groups : 1, panel = blockIdx.x / n_row_groups;
    int first_row = (ByGroup ? blockIdx.y : blockIdx.x % n_row_groups) * Rows,
        index = args.panels.find(panel);
    int frame = ByGroup && args.experts ? args.frames[blockIdx.y] : 0;
    if (frame == NO_EXPERT)
        return;
    const product &to = args.op.products[index];
    matrix weight = args.stacks.weight(args.op, index, frame);
    auto run = [&](auto format) {
        run_block<decltype(format), ByGroup, IsRounded>(reinterpret_cast<WarpMemory<Rows> *>(shared), args,
                                                        to, weight, panel, first_row);
    };
    if constexpr (Types == COMMON_SET)
        visit_common(to.weight.type, run);
    else
        visit_among<Types>(to.weight.type, run);
}

struct Rounding {
    input in;
    ActivationTile *tiles;
    float *factors; // or NULL
    bool by_slice, by_unit;
};

// Rounds a narrow step's rows, a unit a warp. Padding rows go too, which saves waiting for the count. A row's
// last block has the GEMV's warps, and sums the squares for a norm's factor just as the GEMV of a single row
// does.
__global__ void __launch_bounds__(SM_WARPS *WARP, 1) round_narrow(const __grid_constant__ Rounding args)
{
    __shared__ WarpMemory<1> memory[SM_WARPS];
    const input &in = args.in;
    int row = blockIdx.x, n_warps = blockDim.x / WARP, unit = blockIdx.y * n_warps + uniform_warp_id();
    if (args.factors && blockIdx.y == gridDim.y - 1) {
        const float *x = source_row(in, row);
        float squares = 0;
#pragma unroll 4
        for (int column = 8 * threadIdx.x; column < in.width; column += n_warps * UNIT_COLUMNS)
            squares += sum_of_squares(load_vector<8>(x + column));
        squares = reduce_lanes<Sum>(squares);
        if (lane_id() == 0)
            memory[warp_id()].sum_of_squares = squares;
        __syncthreads(); // every warp's sum is written
        if (threadIdx.x == 0)
            args.factors[row] = row_norm_factor(memory, blockDim.x / WARP, in);
    } else if (unit * UNIT_COLUMNS < in.width) {
        Vector<float, 8> values = InputColumns(in, row, unit).form(in);
        if (args.by_slice)
            quantize_unit<false>(args.tiles[unit], row, values, 1);
        if (args.by_unit)
            quantize_unit<true>(args.tiles[unit], NARROW_ROWS + row, values, 1);
    }
}

// Returns the factors.
const float *round_for(queue *queue, const matmul_op &op, int warps)
{
    const input &in = op.input;
    int n_units = ceil_div(in.width, UNIT_COLUMNS);
    Rounding args = {in, static_cast<ActivationTile *>(op.scratch)};
    args.factors =
        in.norm && in.norm_width == in.width ? reinterpret_cast<float *>(args.tiles + n_units) : nullptr;
    for (int i = 0; i < op.n_products; i++)
        visit_quantized(op.products[i].weight.type,
                        [&](auto format) { (format.wide ? args.by_unit : args.by_slice) = true; });
    warps = args.factors ? warps : MIN_WARPS;
    launch(queue, round_narrow,
           {dim3(in.max_rows, ceil_div(n_units, warps) + (args.factors != nullptr)), warps * WARP}, args);
    return args.factors;
}

// Few panels need many warps each to keep memory busy; with many, small blocks hide each other's waits.
int count_warps(const device *device, const matmul_op &op, ExpertMap map)
{
    int n_rows = op.input.max_rows, n_units = ceil_div(op.input.width, UNIT_COLUMNS);
    int n_groups = ceil_div(n_rows, int(NARROW_ROWS)), fewest = MIN_WARPS;
    if (map.experts && map.group_rows == 1) // a narrow step, which must count as one row
        n_groups = map.n_used;
    else if (map.experts)
        n_groups = n_rows / map.group_rows;
    if (map.group_rows > 1 && !codebook_bytes(op))
        fewest = ceil_div(n_units, EXPERT_WARP_UNITS);
    else if (!map.experts && n_rows <= NARROW_ROWS && codebook_bytes(op))
        fewest = MIN_CODEBOOK_WARPS;
    else if (!map.experts && n_rows <= NARROW_ROWS && types_of(op) == 1ULL << TYPE_Q1_0)
        fewest = 1; // its units are so short that starting and ending warps would take a third of the time
    int blocks = OutputGroups(op, PANEL_ROWS).count * n_groups;
    int wanted = min(max(SM_WARPS / ceil_div(blocks, device->n_cores), fewest), SM_WARPS);
    return ceil_div(n_units, ceil_div(n_units, wanted));
}

template <int Rows, bool ByGroup = false, bool IsRounded = (Rows > 1), uint64_t Types = QUANTIZED_SET>
void run(queue *queue, const matmul_op &op, ExpertMap map)
{
    static_assert(SM_WARPS * sizeof(WarpMemory<Rows>) + SM_WARPS / MIN_WARPS * MAX_CODEBOOK_BYTES <=
                  VOLTA_SHARED_BYTES);
    const input &in = op.input;
    OutputGroups panels(op, PANEL_ROWS);
    int n_row_groups = ceil_div(in.max_rows, Rows), warps = count_warps(queue->device, op, map);
    dim3 blocks = ByGroup ? dim3(panels.count, n_row_groups) : dim3(panels.count * n_row_groups);
    Gemv args = {
        op,         panels,          n_row_groups, map.experts,
        map.frames, Stacks(op, map), Heads(op),    Warming(queue->device, op.upcoming, int(blocks.x))};
    if (IsRounded && in.max_rows <= NARROW_ROWS)
        args.factors = round_for(queue, op, warps);
    launch(queue, matvec_dp4a<Rows, ByGroup, IsRounded, Types>,
           {blocks, warps * WARP, warps * sizeof(WarpMemory<Rows>) + codebook_bytes(op)}, args);
}

int64_t count_units(const matmul_op &op)
{
    return int64_t(OutputGroups(op, PANEL_ROWS).count) * ceil_div(op.input.width, UNIT_COLUMNS);
}

#define RUN_IF_ALONE(name, id, values, bytes)                                                                \
    if (types == 1ULL << id)                                                                                 \
        return run<1, false, false, 1ULL << id>(queue, op, {});

// A kernel for the very types starts soonest.
void run_single_row(queue *queue, const matmul_op &op)
{
    uint64_t types = types_of(op);
    if (!(types & ~TINY_SET) &&
        (count_units(op) >= ROUNDED_UNITS_PER_SM * queue->device->n_cores || op.reads_once))
        return run<1, false, true, TINY_SET>(queue, op, {});
    QUANTIZED_TYPES(RUN_IF_ALONE)
    (types & ~COMMON_SET ? run<1, true> : run<1, false, false, COMMON_SET>)(queue, op, {});
}

// Small matrices are read again for each row of a narrow step, which takes less than a launch to round them.
bool are_small(const device *device, const matmul_op &op)
{
    return op.input.max_rows <= NARROW_ROWS && !op.reads_once &&
           count_units(op) * op.input.max_rows <= BY_ROW_UNITS_PER_SM * device->n_cores;
}

} // namespace

void run_matvec_dp4a(queue *queue, const matmul_op &op, ExpertMap map)
{
    if (op.n_products == 0)
        return;
    int rows = op.input.max_rows;
    if (map.experts && map.group_rows > 1)
        run<2, true>(queue, op, map);
    else if (map.experts || op.n_heads > 1 || (rows > 1 && are_small(queue->device, op)))
        run<1, true>(queue, op, map);
    else if (rows == 1)
        run_single_row(queue, op);
    else
        (rows <= 2 ? run<2> : rows <= 4 ? run<4> : run<NARROW_ROWS>)(queue, op, map);
    queue->tallies[TALLY_matvec_dp4a]++;
}

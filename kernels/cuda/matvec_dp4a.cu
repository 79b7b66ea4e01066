// The DP4A GEMV, for up to 8 rows at a time. One launch serves all the matrices that share an input.
//
// A block owns one panel, and its warps take turns at the 256-column units. A warp asks for a whole unit of
// weights at once, and prepares its activations while they arrive. Going row by row, it forms and rounds them
// itself, which saves a launch.
//
// In a narrow step, a row's bits do not depend on the count of rows. The matrices' shapes alone set the count
// of warps, and so the order of summing, and a norm's factor is always applied at the end.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int MAX_ROWS = NARROW_ROWS, MIN_WARPS = 4, SM_WARPS = 16; // the last, an SM has registers for
constexpr int MIN_CODEBOOK_WARPS = 2;    // fewer warps then wait while a block copies the table
constexpr size_t WARMED_BYTES = 3 << 20; // half of a Volta's L2
constexpr int LINE_BYTES = 128;
constexpr int BY_ROW_UNITS_PER_SM = 24; // which its warps take in a turn and a half

struct Gemv {
    matmul_op op;
    OutputGroups panels;
    int n_row_groups;
    const int32_t *row_experts; // if set, rows go one by one, each to its own expert
    Stacks stacks;
    int first_warming_block, warming_bytes; // of each block from that one on
    const float *factors;                   // [row], of a norm that was left out of the rounded input
};

template <int Rows>
union WarpMemory {
    ActivationUnit<Rows> activations;
    struct {
        float results[Rows][PANEL_ROWS];
        float sum_of_squares;
    };
};

// Fetches a unit of a warp's activations from the tiles in scratch memory. Those of a narrow step have its
// rows twice: rounded by slice, and from NARROW_ROWS on by unit.
template <int Rows>
struct Fetch {
    static constexpr int VECTORS = sizeof(ActivationUnit<Rows>) / sizeof(uint4),
                         TURNS = ceil_div(VECTORS, WARP);
    uint4 vectors[TURNS];

    INLINE Fetch(const matmul_op &op, int first_row, int unit, bool is_wide)
    {
        first_row += op.input.max_rows <= NARROW_ROWS && is_wide ? NARROW_ROWS : 0;
        size_t tile = size_t(first_row / TILE_ROWS) * ceil_div(op.input.width, UNIT_COLUMNS) + unit;
        const uint4 *from =
            static_cast<const ActivationTile *>(op.scratch)[tile].slices[0][first_row % TILE_ROWS].codes;
        from += lane_id() / (2 * Rows) * (2 * TILE_ROWS) + lane_id() % (2 * Rows);
        UNROLL
        for (int turn = 0; turn < TURNS; turn++)
            if (turn * WARP + lane_id() < VECTORS)
                vectors[turn] = __ldg(from + turn * WARP * TILE_ROWS / Rows);
    }

    template <class Format>
    INLINE void store(ActivationUnit<Rows> &to, float &, const input &) const
    {
        UNROLL
        for (int turn = 0; turn < TURNS; turn++)
            if (int i = turn * WARP + lane_id(); i < VECTORS)
                reinterpret_cast<uint4 *>(&to)[i] = vectors[turn];
    }
};

// A single row comes straight from FP32.
template <>
struct Fetch<1> {
    InputColumns columns;

    INLINE Fetch(const matmul_op &op, int row, int unit, bool) : columns(op.input, row, unit) {}

    template <class Format>
    INLINE void store(ActivationUnit<1> &to, float &squares, const input &in) const
    {
        squares += sum_of_squares(columns.x);
        quantize_unit<Format::wide, Format::has_mins>(to, 0, columns.form(in), 1);
    }
};

INLINE void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// A codebook's units are too small for one a warp to keep memory busy, so the next is called for as well.
template <class Format>
INLINE void prefetch_unit(const matrix &weight, int panel, int unit)
{
    if constexpr (Format::codebook_words > 0) {
        constexpr int BYTES = Panel<Format>::BLOCK_BYTES;
        static_assert(BYTES <= (WARP - 1) * LINE_BYTES);
        if (int at = lane_id() * LINE_BYTES; unit * UNIT_COLUMNS < weight.n_in && at < BYTES + LINE_BYTES)
            prefetch_line(Panel<Format>::unit(weight, panel, unit) + min(at, BYTES - 1));
    }
}

// The slices of weights that registers can hold while they are on their way.
template <class Format, int Rows>
__device__ constexpr int slices_ahead()
{
    constexpr int SLICE_WORDS = Format::Slice::panel_bytes / PANEL_ROWS / sizeof(uint32_t);
    constexpr int FITTING = (Rows == 1 ? 48 : Format::codebook_words ? 12 : 24) / SLICE_WORDS;
    if (Rows == MAX_ROWS)
        return FITTING >= 4 && Format::wide && Format::code_bits ? 4 : 2;
    return FITTING < UNIT_SLICES ? FITTING : UNIT_SLICES;
}

template <class Format, int Rows>
INLINE void multiply_panel(WarpMemory<Rows> &memory, const matmul_op &op, const matrix &weight, int panel,
                           int first_row, const uint32_t *codebook)
{
    // With the most rows, a whole unit's code would fit neither the registers nor Volta's first instruction
    // cache.
    constexpr int AHEAD = slices_ahead<Format, Rows>(), UNROLLED = Rows == MAX_ROWS ? AHEAD : UNIT_SLICES;
    const int lane = lane_id(), n_slices = weight.n_in / SLICE_COLUMNS;
    DotProducts<Format, 1, Rows> products;
    float squares = 0;

    ROLLED
    for (int unit = uniform_warp_id(); unit * UNIT_SLICES < n_slices; unit += blockDim.x / WARP) {
        auto has_slice = [&](int s) { return Format::wide || unit * UNIT_SLICES + s < n_slices; };
        Fetch<Rows> fetch(op, first_row, unit, Format::wide);
        const uint8_t *records = Panel<Format>::unit(weight, panel, unit);
        typename Format::Head head[1];
        typename Format::Slice slices[AHEAD];
        head[0].template move<ReadOnce>(records, lane);
        auto load_slice = [&](typename Format::Slice &to, int s) {
            if (s < UNIT_SLICES && has_slice(s))
                to.template move<ReadOnce>(records + Panel<Format>::slice_offset(s), lane);
        };
        UNROLL
        for (int s = 0; s < AHEAD; s++)
            load_slice(slices[s], s);
        if (Rows == 1)
            prefetch_unit<Format>(weight, panel, unit + blockDim.x / WARP);

        fetch.template store<Format>(memory.activations, squares, op.input);
        __syncwarp(); // the activations are written
        ROLLED
        for (int first = 0; first < UNIT_SLICES; first += UNROLLED) {
            UNROLL
            for (int i = 0; i < UNROLLED; i++) {
                int s = first + i;
                UnpackedSlice<Format> weights[1];
                weights[0].unpack(head[0], slices[i % AHEAD], s, codebook);
                load_slice(slices[i % AHEAD], s + AHEAD);
                if (has_slice(s))
                    products.add_slice(weights, memory.activations.slices[s], memory.activations.scales, s);
            }
        }
        products.end_unit(head, memory.activations.scales);
        __syncwarp(); // and have been read
    }

    UNROLL
    for (int row = 0; row < Rows; row++)
        memory.results[row][lane] = products.result(0, row);
    if (Rows == 1 && normalises_rows(op.input)) {
        squares = reduce_lanes<Sum>(squares);
        if (lane == 0)
            memory.sum_of_squares = squares;
    }
}

// In order, and with no branch, so that the reads overlap.
template <int Rows, class Term>
INLINE float sum_warps(const WarpMemory<Rows> *memory, Term term)
{
    int n_warps = blockDim.x / WARP;
    float sum = 0;
    UNROLL
    for (int warp = 0; warp < SM_WARPS; warp++) {
        float value = term(memory[min(warp, n_warps - 1)]);
        sum += warp < n_warps ? value : 0;
    }
    return sum;
}

INLINE float row_norm_factor(const WarpMemory<1> *memory, const input &in)
{
    return norm_factor(in, sum_warps(memory, [](auto &warp) { return warp.sum_of_squares; }));
}

// Memory would idle from the end of one launch until the next is under way. So the last blocks start on its
// weights.
INLINE void warm_upcoming(const Gemv &args)
{
    int share = blockIdx.x - args.first_warming_block;
    const char *bytes = static_cast<const char *>(args.op.upcoming.data) + share * args.warming_bytes;
    for (int at = threadIdx.x * LINE_BYTES; share >= 0 && at < args.warming_bytes;
         at += blockDim.x * LINE_BYTES)
        prefetch_line(bytes + at);
}

template <class Format, int Rows>
INLINE void run_block(WarpMemory<Rows> *memory, const Gemv &args, const product &to, const matrix &weight,
                      int panel, int first_row)
{
    const matmul_op &op = args.op;
    int n_rows = *op.input.n_rows - first_row, output = panel * PANEL_ROWS + lane_id();
    if (Rows == MAX_ROWS && n_rows <= 0) // fewer rows do not wait for the count until the end
        return;
    bool has_output = output < to.weight.n_out;
    auto out = [&](int row) -> float & { return to.out[size_t(first_row + row) * to.weight.n_out + output]; };
    auto earlier_of = [&](int row) { return to.accumulate ? out(row) : 0; };
    auto factor_of = [&](int row) { return Rows > 1 && args.factors ? args.factors[row] : 1; };
    // Nor for these, of a warp's first row.
    bool reads_early = Rows < MAX_ROWS && has_output && warp_id() < (Rows == 1 ? 1 : op.input.max_rows);
    float earlier = reads_early ? earlier_of(warp_id()) : 0, factor = reads_early ? factor_of(warp_id()) : 1;

    if (Rows == 1)
        prefetch_unit<Format>(weight, panel, warp_id());
    multiply_panel<Format>(memory[warp_id()], op, weight, panel, first_row,
                           stage_codebook<Format>(memory + blockDim.x / WARP));
    if (Rows > 1 || first_row == 0)
        warm_upcoming(args);
    __syncthreads(); // every warp's results are written
    n_rows = Rows == MAX_ROWS ? __ldg(op.input.n_rows) - first_row : n_rows; // rather than hold a register
    ROLLED
    for (int row = warp_id(); has_output && row < min(Rows, n_rows); row += blockDim.x / WARP) {
        float bias = to.bias ? to.bias[output] : 0;
        if (Rows == MAX_ROWS || (Rows > 1 && row != warp_id()))
            earlier = earlier_of(row), factor = factor_of(row);
        float sum = sum_warps(memory, [&](auto &warp) { return warp.results[row][lane_id()]; });
        if constexpr (Rows == 1)
            factor = normalises_rows(op.input) ? row_norm_factor(memory, op.input) : 1;
        out(row) = fmaf(sum, factor, bias) + earlier;
    }
}

// With ByRow, each of several rows has blocks of its own.
template <int Rows, bool ByRow>
__global__ void __launch_bounds__(SM_WARPS *WARP, 1) matvec_dp4a(const __grid_constant__ Gemv args)
{
    extern __shared__ uint4 shared[];
    int n_row_groups = Rows == MAX_ROWS ? args.n_row_groups : 1, panel = blockIdx.x / n_row_groups;
    int first_row = ByRow ? blockIdx.y : blockIdx.x % n_row_groups * Rows, index = args.panels.find(panel);
    int expert = ByRow && args.row_experts ? args.row_experts[first_row] : 0;
    if (expert == NO_EXPERT)
        return;
    const product &to = args.op.products[index];
    matrix weight = args.stacks.weight(args.op, index, expert);
    visit_quantized(to.weight.type, [&](auto format) {
        run_block<decltype(format)>(reinterpret_cast<WarpMemory<Rows> *>(shared), args, to, weight, panel,
                                    first_row);
    });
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
            args.factors[row] = row_norm_factor(memory, in);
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
    int groups_a_row = map.experts ? map.n_used : 1, n_rows = op.input.max_rows / groups_a_row;
    int n_row_groups = n_rows <= NARROW_ROWS ? 1 : map.experts ? n_rows : ceil_div(n_rows, MAX_ROWS);
    int blocks = OutputGroups(op, PANEL_ROWS).count * groups_a_row * n_row_groups;
    int fewest = n_rows <= NARROW_ROWS && !map.experts && codebook_bytes(op) ? MIN_CODEBOOK_WARPS : MIN_WARPS;
    int wanted = max(SM_WARPS / ceil_div(blocks, device->n_cores), fewest);
    int n_units = ceil_div(op.input.width, UNIT_COLUMNS);
    return ceil_div(n_units, ceil_div(n_units, wanted));
}

template <int Rows, bool ByRow = false>
void run(queue *queue, const matmul_op &op, ExpertMap map)
{
    static_assert(SM_WARPS * sizeof(WarpMemory<Rows>) + SM_WARPS / MIN_WARPS * MAX_CODEBOOK_BYTES <=
                  VOLTA_SHARED_BYTES);
    const input &in = op.input;
    Gemv args = {op, OutputGroups(op, PANEL_ROWS), ceil_div(in.max_rows, Rows), map.experts, Stacks(op, map)};
    dim3 blocks =
        ByRow ? dim3(args.panels.count, args.n_row_groups) : dim3(args.panels.count * args.n_row_groups);
    size_t upcoming_bytes = op.upcoming.data ? min(cuda_matrix_bytes(&op.upcoming), WARMED_BYTES) : 0;
    int warming_blocks = min(int(blocks.x), queue->device->n_cores),
        warps = count_warps(queue->device, op, map);
    args.first_warming_block = int(blocks.x) - warming_blocks;
    args.warming_bytes = int(upcoming_bytes / warming_blocks / LINE_BYTES * LINE_BYTES);
    if (Rows > 1 && in.max_rows <= NARROW_ROWS)
        args.factors = round_for(queue, op, warps);
    launch(queue, matvec_dp4a<Rows, ByRow>,
           {blocks, warps * WARP, warps * sizeof(WarpMemory<Rows>) + codebook_bytes(op)}, args);
}

// Small matrices are read again for each row of a narrow step, which takes less than a launch to round them.
bool are_small(const device *device, const matmul_op &op)
{
    int64_t units = int64_t(OutputGroups(op, PANEL_ROWS).count) * ceil_div(op.input.width, UNIT_COLUMNS);
    return op.input.max_rows <= NARROW_ROWS && !op.reads_once &&
           units * op.input.max_rows <= BY_ROW_UNITS_PER_SM * device->n_cores;
}

} // namespace

void run_matvec_dp4a(queue *queue, const matmul_op &op, ExpertMap map)
{
    if (op.n_products == 0)
        return;
    int rows = op.input.max_rows;
    if (map.experts || (rows > 1 && are_small(queue->device, op)))
        run<1, true>(queue, op, map);
    else
        (rows == 1 ? run<1> : rows <= 2 ? run<2> : rows <= 4 ? run<4> : run<MAX_ROWS>)(queue, op, map);
    queue->tallies[TALLY_matvec_dp4a]++;
}

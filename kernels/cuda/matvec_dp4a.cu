// The DP4A GEMV, for up to 8 rows at a time. One launch serves all the matrices that share an input.
//
// A block owns one panel, and its warps take turns at the 256-column units. A warp asks for a whole unit of
// weights at once, and prepares its activations while they arrive. With one row it forms and rounds
// them itself, which saves a launch; the norm's factor is applied at the end.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr int MAX_ROWS = 8, MIN_WARPS = 4;
constexpr int MIN_CODEBOOK_WARPS = 2;    // with one row: fewer warps then wait while a block copies the table
constexpr size_t WARMED_BYTES = 3 << 20; // half of a Volta's L2
constexpr int LINE_BYTES = 128;

template <int Rows>
constexpr int SM_WARPS = Rows == MAX_ROWS ? 12 : 16; // that an SM has registers for

struct Gemv {
    matmul_op op;
    OutputGroups panels;
    int n_row_groups;
    const int32_t *row_experts; // where it is routed: rows go one by one, each to its own expert
    Stacks stacks;
    int first_warming_block, warming_bytes; // of each block from that one on
};

template <int Rows>
union WarpMemory {
    ActivationUnit<Rows> activations;
    struct {
        float results[Rows][PANEL_ROWS];
        float sum_of_squares;
    };
};

// Fetches a unit of a warp's activations from the tiles in scratch memory.
template <int Rows>
struct Fetch {
    static constexpr int VECTORS = sizeof(ActivationUnit<Rows>) / sizeof(uint4),
                         TURNS = ceil_div(VECTORS, WARP);
    uint4 vectors[TURNS];

    INLINE Fetch(const matmul_op &op, int first_row, int unit)
    {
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

    INLINE Fetch(const matmul_op &op, int row, int unit) : columns(op.input, row, unit) {}

    template <class Format>
    INLINE void store(ActivationUnit<1> &to, float &squares, const input &in) const
    {
        squares += columns.sum_of_squares();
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

template <class Format, bool Routed, int Rows>
INLINE void multiply_panel(WarpMemory<Rows> &memory, const matmul_op &op, const matrix &weight, int panel,
                           int first_row, const uint32_t *codebook)
{
    constexpr int SLICE_WORDS = Format::Slice::panel_bytes / PANEL_ROWS / sizeof(uint32_t);
    constexpr int SPARE_REGISTERS = Rows == 1 ? (Routed ? 48 : 64) : Format::codebook_words ? 12 : 24;
    constexpr int FITTING = SPARE_REGISTERS / SLICE_WORDS,
                  AHEAD = FITTING < UNIT_SLICES ? FITTING : UNIT_SLICES;
    const int lane = lane_id(), n_slices = weight.n_in / SLICE_COLUMNS;
    DotProducts<Format, 1, Rows> products;
    float squares = 0;

    ROLLED
    for (int unit = uniform_warp_id(); unit * UNIT_SLICES < n_slices; unit += blockDim.x / WARP) {
        auto has_slice = [&](int s) { return Format::wide || unit * UNIT_SLICES + s < n_slices; };
        Fetch<Rows> fetch(op, first_row, unit);
        const uint8_t *records = Panel<Format>::unit(weight, panel, unit);
        typename Format::Head head[1];
        typename Format::Slice slices[UNIT_SLICES];
        head[0].template move<ReadOnce>(records, lane);
        auto load_slice = [&](int s) {
            if (s < UNIT_SLICES && has_slice(s))
                slices[s].template move<ReadOnce>(records + Panel<Format>::slice_offset(s), lane);
        };
        UNROLL
        for (int s = 0; s < AHEAD; s++)
            load_slice(s);
        if (Rows == 1)
            prefetch_unit<Format>(weight, panel, unit + blockDim.x / WARP);

        fetch.template store<Format>(memory.activations, squares, op.input);
        __syncwarp(); // the activations are written
        UNROLL
        for (int s = 0; s < UNIT_SLICES; s++) {
            load_slice(s + AHEAD);
            UnpackedSlice<Format> weights[1];
            weights[0].unpack(head[0], slices[s], s, codebook);
            if (has_slice(s))
                products.add_slice(weights, memory.activations.slices[s], memory.activations.scales, s);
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
    for (int warp = 0; warp < SM_WARPS<Rows>; warp++) {
        float value = term(memory[min(warp, n_warps - 1)]);
        sum += warp < n_warps ? value : 0;
    }
    return sum;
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

template <class Format, bool Routed, int Rows>
INLINE void run_block(WarpMemory<Rows> *memory, const Gemv &args, const product &to, const matrix &weight,
                      int panel, int first_row)
{
    const matmul_op &op = args.op;
    int n_rows = *op.input.n_rows - first_row, output = panel * PANEL_ROWS + lane_id();
    if (Rows == MAX_ROWS && n_rows <= 0) // fewer rows do not wait for the count until the end
        return;
    bool has_output = output < to.weight.n_out;
    auto out = [&](int row) -> float & { return to.out[size_t(first_row + row) * to.weight.n_out + output]; };
    float earlier = Rows == 1 && has_output && to.accumulate && warp_id() == 0 ? out(0) : 0; // nor for this

    if (Rows == 1)
        prefetch_unit<Format>(weight, panel, warp_id());
    multiply_panel<Format, Routed>(memory[warp_id()], op, weight, panel, first_row,
                                   stage_codebook<Format>(memory + blockDim.x / WARP));
    if (!Routed)
        warm_upcoming(args);
    __syncthreads(); // every warp's results are written
    for (int row = warp_id(); has_output && row < min(Rows, n_rows); row += blockDim.x / WARP) {
        float bias = to.bias ? to.bias[output] : 0;
        earlier = Rows > 1 && to.accumulate ? out(row) : earlier;
        float sum = sum_warps(memory, [&](auto &warp) { return warp.results[row][lane_id()]; });
        if (Rows == 1 && normalises_rows(op.input))
            sum *= norm_factor(op.input, sum_warps(memory, [](auto &warp) { return warp.sum_of_squares; }));
        out(row) = sum + bias + earlier;
    }
}

template <int Rows, bool Routed>
__global__ void __launch_bounds__(SM_WARPS<Rows> *WARP, 1) matvec_dp4a(const __grid_constant__ Gemv args)
{
    extern __shared__ uint4 shared[];
    int n_row_groups = Rows == MAX_ROWS ? args.n_row_groups : 1, panel = blockIdx.x / n_row_groups;
    int first_row = Routed ? blockIdx.y : blockIdx.x % n_row_groups * Rows, index = args.panels.find(panel);
    int expert = Routed ? args.row_experts[first_row] : 0;
    if (expert == NO_EXPERT)
        return;
    const product &to = args.op.products[index];
    matrix weight = args.stacks.weight(args.op, index, expert);
    visit_quantized(to.weight.type, [&](auto format) {
        run_block<decltype(format), Routed>(reinterpret_cast<WarpMemory<Rows> *>(shared), args, to, weight,
                                            panel, first_row);
    });
}

template <int Rows, bool Routed = false>
void run(queue *queue, const matmul_op &op, ExpertMap map)
{
    static_assert(SM_WARPS<Rows> * (sizeof(WarpMemory<Rows>) + MAX_CODEBOOK_BYTES / MIN_CODEBOOK_WARPS) <=
                  VOLTA_SHARED_BYTES);
    Gemv args = {op, OutputGroups(op, PANEL_ROWS), ceil_div(op.input.max_rows, Rows), map.experts,
                 Stacks(op, map)};
    int blocks = args.panels.count * args.n_row_groups, n_units = ceil_div(op.input.width, UNIT_COLUMNS);
    // Few panels need many warps each to keep memory busy; with many, small blocks hide each other's waits.
    int fewest = Rows == 1 && !Routed && codebook_bytes(op) ? MIN_CODEBOOK_WARPS : MIN_WARPS;
    int wanted = max(SM_WARPS<Rows> / ceil_div(blocks, queue->device->n_cores), fewest);
    int warps = ceil_div(n_units, ceil_div(n_units, wanted));
    size_t upcoming_bytes = op.upcoming.data ? min(cuda_matrix_bytes(&op.upcoming), WARMED_BYTES) : 0;
    int warming_blocks = min(blocks, queue->device->n_cores);
    args.first_warming_block = blocks - warming_blocks;
    args.warming_bytes = int(upcoming_bytes / warming_blocks / LINE_BYTES * LINE_BYTES);
    dim3 grid = Routed ? dim3(args.panels.count, args.n_row_groups) : dim3(blocks);
    launch(queue, matvec_dp4a<Rows, Routed>,
           {grid, warps * WARP, warps * sizeof(WarpMemory<Rows>) + codebook_bytes(op)}, args);
}

} // namespace

void run_matvec_dp4a(queue *queue, const matmul_op &op, ExpertMap map)
{
    if (op.n_products == 0)
        return;
    int rows = op.input.max_rows;
    (map.experts ? run<1, true> : rows == 1 ? run<1> : rows <= 4 ? run<4> : run<MAX_ROWS>)(queue, op, map);
    queue->tallies[TALLY_matvec_dp4a]++;
}

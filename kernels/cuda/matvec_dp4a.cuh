// A GEMV warp's work: one panel of weights against up to 8 rows, over its share of the 256-column units.
#pragma once

#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/matmul.cuh"

constexpr int SM_WARPS = 16; // that an SM has registers for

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
template <int Rows, bool IsRounded>
struct Fetch {
    static constexpr int VECTORS = sizeof(ActivationUnit<Rows>) / sizeof(uint4),
                         TURNS = ceil_div(VECTORS, WARP);
    uint4 vectors[TURNS];

    INLINE Fetch(const input &in, const void *tiles, int first_row, int unit, bool is_wide)
    {
        first_row += in.max_rows <= NARROW_ROWS && is_wide ? NARROW_ROWS : 0;
        size_t tile = size_t(first_row / TILE_ROWS) * ceil_div(in.width, UNIT_COLUMNS) + unit;
        const uint4 *from =
            static_cast<const ActivationTile *>(tiles)[tile].slices[0][first_row % TILE_ROWS].codes;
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

// A single row can come straight from FP32.
template <>
struct Fetch<1, false> {
    InputColumns columns;

    INLINE Fetch(const input &in, const void *, int row, int unit, bool) : columns(in, row, unit) {}

    template <class Format>
    INLINE void store(ActivationUnit<1> &to, float &squares, const input &in) const
    {
        squares += sum_of_squares(columns.x);
        quantize_unit<Format::wide, Format::has_mins>(to, 0, columns.form(in), 1);
    }
};

// The units of a codebook, or of one or two bits, are too small for one a warp to keep memory busy. So the
// next is called for as well.
template <class Format>
INLINE void prefetch_unit(const matrix &weight, int panel, int unit)
{
    if constexpr (Format::codebook_words > 0) {
        constexpr int BYTES = Panel<Format>::BLOCK_BYTES;
        static_assert(BYTES <= (WARP - 1) * LINE_BYTES);
        if (int at = lane_id() * LINE_BYTES; unit * UNIT_COLUMNS < weight.n_in && at < BYTES + LINE_BYTES)
            prefetch_line(Panel<Format>::unit(weight, panel, unit) + min(at, BYTES - 1));
    } else if constexpr (Format::code_bits == 1 || Format::code_bits == 2) {
        constexpr int BYTES = Panel<Format>::BLOCK_BYTES;
        if (int at = lane_id() * LINE_BYTES;
            (unit + 1) * UNIT_COLUMNS <= weight.n_in && at < Panel<Format>::UNIT_BYTES)
            prefetch_line(Panel<Format>::unit(weight, panel, unit) + at / BYTES * TILE_PANELS * BYTES +
                          at % BYTES);
    }
}

// The slices of weights that registers hold while they are on their way. A plain kernel, which has neither
// experts nor groups of rows, can spare more.
template <class Format, bool IsPlain, int Rows>
__device__ constexpr int slices_ahead()
{
    constexpr int SLICE_WORDS = Format::Slice::panel_bytes / PANEL_ROWS / sizeof(uint32_t);
    constexpr bool LOOKS_UP_NIBBLES = !Format::code_bits && !Format::codebook_words;
    constexpr int OF_ONE_ROW = IsPlain ? 56 : LOOKS_UP_NIBBLES ? 24 : Format::wide ? 48 : 45;
    constexpr int FITTING = (Rows == 1 ? OF_ONE_ROW : Format::codebook_words ? 12 : 24) / SLICE_WORDS;
    if (Rows == NARROW_ROWS)
        return FITTING >= 4 && Format::wide && Format::code_bits ? 4 : 2;
    return FITTING < UNIT_SLICES ? FITTING : UNIT_SLICES;
}

// Takes every n_warps-th unit from `unit` on. Rounded rows come from `tiles`.
template <class Format, bool IsPlain = false, bool IsRounded = false, int Rows>
INLINE void multiply_panel(WarpMemory<Rows> &memory, const input &in, const void *tiles, int first_row,
                           const matrix &weight, int panel, int unit, int n_warps, const uint32_t *codebook)
{
    // With the most rows, a whole unit's code would fit neither the registers nor Volta's first instruction
    // cache.
    constexpr int AHEAD = slices_ahead<Format, IsPlain, Rows>(),
                  UNROLLED = Rows == NARROW_ROWS ? AHEAD : UNIT_SLICES;
    const int lane = lane_id(), n_slices = weight.n_in / SLICE_COLUMNS;
    DotProducts<Format, 1, Rows> products;
    float squares = 0;

    ROLLED
    for (; unit * UNIT_SLICES < n_slices; unit += n_warps) {
        auto has_slice = [&](int s) { return Format::wide || unit * UNIT_SLICES + s < n_slices; };
        Fetch<Rows, IsRounded> fetch(in, tiles, first_row, unit, Format::wide);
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
            prefetch_unit<Format>(weight, panel, unit + n_warps);

        fetch.template store<Format>(memory.activations, squares, in);
        if (!IsRounded && normalises_rows(in) && (unit + n_warps) * UNIT_SLICES >= n_slices)
            squares = reduce_lanes<Sum>(squares); // while the last weights are on their way
        __syncwarp();                             // the activations are written
        ROLLED
        for (int first = 0; first < UNIT_SLICES; first += UNROLLED) {
            UNROLL
            for (int i = 0; i < UNROLLED; i++) {
                int s = first + i;
                UnpackedSlice<Format> weights[1];
                weights[0].unpack(head[0], slices[i % AHEAD], s, codebook);

                load_slice(slices[i % AHEAD], s + AHEAD);
                // A head gives a missing slice a scale of 0, which spares a single row the branch.
                if ((Rows == 1 && Panel<Format>::HEAD_IS_BLOCK) || has_slice(s))
                    products.add_slice(weights, memory.activations.slices[s], memory.activations.scales, s);
            }
        }
        products.end_unit(head, memory.activations.scales);
        __syncwarp(); // and have been read
    }

    UNROLL
    for (int row = 0; row < Rows; row++)
        memory.results[row][lane] = products.result(0, row);
    if (!IsRounded && normalises_rows(in) && lane == 0)
        memory.sum_of_squares = squares;
}

// In order. The reads of a few warps overlap, and a block's end waits for no more code than that.
template <int Rows, class Term>
INLINE float sum_warps(const WarpMemory<Rows> *memory, int n_warps, Term term)
{
    constexpr int AT_ONCE = 4;
    float sum = 0;
    ROLLED
    do {
        UNROLL
        for (int warp = 0; warp < AT_ONCE; warp++)
            sum += warp == 0 || warp < n_warps ? term(memory[warp]) : 0;
        memory += AT_ONCE, n_warps -= AT_ONCE;
    } while (n_warps > 0);
    return sum;
}

INLINE float row_norm_factor(const WarpMemory<1> *memory, int n_warps, const input &in)
{
    return norm_factor(in, sum_warps(memory, n_warps, [](auto &warp) { return warp.sum_of_squares; }));
}

// Memory would idle from the end of one launch until the next is under way. So the last blocks start on its
// weights.
class Warming
{
    const char *weights;
    int first_block, block_bytes;

  public:
    Warming(const device *device, const matrix &upcoming, int n_blocks)
        : weights(static_cast<const char *>(upcoming.data))
    {
        constexpr size_t MAX_BYTES = 3 << 20; // half of a Volta's L2
        int n_warming = min(n_blocks, device->n_cores);
        first_block = n_blocks - n_warming;
        block_bytes =
            weights ? int(min(cuda_matrix_bytes(&upcoming), MAX_BYTES) / n_warming / LINE_BYTES * LINE_BYTES)
                    : 0;
    }

    INLINE void prefetch(int block) const
    {
        int share = block - first_block;
        for (int at = threadIdx.x * LINE_BYTES; share >= 0 && at < block_bytes; at += blockDim.x * LINE_BYTES)
            prefetch_line(weights + share * block_bytes + at);
    }
};

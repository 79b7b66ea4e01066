// The one layout of quantized weights on the card, which GEMM, GEMV and embedding lookup all read.
//
// A panel is 32 rows of a matrix, one a lane. Along the rows it is cut into slices of 32 columns, and the
// eight slices of a 256-column block follow that block's head. Heads and slices are records: each lane's
// bytes are interleaved with the other lanes', 16 at a time, so every load of a warp is contiguous. A lane
// thus holds whole runs of its own row, decodes each scale once, and never needs a shuffle.
// The four panels of a GEMM tile take turns block by block, so one address reaches them all. The layout is
// lossless, and takes the file's bytes once the rows are rounded up to whole tiles and any head is whole.
#pragma once

#include "kernels/cuda/lanes.cuh"

constexpr int PANEL_ROWS = MATRIX_ROW_GROUP, SLICE_COLUMNS = 32;
constexpr int UNIT_SLICES = 8, UNIT_COLUMNS = UNIT_SLICES * SLICE_COLUMNS;
constexpr int TILE_PANELS = 4, TILE_OUTPUTS = TILE_PANELS * PANEL_ROWS;
static_assert(PANEL_ROWS == WARP);

constexpr int LINE_BYTES = 128;

INLINE void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Unlike __ldg, a plain load stays before a barrier, so the compiler cannot put off a prefetch.
struct Read {
    template <class T>
    INLINE void operator()(T &value, const T *from) const
    {
        value = *from;
    }
};

struct ReadOnce {
    template <class T>
    INLINE void operator()(T &value, const T *from) const
    {
        value = __ldcs(from);
    }
};

struct Write {
    template <class T>
    INLINE void operator()(T &value, const T *to) const
    {
        *const_cast<T *>(to) = value;
    }
};

// One lane's share of a head or a slice. One or two odd bytes are the low part of the last word.
template <int Bytes>
struct Record {
    static_assert(Bytes % 4 != 3);
    static constexpr int panel_bytes = Bytes * PANEL_ROWS;
    uint32_t word[Bytes ? ceil_div(Bytes, 4) : 1] = {};

    template <class Access, int Done = 0>
    INLINE void move(const uint8_t *record, int lane)
    {
        constexpr int left = Bytes - Done, width = left >= 16 ? 16 : left >= 8 ? 8 : left >= 4 ? 4 : left;
        const uint8_t *at = record + Done * PANEL_ROWS + lane * width;
        uint32_t *w = word + Done / 4;
        if constexpr (width == 16) {
            uint4 part = {w[0], w[1], w[2], w[3]};
            Access()(part, reinterpret_cast<const uint4 *>(at));
            w[0] = part.x, w[1] = part.y, w[2] = part.z, w[3] = part.w;
        } else if constexpr (width == 8) {
            uint2 part = {w[0], w[1]};
            Access()(part, reinterpret_cast<const uint2 *>(at));
            w[0] = part.x, w[1] = part.y;
        } else if constexpr (width == 4) {
            Access()(w[0], reinterpret_cast<const uint32_t *>(at));
        } else if constexpr (width == 2) {
            uint16_t part = w[0];
            Access()(part, reinterpret_cast<const uint16_t *>(at));
            w[0] = part;
        } else if constexpr (width == 1) {
            uint8_t part = w[0];
            Access()(part, at);
            w[0] = part;
        }
        if constexpr (left > width)
            move<Access, Done + width>(record, lane);
    }
};

// A slice's 32 codes of Bits bits, in Bits words. Unpacked, they are eight words of four bytes, with each
// code in the top of its byte: that keeps a sign for free, and the first Bits words need only a mask.
// The other words are strung through the spare low bits of those.
template <int Bits>
struct Codes {
    static constexpr int SPARE = 8 - Bits;
    static constexpr float WORTH = 1.0F / (1 << SPARE); // of one step of an unpacked byte

    static INLINE uint32_t byte_mask(int low, int count)
    {
        return (((1U << count) - 1) << low) * 0x01010101U;
    }

    // Calls link(unpacked word, its mask, packed word, the left rotation from packed to unpacked).
    template <class Link>
    static INLINE void for_each_link(Link link)
    {
        UNROLL
        for (int packed = 0; packed < Bits; packed++) {
            link(packed, byte_mask(SPARE, Bits), packed, 0);
            UNROLL
            for (int extra = 0; extra < SPARE; extra++) {
                int first = max(packed * SPARE, extra * Bits),
                    end = min((packed + 1) * SPARE, (extra + 1) * Bits);
                int from = first - packed * SPARE, to = SPARE + first - extra * Bits;
                if (first < end)
                    link(Bits + extra, byte_mask(to, end - first), packed, to - from);
            }
        }
    }

    // Rotations, since the compiler turns left shifts into multiplies, which take DP4A's pipe.
    static INLINE void unpack(uint32_t (&bytes)[8], const uint32_t *words)
    {
        UNROLL
        for (int i = 0; i < 8; i++)
            bytes[i] = 0;
        for_each_link([&](int i, uint32_t mask, int packed, int turn) {
            bytes[i] |= __funnelshift_l(words[packed], words[packed], turn) & mask;
        });
    }

    // Into zeroed words. code(i) is column i's integer.
    template <class Code>
    static INLINE void pack(uint32_t *words, Code code)
    {
        uint32_t bytes[8] = {};
        UNROLL
        for (int i = 0; i < SLICE_COLUMNS; i++)
            bytes[i / 4] |= (uint32_t(code(i)) << SPARE & 0xff) << i % 4 * 8;
        for_each_link([&](int i, uint32_t mask, int packed, int turn) {
            words[packed] |= __funnelshift_r(bytes[i] & mask, bytes[i] & mask, turn);
        });
    }
};

// Where a format's records lie. Unless it is wide, a row can end in part of a unit, so each slice is a block
// here. So is any head, which is then as large as a slice.
template <class Format>
struct Panel {
    static constexpr unsigned BLOCK_SLICES = Format::wide ? UNIT_SLICES : 1;
    static constexpr int HEAD_BYTES = Format::Head::panel_bytes, SLICE_BYTES = Format::Slice::panel_bytes;
    static constexpr bool HEAD_IS_BLOCK = HEAD_BYTES > 0 && !Format::wide;
    static_assert(!HEAD_IS_BLOCK || HEAD_BYTES == SLICE_BYTES);
    static constexpr int UNIT_BYTES = HEAD_BYTES + UNIT_SLICES * SLICE_BYTES,
                         UNIT_STRIDE = TILE_PANELS * UNIT_BYTES;
    static constexpr int BLOCK_BYTES = Format::wide ? UNIT_BYTES : SLICE_BYTES; // on to the tile's next panel

    static __host__ INLINE unsigned count_blocks(int n_in)
    {
        return n_in / SLICE_COLUMNS / BLOCK_SLICES + (HEAD_IS_BLOCK ? ceil_div(n_in, UNIT_COLUMNS) : 0);
    }
    static INLINE const uint8_t *unit(const matrix &weight, unsigned panel, int index)
    {
        size_t first_block = size_t(panel - panel % TILE_PANELS) * count_blocks(weight.n_in);
        return static_cast<const uint8_t *>(weight.data) + (first_block + panel % TILE_PANELS) * BLOCK_BYTES +
               index * UNIT_STRIDE;
    }
    // From a unit's start to one of its slices, or to a later one.
    static INLINE unsigned slice_offset(unsigned slice)
    {
        if (HEAD_IS_BLOCK)
            return (slice + slice / UNIT_SLICES + 1) * TILE_PANELS * BLOCK_BYTES;
        return slice / BLOCK_SLICES * TILE_PANELS * BLOCK_BYTES + HEAD_BYTES +
               slice % BLOCK_SLICES * SLICE_BYTES;
    }
};

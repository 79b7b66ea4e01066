// The formats whose codes stand for entries of a table.
#pragma once

#include "kernels/cuda/format.cuh"

#define CODEBOOK alignas(16) static __device__ const uint32_t
#include "gguf/codebooks.h"

// ---- A nibble picks one of 16 levels, which are constants in the code ----

template <int HeadBytes, int MoreBytes>
struct NibbleFormat : BaseFormat<HeadBytes, 16 + MoreBytes> {
    using Slice = Record<16 + MoreBytes>;

    static INLINE void pack_nibbles(Slice &slice, const uint8_t *nibbles, int run = 16)
    {
        UNROLL
        for (int w = 0; w < 4; w++)
            slice.word[w] = join_fields<8, 4>([&](int i) { return file_field(nibbles, 4, run, 8 * w + i); });
    }
    // For IQ4.
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *)
    {
        constexpr uint4 LEVELS = sixteen_bytes({IQ4_LEVELS});
        UNROLL
        for (int i = 0; i < 8; i++) {
            uint32_t nibbles = slice.word[i / 2], low = mask_onto(nibbles, 0x77777777, 0) >> i % 2 * 16;
            bytes[i] = pick_bytes(pick_bytes(LEVELS.x, LEVELS.y, low), pick_bytes(LEVELS.z, LEVELS.w, low),
                                  mask_onto(nibbles >> 1, 0x44444444, 0x32103210) >> i % 2 * 16);
        }
    }
};

struct IQ4_NL : NibbleFormat<0, 2> {
    static INLINE void pack(Head &, Slice &slice, const uint8_t *block, int)
    {
        pack_nibbles(slice, block + 2);
        slice.word[4] = file_u16(block);
    }
    static INLINE float scale(const Head &, const Slice &slice) { return half_in(slice.word[4], 0); }
};

struct IQ4_XS : NibbleFormat<8, 0> {
    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        pack_nibbles(slice, block + 8 + 16 * s);
        head = {{file_u32(block), file_u32(block + 4)}};
    }
    static INLINE float scale(const Head &head, const Slice &) { return half_in(head.word[0], 0); }
    static INLINE int sub_scale(const Head &head, const Slice &, int s, int)
    {
        return int(bits_of(head.word[1], 4 * s, 4) | (head.word[0] >> (12 + 2 * s) & 0x30)) - 32;
    }
};

// A nibble is a sign and a magnitude. No byte of either table has its top bit set, so a pick gives 0 for the
// other table's nibbles. The negative levels are halved to that end.
template <int HeadBytes, int MoreBytes>
struct Fp4Format : NibbleFormat<HeadBytes, MoreBytes> {
    static constexpr float WORTH = 0.25F;

    static INLINE void unpack(uint32_t (&bytes)[8], const Record<16 + MoreBytes> &slice, const uint32_t *)
    {
        constexpr uint4 LEVELS = sixteen_bytes({DOUBLED_FP4_LEVELS});
        constexpr uint32_t LOW_BITS = 0x7f7f7f7f;
        UNROLL
        for (int i = 0; i < 8; i++) {
            uint32_t nibbles = slice.word[i / 2] >> i % 2 * 16;
            bytes[i] = pick_bytes(2 * LEVELS.x, 2 * LEVELS.y, nibbles) +
                       2 * pick_bytes(LEVELS.z & LOW_BITS, LEVELS.w & LOW_BITS, nibbles ^ 0x8888);
        }
    }
};

struct MXFP4 : Fp4Format<0, 1> {
    static INLINE void pack(Head &, Slice &slice, const uint8_t *block, int)
    {
        pack_nibbles(slice, block + 1);
        slice.word[4] = block[0];
    }
    static INLINE float scale(const Head &, const Slice &slice)
    {
        return __uint_as_float(max(slice.word[4] << 23, 1U << 22)); // the least is subnormal
    }
};

// The head has a byte of scale for each 16 columns. At the bottom of a half's exponent, that is 256 times too
// small.
struct NVFP4 : GatheredFormat<Fp4Format<16, 0>, 2> {
    static constexpr int sub_scale_columns = 16;
    static constexpr float WORTH = 256 * Fp4Format::WORTH;

    static INLINE void pack(Head &, Slice &slice, const uint8_t *block, int s)
    {
        pack_nibbles(slice, block + 4 + 16 * s, 8);
    }
    static INLINE void gather(Head &head, const uint8_t *block, int s)
    {
        head.word[s / 2] = join_fields<4, 8>([&](int u) { return block[u] == 127 ? 0 : block[u] & 127; });
    }
    static INLINE float sub_scale(const Head &head, const Slice &, unsigned s, int part)
    {
        // The low byte of each half copies a sign, which is 0.
        const uint32_t *w = head.word;
        return half_in(pick_bytes(s < 4 ? w[0] : w[2], s < 4 ? w[1] : w[3], s % 4 * 0x2020 + 0x1808) >> 1,
                       part);
    }
};

// ---- Each group g of eight columns has an index into a codebook, or two in IQ3 ----
//
// A slice starts with the low byte of each index. The sign of column j of group g is bit 4j + g of one word,
// so a rotation lines a group's signs up with the nibbles that pick its bytes.

#define USE_CODEBOOK(table)                                                                                  \
    static constexpr int codebook_words = sizeof(table) / sizeof(uint32_t);                                  \
    static INLINE const uint32_t *codebook()                                                                 \
    {                                                                                                        \
        return table;                                                                                        \
    }

// The head ends in the scale.
template <int HeadBytes, int SliceBytes>
struct CodebookFormat : BaseFormat<HeadBytes, SliceBytes> {
    static INLINE float scale(const Record<HeadBytes> &head, const Record<SliceBytes> &)
    {
        return half_in(head.word[HeadBytes / 4], 0);
    }
};

INLINE int odd(uint32_t factor)
{
    return int(2 * factor + 1);
}

// signs_of(g) has a group's Count signs in its low bits.
template <int Count, class Signs>
INLINE uint32_t pack_signs(Signs signs_of)
{
    return join_fields<4 * Count, 1>([&](int i) { return signs_of(i % 4) >> i / 4; });
}

INLINE uint32_t rotate_left(uint32_t word, int turn)
{
    return __funnelshift_l(word, word, turn);
}

// The eighth sign of a group is the parity of the other seven, so its place is free to hold something else.
INLINE uint32_t restore_signs(uint32_t word)
{
    uint32_t parities = word ^ rotate_left(word, 16);
    parities ^= rotate_left(parities, 8);
    return word ^ ((parities ^ rotate_left(parities, 4)) & 0xf0000000);
}

// Adds 4 to the picks of a group's negative columns.
INLINE uint32_t with_signs(uint32_t picks, uint32_t signs, int g)
{
    return mask_onto(rotate_left(signs, 2 - g), 0x44444444, picks);
}

// Index i, whose higher bits are `count` from `first` in `highs`.
template <class Slice>
INLINE uint32_t index_of(const Slice &slice, int i, uint32_t highs = 0, int first = 0, int count = 0)
{
    return pick_bytes(slice.word[i / 4], 0, 0x4440 + i % 4) | bits_of(highs, first, count) << 8;
}

template <class Entry>
INLINE void unpack_iq2(uint32_t (&bytes)[8], uint32_t signs, Entry entry)
{
    UNROLL
    for (int i = 0; i < 8; i++)
        bytes[i] = pick_bytes(four_bytes(8, 25, 43, 0), four_bytes(-8, -25, -43, 0),
                              with_signs(entry(i / 2), signs, i / 2) >> i % 2 * 16);
}

struct IQ2_XXS : CodebookFormat<2, 8> {
    USE_CODEBOOK(IQ2_XXS_CODEBOOK)
    static constexpr float WORTH = 0.125F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        uint32_t rest = file_u32(block + 6 + 8 * s);
        head = {{file_u16(block)}};
        slice = {{file_u32(block + 2 + 8 * s),
                  pack_signs<7>([&](int g) { return rest >> 7 * g; }) | (rest & 0xf0000000)}};
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq2(bytes, restore_signs(slice.word[1]), [&](int g) { return table[index_of(slice, g)]; });
    }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int)
    {
        return odd(slice.word[1] >> 28);
    }
};

// The ninth bit of each index takes the place of an eighth sign. A byte of sub-scales follows.
struct IQ2_XS : CodebookFormat<2, 9> {
    USE_CODEBOOK(IQ2_XS_CODEBOOK)
    static constexpr int sub_scale_columns = 16;
    static constexpr float WORTH = 0.125F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        auto group = [&](int g) { return file_u16(block + 2 + 8 * s + 2 * g); };
        head = {{file_u16(block)}};
        slice = {{join_fields<4, 8>(group),
                  pack_signs<8>([&](int g) { return group(g) >> 9 | (group(g) >> 1 & 128); }),
                  block[66 + s]}};
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq2(bytes, restore_signs(slice.word[1]),
                   [&](int g) { return table[index_of(slice, g, slice.word[1], 28 + g, 1)]; });
    }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int part)
    {
        return odd(bits_of(slice.word[2], 4 * part, 4));
    }
};

// After the signs come a byte of the indices' high bits, and one of sub-scales.
struct IQ2_S : CodebookFormat<2, 10> {
    USE_CODEBOOK(IQ2_S_CODEBOOK)
    static constexpr int sub_scale_columns = 16;
    static constexpr float WORTH = 0.125F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        head = {{file_u16(block)}};
        slice = {{file_u32(block + 2 + 4 * s), pack_signs<8>([&](int g) { return block[34 + 4 * s + g]; }),
                  uint32_t(block[66 + s] | block[74 + s] << 8)}};
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq2(bytes, slice.word[1],
                   [&](int g) { return table[index_of(slice, g, slice.word[2], 2 * g, 2)]; });
    }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int part)
    {
        return odd(bits_of(slice.word[2], 8 + 4 * part, 4));
    }
};

// No magnitude is 0, so every byte borrows, and one subtraction negates all four.
template <class Entry>
INLINE void unpack_iq3(uint32_t (&bytes)[8], uint32_t signs, Entry entry)
{
    UNROLL
    for (int i = 0; i < 8; i++)
        bytes[i] =
            pick_bytes(entry(i), 0x01010100 - entry(i), with_signs(0x32103210, signs, i / 2) >> i % 2 * 16);
}

struct IQ3_XXS : CodebookFormat<2, 12> {
    USE_CODEBOOK(IQ3_XXS_CODEBOOK)
    static constexpr float WORTH = 0.25F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        uint32_t rest = file_u32(block + 66 + 4 * s);
        head = {{file_u16(block)}};
        slice = {{file_u32(block + 2 + 8 * s), file_u32(block + 6 + 8 * s),
                  pack_signs<7>([&](int g) { return rest >> 7 * g; }) | (rest & 0xf0000000)}};
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq3(bytes, restore_signs(slice.word[2]), [&](int i) { return table[index_of(slice, i)]; });
    }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int)
    {
        return odd(slice.word[2] >> 28);
    }
};

// After the signs comes a byte of the indices' ninth bits. The head has the sub-scales.
struct IQ3_S : CodebookFormat<6, 13> {
    USE_CODEBOOK(IQ3_S_CODEBOOK)

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        head = {{file_u32(block + 106), file_u16(block)}};
        slice = {{file_u32(block + 2 + 8 * s), file_u32(block + 6 + 8 * s),
                  pack_signs<8>([&](int g) { return block[74 + 4 * s + g]; }), block[66 + s]}};
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq3(bytes, slice.word[2],
                   [&](int i) { return table[index_of(slice, i, slice.word[3], i, 1)]; });
    }
    static INLINE int sub_scale(const Head &head, const Slice &, int s, int)
    {
        return odd(bits_of(head.word[0], 4 * s, 4));
    }
};

// ---- IQ1: four indices of 11 bits, and then four bits more ----

// A group's index is a byte, and three bits that are Pitch · g into `highs`.
template <int Pitch>
INLINE Record<6> pack_iq1(const uint8_t *lows, uint32_t highs, uint32_t last_bits)
{
    uint64_t bits = uint64_t(last_bits) << 44;
    UNROLL
    for (int g = 0; g < 4; g++)
        bits |= uint64_t(lows[g] | bits_of(highs, Pitch * g, 3) << 8) << 11 * g;
    return {{uint32_t(bits), uint32_t(bits >> 32)}};
}

// A group's levels of -1, 0 and 1 all move by an eighth.
template <class Shift>
INLINE void unpack_iq1(uint32_t (&bytes)[8], const Record<6> &slice, const uint32_t *table, Shift shifts_down)
{
    uint64_t indices = uint64_t(slice.word[1]) << 32 | slice.word[0];
    UNROLL
    for (int g = 0; g < 4; g++) {
        uint32_t levels = shifts_down(g) ? four_bytes(-9, -1, 7, 0) : four_bytes(-7, 1, 9, 0);
        uint32_t picks = table[bits_of(uint32_t(indices >> 11 * g), 0, 11)];
        bytes[2 * g] = pick_bytes(levels, 0, picks);
        bytes[2 * g + 1] = pick_bytes(levels, 0, rotate_left(picks, 16)); // a shift becomes a second load
    }
}

struct IQ1_S : CodebookFormat<2, 6> {
    USE_CODEBOOK(IQ1_S_CODEBOOK)
    static constexpr float WORTH = 0.125F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        head = {{file_u16(block)}};
        uint32_t rest = file_u16(block + 34 + 2 * s);
        slice = pack_iq1<3>(block + 2 + 4 * s, rest, rest >> 12);
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq1(bytes, slice, table, [&](int) { return bits_of(slice.word[1], 15, 1); });
    }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int)
    {
        return odd(bits_of(slice.word[1], 12, 3));
    }
};

// Each word of the head has a sub-scale for each slice, and then a byte of the scale.
struct IQ1_M : BaseFormat<8, 6> {
    USE_CODEBOOK(IQ1_S_CODEBOOK)
    static constexpr int sub_scale_columns = 16;
    static constexpr float WORTH = 0.125F;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        auto factors = [&](int k) { return file_u16(block + 48 + 2 * k); };
        UNROLL
        for (int part = 0; part < 2; part++)
            head.word[part] =
                join_fields<8, 3>([&](int i) { return factors(i / 2) >> (i % 2 * 6 + 3 * part); }) |
                join_fields<2, 4>([&](int i) { return factors(2 * part + i) >> 12; }) << 24;
        uint32_t rest = file_u16(block + 32 + 2 * s);
        slice =
            pack_iq1<4>(block + 4 * s, rest, join_fields<4, 1>([&](int g) { return rest >> (4 * g + 3); }));
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *table)
    {
        unpack_iq1(bytes, slice, table, [&](int g) { return bits_of(slice.word[1], 12 + g, 1); });
    }
    static INLINE float scale(const Head &head, const Slice &)
    {
        return half_in(pick_bytes(head.word[0], head.word[1], 0x73), 0);
    }
    static INLINE int sub_scale(const Head &head, const Slice &, int s, int part)
    {
        return odd(bits_of(head.word[part], 3 * s, 3));
    }
};

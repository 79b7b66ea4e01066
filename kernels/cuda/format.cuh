// What a block type's decoder provides. A format knows bits; the kernels know geometry.
//
//   weight = scale · sub_scale · WORTH · byte − min_scale · min + offset
//
// `wide` formats have a head and one scale for 256 columns, and integer sub-scales that cover
// sub_scale_columns each. The others have one scale a slice.
//   pack(head, slice, block, s)      fills the records of slice s from a block of the file
//   unpack(bytes, slice, codebook)   gives the slice's 32 bytes
//   gather(head, block, s)           for a GatheredFormat: adds the scales of slice s of the unit
#pragma once

#include "kernels/cuda/panels.cuh"

// A format hides those of these that differ for it.
template <int HeadBytes, int SliceBytes>
struct BaseFormat {
    using Head = Record<HeadBytes>;
    using Slice = Record<SliceBytes>;
    static constexpr bool wide = HeadBytes > 0, is_signed = true, has_mins = false;
    static constexpr int sub_scale_columns = SLICE_COLUMNS, offset_columns = 0, codebook_words = 0;
    static constexpr int block_slices = wide ? UNIT_SLICES : 1; // in a block of the file
    static constexpr int code_bits = 0; // if set, code(block, i) goes into the slice's first words, as Codes
    static constexpr float WORTH = 1;

    static INLINE const uint32_t *codebook() { return nullptr; }
    static INLINE int sub_scale(const Head &, const Slice &, int, int) { return 1; }
};

// For blocks of 64 or 128 columns. A unit's head gathers the scales of its blocks, which are not multiples of
// one another. So they are sub-scales that are floats, and activations have a scale a slice.
template <class Base, int BlockSlices>
struct GatheredFormat : Base {
    static constexpr bool wide = false;
    static constexpr int block_slices = BlockSlices;

    static INLINE float scale(const typename Base::Head &, const typename Base::Slice &) { return 1; }
};

// Field i of `bits` bits, where consecutive fields lie in runs of `run` bytes and then move up in each byte.
INLINE int file_field(const uint8_t *bytes, int bits, int run, int i)
{
    int per_byte = 8 / bits;
    return bytes[i / (run * per_byte) * run + i % run] >> bits * (i / run % per_byte) & ((1 << bits) - 1);
}

INLINE uint32_t file_u16(const uint8_t *bytes)
{
    return bytes[0] | bytes[1] << 8;
}

INLINE uint32_t file_u32(const uint8_t *bytes)
{
    return file_u16(bytes) | file_u16(bytes + 2) << 16;
}

// The low Bits bits of field(0), field(1) and so on, from a word's lowest bit up.
template <int Count, int Bits, class Field>
INLINE uint32_t join_fields(Field field)
{
    uint32_t word = 0;
    UNROLL
    for (int i = 0; i < Count; i++)
        word |= (uint32_t(field(i)) & ((1U << Bits) - 1)) << i * Bits;
    return word;
}

INLINE uint32_t bits_of(uint32_t word, int first, int count)
{
    return word >> first & ((1U << count) - 1);
}

// Each of the four low nibbles of `picks` takes one of the eight bytes, or with 8 added, that byte's sign.
INLINE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t picks)
{
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(picks));
    return bytes;
}

// (a & mask) | b. The compiler would take two instructions, and repeat them for each half of the word.
INLINE uint32_t mask_onto(uint32_t a, uint32_t mask, uint32_t b)
{
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
    return result;
}

__host__ __device__ constexpr uint32_t four_bytes(int a, int b, int c, int d)
{
    return uint32_t(uint8_t(a)) | uint8_t(b) << 8 | uint8_t(c) << 16 | uint32_t(uint8_t(d)) << 24;
}

// For a constexpr result. The compiler would otherwise assemble the words at run time, and hold registers.
__host__ __device__ constexpr uint4 sixteen_bytes(const int (&at)[16])
{
    return {four_bytes(at[0], at[1], at[2], at[3]), four_bytes(at[4], at[5], at[6], at[7]),
            four_bytes(at[8], at[9], at[10], at[11]), four_bytes(at[12], at[13], at[14], at[15])};
}

// The formats whose codes are the integers to multiply by.
#pragma once

#include "kernels/cuda/format.cuh"

// A slice has MoreBytes after its codes.
template <int Bits, int HeadBytes, int MoreBytes>
struct IntegerFormat : BaseFormat<HeadBytes, 4 * Bits + MoreBytes> {
    static constexpr int code_bits = Bits;
    static constexpr float WORTH = Codes<Bits>::WORTH;

    static INLINE void unpack(uint32_t (&bytes)[8], const Record<4 * Bits + MoreBytes> &slice,
                              const uint32_t *)
    {
        Codes<Bits>::unpack(bytes, slice.word);
    }
};

// 32 signed codes after an FP16 scale.
template <int Bits>
struct PlainFormat : IntegerFormat<Bits, 0, 2> {
    using Slice = Record<4 * Bits + 2>;

    static INLINE void pack(Record<0> &, Slice &slice, const uint8_t *block, int)
    {
        slice.word[Bits] = file_u16(block);
    }
    static INLINE float scale(const Record<0> &, const Slice &slice) { return half_in(slice.word[Bits], 0); }
};

struct Q4_0 : PlainFormat<4> {
    static INLINE int code(const uint8_t *block, int i) { return file_field(block + 2, 4, 16, i) - 8; }
};

struct Q5_0 : PlainFormat<5> {
    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block + 6, 4, 16, i) + 16 * file_field(block + 2, 1, 1, i) - 16;
    }
};

struct Q8_0 : PlainFormat<8> {
    static INLINE int code(const uint8_t *block, int i) { return int8_t(block[2 + i]); }
};

// 16 bytes of codes after an FP16 scale. They are negated, since Q2_0's then fit two signed bits.
template <int Bits>
struct TinyFormat : GatheredFormat<IntegerFormat<Bits, 4 * Bits, 0>, 4 / Bits> {
    static constexpr float WORTH = -Codes<2>::WORTH;
    using Part = Record<4 * Bits>;

    static INLINE void pack(Part &, Part &, const uint8_t *, int) {}
    static INLINE void gather(Part &head, const uint8_t *block, int s)
    {
        int index = s * Bits / 4;
        head.word[index / 2] |= file_u16(block) << index % 2 * 16;
    }
    static INLINE float sub_scale(const Part &head, const Part &, unsigned s, int)
    {
        return half_in(__byte_perm(head.word[0], head.word[Bits - 1], s * Bits / 4 * 0x22 + 0x3210), 0);
    }
};

struct Q2_0 : TinyFormat<2> {
    static INLINE int code(const uint8_t *block, int i) { return 1 - file_field(block + 2, 2, 1, i); }
};

// A code is the sign of its byte, and the next bit makes that 64 or −64.
struct Q1_0 : TinyFormat<1> {
    static INLINE int code(const uint8_t *block, int i) { return file_field(block + 2, 1, 1, i); }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *)
    {
        Codes<1>::for_each_link([&](int i, uint32_t mask, int, int turn) {
            // Three shifts, which become multiplies, and four rotations give both pipes the same work.
            uint32_t word = slice.word[0];
            bytes[i] =
                mask_onto(turn > 4 ? word << turn : __funnelshift_l(word, word, turn), mask, 0x40404040);
        });
    }
};

// 32 unsigned codes after an FP16 scale and offset.
template <int Bits>
struct OffsetFormat : IntegerFormat<Bits, 0, 4> {
    static constexpr bool is_signed = false;
    static constexpr int offset_columns = SLICE_COLUMNS;
    using Slice = Record<4 * Bits + 4>;

    static INLINE void pack(Record<0> &, Slice &slice, const uint8_t *block, int)
    {
        slice.word[Bits] = file_u32(block);
    }
    static INLINE float scale(const Record<0> &, const Slice &slice) { return half_in(slice.word[Bits], 0); }
    static INLINE float offset(const Record<0> &, const Slice &slice, int)
    {
        return half_in(slice.word[Bits], 1);
    }
};

struct Q4_1 : OffsetFormat<4> {
    static INLINE int code(const uint8_t *block, int i) { return file_field(block + 4, 4, 16, i); }
};

struct Q5_1 : OffsetFormat<5> {
    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block + 8, 4, 16, i) + 16 * file_field(block + 4, 1, 1, i);
    }
};

// A word of codes for each 16 columns, and then their two bytes of sub-scale and minimum. A code times its
// sub-scale still fits a byte, so unpacking multiplies them, once for all rows.
struct Q2_K : BaseFormat<4, 10> {
    static constexpr int offset_columns = 16;

    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        head.word[0] = file_u32(block + 80);
        UNROLL
        for (int part = 0; part < 2; part++)
            slice.word[part] = join_fields<16, 2>(
                [&](int i) { return file_field(block + 16, 2, 32, 32 * s + 16 * part + i % 4 * 4 + i / 4); });
        slice.word[2] = file_u16(block + 2 * s);
    }
    static INLINE void unpack(uint32_t (&bytes)[8], const Slice &slice, const uint32_t *)
    {
        UNROLL
        for (int i = 0; i < 8; i++)
            bytes[i] = (slice.word[i / 4] >> i % 4 * 2 & 0x03030303) * bits_of(slice.word[2], i / 4 * 8, 4);
    }
    static INLINE float scale(const Head &head, const Slice &) { return half_in(head.word[0], 0); }
    static INLINE float offset(const Head &head, const Slice &slice, int part)
    {
        return -half_in(head.word[0], 1) * float(bits_of(slice.word[2], 8 * part + 4, 4));
    }
};

// A slice's two sub-scales take 12 bits. The head has a byte of them for each slice, then a nibble, and then
// the scale.
struct Q3_K : IntegerFormat<3, 14, 0> {
    static constexpr int sub_scale_columns = 16;

    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block + 32, 2, 32, i) + 4 * file_field(block, 1, 32, i) - 4;
    }
    static INLINE void pack(Head &head, Slice &, const uint8_t *block, int)
    {
        auto factor = [&](int u) {
            return file_field(block + 96, 4, 8, u) | file_field(block + 104, 2, 4, u) << 4;
        };
        auto pair = [&](int s) { return factor(2 * s) | factor(2 * s + 1) << 6; };
        head.word[0] = join_fields<4, 8>(pair);
        head.word[1] = join_fields<4, 8>([&](int s) { return pair(4 + s); });
        head.word[2] = join_fields<8, 4>([&](int s) { return pair(s) >> 8; });
        head.word[3] = file_u16(block + 108);
    }
    static INLINE float scale(const Head &head, const Slice &) { return half_in(head.word[3], 0); }
    static INLINE int sub_scale(const Head &head, const Slice &, int s, int part)
    {
        uint32_t pair = pick_bytes(pick_bytes(head.word[0], head.word[1], s), head.word[2] >> 4 * s, 0x40);
        return int(bits_of(pair, 6 * part, 6)) - 32;
    }
};

// Unsigned codes with a 6-bit sub-scale and minimum a slice. The head holds the two FP16 scales, then twelve
// bytes: eight sub-scales and four minimums in their low bits, and four more minimums in their top bits.
template <int Bits>
struct MinimumFormat : IntegerFormat<Bits, 16, 0> {
    static constexpr bool is_signed = false, has_mins = true;
    using Head = Record<16>;
    using Slice = Record<4 * Bits>;

    static INLINE void pack(Head &head, Slice &, const uint8_t *block, int)
    {
        head.word[0] = file_u32(block);
        UNROLL
        for (int i = 0; i < 4; i++) {
            uint32_t a = block[4 + i], b = block[8 + i], c = block[12 + i];
            uint32_t late_scale = (c & 15) | (a >> 6) << 4, late_min = c >> 4 | (b >> 6) << 4;
            head.word[1] |= ((a & 63) | (late_min & 3) << 6) << 8 * i;
            head.word[2] |= (late_scale | (late_min >> 2 & 3) << 6) << 8 * i;
            head.word[3] |= ((b & 63) | (late_min >> 4) << 6) << 8 * i;
        }
    }
    static INLINE float scale(const Head &head, const Slice &) { return half_in(head.word[0], 0); }
    static INLINE float min_scale(const Head &head) { return half_in(head.word[0], 1); }
    static INLINE int sub_scale(const Head &head, const Slice &, int s, int)
    {
        // The other three bytes copy a sign, which is 0.
        return int(pick_bytes(head.word[1] & 0x3f3f3f3f, head.word[2] & 0x3f3f3f3f, s | 0x8880));
    }
    static INLINE uint2 mins(const Head &head) // a byte a slice
    {
        const uint32_t *w = head.word;
        return {w[3] & 0x3f3f3f3f,
                (w[1] >> 6 & 0x03030303) | (w[2] >> 4 & 0x0c0c0c0c) | (w[3] >> 2 & 0x30303030)};
    }
};

struct Q4_K : MinimumFormat<4> {
    static INLINE int code(const uint8_t *block, int i) { return file_field(block + 16, 4, 32, i); }
};

struct Q5_K : MinimumFormat<5> {
    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block + 48, 4, 32, i) + 16 * file_field(block + 16, 1, 32, i);
    }
};

// A slice ends in its two sub-scales.
struct Q6_K : IntegerFormat<6, 2, 2> {
    static constexpr int sub_scale_columns = 16;

    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block, 4, 64, i) + 16 * file_field(block + 128, 2, 32, i) - 32;
    }
    static INLINE void pack(Head &head, Slice &slice, const uint8_t *block, int s)
    {
        head.word[0] = file_u16(block + 208);
        slice.word[6] = file_u16(block + 192 + 2 * s);
    }
    static INLINE float scale(const Head &head, const Slice &) { return half_in(head.word[0], 0); }
    static INLINE int sub_scale(const Head &, const Slice &slice, int, int part)
    {
        return int8_t(slice.word[6] >> 8 * part);
    }
};

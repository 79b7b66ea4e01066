// One small decoder a block type. A format knows bits; the kernels know geometry.
//
//   weight = scale · sub_scale · code − min_scale · min
//
// `wide` formats have a head and one scale for 256 columns, and integer sub-scales that cover
// sub_scale_columns each. The others have one scale a slice. From a block of the file, a format gives:
//   code(block, i)                   column i's integer
//   pack_scales(head, slice, block, s)   all else that slice s and its head hold
#pragma once

#include "kernels/cuda/panels.cuh"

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

// 32 signed codes after an FP16 scale.
template <int Bits>
struct PlainFormat {
    static constexpr int bits = Bits, sub_scale_columns = SLICE_COLUMNS;
    static constexpr bool wide = false, is_signed = true, has_mins = false;
    using Head = Record<0>;
    using Slice = Record<4 * Bits + 2>;

    static INLINE void pack_scales(Head &, Slice &slice, const uint8_t *block, int)
    {
        slice.word[Bits] = file_u16(block);
    }
    static INLINE float scale(const Head &, const Slice &slice) { return half_in(slice.word[Bits], 0); }
    static INLINE int sub_scale(const Head &, const Slice &, int, int) { return 1; }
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

// Unsigned codes with a 6-bit sub-scale and minimum a slice. The head holds the two FP16 scales, then twelve
// bytes: eight sub-scales and four minimums in their low bits, and four more minimums in their top bits.
template <int Bits>
struct MinimumFormat {
    static constexpr int bits = Bits, sub_scale_columns = SLICE_COLUMNS;
    static constexpr bool wide = true, is_signed = false, has_mins = true;
    using Head = Record<16>;
    using Slice = Record<4 * Bits>;

    static INLINE void pack_scales(Head &head, Slice &, const uint8_t *block, int)
    {
        head.word[0] = file_u16(block) | file_u16(block + 2) << 16;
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
        int scale; // the other three bytes copy a sign, which is 0
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(scale)
            : "r"(head.word[1] & 0x3f3f3f3f), "r"(head.word[2] & 0x3f3f3f3f), "r"(s | 0x8880));
        return scale;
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

struct Q6_K {
    static constexpr int bits = 6, sub_scale_columns = 16;
    static constexpr bool wide = true, is_signed = true, has_mins = false;
    using Head = Record<2>;
    using Slice = Record<26>; // ends in its two sub-scales

    static INLINE int code(const uint8_t *block, int i)
    {
        return file_field(block, 4, 64, i) + 16 * file_field(block + 128, 2, 32, i) - 32;
    }
    static INLINE void pack_scales(Head &head, Slice &slice, const uint8_t *block, int s)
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

// The float types stay as the file has them.
struct F32 {
    float value;
    INLINE operator float() const { return value; }
};

struct F16 {
    half value;
    INLINE operator float() const { return __half2float(value); }
};

struct BF16 {
    uint16_t value;
    INLINE operator float() const { return __uint_as_float(uint32_t(value) << 16); }
};

#define VISIT_TYPE(name, id, values, bytes)                                                                  \
    case TYPE_##name:                                                                                        \
        visit(name());                                                                                       \
        return true;

// These call visit(Format()) if the type is of their kind, and say whether it was.
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ bool visit_quantized(tensor_type type, Visit visit)
{
    switch (type) {
        QUANTIZED_TYPES(VISIT_TYPE)
    default:
        return false;
    }
}

template <class Visit>
bool visit_float(tensor_type type, Visit visit)
{
    switch (type) {
        FLOAT_TYPES(VISIT_TYPE)
    default:
        return false;
    }
}

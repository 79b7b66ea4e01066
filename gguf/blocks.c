/* The table of tensor types, and a decoder for each that voltaic computes with. The CPU's matrix product
 * decodes every weight through these, so their loops have fixed lengths and no branches: they vectorize. */
#include "gguf/blocks.h"

#include <assert.h>
#include <string.h>

/* Types that GGUF defines and voltaic can only name and measure, in the form of TENSOR_TYPES. */
#define OTHER_TYPES(X)                                                                                       \
    X(Q4_1, 3, 32, 20)                                                                                       \
    X(Q5_1, 7, 32, 24)                                                                                       \
    X(Q8_1, 9, 32, 36)                                                                                       \
    X(Q2_K, 10, 256, 84)                                                                                     \
    X(Q3_K, 11, 256, 110)                                                                                    \
    X(Q8_K, 15, 256, 292)                                                                                    \
    X(IQ2_XXS, 16, 256, 66)                                                                                  \
    X(IQ2_XS, 17, 256, 74)                                                                                   \
    X(IQ3_XXS, 18, 256, 98)                                                                                  \
    X(IQ1_S, 19, 256, 50)                                                                                    \
    X(IQ4_NL, 20, 32, 18)                                                                                    \
    X(IQ3_S, 21, 256, 110)                                                                                   \
    X(IQ2_S, 22, 256, 82)                                                                                    \
    X(IQ4_XS, 23, 256, 136)                                                                                  \
    X(I8, 24, 1, 1)                                                                                          \
    X(I16, 25, 1, 2)                                                                                         \
    X(I32, 26, 1, 4)                                                                                         \
    X(I64, 27, 1, 8)                                                                                         \
    X(F64, 28, 1, 8)                                                                                         \
    X(IQ1_M, 29, 256, 56)                                                                                    \
    X(TQ1_0, 34, 256, 54)                                                                                    \
    X(TQ2_0, 35, 256, 66)                                                                                    \
    X(MXFP4, 39, 32, 17)                                                                                     \
    X(NVFP4, 40, 64, 36)                                                                                     \
    X(Q1_0, 41, 128, 18)                                                                                     \
    X(Q2_0, 42, 64, 18)

#define SUPPORTED(name, id, values, bytes) [id] = {#name, (values), (bytes), true},
#define UNSUPPORTED(name, id, values, bytes) [id] = {#name, (values), (bytes), false},
static const struct type_info types[] = {TENSOR_TYPES(SUPPORTED) OTHER_TYPES(UNSUPPORTED)};

const struct type_info *type_info(uint32_t id)
{
    return id < sizeof types / sizeof *types && types[id].name ? &types[id] : NULL;
}

size_t type_bytes(uint32_t id, size_t n_values)
{
    const struct type_info *type = type_info(id);
    assert(type);
    return n_values / (size_t)type->block_values * (size_t)type->block_bytes;
}

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t load_u16(const uint8_t *bytes)
{
    uint16_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

/* The exponent's bias is 15 in a half and 127 in a float. */
enum { REBIAS = (127 - 15) << 23 };

/* Masks select among the cases. Subnormal halves go through an integer, because x86 multiplies subnormal
 * floats very slowly. */
static inline float load_half(const uint8_t *bytes)
{
    uint32_t half = load_u16(bytes);
    int32_t magnitude = (int32_t)(half & 0x7fff);
    uint32_t if_subnormal = -(uint32_t)(magnitude < 0x0400);
    uint32_t if_not_finite = -(uint32_t)(magnitude >= 0x7c00);
    uint32_t small = float_bits((float)magnitude * 0x1p-24f);
    uint32_t large = ((uint32_t)magnitude << 13) + REBIAS + (if_not_finite & REBIAS);
    return bits_float((half & 0x8000) << 16 | (small & if_subnormal) | (large & ~if_subnormal));
}

float half_to_float(uint16_t half)
{
    return load_half((const uint8_t *)&half);
}

uint16_t float_to_half(float value)
{
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00);
    if (magnitude >= float_bits(65520.0f)) /* halfway from the largest half to 2^16 */
        return (uint16_t)(sign | 0x7c00);
    /* Floats just above 0.5 lie 2^-24 apart, as subnormal halves do, so the addition does the rounding. */
    if (magnitude < float_bits(0x1p-14f))
        return (uint16_t)(sign | (float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f)));
    uint32_t is_odd = magnitude >> 13 & 1;
    return (uint16_t)(sign | (magnitude - REBIAS + 0x0fff + is_odd) >> 13);
}

/* gcc would unroll a short loop whole before it tries to vectorize it, and then fail to. */
#define VECTOR_LOOP _Pragma("GCC unroll 1")

static inline void decode_F32(float *restrict out, const uint8_t *restrict block)
{
    memcpy(out, block, sizeof *out);
}

static inline void decode_F16(float *restrict out, const uint8_t *restrict block)
{
    *out = load_half(block);
}

static inline void decode_BF16(float *restrict out, const uint8_t *restrict block)
{
    *out = bits_float((uint32_t)load_u16(block) << 16);
}

/* A scale, then 16 bytes whose low nibbles are values 0 to 15 and whose high nibbles are the rest. */
static inline void decode_Q4_0(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block);
    const uint8_t *nibbles = block + 2;
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)((nibbles[i] & 15) - 8);
        out[i + 16] = scale * (float)((nibbles[i] >> 4) - 8);
    }
}

/* As Q4_0, with each value's fifth bit in the four bytes after the scale. */
static inline void decode_Q5_0(float *restrict out, const uint8_t *restrict block)
{
    /* A table, because SSE2 cannot shift each lane by its own count. */
    static const uint16_t bit[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                     256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    float scale = load_half(block);
    uint16_t first_fifths = load_u16(block + 2), second_fifths = load_u16(block + 4);
    const uint8_t *nibbles = block + 6;
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)((nibbles[i] & 15) - 16 * !(first_fifths & bit[i]));
        out[i + 16] = scale * (float)((nibbles[i] >> 4) - 16 * !(second_fifths & bit[i]));
    }
}

static inline void decode_Q8_0(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block);
    const int8_t *codes = (const int8_t *)block + 2;
    VECTOR_LOOP
    for (int i = 0; i < 32; i++)
        out[i] = scale * (float)codes[i];
}

/* Q4_K and Q5_K hold eight groups of 32 values, each value being scale * code - min. */
struct group_scales {
    float scale[8], min[8];
};

/* Two halves, then twelve bytes that pack a six-bit factor of each half for each group. */
static inline struct group_scales unpack_group_scales(const uint8_t *block)
{
    float scale = load_half(block), min = load_half(block + 2);
    const uint8_t *packed = block + 4;
    struct group_scales groups;
    for (int g = 0; g < 4; g++) {
        groups.scale[g] = scale * (float)(packed[g] & 63);
        groups.min[g] = min * (float)(packed[g + 4] & 63);
        groups.scale[g + 4] = scale * (float)((packed[g + 8] & 15) | packed[g] >> 6 << 4);
        groups.min[g + 4] = min * (float)(packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4);
    }
    return groups;
}

/* Each run of 32 bytes holds an even group in its low nibbles and the next group in its high ones. */
static inline void decode_Q4_K(float *restrict out, const uint8_t *restrict block)
{
    struct group_scales groups = unpack_group_scales(block);
    const uint8_t *nibbles = block + 16;
    for (int g = 0; g < 8; g += 2, nibbles += 32, out += 64) {
        VECTOR_LOOP
        for (int i = 0; i < 32; i++) {
            out[i] = groups.scale[g] * (float)(nibbles[i] & 15) - groups.min[g];
            out[i + 32] = groups.scale[g + 1] * (float)(nibbles[i] >> 4) - groups.min[g + 1];
        }
    }
}

/* As Q4_K, after 32 bytes whose bit g is the fifth bit of group g. */
static inline void decode_Q5_K(float *restrict out, const uint8_t *restrict block)
{
    struct group_scales groups = unpack_group_scales(block);
    const uint8_t *fifths = block + 16, *nibbles = block + 48;
    for (int g = 0; g < 8; g += 2, nibbles += 32, out += 64) {
        uint8_t even_bit = (uint8_t)(1 << g), odd_bit = (uint8_t)(2 << g);
        VECTOR_LOOP
        for (int i = 0; i < 32; i++) {
            uint8_t even = (nibbles[i] & 15) | (fifths[i] & even_bit ? 16 : 0);
            uint8_t odd = nibbles[i] >> 4 | (fifths[i] & odd_bit ? 16 : 0);
            out[i] = groups.scale[g] * (float)even - groups.min[g];
            out[i + 32] = groups.scale[g + 1] * (float)odd - groups.min[g + 1];
        }
    }
}

/* 128 bytes of low nibbles, 64 of high bit pairs, a signed factor for each 16 values, then the scale.
 * Within each half of the block, one byte of bit pairs serves four values that lie 32 apart. */
static inline void decode_Q6_K(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block + 208);
    for (size_t quarter = 0; quarter < 4; quarter++) {
        size_t half = quarter / 2, side = quarter % 2;
        const uint8_t *low = block + 64 * half + 16 * side, *high = block + 128 + 16 * quarter;
        const int8_t *factors = (const int8_t *)block + 192 + 8 * half + side;
        float *values = out + 128 * half + 16 * side;
        VECTOR_LOOP
        for (int i = 0; i < 16; i++) {
            values[i] = scale * (float)factors[0] * (float)(((low[i] & 15) | (high[i] & 3) << 4) - 32);
            values[i + 32] =
                scale * (float)factors[2] * (float)(((low[i + 32] & 15) | (high[i] & 12) << 2) - 32);
            values[i + 64] = scale * (float)factors[4] * (float)((low[i] >> 4 | (high[i] & 48)) - 32);
            values[i + 96] =
                scale * (float)factors[6] * (float)((low[i + 32] >> 4 | (high[i] & 192) >> 2) - 32);
        }
    }
}

void decode_blocks(float *restrict out, enum tensor_type type, const void *restrict blocks, size_t n_values)
{
    const uint8_t *first = blocks;
    switch (type) {
#define X(name, id, values, bytes)                                                                           \
    case TYPE_##name:                                                                                        \
        for (size_t b = 0; b < n_values / (values); b++)                                                     \
            decode_##name(out + b * (values), first + b * (bytes));                                          \
        break;
        TENSOR_TYPES(X)
#undef X
    }
}

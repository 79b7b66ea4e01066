/* A decoder for each tensor type. The CPU's matrix product decodes every weight through these, so the loops
 * of those without tables have fixed lengths and no branches: they vectorize. */
#include "gguf/bits.h"
#include "gguf/blocks.h"

#include <math.h>

#define CODEBOOK static const uint32_t
#include "gguf/codebooks.h"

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

/* The seven low bits of an E4M3 float. At the bottom of a half's exponent, they are 256 times too small. */
static inline float e4m3_magnitude(uint8_t byte)
{
    return 256 * load_half((const uint8_t *)&(uint16_t){(uint16_t)((byte & 127) << 7)});
}

static inline void decode_F8_E4M3(float *restrict out, const uint8_t *restrict block)
{
    uint32_t if_nan = -(uint32_t)((*block & 127) == 127) >> 1;
    *out = bits_float(float_bits(e4m3_magnitude(*block)) | if_nan | (uint32_t)(*block & 128) << 24);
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

/* A table, because SSE2 cannot shift each lane by its own count. */
static const uint16_t bit[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

/* As Q4_0, with each value's fifth bit in the four bytes after the scale. */
static inline void decode_Q5_0(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block);
    uint16_t first_fifths = load_u16(block + 2), second_fifths = load_u16(block + 4);
    const uint8_t *nibbles = block + 6;
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)((nibbles[i] & 15) - 16 * !(first_fifths & bit[i]));
        out[i + 16] = scale * (float)((nibbles[i] >> 4) - 16 * !(second_fifths & bit[i]));
    }
}

/* A scale and an offset, then nibbles as in Q4_0. */
static inline void decode_Q4_1(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block), offset = load_half(block + 2);
    const uint8_t *nibbles = block + 4;
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)(nibbles[i] & 15) + offset;
        out[i + 16] = scale * (float)(nibbles[i] >> 4) + offset;
    }
}

static inline void decode_Q5_1(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block), offset = load_half(block + 2);
    uint16_t first_fifths = load_u16(block + 4), second_fifths = load_u16(block + 6);
    const uint8_t *nibbles = block + 8;
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)((nibbles[i] & 15) + 16 * !!(first_fifths & bit[i])) + offset;
        out[i + 16] = scale * (float)((nibbles[i] >> 4) + 16 * !!(second_fifths & bit[i])) + offset;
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

/* Field i of `bits` bits, where consecutive fields lie in runs of `run` bytes and then move up in each byte.
 */
static inline int field(const uint8_t *bytes, int bits, int run, int i)
{
    int per_byte = 8 / bits;
    return bytes[i / (run * per_byte) * run + i % run] >> bits * (i / run % per_byte) & ((1 << bits) - 1);
}

/* A scale, then a sign bit for each value. */
static inline void decode_Q1_0(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block);
    for (int u = 0; u < 8; u++, out += 16) {
        uint16_t signs = load_u16(&block[2 + 2 * u]);
        VECTOR_LOOP
        for (int i = 0; i < 16; i++)
            out[i] = scale * (float)(2 * !!(signs & bit[i]) - 1);
    }
}

/* A scale, then four neighbouring values in each byte. */
static inline void decode_Q2_0(float *restrict out, const uint8_t *restrict block)
{
    float scale = load_half(block);
    VECTOR_LOOP
    for (int i = 0; i < 16; i++) {
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++)
            out[4 * i + j] = scale * (float)((block[2 + i] >> 2 * j & 3) - 1);
    }
}

/* For each 16 values a nibble of scale and one of minimum, then 64 bytes of bit pairs, then two halves. */
static inline void decode_Q2_K(float *restrict out, const uint8_t *restrict block)
{
    float block_scale = load_half(block + 80), block_min = load_half(block + 82);
    for (int u = 0; u < 16; u++, out += 16) {
        float scale = block_scale * (float)(block[u] & 15), min = block_min * (float)(block[u] >> 4);
        const uint8_t *pairs = block + 16 + u / 8 * 32 + u % 2 * 16;
        VECTOR_LOOP
        for (int i = 0; i < 16; i++)
            out[i] = scale * (float)(pairs[i] >> (u & 6) & 3) - min;
    }
}

/* 32 bytes of third bits, bit pairs as in Q2_K, a six-bit factor for each 16 values, then the scale. */
static inline void decode_Q3_K(float *restrict out, const uint8_t *restrict block)
{
    float block_scale = load_half(block + 108);
    for (int u = 0; u < 16; u++, out += 16) {
        float scale =
            block_scale * (float)(field(block + 96, 4, 8, u) + 16 * field(block + 104, 2, 4, u) - 32);
        const uint8_t *thirds = block + u % 2 * 16, *pairs = thirds + 32 + u / 8 * 32;
        VECTOR_LOOP
        for (int i = 0; i < 16; i++)
            out[i] = scale * (float)((pairs[i] >> (u & 6) & 3) + 4 * (thirds[i] >> u / 2 & 1) - 4);
    }
}

/* ---- Nibbles that pick one of 16 levels ---- */

static const float iq4_levels[16] = {IQ4_LEVELS}, fp4_levels[16] = {DOUBLED_FP4_LEVELS};

static inline void decode_levels(float *restrict out, float scale, const float *levels,
                                 const uint8_t *nibbles, int n_bytes)
{
    for (int i = 0; i < n_bytes; i++) {
        out[i] = scale * levels[nibbles[i] & 15];
        out[i + n_bytes] = scale * levels[nibbles[i] >> 4];
    }
}

static inline void decode_IQ4_NL(float *restrict out, const uint8_t *restrict block)
{
    decode_levels(out, load_half(block), iq4_levels, block + 2, 16);
}

static inline void decode_IQ4_XS(float *restrict out, const uint8_t *restrict block)
{
    for (int s = 0; s < 8; s++, out += 32) {
        int factor = field(block + 4, 4, 1, s) + 16 * field(block + 2, 2, 1, s) - 32;
        decode_levels(out, load_half(block) * (float)factor, iq4_levels, &block[8 + 16 * s], 16);
    }
}

static inline void decode_MXFP4(float *restrict out, const uint8_t *restrict block)
{
    decode_levels(out, ldexpf(1, block[0] - 128), fp4_levels, block + 1, 16);
}

/* An unsigned E4M3 scale for each 16 values, whose NaN stands for 0, and then the nibbles. */
static inline void decode_NVFP4(float *restrict out, const uint8_t *restrict block)
{
    for (int u = 0; u < 4; u++, out += 16)
        decode_levels(out, block[u] == 127 ? 0 : e4m3_magnitude(block[u]) / 2, fp4_levels, &block[4 + 8 * u],
                      8);
}

/* ---- Codebooks: each group g of eight values has an index, or two in IQ3, and signs ---- */

static inline float odd(unsigned factor)
{
    return (float)(1 + 2 * factor);
}

/* The eighth sign makes their count even. */
static inline unsigned seven_signs(uint32_t bits)
{
    return (bits & 127) | (unsigned)__builtin_parity(bits & 127) << 7;
}

static inline void decode_iq2(float *out, float scale, uint32_t entry, unsigned signs)
{
    static const float levels[2][4] = {{8, 25, 43}, {-8, -25, -43}};
    for (int j = 0; j < 8; j++)
        out[j] = scale / 8 * levels[signs >> j & 1][entry >> 4 * j & 3];
}

static inline void decode_iq3(float *out, float scale, uint32_t first, uint32_t second, unsigned signs)
{
    for (int j = 0; j < 8; j++)
        out[j] =
            scale * (float)((j < 4 ? first : second) >> j % 4 * 8 & 255) * (signs >> j & 1 ? -1.0F : 1.0F);
}

static inline void decode_iq1(float *out, float scale, uint32_t entry, bool shifts_down)
{
    for (int j = 0; j < 8; j++)
        out[j] = scale * ((float)(entry >> 4 * j & 3) - 1 + (shifts_down ? -0.125F : 0.125F));
}

static inline void decode_IQ2_XXS(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8) {
        const uint8_t *indices = &block[2 + g / 4 * 8];
        uint32_t rest = load_u32(indices + 4);
        decode_iq2(out, load_half(block) * odd(rest >> 28), IQ2_XXS_CODEBOOK[indices[g % 4]],
                   seven_signs(rest >> g % 4 * 7));
    }
}

static inline void decode_IQ2_XS(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8) {
        unsigned group = load_u16(&block[2 + 2 * g]);
        decode_iq2(out, load_half(block) * odd(field(block + 66, 4, 1, g / 2)), IQ2_XS_CODEBOOK[group & 511],
                   seven_signs(group >> 9));
    }
}

static inline void decode_IQ2_S(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8)
        decode_iq2(out, load_half(block) * odd(field(block + 74, 4, 1, g / 2)),
                   IQ2_S_CODEBOOK[block[2 + g] + 256 * field(block + 66, 2, 1, g)], block[34 + g]);
}

static inline void decode_IQ3_XXS(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8) {
        uint32_t rest = load_u32(&block[66 + g / 4 * 4]);
        decode_iq3(out, load_half(block) * odd(rest >> 28) / 4, IQ3_XXS_CODEBOOK[block[2 + 2 * g]],
                   IQ3_XXS_CODEBOOK[block[3 + 2 * g]], seven_signs(rest >> g % 4 * 7));
    }
}

static inline void decode_IQ3_S(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8) {
        int ninths = field(block + 66, 2, 1, g);
        decode_iq3(out, load_half(block) * odd(field(block + 106, 4, 1, g / 4)),
                   IQ3_S_CODEBOOK[block[2 + 2 * g] + ninths % 2 * 256],
                   IQ3_S_CODEBOOK[block[3 + 2 * g] + ninths / 2 * 256], block[74 + g]);
    }
}

static inline void decode_IQ1_S(float *restrict out, const uint8_t *restrict block)
{
    for (int g = 0; g < 32; g++, out += 8) {
        unsigned rest = load_u16(&block[34 + g / 4 * 2]);
        decode_iq1(out, load_half(block) * odd(rest >> 12 & 7),
                   IQ1_S_CODEBOOK[block[2 + g] + 256 * (rest >> g % 4 * 3 & 7)], rest >> 15);
    }
}

/* The scale is strewn over the top nibbles of the four words that hold the factors. */
static inline void decode_IQ1_M(float *restrict out, const uint8_t *restrict block)
{
    uint8_t scale[2] = {block[49] >> 4 | (block[51] & 0xf0), block[53] >> 4 | (block[55] & 0xf0)};
    for (int g = 0; g < 32; g++, out += 8) {
        unsigned factors = load_u16(&block[48 + g / 8 * 2]), rest = field(block + 32, 4, 1, g);
        decode_iq1(out, load_half(scale) * odd(factors >> g / 2 % 4 * 3 & 7),
                   IQ1_S_CODEBOOK[block[g] + 256 * (rest & 7)], rest >> 3);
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

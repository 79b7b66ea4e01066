/* Numbers from a block's bytes, which need no alignment. Inline, so that the decoders' loops vectorize. */
#pragma once

#include <stdint.h>
#include <string.h>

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

static inline uint32_t load_u32(const uint8_t *bytes)
{
    uint32_t value;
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

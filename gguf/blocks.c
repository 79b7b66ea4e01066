/* The table of tensor types, and FP16. */
#include "gguf/blocks.h"

#include "gguf/bits.h"

#include <assert.h>

/* Types that GGUF defines and voltaic can only name and measure, in the form of TENSOR_TYPES. */
#define OTHER_TYPES(X)                                                                                       \
    X(Q8_1, 9, 32, 36)                                                                                       \
    X(Q8_K, 15, 256, 292)                                                                                    \
    X(I8, 24, 1, 1)                                                                                          \
    X(I16, 25, 1, 2)                                                                                         \
    X(I32, 26, 1, 4)                                                                                         \
    X(I64, 27, 1, 8)                                                                                         \
    X(F64, 28, 1, 8)                                                                                         \
    X(TQ1_0, 34, 256, 54)                                                                                    \
    X(TQ2_0, 35, 256, 66)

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

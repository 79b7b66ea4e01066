/* Makes plausible weights of random bytes, for checking kernels. */
#pragma once

#include "gguf/blocks.h"

#include <math.h>
#include <string.h>

static inline void put_half(uint8_t *to, float value)
{
    memcpy(to, &(uint16_t){float_to_half(value)}, sizeof(uint16_t));
}

/* The seven low bits of an E4M3 float near `value`, which is neither 0 nor NaN. */
static inline int e4m3_near(float value)
{
    return float_to_half(fminf(fmaxf(fabsf(value), 0x1p-9F), 448) / 256) >> 7;
}

/* Replaces the scales of a block of random bytes, so that its weights are about as large as `size`. */
static inline void set_block_size(uint8_t *block, enum tensor_type type, float size)
{
    /* Where the FP16 scale and any minimum are, and what each is multiplied by, typically. */
    static const struct field {
        int at, factor;
    } scales[] = {
        [TYPE_F16] = {0, 1},       [TYPE_Q4_0] = {0, 4},      [TYPE_Q4_1] = {0, 4},
        [TYPE_Q5_0] = {0, 8},      [TYPE_Q5_1] = {0, 8},      [TYPE_Q8_0] = {0, 64},
        [TYPE_Q2_K] = {80, 8},     [TYPE_Q3_K] = {108, 32},   [TYPE_Q4_K] = {0, 256},
        [TYPE_Q5_K] = {0, 512},    [TYPE_Q6_K] = {208, 1024}, [TYPE_IQ1_S] = {0, 8},
        [TYPE_IQ2_XXS] = {0, 32},  [TYPE_IQ2_XS] = {0, 32},   [TYPE_IQ2_S] = {0, 32},
        [TYPE_IQ3_XXS] = {0, 128}, [TYPE_IQ3_S] = {0, 128},   [TYPE_IQ4_NL] = {0, 64},
        [TYPE_IQ4_XS] = {0, 1024}, [TYPE_Q1_0] = {0, 1},      [TYPE_Q2_0] = {0, 1},
    };
    static const struct field minimums[sizeof scales / sizeof *scales] = {
        [TYPE_Q4_1] = {2, -1}, [TYPE_Q5_1] = {2, -1}, [TYPE_Q2_K] = {82, 8},
        [TYPE_Q4_K] = {2, 36}, [TYPE_Q5_K] = {2, 36},
    };
    if (type == TYPE_F32 || type == TYPE_BF16) {
        size_t bytes = type_bytes(type, 1);
        memcpy(block, (const char *)&size + sizeof size - bytes, bytes);
    } else if (type == TYPE_F8_E4M3) {
        block[0] = (uint8_t)(e4m3_near(size) | (size < 0) << 7);
    } else if (type == TYPE_NVFP4) {
        for (int u = 0; u < 4; u++) /* 127 stands for 0, and the top bit for nothing */
            block[u] = (uint8_t)(block[u] < 8 ? 127 : e4m3_near(size / 4) + (block[u] & 0x8f));
    } else if (type == TYPE_MXFP4) {
        block[0] = (uint8_t)(127 + ilogbf(size / 2));
    } else if (type == TYPE_IQ1_M) {
        for (int k = 0; k < 4; k++)
            block[49 + 2 * k] = (uint8_t)((block[49 + 2 * k] & 15) | float_to_half(size / 8) >> 4 * k << 4);
    } else {
        put_half(block + scales[type].at, size / (float)scales[type].factor);
        if (minimums[type].factor)
            put_half(block + minimums[type].at, size / (float)minimums[type].factor);
    }
}

#include "kernels/kv_blocks.h"

#include "kernels/ops.h"

#include <math.h>

enum { BLOCK_VALUES = 32 };

struct q8_block {
    uint16_t scale;
    int8_t codes[BLOCK_VALUES];
};

struct q4_block {
    uint16_t scale;
    uint8_t codes[BLOCK_VALUES / 2];
};

void hadamard(float *head, size_t size)
{
    size_t n = size & -size;
    n = size > MAX_WHOLE_HEAD && n > STRIP_SIZE ? STRIP_SIZE : n;
    for (size_t bit = 1; bit < n; bit *= 2) {
        for (size_t first = 0; first < size; first += 2 * bit) {
            for (float *x = head + first; x < head + first + bit; x++) {
                float a = x[0], b = x[bit];
                x[0] = a + b;
                x[bit] = a - b;
            }
        }
    }
    float factor = 1 / sqrtf((float)n);
    for (size_t i = 0; i < size; i++)
        head[i] *= factor;
}

static float greater(float a, float b)
{
    return a > b || isnan(a) ? a : b;
}

static int round_code(float x, float scale)
{
    return scale != 0 && isfinite(scale) ? (int)lrintf(x / scale) : 0;
}

static struct q8_block encode_q8(const float *x)
{
    float largest = 0;
    for (int i = 0; i < BLOCK_VALUES; i++)
        largest = greater(largest, fabsf(x[i]));
    struct q8_block block = {.scale = float_to_half(largest / 127)};
    for (int i = 0; i < BLOCK_VALUES; i++)
        block.codes[i] = (int8_t)round_code(x[i], largest / 127);
    return block;
}

/* Codes run from −8 to 7, and the farther side gets the −8. Neither side is clipped, since the transform
 * turns an outlier into values of one size and both signs. */
static struct q4_block encode_q4(const float *x)
{
    float above = 0, below = 0;
    for (int i = 0; i < BLOCK_VALUES; i++) {
        above = greater(above, x[i]);
        below = greater(below, -x[i]);
    }
    float scale = above > below ? -greater(above / 8, below / 7) : greater(below / 8, above / 7);
    struct q4_block block = {.scale = float_to_half(scale)};
    for (int i = 0; i < BLOCK_VALUES; i++)
        block.codes[i % 16] |= (uint8_t)(((round_code(x[i], scale) + 8) & 15) << i / 16 * 4);
    return block;
}

void encode_head(void *blocks, enum tensor_type type, const float *head, size_t size)
{
    for (size_t i = 0; type == TYPE_F16 && i < size; i++)
        ((uint16_t *)blocks)[i] = float_to_half(head[i]);
    for (size_t i = 0; type == TYPE_Q8_0 && i < size / BLOCK_VALUES; i++)
        ((struct q8_block *)blocks)[i] = encode_q8(head + i * BLOCK_VALUES);
    for (size_t i = 0; type == TYPE_Q4_0 && i < size / BLOCK_VALUES; i++)
        ((struct q4_block *)blocks)[i] = encode_q4(head + i * BLOCK_VALUES);
}

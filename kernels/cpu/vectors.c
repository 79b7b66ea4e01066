#include "kernels/cpu/vectors.h"

/* A tile's 8 sums and its operands fit in AVX2's 16 registers. */
enum { LANES = 8, TILE_A = 2, TILE_B = 4 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef float quad __attribute__((vector_size(4 * sizeof(float))));

#define INLINED static inline __attribute__((always_inline))

INLINED quad fold_halves(const lanes *x)
{
    return (quad){(*x)[0], (*x)[1], (*x)[2], (*x)[3]} + (quad){(*x)[4], (*x)[5], (*x)[6], (*x)[7]};
}

INLINED quad add_neighbours(quad x, quad y)
{
    return (quad){x[0], x[2], y[0], y[2]} + (quad){x[1], x[3], y[1], y[3]};
}

INLINED void dot_tile(quad dots[TILE_A], const float *a[TILE_A], const float *b[TILE_B], size_t length)
{
    lanes sums[TILE_A][TILE_B] = {0};
    size_t k = 0;
    for (; k + LANES <= length; k += LANES) {
#pragma GCC unroll 4
        for (int j = 0; j < TILE_B; j++)
#pragma GCC unroll 2
            for (int i = 0; i < TILE_A; i++)
                sums[i][j] += *(const lanes *)(a[i] + k) * *(const lanes *)(b[j] + k);
    }
#pragma GCC unroll 2
    for (int i = 0; i < TILE_A; i++)
        dots[i] = add_neighbours(add_neighbours(fold_halves(&sums[i][0]), fold_halves(&sums[i][1])),
                                 add_neighbours(fold_halves(&sums[i][2]), fold_halves(&sums[i][3])));
    for (; k < length; k++)
        for (int i = 0; i < TILE_A; i++)
            dots[i] += a[i][k] * (quad){b[0][k], b[1][k], b[2][k], b[3][k]};
}

/* A tile that hangs over the end repeats the last vector, and drops those products. */
INLINED const float *vector_or_last(struct vectors v, size_t index)
{
    return v.values + (index < v.count ? index : v.count - 1) * v.pitch;
}

INLINED void add_tiles(float *out, size_t out_pitch, struct vectors a, struct vectors b, size_t length)
{
    for (size_t i = 0; i < a.count; i += TILE_A) {
        const float *tile_a[TILE_A] = {vector_or_last(a, i), vector_or_last(a, i + 1)};
        for (size_t j = 0; j < b.count; j += TILE_B) {
            const float *tile_b[TILE_B] = {vector_or_last(b, j), vector_or_last(b, j + 1),
                                           vector_or_last(b, j + 2), vector_or_last(b, j + 3)};
            quad dots[TILE_A];
            dot_tile(dots, tile_a, tile_b, length);
            for (size_t di = 0; di < TILE_A && i + di < a.count; di++)
                for (size_t dj = 0; dj < TILE_B && j + dj < b.count; dj++)
                    out[(i + di) * out_pitch + j + dj] += dots[di][dj];
        }
    }
}

#ifdef __x86_64__
/* It rounds as the plain copy does, since neither fuses a multiply with an add. */
__attribute__((target("avx2"))) static void add_tiles_avx2(float *out, size_t out_pitch, struct vectors a,
                                                           struct vectors b, size_t length)
{
    add_tiles(out, out_pitch, a, b, length);
}
#endif

/* target_clones would choose too, but clang 14 cannot link it, nor ThreadSanitizer run it. */
void add_dots(float *out, size_t out_pitch, struct vectors a, struct vectors b, size_t length)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        add_tiles_avx2(out, out_pitch, a, b, length);
        return;
    }
#endif
    add_tiles(out, out_pitch, a, b, length);
}

float sum_of_squares(const float *x, size_t length)
{
    float sum = 0;
    struct vectors one = {x, 1, 0};
    add_dots(&sum, 0, one, one, length);
    return sum;
}

void normalize_rms(float *out, const float *x, const float *weight, size_t length, float epsilon)
{
    float scale = 1 / sqrtf(sum_of_squares(x, length) / (float)length + epsilon);
    for (size_t i = 0; i < length; i++)
        out[i] = (weight ? weight[i] : 1) * (x[i] * scale);
}

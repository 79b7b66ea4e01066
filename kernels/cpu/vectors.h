/* The arithmetic that the CPU operations share. */
#pragma once

#include "kernels/ops.h"

#include <math.h>
#include <stddef.h>

/* `count` vectors, `pitch` values apart. */
struct vectors {
    const float *values;
    size_t count, pitch;
};

/* out[i * out_pitch + j] += a[i] · b[j]. The bits of a product depend on its two vectors alone, so a row's
 * result is the same whatever shares its step, and on any number of threads. */
void add_dots(float *out, size_t out_pitch, struct vectors a, struct vectors b, size_t length);

float sum_of_squares(const float *x, size_t length);

/* out = weight ⊙ x / sqrt(mean(x²) + epsilon). out may be x. */
void normalize_rms(float *out, const float *x, const float *weight, size_t length, float epsilon);

static inline float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static inline float silu(float x)
{
    return x * sigmoid(x);
}

static inline float gelu(float x)
{
    return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
}

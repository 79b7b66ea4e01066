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

/* out = weight ⊙ x / sqrt(mean(x²) + epsilon). out may be x, and the weight NULL. */
void normalize_rms(float *out, const float *x, const float *weight, size_t length, float epsilon);

static inline float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static inline float silu(float x)
{
    return x * sigmoid(x);
}

static inline float activated(float value, float gate, enum activation activation)
{
    if (activation == ACTIVATION_CLAMPED) { /* a NaN passes through */
        value = fabsf(value) > CLAMPED_LIMIT ? copysignf(CLAMPED_LIMIT, value) : value;
        gate = gate > CLAMPED_LIMIT ? CLAMPED_LIMIT : gate;
        return (value + 1) * gate * sigmoid(CLAMPED_LINEAR * gate);
    }
    if (activation == ACTIVATION_GELU)
        return value * (gate * sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)));
    return value * (activation == ACTIVATION_SILU ? silu(gate) : sigmoid(gate));
}

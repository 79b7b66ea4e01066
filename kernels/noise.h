/* The randomness of sampling. It is a pure function, so a seed means the same on every back end, whatever
 * else is in the step. */
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define NOISE_FUNCTION static inline __host__ __device__
#else
#define NOISE_FUNCTION static inline
#endif

/* SplitMix64's output function. */
NOISE_FUNCTION uint64_t noise_mix(uint64_t x)
{
    x += 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* Gumbel noise: the greatest logit + noise is a sample from the softmax, and needs no sorting. */
NOISE_FUNCTION float gumbel_noise(uint64_t seed, int32_t position, int32_t token)
{
    uint64_t bits = noise_mix(noise_mix(seed) ^ ((uint64_t)position << 32 | (uint32_t)token));
    /* The winners come from near 0, where a float is finest. The upper end stays below 1. */
    float uniform = fminf(((float)(bits >> 24) + 0.5F) * 0x1p-40F, 1.0F - 0x1p-24F);
    return -logf(-log1pf(-uniform));
}

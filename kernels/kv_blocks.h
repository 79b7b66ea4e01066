/* A head of keys or values on the host, as a cache holds it. */
#pragma once

#include "gguf/blocks.h"

/* The orthonormal Walsh-Hadamard transform, in Sylvester's order, of each run of n values, where n is the
 * greatest power of two that divides the size, or a strip if the head has those. It is its own inverse, and
 * keeps dot products. */
void hadamard(float *head, size_t size);

/* To F16, Q8_0 or Q4_0. A NaN reaches its block's scale. */
void encode_head(void *blocks, enum tensor_type type, const float *head, size_t size);

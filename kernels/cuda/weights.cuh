// Weights as the tensor route needs them.
#pragma once

#include "kernels/cuda/blas.cuh"

// Rows from first_row, which starts a panel, as dense FP16.
void expand_quantized(queue *queue, half *out, const matrix &weight, int first_row, int n_rows);

// A BF16 matrix ends in the magnitudes, as FP32 bits, that each group of its rows holds.
struct Magnitudes {
    uint32_t greatest, least_nonzero;
};

inline size_t magnitudes_offset(const matrix &weight)
{
    return ceil_div(type_bytes(TYPE_BF16, size_t(weight.n_out) * weight.n_in), sizeof(uint4)) * sizeof(uint4);
}

inline Magnitudes *magnitudes_of(const matrix &weight)
{
    return reinterpret_cast<Magnitudes *>(static_cast<char *>(weight.data) + magnitudes_offset(weight));
}

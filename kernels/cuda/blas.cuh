// cuBLAS, loaded at run time so that neither a build nor a locked CMP needs it.
#pragma once

#include "kernels/cuda/backend.cuh"

#include <cuda_fp16.h>

// How a BF16 matrix goes into FP16. The card decides, so that the host need not look at weights.
struct Bf16Choice {
    float to_half, from_half; // both 0 if FP16 lacks the range
    int32_t float_rows;       // that FP32 arithmetic must then compute
};

struct BlasHeader {
    float zero, one, alphas[MAX_PRODUCTS];
    Bf16Choice choices[MAX_PRODUCTS];
};

struct blas {
    void *library, *handle;
    int (*gemm)(void *handle, int transpose_a, int transpose_b, int m, int n, int k, const void *alpha,
                const void *a, cudaDataType a_type, int a_stride, const void *b, cudaDataType b_type,
                int b_stride, const void *beta, void *c, cudaDataType c_type, int c_stride, int compute_type,
                int algorithm);

    cudaStream_t stream;
    void *workspace;
    BlasHeader *header; // on the card, like the weights
    half *weights;
    size_t max_weights;
};

// out[r][o] = *alpha · (weights[o] · x[r]) + *beta · out[r][o], summed in FP32. Every pointer is the card's.
struct HalfGemm {
    float *out;
    int out_stride;
    const half *weights, *x;
    int n_rows, n_out, n_in;
    const float *alpha, *beta;
};

size_t blas_memory_bytes(size_t n_weights);
status blas_open(device *card, blas **out, void *memory, size_t bytes, error *err);
void blas_close(device *card, blas *blas);
void blas_multiply(queue *queue, blas &blas, const HalfGemm &gemm);

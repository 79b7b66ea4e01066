// The kinds of kernel behind the matmul operation. Each DP4A kernel runs all of op's products in one
// launch, and finds ActivationTiles in op.scratch; only the GEMV of a single row forms its own input.
#pragma once

#include "kernels/cuda/backend.cuh"

void run_matvec_dp4a(queue *queue, const matmul_op &op);

// The products are of one type.
bool matmul_dp4a_is_faster(const device *device, const matmul_op &op);
void run_matmul_dp4a(queue *queue, const matmul_op &op);

// op.scratch holds the formed input.
void run_matmul_float(queue *queue, const matmul_op &op, const product &product);

bool suits_tensor_cores(const matrix &weight);
void run_matmul_tensor(queue *queue, const matmul_op &op);

// Numbers the groups of outputs through all the products.
class OutputGroups
{
    int firsts[MAX_PRODUCTS];

  public:
    int count = 0;

    OutputGroups(const matmul_op &op, int group_size)
    {
        for (int i = 0; i < MAX_PRODUCTS; i++) {
            firsts[i] = count;
            count += i < op.n_products ? ceil_div(op.products[i].weight.n_out, group_size) : 0;
        }
    }

    // The product that holds a group, whose number then counts within that product.
    __device__ __forceinline__ const product &find(const matmul_op &op, int &group) const
    {
        int index = 0;
        for (int i = 1; i < MAX_PRODUCTS; i++)
            index += group >= firsts[i];
        group -= firsts[index];
        return op.products[index];
    }
};

// The three kinds of kernel behind the matmul operation.
#pragma once

#include "kernels/cuda/backend.cuh"

// All the products in one launch. It forms a single row itself; for more, op.scratch holds ActivationTiles.
void run_matvec_dp4a(queue *queue, const matmul_op &op);

bool matmul_dp4a_fills_card(const device *device, const matmul_op &op, const product &product);
void run_matmul_dp4a(queue *queue, const matmul_op &op, const product &product);

// op.scratch holds the formed input.
void run_matmul_float(queue *queue, const matmul_op &op, const product &product);

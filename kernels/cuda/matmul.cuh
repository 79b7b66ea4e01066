// The three kinds of kernel behind the matmul operation.
#pragma once

#include "kernels/cuda/backend.cuh"

// Up to this many rows, the GEMV forms and rounds its own input. Beyond, op.scratch holds ActivationTiles.
constexpr int MAX_FUSED_ROWS = 2;

void run_matvec_dp4a(queue *queue, const matmul_op &op); // all the products in one launch

bool matmul_dp4a_fills_card(const device *device, const matmul_op &op, const product &product);
void run_matmul_dp4a(queue *queue, const matmul_op &op, const product &product);

// op.scratch holds the formed input.
void run_matmul_float(queue *queue, const matmul_op &op, const product &product);

#pragma once

#include "kernels/cuda/matmul.cuh"

// Brings the experts of a routing's first *n_rows rows into op's pool. Then the routing names their slots,
// and op's matrices are those of the first slot.
void route_to_slots(queue *queue, experts_op &op, Routing &routing, const int32_t *n_rows);

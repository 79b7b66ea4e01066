#pragma once

#include "kernels/cuda/matmul.cuh"

// Brings the experts of the map's first *n_rows rows into op's cache. Then the map names their frames,
// and op's matrices are those of the first frame.
void map_to_frames(queue *queue, experts_op &op, ExpertMap &map, const int32_t *n_rows);

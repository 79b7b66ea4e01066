#pragma once

#include "kernels/cuda/matmul.cuh"

// Brings the experts of the grouped rows into op's cache. Then the map has their frames,
// and op's matrices are those of the first frame.
void map_to_frames(queue *queue, experts_op &op, ExpertMap &map, const input &grouped);

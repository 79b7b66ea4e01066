// Volta's tensor-core instruction. Each of a warp's four groups of eight lanes multiplies 8 × 4 by 4 × 8.
#pragma once

#include "kernels/cuda/lanes.cuh"

constexpr int MMA_SUMS = 8; // of a lane

INLINE int mma_group()
{
    return lane_id() / 4 % 4;
}

// The row of the left operand, and the column of the right one, whose four values a lane gives.
INLINE int mma_operand_line()
{
    return lane_id() % 4 + lane_id() / 16 * 4;
}

// Where a lane's sum i lies: its row is mma_first_row() + (i & 2), and its column (lane & 2) + (i & 5).
INLINE int mma_first_row()
{
    return lane_id() % 2 + lane_id() / 16 * 4;
}

#define MMA_8X8X4(layouts)                                                                                   \
    asm volatile("mma.sync.aligned.m8n8k4." layouts ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "    \
                 "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"                                   \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]), \
                   "+f"(sums[6]), "+f"(sums[7])                                                              \
                 : "r"(left.x), "r"(left.y), "r"(right.x), "r"(right.y))

INLINE void mma_8x8x4(float *sums, uint2 left, uint2 right)
{
    MMA_8X8X4("row.col");
}

// Here a lane gives term lane % 4 of four rows and of four columns, the later four in the warp's second half.
INLINE void mma_8x8x4_by_terms(float *sums, uint2 left, uint2 right)
{
    MMA_8X8X4("col.row");
}

// Choosing a row's experts, which a narrow step does in the kernel that multiplies them.
#pragma once

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/matmul.cuh"

static_assert(MAX_USED_EXPERTS <= WARP);

// Greater for a better expert: by score with NaN the greatest, and then by the lower index. Never 0.
INLINE unsigned long long merit(float score, int expert)
{
    return (isnan(score) ? ~0ULL : to_key(score + 0)) << 32 | ~uint32_t(expert);
}

// In shared memory, for a whole block. The best of each 32 experts are ranked again among themselves.
class Ranking
{
    alignas(16) unsigned long long merits[MAX_EXPERTS], finalists[MAX_EXPERTS], best[WARP];

  public:
    INLINE void rank(const experts_shape &shape, const float *scores)
    {
        int n_heats = ceil_div(shape.n_experts, WARP), n_finalists = n_heats * shape.n_used;
        ROLLED
        for (int expert = threadIdx.x; expert < n_heats * WARP; expert += blockDim.x) {
            float score = expert < shape.n_experts ? scores[expert] : -INFINITY;
            unsigned long long own = merits[expert] = merit(score, expert);
            __syncwarp(); // the warp's merits are written
            int rank = 0;
            UNROLL
            for (int i = 0; i < WARP; i++)
                rank += merits[expert / WARP * WARP + i] > own;
            if (rank < shape.n_used)
                finalists[expert / WARP * shape.n_used + rank] = own;
        }
        __syncthreads(); // the finalists are written
        ROLLED
        for (int finalist = threadIdx.x; finalist < n_finalists; finalist += blockDim.x) {
            int rank = 0;
#pragma unroll 16
            for (int i = 0; i < n_finalists; i++)
                rank += finalists[i] > finalists[finalist];
            if (rank < shape.n_used)
                best[rank] = finalists[finalist];
        }
        __syncthreads(); // the best are in order
    }

    INLINE int expert(int k) const
    {
        return int(~uint32_t(best[k]));
    }

    // Of the lane's choice under plain routing, by a whole warp.
    INLINE float weight(int n_used) const
    {
        auto score = [&](int k) { return from_key(uint32_t(best[k] >> 32)); };
        float weight = lane_id() < n_used ? expf(score(lane_id()) - score(0)) : 0;
        return weight * reciprocal(reduce_lanes<Sum>(weight));
    }
};

inline matmul_op list_products(const experts_op &op, bool of_shared)
{
    if (of_shared)
        return {{}, {op.shared_gate, op.shared_up, op.shared_down}, op.has_shared ? 3 : 0};
    return {{}, {op.gate, op.down, op.up}, op.up.weight.n_out ? 3 : 2};
}

// Does all of a narrow step's experts in two launches. It makes the choices too, unless op.scores is NULL.
bool suits_narrow_experts(const experts_op &op);
void run_narrow_experts(queue *queue, const experts_op &op, ExpertMap map, float *weights, float *hidden);

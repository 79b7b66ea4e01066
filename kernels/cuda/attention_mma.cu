// Flash attention on Volta's tensor cores, with FP32 sums. A warp's four groups of lanes take the same eight
// queries against different keys or dimensions. Quantized keys and values become FP16 on their way into a
// stage.
#include "kernels/cuda/attention_flash.cuh"
#include "kernels/cuda/mma.cuh"

namespace
{

template <class CacheLayout>
struct TensorMath {
    using Cache = CacheLayout;
    static constexpr int ROWS = 2, KEYS = 16, ROW_LANES_END = 16, LEFT_SWAP = 0;
    static constexpr int FOURS = pass_dimensions(Cache::D) / 32;
    static constexpr bool int8_products = false, shifts_keys = false;
    using ValueSums = float[FOURS][MMA_SUMS];

    // A lane's sums lie in the columns whose bit 1 is the lane's. Keys and dimensions are dealt to the
    // columns so that those sums are neighbours, and so that reading the operands meets no bank conflict.
    static INLINE int query(int r) { return warp_id() * WARP_QUERIES + mma_first_row() + 2 * r; }
    static INLINE int first_key() { return KEYS * (lane_id() / 2 % 8); }
    static INLINE int four(int n) { return 8 * n + lane_id() % 8 / 2 * 2 + mma_group() / 2; }
    static INLINE int operand_in_four() { return lane_id() % 2 + lane_id() / 16 * 2; }
    static INLINE int sum_index(int r, int i) { return i % 2 + 2 * r + i % 4 / 2 * 4; }

    template <int Fours, int Stride, class Column>
    static INLINE void multiply(float (&sums)[Fours][MMA_SUMS], const uint4 (*rows)[Stride], int first_chunk,
                                Column column)
    {
        UNROLL
        for (int chunk = 0; chunk < STAGE_CHUNKS; chunk++) {
            uint4 left = rows[warp_id() * WARP_QUERIES + mma_operand_line()][first_chunk + chunk],
                  right[Fours];
            UNROLL
            for (int n = 0; n < Fours; n++)
                right[n] = column(n)[chunk * Stage::CHUNK_STRIDE];
            UNROLL
            for (int n = 0; n < Fours; n++)
                mma_8x8x4(sums[n], {left.x, left.y}, {right[n].x, right[n].y});
            UNROLL
            for (int n = 0; n < Fours; n++)
                mma_8x8x4(sums[n], {left.z, left.w}, {right[n].z, right[n].w});
        }
    }

    static INLINE float total(const ValueSums &sums, int r, int d) { return sums[d / 4][sum_index(r, d)]; }

    static INLINE void add_values(ValueSums &sums, const Shared<TensorMath> &shared, Stage &stage,
                                  int first_chunk)
    {
        multiply(sums, shared.probabilities, first_chunk,
                 [&](int n) { return stage.dimension(four(n), operand_in_four()); });
    }

    static INLINE void score(float (&scores)[ROWS][KEYS], const Shared<TensorMath> &shared, Stage &stage,
                             int index)
    {
        float sums[KEYS / 4][MMA_SUMS];
        UNROLL
        for (int i = 0; i < ROWS * KEYS; i++)
            sums[i % KEYS / 4][sum_index(i / KEYS, i)] = scores[i / KEYS][i % KEYS];
        multiply(sums, shared.queries, index * STAGE_CHUNKS,
                 [&](int n) { return stage.key(first_key() / 8 + n / 2, n % 2 * 4 + operand_in_four()); });
        UNROLL
        for (int i = 0; i < ROWS * KEYS; i++)
            scores[i / KEYS][i % KEYS] = sums[i % KEYS / 4][sum_index(i / KEYS, i)];
    }
};

template <class Cache>
__global__ void __launch_bounds__(FLASH_THREADS, 1) attention_mma(const __grid_constant__ Attention args)
{
    flash_attention<TensorMath<Cache>>(args);
}

} // namespace

Attention run_attention_mma(queue *queue, const attention_op &op)
{
    Attention args;
    visit_cache(op.shape, [&](auto cache) {
        args = launch_flash<TensorMath<decltype(cache)>>(queue, attention_mma<decltype(cache)>, op);
    });
    queue->tallies[TALLY_attention_mma]++;
    return args;
}

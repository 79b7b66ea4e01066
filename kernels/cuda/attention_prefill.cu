// Flash attention without tensor cores. Products are packed FP16, which reach FP32 sums after at most 64
// terms, or DP4A for quantized keys.
#include "kernels/cuda/attention_flash.cuh"

namespace
{

template <class CacheLayout>
struct PackedMath {
    using Cache = CacheLayout;
    static constexpr int ROWS = 4, KEYS = 8, COLUMN_LANES = 16, ROW_LANES_END = WARP;
    static constexpr int FOURS = pass_dimensions(Cache::D) / 4 / COLUMN_LANES;
    static constexpr bool int8_products = Cache::has_key_codes;
    // A shift of all keys changes no softmax. It takes out a large bias, which would swamp FP16 sums.
    static constexpr bool shifts_keys = !int8_products;
    // Word i of one 16-byte load would meet word i of another, in the same bank of registers. So the left
    // operand's words are swapped in pairs.
    static constexpr int LEFT_SWAP = 1;
    using ValueSums = half2[ROWS][4 * FOURS];

    // Neighbouring lanes read the same column, which halves the cost of a 16-byte read.
    static INLINE int column_lane() { return lane_id() / 2; }
    static INLINE int query(int r) { return warp_id() * WARP_QUERIES + lane_id() % 2 * ROWS + r; }
    static INLINE int first_key() { return KEYS * column_lane(); }
    static INLINE int four(int n) { return n * COLUMN_LANES + column_lane(); }

    // sums[r][c] += rows[r][first_chunk ...] · column(c), even and odd terms apart.
    template <int Columns, int Stride, class Column>
    static INLINE void multiply(half2 (&sums)[ROWS][Columns], const uint4 (*rows)[Stride], int first_chunk,
                                Column column)
    {
        UNROLL
        for (int chunk = 0; chunk < STAGE_CHUNKS; chunk++) {
            Halves left[ROWS];
            UNROLL
            for (int r = 0; r < ROWS; r++)
                left[r] = bit_cast<Halves>(uint4(rows[query(r)][first_chunk + chunk]));
            UNROLL
            for (int c = 0; c < Columns; c++) {
                Halves right = bit_cast<Halves>(uint4(column(c)[chunk * Stage::CHUNK_STRIDE]));
                UNROLL
                for (int i = 0; i < CHUNK / 2 * ROWS; i++)
                    sums[i % ROWS][c] =
                        __hfma2(left[i % ROWS][i / ROWS ^ LEFT_SWAP], right[i / ROWS], sums[i % ROWS][c]);
            }
        }
    }

    template <int Columns>
    static INLINE float total(const half2 (&sums)[ROWS][Columns], int r, int c)
    {
        return __half2float(__low2half(sums[r][c]) + __high2half(sums[r][c]));
    }

    static INLINE void add_values(ValueSums &sums, const Shared<PackedMath> &shared, Stage &stage,
                                  int first_chunk)
    {
        multiply(sums, shared.probabilities, first_chunk,
                 [&](int c) { return stage.dimension(four(c / 4), c % 4); });
    }

    static INLINE void score_halves(float (&scores)[ROWS][KEYS], const Shared<PackedMath> &shared,
                                    Stage &stage, int index)
    {
        half2 sums[ROWS][KEYS] = {};
        multiply(sums, shared.queries, index * STAGE_CHUNKS,
                 [&](int c) { return stage.key(column_lane(), c); });
        UNROLL
        for (int i = 0; i < ROWS * KEYS; i++)
            scores[i / KEYS][i % KEYS] += total(sums, i / KEYS, i % KEYS);
    }

    static INLINE void score_codes(float (&scores)[ROWS][KEYS], const Shared<PackedMath> &shared,
                                   Stage &stage, int index)
    {
        constexpr int GROUPS = Cache::D / SCALE_DIMS / Stager<PackedMath>::KEY_STAGES;
        using Codes = Vector<int, 4>;
        ROLLED
        for (int g = 0; g < GROUPS; g++) {
            int group = index * GROUPS + g, dots[ROWS][KEYS] = {};
            UNROLL
            for (int chunk = 0; chunk < 2; chunk++) {
                Codes q[ROWS];
                UNROLL
                for (int r = 0; r < ROWS; r++)
                    q[r] = bit_cast<Codes>(uint4(shared.queries[query(r)][2 * group + chunk]));
                UNROLL
                for (int c = 0; c < KEYS; c++) {
                    Codes k = bit_cast<Codes>(
                        uint4(stage.key(column_lane(), c)[(2 * g + chunk) * Stage::CHUNK_STRIDE]));
                    UNROLL
                    for (int i = 0; i < 4 * ROWS; i++)
                        dots[i % ROWS][c] =
                            __dp4a(q[i % ROWS][i / ROWS ^ LEFT_SWAP], k[i / ROWS], dots[i % ROWS][c]);
                }
            }
            Halves key_scales = *reinterpret_cast<const Halves *>(&stage.key_scales[g][first_key()]);
            Four query_scales = load_vector<ROWS>(&shared.query_scales[group][query(0)]);
            UNROLL
            for (int i = 0; i < ROWS * KEYS; i++) {
                int r = i / KEYS, c = i % KEYS;
                scores[r][c] =
                    fmaf(float(dots[r][c]) * query_scales[r], half_at(key_scales, c), scores[r][c]);
            }
        }
    }

    static INLINE void score(float (&scores)[ROWS][KEYS], const Shared<PackedMath> &shared, Stage &stage,
                             int index)
    {
        if constexpr (int8_products)
            score_codes(scores, shared, stage, index);
        else
            score_halves(scores, shared, stage, index);
    }
};

template <class Cache>
__global__ void __launch_bounds__(FLASH_THREADS, 1) attention_prefill(const __grid_constant__ Attention args)
{
    flash_attention<PackedMath<Cache>>(args);
}

} // namespace

Attention run_attention_prefill(queue *queue, const attention_op &op)
{
    Attention args;
    visit_cache(op.shape, [&](auto cache) {
        args = launch_flash<PackedMath<decltype(cache)>>(queue, attention_prefill<decltype(cache)>, op);
    });
    queue->tallies[TALLY_attention_prefill]++;
    return args;
}

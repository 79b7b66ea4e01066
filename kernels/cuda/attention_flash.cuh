// Flash attention for spans of several rows. A warp owns eight queries from start to end, so only staging
// needs a barrier. Its two kernels differ in `Math`, which has the products and says what a thread holds:
//
//   ROWS queries                    query(r) in the block; lanes that differ in bits 2 up to ROW_LANES_END
//   share them KEYS keys of a tile             from first_key() FOURS × 4 dimensions of a pass  four(n) in
//   the stage score(scores, …), add_values(sums, …), total(sums, r, dimension)
#pragma once

#include "kernels/cuda/attention_tiles.cuh"

// A thread's queries: their softmax so far, and its dimensions of their results.
template <class Math>
struct Softmax {
    static constexpr int ROWS = Math::ROWS, KEYS = Math::KEYS, PASS_DIMS = 4 * Math::FOURS;
    static constexpr int DIMS = PASS_DIMS * Stager<Math>::VALUE_PASSES;
    float results[ROWS][DIMS] = {}, greatest[ROWS], sums[ROWS] = {};
    float worth[ROWS]; // of a stored probability of 1
    Rescaler rescaler;

    INLINE Softmax()
    {
        UNROLL
        for (float &score : greatest)
            score = NO_SCORE;
    }

    // A tile's probabilities are stored to sum to 1/2, so that P·V neither overflows nor underflows FP16.
    INLINE void add_tile(Shared<Math> &shared, const attention_op &op, float (&scores)[ROWS][KEYS])
    {
        float tile_greatest[ROWS];
        bool all_ones = true;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            tile_greatest[r] = greatest[r];
            UNROLL
            for (float score : scores[r])
                tile_greatest[r] = max(tile_greatest[r], score);
            all_ones &= tile_greatest[r] == greatest[r];
        }
        if (!rescaler.can_skip(op, all_ones))
            rescale(tile_greatest);
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float sum = 0;
            UNROLL
            for (float &score : scores[r])
                sum += score = exp2_fast(score - greatest[r]);
            sum = reduce_lanes<Sum, 2, Math::ROW_LANES_END>(sum);
            sums[r] += sum;
            worth[r] = 2 * sum + 1e-30F;
            UNROLL
            for (int first = 0; first < KEYS; first += CHUNK) {
                Vector<float, CHUNK> probabilities;
                UNROLL
                for (int i = 0; i < CHUNK; i++)
                    probabilities[i] = scores[r][first + i] * reciprocal(worth[r]);
                shared.probabilities[Math::query(r)][(Math::first_key() + first) / CHUNK] =
                    as_left_operand<Math>(to_halves(probabilities));
            }
        }
    }

    INLINE void start_with_sinks(const Shared<Math> &shared)
    {
        UNROLL
        for (int r = 0; r < ROWS; r++)
            greatest[r] = shared.sinks[Math::query(r)], sums[r] = 1;
    }

    INLINE void rescale(const float (&tile_greatest)[ROWS])
    {
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float next = reduce_lanes<Max, 2, Math::ROW_LANES_END>(tile_greatest[r]),
                  factor = exp2_fast(greatest[r] - next);
            greatest[r] = next;
            sums[r] = __fmul_rn(sums[r], factor);
            UNROLL
            for (float &result : results[r])
                result = __fmul_rn(result, factor);
        }
    }

    INLINE void add_pass(int pass, const typename Math::ValueSums &products)
    {
        UNROLL
        for (int i = 0; i < ROWS * PASS_DIMS; i++) {
            int r = i / PASS_DIMS, d = i % PASS_DIMS;
            results[r][pass * PASS_DIMS + d] += worth[r] * Math::total(products, r, d);
        }
    }

    INLINE void store(const Attention &args, const Tile &tile, int split) const
    {
        rescaler.report(args.op);
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            if (Math::query(r) >= tile.n_queries)
                break;
            int item = tile.item(args.op, Math::query(r));
            UNROLL
            for (int d = 0; d < DIMS; d += 4) {
                const float *values = results[r] + d;
                int first = Stager<Math>::first_dimension(d / PASS_DIMS, Math::four(d % PASS_DIMS / 4));
                store_result<Math::Cache::D>(args, split, item, first,
                                             {values[0], values[1], values[2], values[3]}, greatest[r],
                                             sums[r]);
            }
        }
    }
};

// The position of a thread's query r, counted from the thread's first key in the tile at `first`.
template <class Math>
INLINE int own_key(const Tile &tile, int first, int r)
{
    return tile.span.position + tile.row_in_span(Math::query(r)) - first - Math::first_key();
}

template <class Math>
INLINE void hide_later_keys(float (&scores)[Math::ROWS][Math::KEYS], const Tile &tile, int first)
{
    UNROLL
    for (int r = 0; r < Math::ROWS; r++) {
        int last = own_key<Math>(tile, first, r);
        UNROLL
        for (int key = 0; key < Math::KEYS; key++)
            scores[r][key] = key <= last ? scores[r][key] : -INFINITY;
    }
}

template <class Math>
INLINE void hide_earlier_keys(float (&scores)[Math::ROWS][Math::KEYS], const Tile &tile, int first,
                              int window)
{
    UNROLL
    for (int r = 0; r < Math::ROWS; r++) {
        int last = own_key<Math>(tile, first, r);
        UNROLL
        for (int key = 0; key < Math::KEYS; key++)
            scores[r][key] = key > last - window ? scores[r][key] : -INFINITY;
    }
}

template <class Math>
INLINE void flash_attention(const Attention &args)
{
    using Staging = Stager<Math>;
    extern __shared__ uint4 memory[];
    auto &shared = *reinterpret_cast<Shared<Math> *>(memory);
    const attention_op &op = args.op;
    Tile tile;
    int split = blockIdx.y, first = split * TILE_KEYS, stride = args.splits * TILE_KEYS;
    if (!find_tile<QUERIES>(tile, op) || first > tile.last_position)
        return;
    first += window_start(op, tile.span.position + tile.row_in_span(0)) / PAGE_TOKENS * PAGE_TOKENS;
    bool has_queries = WARP_QUERIES * uniform_warp_id() < tile.n_queries;
    auto pages_at = [&](int position) {
        return int2{tile.page(op, position), tile.page(op, position + PAGE_TOKENS)};
    };

    int2 pages = pages_at(first);
    Staging stager;
    stager.fetch_keys(op, tile, pages, 0);
    stage_queries(shared, op, tile);
    __syncthreads(); // the reference key is written

    Softmax<Math> softmax;
    if (op.sinks && split == 0) {
        stage_sinks(shared, op, tile);
        softmax.start_with_sinks(shared);
    }
    // One barrier a stage is enough: it also says that the stage before the last has been read.
    for (int turn = 0; first <= tile.last_position; first += stride) {
        int2 next_pages = pages_at(first + stride);
        float scores[Math::ROWS][Math::KEYS] = {};
        ROLLED
        for (int index = 0; index < Staging::KEY_STAGES; index++, turn ^= 1) {
            stager.store_keys(shared.stages[turn], shared, index);
            if (index + 1 < Staging::KEY_STAGES)
                stager.fetch_keys(op, tile, pages, index + 1);
            else
                stager.fetch_values(op, tile, pages.x, 0);
            __syncthreads();
            if (has_queries)
                Math::score(scores, shared, shared.stages[turn], index);
        }
        if (first + TILE_KEYS > tile.span.position)
            hide_later_keys<Math>(scores, tile, first);
        if (tile.last_position - first >= op.window)
            hide_earlier_keys<Math>(scores, tile, first, op.window);
        if (has_queries)
            softmax.add_tile(shared, op, scores);

        UNROLL
        for (int pass = 0; pass < Staging::VALUE_PASSES; pass++) {
            typename Math::ValueSums sums = {};
            ROLLED
            for (int page = 0; page < 2; page++, turn ^= 1) {
                stager.store_values(shared.stages[turn], tile,
                                    tile.last_position + 1 - first - page * PAGE_TOKENS);
                if (page == 0 || pass + 1 < Staging::VALUE_PASSES)
                    stager.fetch_values(op, tile, page ? pages.x : pages.y, pass + page);
                else
                    stager.fetch_keys(op, tile, next_pages, 0);
                __syncthreads();
                if (has_queries)
                    Math::add_values(sums, shared, shared.stages[turn], page * STAGE_CHUNKS);
            }
            softmax.add_pass(pass, sums);
        }
        pages = next_pages;
    }
    softmax.store(args, tile, split);
}

template <class Math>
Attention launch_flash(queue *queue, void (*kernel)(Attention), const attention_op &op)
{
    static_assert(sizeof(Shared<Math>) <= VOLTA_SHARED_BYTES);
    const step_shape &bounds = op.step.shape;
    int n_kv = op.shape.n_kv_heads, n_tiles = ceil_div(bounds.max_rows * (op.shape.n_heads / n_kv), QUERIES);
    int n_more = min(bounds.max_rows, QUERIES) - 1 + PAGE_TOKENS - 1; // later rows, and the start of a page
    int splits =
        choose_splits(queue->device->n_cores, n_tiles * n_kv, QUERIES, useful_splits(op, n_more, TILE_KEYS));
    Attention args = split_attention(op, bounds.max_rows, splits, TILE_KEYS);
    dim3 blocks((n_tiles + bounds.max_spans - 1) * n_kv, splits); // each span can end in part of a tile
    launch(queue, kernel, {blocks, FLASH_THREADS, sizeof(Shared<Math>)}, args);
    return args;
}

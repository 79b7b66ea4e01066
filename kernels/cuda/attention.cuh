// What the attention kernels share. Each can deal a row's keys out to several blocks, a tile at a time
// in turn; the blocks then leave partial results, which one more kernel combines in a fixed order.
// The dealing starts where the window does. A block that gets no key still leaves an empty result, unless its
// split lies past the row's position even when counted from 0: so combining need not know of windows.
#pragma once

#include "kernels/cuda/kv_page.cuh"

// Scores are in powers of two. The running maximum starts finite, so that no difference is NaN.
constexpr float NO_SCORE = -1e30F;

struct Attention {
    attention_op op; // with a window of INT32_MAX for none
    int splits;
    int tile_keys;
    int n_items;     // rows × heads that the partial results have room for
    float *partials; // [split][item][D], not yet divided by the sum
    float2 *weights; // [split][item]: the greatest score, and the sum of 2^(score − greatest)
};

constexpr int MAX_PARTIALS_PER_SM = 256; // splits × items

// The most splits that can get a tile, of a window and n_more keys beside it.
int useful_splits(const attention_op &op, int n_more, int tile_keys);
Attention split_attention(const attention_op &op, int max_rows, int splits, int tile_keys);
Attention run_attention_decode(queue *queue, const attention_op &op);
Attention run_attention_prefill(queue *queue, const attention_op &op);
Attention run_attention_mma(queue *queue, const attention_op &op);

INLINE int window_start(const attention_op &op, int position)
{
    return max(0, position + 1 - op.window);
}

// The decode kernel takes so many of a step's first rows.
INLINE int count_decoded_rows(const attention_op &op)
{
    return op.step.shape.max_rows <= NARROW_ROWS ? op.step.counts->n_rows : op.step.counts->n_decodes;
}

// An item is one head of one row.
template <int D>
INLINE const float *query_of(const attention_op &op, int item)
{
    return op.q + size_t(item) * (op.shape.gated ? 2 * D : D);
}

// Eight dimensions of a query, scaled to give scores.
template <int D>
INLINE Vector<float, 8> load_query(const attention_op &op, int item, int first)
{
    Vector<float, 8> q = load_vector<8>(query_of<D>(op, item) + first);
    UNROLL
    for (int i = 0; i < 8; i++)
        q[i] *= op.scale * float(M_LOG2E);
    return q;
}

using Four = Vector<float, 4>;

template <int D>
INLINE void store_output(const attention_op &op, int item, int first, Four values, float sum)
{
    bool is_gated = op.shape.gated && op.shape.value_type == TYPE_F16; // or else once it is transformed back
    Four gate = is_gated ? load_vector<4>(query_of<D>(op, item) + D + first) : Four();
    UNROLL
    for (int i = 0; i < 4; i++)
        values[i] *= reciprocal(sum) * (is_gated ? sigmoid(gate[i]) : 1);
    store_vector(op.out + size_t(item) * D + first, values);
}

// Four dimensions of a block's result.
template <int D>
INLINE void store_result(const Attention &args, int split, int item, int first, Four values, float greatest,
                         float sum)
{
    if (args.splits == 1)
        return store_output<D>(args.op, item, first, values, sum);
    size_t at = size_t(split) * args.n_items + item;
    store_vector(args.partials + at * D + first, values);
    if (first == 0)
        args.weights[at] = {greatest, sum};
}

// Once the maximum has settled, most tiles would multiply the results by exactly 1.
class Rescaler
{
    int skipped = 0;

  public:
    INLINE bool can_skip(const attention_op &op, bool all_ones)
    {
        bool skip = op.skip_unit_rescale && __all_sync(ALL_LANES, all_ones);
        skipped += skip;
        return skip;
    }
    INLINE void report(const attention_op &op) const
    {
        if (skipped && lane_id() == 0)
            atomicAdd(reinterpret_cast<unsigned long long *>(op.rescales_skipped), skipped);
    }
};

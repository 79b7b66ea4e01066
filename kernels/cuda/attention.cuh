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
// The fewest splits that leave few SMs idle in the last wave.
int choose_splits(int n_sms, int n_blocks, int block_queries, int most);
Attention split_attention(const attention_op &op, int max_rows, int splits, int tile_keys);
Attention run_attention_decode(queue *queue, const attention_op &op);
Attention run_attention_prefill(queue *queue, const attention_op &op);
Attention run_attention_mma(queue *queue, const attention_op &op);
Attention run_attention_strips(queue *queue, const attention_op &op, bool decodes);

INLINE int window_start(const attention_op &op, int position)
{
    return max(0, position + 1 - op.window);
}

// The decode kernel takes so many of a step's first rows.
INLINE int count_decoded_rows(const attention_op &op)
{
    return op.step.shape.max_rows <= NARROW_ROWS || op.chosen ? op.step.counts->n_rows
                                                              : op.step.counts->n_decodes;
}

// A block's part of the work, where it has several queries of one KV head.
struct Tile {
    step_span span;
    int group, kv_head;
    int first_query, n_queries; // counted through the span's rows, a group of heads each
    int last_position;
    int n_valid; // positions up to the last that the cache still holds: earlier ones may be NaN

    INLINE int row_in_span(int query) const { return (first_query + min(query, n_queries - 1)) / group; }
    INLINE int item(const attention_op &op, int query) const
    {
        int head = (first_query + min(query, n_queries - 1)) % group;
        return (span.first_row + row_in_span(query)) * op.shape.n_heads + kv_head * group + head;
    }
    INLINE int page(const attention_op &op, int position) const
    {
        return page_of(op.cache.pages, span.slot, min(position, last_position));
    }
    // Of its span's.
    INLINE void take_queries(const attention_op &op, int first, int most)
    {
        first_query = first;
        n_queries = min(most, span.n_rows * group - first);
        last_position = span.position + row_in_span(most - 1);
        n_valid = last_position + 1 - window_start(op, span.position);
    }
};

// Late tiles see more keys, so they start first.
template <int Queries>
INLINE bool find_tile(Tile &tile, const attention_op &op)
{
    tile.group = op.shape.n_heads / op.shape.n_kv_heads;
    tile.kv_head = blockIdx.x % op.shape.n_kv_heads;
    int index = (gridDim.x - 1 - blockIdx.x) / op.shape.n_kv_heads;
    for (int s = op.step.counts->n_decodes; s < op.step.counts->n_spans; s++) {
        int n_queries = op.step.spans[s].n_rows * tile.group;
        if (index * Queries < n_queries) {
            tile.span = op.step.spans[s];
            tile.take_queries(op, index * Queries, Queries);
            return true;
        }
        index -= ceil_div(n_queries, Queries);
    }
    return false;
}

// As a score, for the one split that counts it.
INLINE float sink_of(const attention_op &op, int item, int split)
{
    return op.sinks && split == 0 ? op.sinks[item % op.shape.n_heads] * float(M_LOG2E) : NO_SCORE;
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

// Queries and probabilities are the left operands.
template <class Math>
INLINE uint4 as_left_operand(const Halves &halves)
{
    auto words = bit_cast<uint4>(halves);
    return Math::LEFT_SWAP ? uint4{words.y, words.x, words.w, words.z} : words;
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

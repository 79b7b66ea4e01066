// Attention row by row, which is bound by reading the cache. A team of warps serves four query heads of one
// row and KV head. Each warp keeps a softmax of its own over 8 KiB of the cache at a time, so the loop has no
// barrier, and always has the next keys or values on their way.
//
// A round's rows read the same keys at the same time, so memory is read once for all: two teams share a block
// and its L1, and neighbouring blocks the L2.
#include "kernels/cuda/attention.cuh"

namespace
{

constexpr int THREADS = 192, WARPS = THREADS / WARP, TEAMS_PER_SM = 2; // the first two, of a team
constexpr int HEADS = 4;
constexpr int LANE_DIMS = 64; // of one key, in Q·K

constexpr __host__ __device__ int warp_keys(int head_size)
{
    return WARP * LANE_DIMS / head_size;
}

// A lane's share of Q·K. `query` is the same dimensions of each head, in shared memory.
template <int D, int Bits>
struct KeyPart {
    static constexpr int GROUPS = LANE_DIMS / SCALE_DIMS, CHUNKS = GROUPS * Bits / 4;
    struct Query {
        Vector<int, 4> codes[HEADS][2 * GROUPS];
        Four scales[GROUPS];

        INLINE void store(int head, int first, const Vector<float, 8> &q)
        {
            Int8Group rounded = round_to_int8<SCALE_DIMS / 8>(q);
            reinterpret_cast<uint2 *>(codes[head])[first / 8] = rounded.codes;
            if (first % SCALE_DIMS == 0)
                scales[first / SCALE_DIMS][head] = rounded.scale * code_worth(Bits);
        }
    };
    uint4 chunks[CHUNKS];
    half scales[GROUPS];

    INLINE void load(const KeyPage<D, Bits> &page, int part, int token)
    {
        UNROLL
        for (int c = 0; c < CHUNKS; c++)
            chunks[c] = __ldg(&page.chunks[part * CHUNKS][token] + c * PAGE_TOKENS);
        UNROLL
        for (int g = 0; g < GROUPS; g++)
            scales[g] = __ldg(&page.scales[part * GROUPS + g][token]);
    }
    INLINE Four dot(const Query &query) const
    {
        Four sums = {};
        UNROLL
        for (int g = 0; g < GROUPS; g++) {
            Four query_scales = query.scales[g];
            UNROLL
            for (int h = 0; h < HEADS; h++) {
                int dot = 0;
                UNROLL
                for (int c = 2 * g; c < 2 * g + 2; c++) {
                    Vector<int, 4> q = query.codes[h][c],
                                   k = bit_cast<Vector<int, 4>>(KeyPage<D, Bits>::codes(chunks, c));
                    UNROLL
                    for (int i = 0; i < 4; i++)
                        dot = __dp4a(q[i], k[i], dot);
                }
                sums[h] = fmaf(float(dot), query_scales[h] * __half2float(scales[g]), sums[h]);
            }
        }
        return sums;
    }
};

template <int D>
struct KeyPart<D, 16> {
    struct Query {
        Four values[HEADS][LANE_DIMS / 4];
        Four to_other_banks;

        INLINE void store(int head, int first, const Vector<float, 8> &q)
        {
            store_vector(&values[head][first / 4][0], q);
        }
    };
    uint4 chunks[LANE_DIMS / CHUNK];

    INLINE void load(const KeyPage<D, 16> &page, int part, int token)
    {
        UNROLL
        for (int c = 0; c < LANE_DIMS / CHUNK; c++)
            chunks[c] = __ldg(&page.chunks[part * LANE_DIMS / CHUNK][token] + c * PAGE_TOKENS);
    }
    INLINE Four dot(const Query &query) const
    {
        Four sums = {};
        UNROLL
        for (int d = 0; d < LANE_DIMS; d += 4) {
            UNROLL
            for (int h = 0; h < HEADS; h++) {
                Four q = query.values[h][d / 4];
                UNROLL
                for (int i = 0; i < 4; i++)
                    sums[h] =
                        fmaf(q[i], half_at(bit_cast<Halves>(chunks[d / CHUNK]), d % CHUNK + i), sums[h]);
            }
        }
        return sums;
    }
};

template <class Cache>
struct Shared {
    static constexpr int D = Cache::D;
    typename KeyPart<D, Cache::KEY_BITS>::Query queries[D / LANE_DIMS];
    Four probabilities[WARPS][warp_keys(D)]; // [head]
    alignas(16) float results[WARPS][HEADS][D];
    Four greatest[WARPS], sums[WARPS];
};

// Where a warp's next keys lie, if they are consecutive.
struct InPage {
    int page;
    unsigned first;
};

// In Q·K a lane is (key, part of the dimensions); in P·V it is (eight dimensions, chunk of the keys).
template <class Cache>
class WarpAttention
{
    static constexpr int D = Cache::D, KEYS = warp_keys(D), DIM_LANES = D / 8;
    const int key = lane_id() % KEYS, part = lane_id() / KEYS;
    const int dim_lane = lane_id() % DIM_LANES, chunk = lane_id() / DIM_LANES;

    KeyPart<D, Cache::KEY_BITS> keys;
    typename Cache::Values::Chunk values[8];
    Four results[8] = {}; // [dimension][head]
    Four greatest = {NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE}, sums = {};
    Rescaler rescaler;

  public:
    INLINE void load_keys(const attention_op &op, int kv_head, InPage at)
    {
        keys.load(Cache::keys(op, at.page, kv_head), part, at.first % PAGE_TOKENS + key);
    }

    INLINE void load_values(const attention_op &op, int kv_head, InPage at)
    {
        const auto &page = Cache::values(op, at.page, kv_head);
        UNROLL
        for (int i = 0; i < 8; i++)
            values[i] = page.load(at.first % PAGE_TOKENS / CHUNK + chunk, dim_lane, i);
    }

    // A sparse warp's keys are two blocks, each given by the index of its first token among all the pages'.
    INLINE void load_keys(const attention_op &op, int kv_head, uint2 blocks)
    {
        static_assert(KEYS == 2 * SPARSE_BLOCK);
        unsigned index = (key < SPARSE_BLOCK ? blocks.x : blocks.y) + key % SPARSE_BLOCK;
        keys.load(Cache::keys(op, index / PAGE_TOKENS, kv_head), part, index % PAGE_TOKENS);
    }

    INLINE void load_values(const attention_op &op, int kv_head, uint2 blocks)
    {
        UNROLL
        for (int i = 0; i < 2 * 8; i++) {
            unsigned index = i / 8 ? blocks.y : blocks.x;
            Cache::values(op, index / PAGE_TOKENS, kv_head)
                .load_half(values[i % 8], i / 8, index % PAGE_TOKENS, dim_lane, i % 8);
        }
    }

    INLINE Four score(const Shared<Cache> &shared) const { return keys.dot(shared.queries[part]); }

    INLINE void softmax(Shared<Cache> &shared, const attention_op &op, Four scores, int n_keys)
    {
        bool is_seen = unsigned(n_keys - 1 - key) < unsigned(op.window); // a later key's distance wraps
        bool all_ones = true;
        UNROLL
        for (int h = 0; h < HEADS; h++) {
            scores[h] = reduce_lanes<Sum, KEYS>(scores[h]);
            scores[h] = is_seen ? scores[h] : -INFINITY;
            all_ones &= scores[h] <= greatest[h];
        }
        if (!rescaler.can_skip(op, all_ones)) {
            UNROLL
            for (int h = 0; h < HEADS; h++) {
                float next = max(greatest[h], reduce_lanes<Max, 1, KEYS>(scores[h]));
                float factor = exp2_fast(greatest[h] - next);
                greatest[h] = next;
                sums[h] = __fmul_rn(sums[h], factor);
                UNROLL
                for (int i = 0; i < 8; i++)
                    results[i][h] = __fmul_rn(results[i][h], factor);
            }
        }
        UNROLL
        for (int h = 0; h < HEADS; h++) {
            scores[h] = exp2_fast(scores[h] - greatest[h]);
            sums[h] += scores[h];
        }
        if (part == 0)
            shared.probabilities[warp_id()][key] = scores;
        __syncwarp(); // the probabilities are written
    }

    INLINE void add_values(const Shared<Cache> &shared, const attention_op &op, int n_keys)
    {
        Halves halves[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            halves[i] = values[i].halves(i);
        if (n_keys < KEYS || n_keys > op.window) {
            UNROLL
            for (int i = 0; i < 8; i++)
                halves[i] = drop_tokens(keep_tokens(halves[i], n_keys - chunk * CHUNK),
                                        max(0, n_keys - op.window) - chunk * CHUNK);
        }
        UNROLL
        for (int token = 0; token < CHUNK; token++) {
            Four probability = shared.probabilities[warp_id()][chunk * CHUNK + token];
            UNROLL
            for (int i = 0; i < 8; i++)
                add_scaled(results[i], probability, half_at(halves[i], token));
        }
    }

    INLINE void finish(Shared<Cache> &shared, const attention_op &op)
    {
        UNROLL
        for (int h = 0; h < HEADS; h++) {
            sums[h] = reduce_lanes<Sum, 1, KEYS>(sums[h]);
            Vector<float, 8> dimensions;
            UNROLL
            for (int i = 0; i < 8; i++)
                dimensions[i] = reduce_lanes<Sum, DIM_LANES>(results[i][h]);
            if (chunk == 0)
                store_vector(&shared.results[warp_id()][h][8 * dim_lane], dimensions);
        }
        if (lane_id() == 0)
            shared.greatest[warp_id()] = greatest, shared.sums[warp_id()] = sums;
        rescaler.report(op);
    }
};

// Four dimensions of one head, over all the warps.
template <class Cache>
INLINE void merge_warps(const Shared<Cache> &shared, const Attention &args, int split, int item, int head,
                        int first)
{
    float sink = sink_of(args.op, item, split), greatest = sink;
    UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        greatest = max(greatest, shared.greatest[warp][head]);
    float sum = sink != NO_SCORE ? exp2_fast(sink - greatest) : 0;
    Four values = {};
    UNROLL
    for (int warp = 0; warp < WARPS; warp++) {
        float factor = exp2_fast(shared.greatest[warp][head] - greatest);
        sum = fmaf(shared.sums[warp][head], factor, sum);
        add_scaled(values, load_vector<4>(&shared.results[warp][head][first]), factor);
    }
    store_result<Cache::D>(args, split, item, first, values, greatest, sum);
}

// If it is sparse, a row counts only the keys that it sees.
template <class Cache, bool IsSparse>
__global__ void __launch_bounds__(TEAMS_PER_SM *THREADS, 1)
    attention_decode(const __grid_constant__ Attention args)
{
    constexpr int D = Cache::D, KEYS = warp_keys(D);
    extern __shared__ uint4 teams[];
    Shared<Cache> &shared = reinterpret_cast<Shared<Cache> *>(teams)[threadIdx.y];
    const attention_op &op = args.op;
    int group = op.shape.n_heads / op.shape.n_kv_heads, group_blocks = ceil_div(group, HEADS);
    int row = blockIdx.x / group_blocks * blockDim.y + threadIdx.y,
        first_head = blockIdx.x % group_blocks * HEADS;
    int kv_head = blockIdx.y, split = blockIdx.z, n_heads = min(HEADS, group - first_head);
    int first_item = row * op.shape.n_heads + kv_head * group + first_head;

    int query_head = threadIdx.x / (D / 8), query_first = threadIdx.x % (D / 8) * 8;
    Vector<float, 8> q = load_query<D>(op, first_item + min(query_head, n_heads - 1), query_first);
    step_row entry = op.step.rows[row];
    if (row >= count_decoded_rows(op) || split * WARPS * KEYS > entry.position)
        return;

    int first = (window_start(op, entry.position) / KEYS + split * WARPS + warp_id()) * KEYS;
    int stride = args.splits * WARPS * KEYS;
    int last =
        IsSparse ? count_seen({SPARSE_BLOCK, op.sparsity.n_chosen}, entry.position) - 1 : entry.position;
    auto locate = [&](int first) {
        if constexpr (IsSparse) {
            const int32_t *chosen = op.chosen + size_t(row) * (op.sparsity.n_chosen + 1);
            auto block_at = [&](unsigned key) {
                return unsigned(chosen[min(key, unsigned(last)) / SPARSE_BLOCK]);
            };
            return uint2{block_at(first), block_at(first + SPARSE_BLOCK)};
        } else {
            return InPage{page_of(op.cache.pages, entry.slot, min(first, last)), unsigned(first)};
        }
    };
    auto place = locate(first);
    WarpAttention<Cache> warp;
    warp.load_keys(op, kv_head, place);
    if (query_head < HEADS)
        shared.queries[query_first / LANE_DIMS].store(query_head, query_first % LANE_DIMS, q);
    __syncthreads(); // the queries are written

    ROLLED
    for (; first <= last; first += stride) {
        int n_keys = last + 1 - first;
        warp.load_values(op, kv_head, place);
        place = locate(first + stride);
        Four scores = warp.score(shared);
        __syncwarp(); // the last probabilities have been read
        if (stride < n_keys)
            warp.load_keys(op, kv_head, place);
        warp.softmax(shared, op, scores, n_keys);
        warp.add_values(shared, op, n_keys);
    }
    warp.finish(shared, op);
    __syncthreads(); // every warp's results are written
    for (int at = 4 * threadIdx.x; at < n_heads * D; at += 4 * THREADS)
        merge_warps(shared, args, split, first_item + at / D, at / D, at % D);
}

} // namespace

Attention run_attention_decode(queue *queue, const attention_op &op)
{
    // The splits go by the spans alone, so that a row's keys are dealt alike however long its span is.
    int max_spans = min(op.step.shape.max_spans, op.step.shape.max_rows);
    if (op.chosen && !is_narrow(op.step.shape)) // each row has keys of its own
        max_spans = op.step.shape.max_rows;
    int max_rows = is_narrow(op.step.shape) ? op.step.shape.max_rows : max_spans;
    int group_blocks = ceil_div(op.shape.n_heads / op.shape.n_kv_heads, HEADS);
    int splits =
        max(1, TEAMS_PER_SM * queue->device->n_cores / (max_spans * group_blocks * op.shape.n_kv_heads));
    int keys = warp_keys(op.shape.head_size);
    splits = min(splits, useful_splits(op, keys - 1, WARPS * keys));
    if (op.chosen)
        splits = min(splits, ceil_div((op.sparsity.n_chosen + 1) * SPARSE_BLOCK, WARPS * keys));
    Attention args = split_attention(op, max_rows, splits, WARPS * keys);
    int teams = max_rows > max_spans && max_rows % TEAMS_PER_SM == 0 ? TEAMS_PER_SM : 1;
    dim3 blocks(max_rows / teams * group_blocks, op.shape.n_kv_heads, splits);
    visit_cache(op.shape, [&](auto cache) {
        using Cache = decltype(cache);
        auto kernel = op.chosen ? attention_decode<Cache, Cache::D == SPARSE_HEAD_SIZE>
                                : attention_decode<Cache, false>;
        launch(queue, kernel, {blocks, dim3(THREADS, teams), teams * sizeof(Shared<Cache>)}, args);
    });
    queue->tallies[TALLY_attention_decode]++;
    return args;
}

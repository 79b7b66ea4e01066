// Flash attention for spans of several rows, without tensor cores.
//
// A block holds 64 queries in shared memory: consecutive rows with all the heads of one KV group. Keys and
// values pass by in tiles of 128 tokens, through two alternating stages. A warp owns eight queries from start
// to end, so only staging needs a barrier. Products are packed FP16, or DP4A for Q8_0 keys, and reach FP32
// sums after at most 64 terms.
#include "kernels/cuda/attention.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int QUERIES = 64, TILE_KEYS = 128;
constexpr int ROWS = 4, COLUMNS = 8,
              COLUMN_LANES = 16; // a thread has ROWS queries × COLUMNS keys or dimensions
constexpr int STAGE_CHUNKS = 8, STAGE_COLUMNS = COLUMNS * COLUMN_LANES;

// Each odd length spreads a transposing access over the banks.
using Stage = uint4[STAGE_CHUNKS][COLUMNS][COLUMN_LANES + 1];

template <class Cache>
struct Shared {
    static constexpr int CHUNKS = Cache::Keys::CHUNKS;
    Stage stages[2];
    uint4 queries[QUERIES][CHUNKS + 1];
    uint4 probabilities[QUERIES][TILE_KEYS / CHUNK + 1];
    union {
        Halves reference_key[CHUNKS];
        alignas(16) float query_scales[Cache::D / SCALE_DIMS][QUERIES];
    };
};

// Neighbouring lanes read the same column, which halves the cost of a 16-byte read.
INLINE int column_lane()
{
    return lane_id() / 2;
}

INLINE int first_query()
{
    return (2 * warp_id() + lane_id() % 2) * ROWS;
}

// sums[r][c] += rows[r][first_chunk ...] · the stage's column c, even and odd terms apart.
template <int Columns, int Stride>
INLINE void multiply_stage(half2 (&sums)[ROWS][Columns], const uint4 (*rows)[Stride], int first_chunk,
                           const Stage &stage)
{
    UNROLL
    for (int chunk = 0; chunk < STAGE_CHUNKS; chunk++) {
        Halves left[ROWS];
        UNROLL
        for (int r = 0; r < ROWS; r++)
            left[r] = bit_cast<Halves>(uint4(rows[r][first_chunk + chunk]));
        UNROLL
        for (int c = 0; c < Columns; c++) {
            Halves right = bit_cast<Halves>(uint4(stage[chunk][c][column_lane()]));
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                UNROLL
                for (int r = 0; r < ROWS; r++)
                    sums[r][c] = __hfma2(left[r][i], right[i], sums[r][c]);
            }
        }
    }
}

INLINE float total(half2 sums)
{
    return __half2float(__low2half(sums) + __high2half(sums));
}

// The block's part of the work.
struct Tile {
    step_span span;
    int group, kv_head;
    int first_query, n_queries; // counted through the span's rows, a group of heads each
    int last_position;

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
};

// Late tiles see more keys, so they start first.
INLINE bool find_tile(Tile &tile, const attention_op &op)
{
    tile.group = op.shape.n_heads / op.shape.n_kv_heads;
    tile.kv_head = blockIdx.x % op.shape.n_kv_heads;
    int index = (gridDim.x - 1 - blockIdx.x) / op.shape.n_kv_heads;
    for (int s = op.step.counts->n_decodes; s < op.step.counts->n_spans; s++) {
        int n_queries = op.step.spans[s].n_rows * tile.group;
        if (index * QUERIES < n_queries) {
            tile.span = op.step.spans[s];
            tile.first_query = index * QUERIES;
            tile.n_queries = min(QUERIES, n_queries - tile.first_query);
            tile.last_position = tile.span.position + tile.row_in_span(QUERIES - 1);
            return true;
        }
        index -= ceil_div(n_queries, QUERIES);
    }
    return false;
}

// Moves the next stage from the cache through registers, while the present one is multiplied.
template <class Cache>
class Stager
{
    static constexpr int D = Cache::D;
    static constexpr int KEY_CHUNKS = Cache::Keys::CHUNKS < STAGE_CHUNKS ? Cache::Keys::CHUNKS : STAGE_CHUNKS;
    static constexpr int KEY_TURNS = KEY_CHUNKS * TILE_KEYS / THREADS;
    static constexpr int VALUE_COLUMNS = D < STAGE_COLUMNS ? D : STAGE_COLUMNS;
    static constexpr int VALUE_TURNS = STAGE_CHUNKS * VALUE_COLUMNS / THREADS;
    const int key = threadIdx.x % TILE_KEYS, key_chunk = threadIdx.x / TILE_KEYS * KEY_TURNS;
    // A thread's values are of one chunk and one scale.
    const int value_lane = lane_id() % (D / 8), value_first = lane_id() / (D / 8) * VALUE_TURNS;

    union {
        uint4 keys[KEY_TURNS];
        typename Cache::Values::Chunk values[VALUE_TURNS];
    };

  public:
    static constexpr int KEY_STAGES = Cache::Keys::CHUNKS / KEY_CHUNKS;
    static constexpr int VALUE_PASSES = D / VALUE_COLUMNS, PASS_COLUMNS = VALUE_COLUMNS / COLUMN_LANES;

    INLINE Stager() {}

    INLINE void fetch_keys(const attention_op &op, const Tile &tile, int2 pages, int index)
    {
        const auto &page = Cache::keys(op, key < PAGE_TOKENS ? pages.x : pages.y, tile.kv_head);
        UNROLL
        for (int i = 0; i < KEY_TURNS; i++)
            keys[i] =
                __ldg(&page.chunks[index * KEY_CHUNKS + key_chunk][key % PAGE_TOKENS] + i * PAGE_TOKENS);
    }

    // A shift of all keys changes no softmax. It takes out a large bias, which would swamp FP16 sums.
    INLINE void store_keys(Stage &stage, const Shared<Cache> &shared, int index) const
    {
        UNROLL
        for (int i = 0; i < KEY_TURNS; i++) {
            Halves chunk = bit_cast<Halves>(keys[i]);
            if constexpr (!Cache::int8_keys) {
                Halves reference = shared.reference_key[index * KEY_CHUNKS + key_chunk + i];
                UNROLL
                for (int j = 0; j < CHUNK / 2; j++)
                    chunk[j] -= reference[j];
            }
            stage[key_chunk + i][key % COLUMNS][key / COLUMNS] = bit_cast<uint4>(chunk);
        }
    }

    INLINE void fetch_values(const attention_op &op, const Tile &tile, int page, int pass)
    {
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++)
            values[i] = Cache::values(op, page, tile.kv_head)
                            .load(warp_id(), value_lane, pass * VALUE_TURNS + value_first + i);
    }

    INLINE void store_values(Stage &stage, int n_tokens) const
    {
        Halves halves[VALUE_TURNS];
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++)
            halves[i] = values[i].halves();
        if (n_tokens < PAGE_TOKENS) {
            UNROLL
            for (int i = 0; i < VALUE_TURNS; i++)
                halves[i] = keep_tokens(halves[i], n_tokens - warp_id() * CHUNK);
        }
        // Four neighbouring dimensions go to four columns of one thread.
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++) {
            int dimension = value_lane * (VALUE_COLUMNS * 8 / D) + value_first + i;
            int four = dimension / 4;
            stage[warp_id()][four / COLUMN_LANES * 4 + dimension % 4][four % COLUMN_LANES] =
                bit_cast<uint4>(halves[i]);
        }
    }

    // The first dimension of a thread's columns 4n to 4n + 3 in a pass.
    static INLINE int first_dimension(int pass, int n)
    {
        int four = n * COLUMN_LANES + column_lane();
        return 4 * (four * VALUE_PASSES + pass);
    }
};

template <class Cache>
INLINE void stage_queries(Shared<Cache> &shared, const attention_op &op, const Tile &tile)
{
    constexpr int D = Cache::D, LANES = D / 8;
    int lane = threadIdx.x % LANES;
#pragma unroll 4
    for (int query = threadIdx.x / LANES; query < QUERIES; query += THREADS / LANES) {
        Vector<float, 8> q = load_query<D>(op, tile.item(op, query), 8 * lane);
        if constexpr (Cache::int8_keys) {
            Int8Group rounded = round_to_int8<SCALE_DIMS / 8>(q);
            reinterpret_cast<uint2 *>(shared.queries[query])[lane] = rounded.codes;
            if (8 * lane % SCALE_DIMS == 0)
                shared.query_scales[8 * lane / SCALE_DIMS][query] = rounded.scale;
        } else {
            shared.queries[query][lane] = bit_cast<uint4>(to_halves(q));
        }
    }
    if (!Cache::int8_keys && threadIdx.x < LANES) {
        const auto &page = Cache::keys(op, tile.page(op, tile.span.position), tile.kv_head);
        shared.reference_key[lane] = bit_cast<Halves>(page.chunks[lane][tile.span.position % PAGE_TOKENS]);
    }
}

using Scores = Vector<float, COLUMNS>[ROWS]; // of keys COLUMNS · column_lane() and on

template <class Cache>
INLINE void score_stage(Scores &scores, const Shared<Cache> &shared, const Stage &stage, int index,
                        const KeyPage<Cache::D, false> &)
{
    half2 sums[ROWS][COLUMNS] = {};
    multiply_stage(sums, shared.queries + first_query(), index * STAGE_CHUNKS, stage);
    UNROLL
    for (int i = 0; i < ROWS * COLUMNS; i++)
        scores[i / COLUMNS][i % COLUMNS] += total(sums[i / COLUMNS][i % COLUMNS]);
}

template <class Cache>
INLINE void score_stage(Scores &scores, const Shared<Cache> &shared, const Stage &stage, int index,
                        const KeyPage<Cache::D, true> &page)
{
    constexpr int GROUPS = Cache::D / SCALE_DIMS / Stager<Cache>::KEY_STAGES;
    using Codes = Vector<int, 4>;
    ROLLED
    for (int g = 0; g < GROUPS; g++) {
        int group = index * GROUPS + g, dots[ROWS][COLUMNS] = {};
        const half *of_keys = &page.scales[group][column_lane() * COLUMNS % PAGE_TOKENS];
        Halves key_scales = bit_cast<Halves>(__ldg(reinterpret_cast<const uint4 *>(of_keys)));
        UNROLL
        for (int chunk = 0; chunk < 2; chunk++) {
            Codes q[ROWS];
            UNROLL
            for (int r = 0; r < ROWS; r++)
                q[r] = bit_cast<Codes>(uint4(shared.queries[first_query() + r][2 * group + chunk]));
            UNROLL
            for (int c = 0; c < COLUMNS; c++) {
                Codes k = bit_cast<Codes>(uint4(stage[2 * g + chunk][c][column_lane()]));
                UNROLL
                for (int i = 0; i < 4 * ROWS; i++)
                    dots[i % ROWS][c] = __dp4a(q[i % ROWS][i / ROWS], k[i / ROWS], dots[i % ROWS][c]);
            }
        }
        Four query_scales = load_vector<ROWS>(&shared.query_scales[group][first_query()]);
        UNROLL
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            int r = i / COLUMNS, c = i % COLUMNS;
            scores[r][c] = fmaf(float(dots[r][c]) * query_scales[r], half_at(key_scales, c), scores[r][c]);
        }
    }
}

// A thread's queries: their softmax so far, and its dimensions of their results.
template <class Cache>
struct Softmax {
    static constexpr int DIMS = Cache::D / COLUMN_LANES;
    float results[ROWS][DIMS] = {};
    Four greatest = {NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE}, sums = {};
    Four worth; // of a stored probability of 1
    Rescaler rescaler;

    // A tile's probabilities are stored to sum to 1/2, so that P·V neither overflows nor underflows FP16.
    INLINE void add_tile(Shared<Cache> &shared, const attention_op &op, Scores &scores)
    {
        Four tile_greatest;
        bool all_ones = true;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            tile_greatest[r] = greatest[r];
            UNROLL
            for (int c = 0; c < COLUMNS; c++)
                tile_greatest[r] = max(tile_greatest[r], scores[r][c]);
            all_ones &= tile_greatest[r] == greatest[r];
        }
        if (!rescaler.can_skip(op, all_ones))
            rescale(tile_greatest);
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float sum = 0;
            UNROLL
            for (int c = 0; c < COLUMNS; c++)
                sum += scores[r][c] = exp2_fast(scores[r][c] - greatest[r]);
            sum = reduce_lanes<Sum, 2>(sum);
            sums[r] += sum;
            worth[r] = 2 * sum + 1e-30F;
            Vector<float, COLUMNS> probabilities = {};
            add_scaled(probabilities, scores[r], reciprocal(worth[r]));
            shared.probabilities[first_query() + r][column_lane()] =
                bit_cast<uint4>(to_halves(probabilities));
        }
    }

    INLINE void rescale(const Four &tile_greatest)
    {
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float next = reduce_lanes<Max, 2>(tile_greatest[r]), factor = exp2_fast(greatest[r] - next);
            greatest[r] = next;
            sums[r] = __fmul_rn(sums[r], factor);
            UNROLL
            for (int d = 0; d < DIMS; d++)
                results[r][d] = __fmul_rn(results[r][d], factor);
        }
    }
};

INLINE void hide_later_keys(Scores &scores, const Tile &tile, int first_key)
{
    UNROLL
    for (int r = 0; r < ROWS; r++) {
        int last =
            tile.span.position + tile.row_in_span(first_query() + r) - first_key - column_lane() * COLUMNS;
        UNROLL
        for (int c = 0; c < COLUMNS; c++)
            scores[r][c] = c <= last ? scores[r][c] : -INFINITY;
    }
}

template <class Cache>
__global__ void __launch_bounds__(THREADS, 1) attention_prefill(const __grid_constant__ Attention args)
{
    using Staging = Stager<Cache>;
    constexpr int PASS_COLUMNS = Staging::PASS_COLUMNS;
    extern __shared__ uint4 memory[];
    auto &shared = *reinterpret_cast<Shared<Cache> *>(memory);
    const attention_op &op = args.op;
    Tile tile;
    int split = blockIdx.y, first = split * TILE_KEYS, stride = args.splits * TILE_KEYS;
    if (!find_tile(tile, op) || first > tile.last_position)
        return;
    bool has_queries = 2 * ROWS * warp_id() < tile.n_queries;
    auto pages_at = [&](int position) {
        return int2{tile.page(op, position), tile.page(op, position + PAGE_TOKENS)};
    };

    int2 pages = pages_at(first);
    Staging stager;
    stager.fetch_keys(op, tile, pages, 0);
    stage_queries(shared, op, tile);
    __syncthreads(); // the reference key is written

    // One barrier a stage is enough: it also says that the stage before the last has been read.
    Softmax<Cache> softmax;
    for (int turn = 0; first <= tile.last_position; first += stride) {
        int2 next_pages = pages_at(first + stride);
        Scores scores = {};
        ROLLED
        for (int index = 0; index < Staging::KEY_STAGES; index++, turn ^= 1) {
            stager.store_keys(shared.stages[turn], shared, index);
            if (index + 1 < Staging::KEY_STAGES)
                stager.fetch_keys(op, tile, pages, index + 1);
            else
                stager.fetch_values(op, tile, pages.x, 0);
            __syncthreads();
            int page = column_lane() * COLUMNS < PAGE_TOKENS ? pages.x : pages.y;
            if (has_queries)
                score_stage(scores, shared, shared.stages[turn], index, Cache::keys(op, page, tile.kv_head));
        }
        if (first + TILE_KEYS > tile.span.position)
            hide_later_keys(scores, tile, first);
        if (has_queries)
            softmax.add_tile(shared, op, scores);

        UNROLL
        for (int pass = 0; pass < Staging::VALUE_PASSES; pass++) {
            half2 sums[ROWS][PASS_COLUMNS] = {};
            ROLLED
            for (int page = 0; page < 2; page++, turn ^= 1) {
                stager.store_values(shared.stages[turn], tile.last_position + 1 - first - page * PAGE_TOKENS);
                if (page == 0 || pass + 1 < Staging::VALUE_PASSES)
                    stager.fetch_values(op, tile, page ? pages.x : pages.y, pass + page);
                else
                    stager.fetch_keys(op, tile, next_pages, 0);
                __syncthreads();
                if (has_queries)
                    multiply_stage(sums, shared.probabilities + first_query(), page * STAGE_CHUNKS,
                                   shared.stages[turn]);
            }
            UNROLL
            for (int i = 0; i < ROWS * PASS_COLUMNS; i++) {
                int r = i / PASS_COLUMNS, c = i % PASS_COLUMNS;
                softmax.results[r][pass * PASS_COLUMNS + c] += softmax.worth[r] * total(sums[r][c]);
            }
        }
        pages = next_pages;
    }

    softmax.rescaler.report(op);
    UNROLL
    for (int r = 0; r < ROWS; r++) {
        if (first_query() + r >= tile.n_queries)
            break;
        int item = tile.item(op, first_query() + r);
        UNROLL
        for (int d = 0; d < softmax.DIMS; d += 4) {
            const float *values = softmax.results[r] + d;
            store_result<Cache::D>(
                args, split, item, Staging::first_dimension(d / PASS_COLUMNS, d % PASS_COLUMNS / 4),
                {values[0], values[1], values[2], values[3]}, softmax.greatest[r], softmax.sums[r]);
        }
    }
}

// The fewest splits that leave few SMs idle in the last wave.
int choose_splits(int n_sms, int n_blocks)
{
    int best = 1;
    float best_time = ceil_div(n_blocks, n_sms);
    for (int splits = 2; splits * n_blocks * QUERIES <= n_sms * MAX_PARTIALS_PER_SM; splits++) {
        float time = float(ceil_div(n_blocks * splits, n_sms)) / splits;
        if (time < 0.95F * best_time)
            best = splits, best_time = time;
    }
    return best;
}

} // namespace

Attention run_attention_prefill(queue *queue, const attention_op &op)
{
    const step_shape &bounds = op.step.shape;
    int n_kv = op.shape.n_kv_heads, n_tiles = ceil_div(bounds.max_rows * (op.shape.n_heads / n_kv), QUERIES);
    int splits = choose_splits(queue->device->n_cores, n_tiles * n_kv);
    Attention args = split_attention(op, bounds.max_rows, splits, TILE_KEYS);
    dim3 blocks((n_tiles + bounds.max_spans - 1) * n_kv, splits); // each span can end in part of a tile
    visit_cache(op.shape, [&](auto cache) {
        using Cache = decltype(cache);
        static_assert(sizeof(Shared<Cache>) <= VOLTA_SHARED_BYTES);
        launch(queue, attention_prefill<Cache>, {blocks, THREADS, sizeof(Shared<Cache>)}, args);
    });
    queue->tallies[TALLY_attention_prefill]++;
    return args;
}

// Attention for heads of 512 and for latent attention, where 64 queries would fit neither the registers nor
// shared memory. A block has 32 queries, and each of its warps one strip of their dimensions and an eighth of
// any tail. For a tile of 32 keys:
//
//   1. A warp stages its strip of the keys, and leaves its part of every score.
//   2. The block sums those parts, and takes the softmax.
//   3. A warp weighs its strip of the values. Latent keys are those, so they are staged only once.
//
// A row of a narrow step, and a decode, has blocks of its own. Quantized codes become FP16 as they are
// staged, so one kernel serves all caches that have any.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/mma.cuh"

namespace
{

constexpr int THREADS = MAX_STRIPS * WARP, QUERIES = 32, KEYS = WARP;
constexpr int STRIP_CHUNKS = STRIP_SIZE / CHUNK, TAIL = STRIP_CHUNKS; // the tail's chunk follows the strip's
static_assert(STRIP_CHUNKS == MAX_STRIPS);

union Strip {
    struct {
        uint4 queries[STRIP_CHUNKS + 1][QUERIES];
        uint4 tile[STRIP_CHUNKS + 1][KEYS + 1]; // the odd length puts one key's chunks in different banks
    };
    float results[QUERIES][STRIP_SIZE + 4];
};

// A query's scores lie in the order of key_at().
using PartialScores = Halves[QUERIES][KEYS / CHUNK];

INLINE int key_at(int index)
{
    return index % CHUNK * (KEYS / CHUNK) + index / CHUNK;
}

template <class Math>
struct Shared {
    Strip strips[MAX_STRIPS];
    PartialScores scores[MAX_STRIPS];
    alignas(16) typename Math::Probability
        probabilities[KEYS][QUERIES + sizeof(uint4) / sizeof(typename Math::Probability)];
    // Of each query: what its results so far are multiplied by, and the worth of a stored probability of 1.
    alignas(16) float factors[QUERIES], worths[QUERIES];
};

// Of a thread's results, for 8 queries and 8 dimensions.
using Results = float[8][8];

// Packed FP16. Lanes that differ in bit 0 read the same words of one operand, and in bit 1 of the other,
// which halves the cost of a 16-byte read.
struct PackedMath {
    using Probability = half2;          // twice the same, since a later card's faster pipe cannot pick a half
    static constexpr int LEFT_SWAP = 1; // as in attention_prefill.cu

    static INLINE int of_four() { return lane_id() % 2 + lane_id() / 16 * 2; }
    static INLINE int of_eight() { return lane_id() / 2 % 8; }
    static INLINE int query(int r) { return 8 * of_four() + r; }
    static INLINE int dimension(int d) { return CHUNK * of_eight() + d; }
    static INLINE Probability probability(float p) { return __float2half2_rn(p); }

    static INLINE void score(PartialScores &scores, const Strip &strip, bool has_tail)
    {
        constexpr int ROWS = 4;
        half2 sums[ROWS][CHUNK] = {};
        auto add_chunk = [&](int chunk) {
            Halves left[ROWS];
            UNROLL
            for (int r = 0; r < ROWS; r++)
                left[r] = bit_cast<Halves>(uint4(strip.queries[chunk][8 * r + of_eight()]));
            UNROLL
            for (int c = 0; c < CHUNK; c++) {
                Halves right = bit_cast<Halves>(uint4(strip.tile[chunk][key_at(c) + of_four()]));
                UNROLL
                for (int i = 0; i < CHUNK / 2 * ROWS; i++)
                    sums[i % ROWS][c] =
                        __hfma2(left[i % ROWS][i / ROWS ^ LEFT_SWAP], right[i / ROWS], sums[i % ROWS][c]);
            }
        };
        if (has_tail)
            add_chunk(TAIL);
#pragma unroll 4 // each loop then fits Volta's first instruction cache
        for (int chunk = 0; chunk < STRIP_CHUNKS; chunk++)
            add_chunk(chunk);
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            Halves totals;
            UNROLL
            for (int c = 0; c < CHUNK; c += 2)
                totals[c / 2] =
                    __lows2half2(sums[r][c], sums[r][c + 1]) + __highs2half2(sums[r][c], sums[r][c + 1]);
            scores[8 * r + of_eight()][of_four()] = totals;
        }
    }

    static INLINE void weigh(Results &products, const Shared<PackedMath> &shared, const Strip &strip)
    {
        Halves sums[8] = {};
#pragma unroll 16
        for (int key = 0; key < KEYS; key++) {
            Halves values = bit_cast<Halves>(uint4(strip.tile[of_eight()][key]));
            auto weights = load_vector<8>(&shared.probabilities[key][query(0)]);
            UNROLL
            for (int i = 0; i < 8 * CHUNK / 2; i++) {
                int r = i / 2 % 8, d = i / 16 * 2 + i % 2; // in this order, most operands are reused
                sums[r][d] = __hfma2(weights[r], values[d], sums[r][d]);
            }
        }
        UNROLL
        for (int i = 0; i < 8 * 8; i++)
            products[i / 8][i % 8] = half_at(sums[i / 8], i % 8);
    }
};

// Tensor cores. Each group of lanes scores 8 queries, and then weighs 16 dimensions.
struct TensorMath {
    using Probability = half;
    static constexpr int LEFT_SWAP = 0;

    static INLINE int upper() { return lane_id() / 16; }
    static INLINE int query(int r) { return r / 4 * 16 + 8 * upper() + r % 4 * 2 + lane_id() % 2; }
    static INLINE int dimension(int d) { return 16 * mma_group() + d / 2 * 4 + (lane_id() & 2) + d % 2; }
    static INLINE Probability probability(float p) { return __float2half_rn(p); }

    static INLINE void score(PartialScores &scores, const Strip &strip, bool has_tail)
    {
        // A lane's sums lie in the columns whose bit 1 is the lane's, and those get neighbouring places.
        int line = mma_operand_line(), first = 16 * (line / 2 % 2) + line % 2 + line / 4 * 2;
        float sums[KEYS / 8][MMA_SUMS] = {};
        auto add_chunk = [&](int chunk) {
            uint4 left = strip.queries[chunk][8 * mma_group() + line];
            UNROLL
            for (int n = 0; n < KEYS / 8; n++) {
                uint4 right = strip.tile[chunk][key_at(first + 4 * n)];
                mma_8x8x4(sums[n], {left.x, left.y}, {right.x, right.y});
                mma_8x8x4(sums[n], {left.z, left.w}, {right.z, right.w});
            }
        };
        UNROLL
        for (int chunk = 0; chunk < STRIP_CHUNKS; chunk++)
            add_chunk(chunk);
        if (has_tail)
            add_chunk(TAIL);
        UNROLL
        for (int i = 0; i < 4; i++) {
            int r = i / 2, part = i % 2;
            Vector<float, CHUNK> totals;
            UNROLL
            for (int c = 0; c < CHUNK; c++)
                totals[c] = sums[2 * part + c / 4][c % 2 + 2 * r + c % 4 / 2 * 4];
            scores[8 * mma_group() + mma_first_row() + 2 * r][(lane_id() & 2) + part] = to_halves(totals);
        }
    }

    static INLINE void weigh(Results &products, const Shared<TensorMath> &shared, const Strip &strip)
    {
        using Fours = Vector<uint2, 2>;
        float sums[4][2][MMA_SUMS] = {};
        UNROLL
        for (int first = 0; first < KEYS; first += 4) {
            int key = first + lane_id() % 4;
            Fours values = bit_cast<Fours>(uint4(strip.tile[2 * mma_group() + upper()][key]));
            UNROLL
            for (int half = 0; half < 2; half++) {
                Fours weights =
                    bit_cast<Fours>(load_vector<8>(&shared.probabilities[key][16 * half + 8 * upper()]));
                UNROLL
                for (int i = 0; i < 4; i++)
                    mma_8x8x4_by_terms(sums[2 * half + i / 2][i % 2], weights[i / 2], values[i % 2]);
            }
        }
        UNROLL
        for (int i = 0; i < 8 * 8; i++) {
            int r = i / 8, d = i % 8;
            products[r][d] = sums[r / 2][d / 2 % 2][d % 2 + r % 2 * 2 + d / 4 * 4];
        }
    }
};

// A lane's key or value, on its way from the cache while the present tile is multiplied.
template <bool IsF16>
class Fetched
{
    uint4 chunks[STRIP_CHUNKS + 1] = {}; // or a chunk's codes, and then their scale

    template <int Bits>
    static INLINE uint4 load_chunk(const StripPage<Bits> &page, int chunk, int token)
    {
        if constexpr (Bits == 16) {
            return __ldg(&page.chunks[chunk][token]);
        } else {
            constexpr int WORDS = Bits / 4;
            const uint32_t *codes = &page.chunks[chunk * WORDS / 4][token].x + chunk * WORDS % 4;
            return {__ldg(codes), __ldg(codes + WORDS - 1),
                    __half_as_ushort(__ldg(&page.scales[chunk * CHUNK / SCALE_DIMS][token]))};
        }
    }

    template <int Bits>
    static INLINE uint4 widen(uint4 chunk)
    {
        if constexpr (Bits == 16)
            return chunk;
        half2 scale = __half2half2(__ushort_as_half(chunk.z));
        uint2 codes = Bits == 4 ? uint2{nibbles(chunk.x, 0), nibbles(chunk.x, 1)}
                                : uint2{chunk.x ^ 0x80808080, chunk.y ^ 0x80808080};
        return bit_cast<uint4>(widen_biased<Bits>(codes, {scale, scale, scale, scale}));
    }

    template <class Visit>
    static INLINE void visit_type(tensor_type type, Visit visit)
    {
        visit_bits(IsF16 ? TYPE_F16 : type, visit);
    }

  public:
    // What no query sees may be NaN, so the nearest valid token stands in for it. A warp without a strip has
    // queries of 0.
    INLINE void load(const attention_op &op, const Tile &tile, int page, int first, bool of_values)
    {
        const attention_shape &shape = op.shape;
        int position = max(min(first + lane_id(), tile.last_position), tile.last_position + 1 - tile.n_valid);
        int token = unsigned(position) % PAGE_TOKENS, n_strips = shape.head_size / STRIP_SIZE;
        visit_type(of_values ? shape.value_type : shape.key_type, [&](auto bits) {
            auto *strips = &strip_of<bits.value>(of_values ? op.cache.values : op.cache.keys, shape, page,
                                                 tile.kv_head, 0);
            UNROLL
            for (int c = 0; c < STRIP_CHUNKS; c++)
                chunks[c] = load_chunk(strips[min(warp_id(), n_strips - 1)], c, token);
            if (shape.tail_size)
                chunks[TAIL] = load_chunk(strips[n_strips], warp_id(), token);
        });
    }

    INLINE void store(Strip &strip, tensor_type type) const
    {
        __syncwarp(); // the last tile has been read
        visit_type(type, [&](auto bits) {
            UNROLL
            for (int c = 0; c <= STRIP_CHUNKS; c++)
                strip.tile[c][lane_id()] = widen<bits.value>(chunks[c]);
        });
        __syncwarp(); // and this one is written
    }
};

template <class Math>
INLINE void stage_queries(Strip &strip, const attention_op &op, const Tile &tile)
{
    const attention_shape &shape = op.shape;
    UNROLL
    for (int turn = 0; turn <= STRIP_CHUNKS; turn++) {
        int chunk = turn == TAIL ? TAIL : lane_id() / 4,
            query = turn == TAIL ? lane_id() : 4 * turn + lane_id() % 4;
        size_t item = tile.item(op, query);
        int first = warp_id() * STRIP_SIZE + chunk * CHUNK;
        Vector<float, 8> q = {};
        if (turn == TAIL ? shape.tail_size : first < shape.head_size)
            add_scaled(q,
                       load_vector<8>(turn == TAIL ? op.q_tails + item * STRIP_SIZE + warp_id() * CHUNK
                                                   : op.q + item * shape.head_size + first),
                       op.scale * float(M_LOG2E));
        strip.queries[chunk][query] = as_left_operand<Math>(to_halves(q));
    }
}

// Eight lanes have one query, and each of them four keys.
class Softmax
{
    static constexpr int LANES = THREADS / QUERIES, OWN = KEYS / LANES;
    const int query = threadIdx.x / LANES, first_index = threadIdx.x % LANES * OWN;
    int position;
    float greatest, sum; // the second is of the lane's own keys

  public:
    INLINE Softmax(const attention_op &op, const Tile &tile, int split)
        : position(tile.span.position + tile.row_in_span(query)),
          greatest(sink_of(op, tile.item(op, query), split)), sum(greatest != NO_SCORE && first_index == 0)
    {
    }

    // A tile's probabilities are stored to sum to at most 1/2, so that P·V neither overflows nor underflows
    // FP16.
    template <class Math>
    INLINE void add_tile(Shared<Math> &shared, int first, int window)
    {
        constexpr int LOG2_WORTH = 6;
        static_assert(1 << LOG2_WORTH == 2 * KEYS);
        float halves[2][OWN], scores[OWN], tile_greatest = NO_SCORE;
        UNROLL
        for (int strip = 0; strip < MAX_STRIPS; strip++) { // in FP32, since unscaled scores are large
            auto parts =
                load_vector<OWN>(reinterpret_cast<const half *>(shared.scores[strip][query]) + first_index);
            UNROLL
            for (int i = 0; i < OWN; i++) {
                float part = __half2float(parts[i]);
                halves[strip % 2][i] = strip < 2 ? part : halves[strip % 2][i] + part;
            }
        }
        UNROLL
        for (int i = 0; i < OWN; i++) {
            bool is_seen = unsigned(position - first - key_at(first_index + i)) < unsigned(window);
            scores[i] = is_seen ? halves[0][i] + halves[1][i] : -INFINITY;
            tile_greatest = max(tile_greatest, scores[i]);
        }
        tile_greatest = reduce_lanes<Max, 1, LANES>(tile_greatest);
        float next = max(greatest, tile_greatest), factor = exp2_fast(greatest - next);
        float worth = exp2_fast(tile_greatest - next + LOG2_WORTH), tile_sum = 0;
        UNROLL
        for (int i = 0; i < OWN; i++) {
            float probability = exp2_fast(scores[i] - tile_greatest - LOG2_WORTH);
            shared.probabilities[key_at(first_index + i)][query] = Math::probability(probability);
            tile_sum += probability;
        }
        greatest = next, sum = fmaf(sum, factor, worth * tile_sum);
        if (first_index == 0)
            shared.factors[query] = factor, shared.worths[query] = worth;
    }

    // The query's lanes also write its result.
    INLINE void store(const Strip *strips, const Attention &args, const Tile &tile, int split) const
    {
        int item = tile.item(args.op, query), size = args.op.shape.head_size;
        float total = reduce_lanes<Sum, 1, LANES>(sum);
#pragma unroll 4
        for (int first = first_index; query < tile.n_queries && first < size; first += 4 * LANES) {
            Four values = load_vector<4>(&strips[first / STRIP_SIZE].results[query][first % STRIP_SIZE]);
            if (size == MAX_WHOLE_HEAD)
                store_result<MAX_WHOLE_HEAD>(args, split, item, first, values, greatest, total);
            else
                store_result<MAX_STRIPS * STRIP_SIZE>(args, split, item, first, values, greatest, total);
        }
    }
};

INLINE bool find_decode(Tile &tile, const attention_op &op)
{
    tile.group = op.shape.n_heads / op.shape.n_kv_heads;
    tile.kv_head = blockIdx.x % op.shape.n_kv_heads;
    int index = blockIdx.x / op.shape.n_kv_heads, row_blocks = ceil_div(tile.group, QUERIES);
    step_row entry = op.step.rows[index / row_blocks];
    tile.span = {
        .first_row = index / row_blocks, .n_rows = 1, .position = entry.position, .slot = entry.slot};
    tile.take_queries(op, index % row_blocks * QUERIES, QUERIES);
    return tile.span.first_row < count_decoded_rows(op);
}

struct Strips {
    Attention attention;
    bool decodes;
};

template <class Math, bool IsF16>
__global__ void __launch_bounds__(THREADS, 1) attention_strips(const __grid_constant__ Strips launched)
{
    static_assert(sizeof(Shared<Math>) <= VOLTA_SHARED_BYTES);
    extern __shared__ uint4 memory[];
    auto &shared = *reinterpret_cast<Shared<Math> *>(memory);
    const Attention &args = launched.attention;
    const attention_op &op = args.op;
    Strip &strip = shared.strips[warp_id()];
    Tile tile;
    int split = blockIdx.y, first = split * KEYS, stride = args.splits * KEYS;
    if (!(launched.decodes ? find_decode(tile, op) : find_tile<QUERIES>(tile, op)) ||
        first > tile.last_position)
        return;
    first += window_start(op, tile.span.position + tile.row_in_span(0)) / KEYS * KEYS;

    int page = tile.page(op, first), next_page = tile.page(op, first + stride);
    Fetched<IsF16> fetched;
    fetched.load(op, tile, page, first, false);
    stage_queries<Math>(strip, op, tile);
    Softmax softmax(op, tile, split);
    Rescaler rescaler;
    Results results = {};
    fetched.store(strip, op.shape.key_type);
    ROLLED
    for (bool is_latent = op.shape.tail_size; first <= tile.last_position; first += stride) {
        if (!is_latent)
            fetched.load(op, tile, page, first, true);
        Math::score(shared.scores[warp_id()], strip, is_latent);
        if (!is_latent)
            fetched.store(strip, op.shape.value_type);
        page = next_page, next_page = tile.page(op, first + 2 * stride);
        fetched.load(op, tile, page, first + stride, false);
        __syncthreads(); // the scores are written, and the last probabilities have been read
        softmax.add_tile(shared, first, op.window);
        __syncthreads(); // and the reverse

        if (!rescaler.can_skip(op, shared.factors[lane_id()] == 1)) {
            UNROLL
            for (int i = 0; i < 8 * 8; i++)
                results[i / 8][i % 8] = __fmul_rn(results[i / 8][i % 8], shared.factors[Math::query(i / 8)]);
        }
        Results products;
        Math::weigh(products, shared, strip);
        float worths[8];
        UNROLL
        for (int r = 0; r < 8; r++)
            worths[r] = shared.worths[Math::query(r)];
        fetched.store(strip, op.shape.key_type); // the next keys, whose stores the arithmetic below hides
        UNROLL
        for (int i = 0; i < 8 * 8; i++)
            results[i / 8][i % 8] = fmaf(worths[i / 8], products[i / 8][i % 8], results[i / 8][i % 8]);
    }
    rescaler.report(op);
    __syncwarp(); // the strip's queries and tile are done with
    UNROLL
    for (int i = 0; i < 8 * 8; i++)
        strip.results[Math::query(i / 8)][Math::dimension(i % 8)] = results[i / 8][i % 8];
    __syncthreads(); // the results are written
    softmax.store(shared.strips, args, tile, split);
}

template <class Math>
void run(queue *queue, const Strips &args, int n_tiles)
{
    dim3 blocks(n_tiles * args.attention.op.shape.n_kv_heads, args.attention.splits);
    const attention_shape &shape = args.attention.op.shape;
    bool is_f16 = shape.key_type == TYPE_F16 && shape.value_type == TYPE_F16;
    launch(queue, is_f16 ? attention_strips<Math, true> : attention_strips<Math, false>,
           {blocks, THREADS, sizeof(Shared<Math>)}, args);
}

} // namespace

Attention run_attention_strips(queue *queue, const attention_op &op, bool decodes)
{
    const step_shape &bounds = op.step.shape;
    int n_kv = op.shape.n_kv_heads, group = op.shape.n_heads / n_kv, n_sms = queue->device->n_cores;
    int most = useful_splits(op, QUERIES + KEYS, KEYS), max_rows = bounds.max_rows, n_tiles, splits;
    if (decodes) { // the splits go by the spans alone, as in attention_decode.cu
        int max_spans = min(bounds.max_spans, max_rows), row_blocks = ceil_div(group, QUERIES);
        max_rows = is_narrow(bounds) ? max_rows : max_spans;
        n_tiles = max_rows * row_blocks;
        splits = min(most, max(1, n_sms / (max_spans * row_blocks * n_kv)));
    } else { // each span can end in part of a tile
        n_tiles = ceil_div(max_rows * group, QUERIES);
        splits = choose_splits(n_sms, n_tiles * n_kv, QUERIES, most);
        n_tiles += bounds.max_spans - 1;
    }
    Strips args = {split_attention(op, max_rows, splits, KEYS), decodes};
    (op.on_tensor_cores ? run<TensorMath> : run<PackedMath>)(queue, args, n_tiles);
    queue->tallies[decodes              ? TALLY_attention_decode
                   : op.on_tensor_cores ? TALLY_attention_mma
                                        : TALLY_attention_prefill]++;
    return args.attention;
}

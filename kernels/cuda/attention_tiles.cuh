// How a block of flash attention gets its operands into shared memory.
//
// It holds 64 queries there: consecutive rows with all the heads of one KV group. Keys and values pass by in
// tiles of 128 tokens, through two alternating stages. `Math` is the kernel's arithmetic, see
// attention_flash.cuh.
#pragma once

#include "kernels/cuda/attention.cuh"

constexpr int FLASH_THREADS = 256, QUERIES = 64, WARP_QUERIES = QUERIES / (FLASH_THREADS / WARP);
constexpr int TILE_KEYS = 128, STAGE_CHUNKS = 8, STAGE_COLUMNS = 128;

// Chunks along the sum, for 128 keys or dimensions. The odd length spreads transposing writes over the banks.
struct Stage {
    uint4 chunks[STAGE_CHUNKS][8][STAGE_COLUMNS / 8 + 1];
    half key_scales[STAGE_CHUNKS * sizeof(uint4) / SCALE_DIMS][TILE_KEYS]; // of int8 chunks

    // These give chunk 0. The next is CHUNK_STRIDE further.
    static constexpr int CHUNK_STRIDE = sizeof chunks / STAGE_CHUNKS / sizeof(uint4);
    INLINE uint4 *key(int eight, int i) { return &chunks[0][i][eight]; }
    INLINE uint4 *dimension(int four, int i) { return &chunks[0][four / 16 * 4 + i][four % 16]; }
};

template <class Math>
struct Shared {
    static constexpr int D = Math::Cache::D, CHUNKS = Math::int8_products ? D / sizeof(uint4) : D / CHUNK;
    Stage stages[2];
    uint4 queries[QUERIES][CHUNKS + 1];
    uint4 probabilities[QUERIES][TILE_KEYS / CHUNK + 1];
    float sinks[QUERIES];
    union {
        alignas(16) Halves reference_key[CHUNKS];
        alignas(16) float query_scales[D / SCALE_DIMS][QUERIES];
    };
};

constexpr __host__ __device__ int pass_dimensions(int head_size)
{
    return head_size < STAGE_COLUMNS ? head_size : STAGE_COLUMNS;
}

// Moves the next stage from the cache through registers, while the present one is multiplied.
template <class Math>
class Stager
{
    using Cache = typename Math::Cache;
    static constexpr int D = Cache::D, CHUNKS = Shared<Math>::CHUNKS;
    static constexpr int KEY_CHUNKS = CHUNKS < STAGE_CHUNKS ? CHUNKS : STAGE_CHUNKS;
    static constexpr int KEY_TURNS = KEY_CHUNKS * TILE_KEYS / FLASH_THREADS;
    static constexpr int WIDENING = CHUNKS / Cache::Keys::CHUNKS; // of codes, to bytes or FP16
    static constexpr int GROUP_CHUNKS = CHUNKS * SCALE_DIMS / D, KEY_GROUPS = KEY_TURNS / GROUP_CHUNKS;
    static constexpr int VALUE_TURNS = STAGE_CHUNKS * pass_dimensions(D) / FLASH_THREADS;
    const int key = threadIdx.x % TILE_KEYS, key_chunk = threadIdx.x / TILE_KEYS * KEY_TURNS;
    // A thread's values are of one chunk and one scale.
    const int value_lane = lane_id() % (D / 8), value_first = lane_id() / (D / 8) * VALUE_TURNS;

    union {
        uint4 keys[KEY_TURNS / WIDENING];
        typename Cache::Values::Chunk values[VALUE_TURNS];
    };
    half key_scales[KEY_GROUPS];

  public:
    static constexpr int KEY_STAGES = CHUNKS / KEY_CHUNKS, VALUE_PASSES = D / pass_dimensions(D);

    INLINE Stager() {}

    INLINE void fetch_keys(const attention_op &op, const Tile &tile, int2 pages, int index)
    {
        const auto &page = Cache::keys(op, key < PAGE_TOKENS ? pages.x : pages.y, tile.kv_head);
        int first = index * KEY_CHUNKS + key_chunk, token = key % PAGE_TOKENS;
        UNROLL
        for (int i = 0; i < KEY_TURNS / WIDENING; i++)
            keys[i] = __ldg(&page.chunks[first / WIDENING][token] + i * PAGE_TOKENS);
        if constexpr (Cache::has_key_codes) {
            UNROLL
            for (int g = 0; g < KEY_GROUPS; g++)
                key_scales[g] = __ldg(&page.scales[first / GROUP_CHUNKS + g][token]);
        }
    }

    INLINE void store_keys(Stage &stage, const Shared<Math> &shared, int index) const
    {
        UNROLL
        for (int i = 0; i < KEY_TURNS; i++) {
            Halves chunk = bit_cast<Halves>(keys[i / WIDENING]);
            if constexpr (Math::int8_products) {
                chunk = bit_cast<Halves>(Cache::Keys::codes(keys, i));
            } else if constexpr (Cache::has_key_codes) {
                uint2 codes = bit_cast<Vector<uint2, 2>>(Cache::Keys::codes(keys, i / 2))[i % 2];
                half2 scale = __half2half2(key_scales[0]);
                chunk = widen_biased<Cache::KEY_BITS>({codes.x ^ 0x80808080, codes.y ^ 0x80808080},
                                                      {scale, scale, scale, scale});
            }
            if constexpr (Math::shifts_keys) {
                Halves reference = shared.reference_key[index * KEY_CHUNKS + key_chunk + i];
                UNROLL
                for (int j = 0; j < CHUNK / 2; j++)
                    chunk[j] -= reference[j];
            }
            stage.key(key / 8, key % 8)[(key_chunk + i) * Stage::CHUNK_STRIDE] = bit_cast<uint4>(chunk);
        }
        UNROLL
        for (int g = 0; Math::int8_products && g < KEY_GROUPS; g++)
            stage.key_scales[key_chunk / GROUP_CHUNKS + g][key] = key_scales[g];
    }

    INLINE void fetch_values(const attention_op &op, const Tile &tile, int page, int pass)
    {
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++)
            values[i] = Cache::values(op, page, tile.kv_head)
                            .load(warp_id(), value_lane, pass * VALUE_TURNS + value_first + i);
    }

    // n_tokens is counted from the page's start to the last position.
    INLINE void store_values(Stage &stage, const Tile &tile, int n_tokens) const
    {
        Halves halves[VALUE_TURNS];
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++)
            halves[i] = values[i].halves(i);
        if (n_tokens < PAGE_TOKENS || n_tokens > tile.n_valid) {
            UNROLL
            for (int i = 0; i < VALUE_TURNS; i++)
                halves[i] = drop_tokens(keep_tokens(halves[i], n_tokens - warp_id() * CHUNK),
                                        n_tokens - tile.n_valid - warp_id() * CHUNK);
        }
        UNROLL
        for (int i = 0; i < VALUE_TURNS; i++) {
            int dimension = value_lane * (8 / VALUE_PASSES) + value_first + i;
            stage.dimension(dimension / 4, dimension % 4)[warp_id() * Stage::CHUNK_STRIDE] =
                bit_cast<uint4>(halves[i]);
        }
    }

    // Passes take turns at the head's dimensions, four at a time.
    static INLINE int first_dimension(int pass, int four) { return 4 * (four * VALUE_PASSES + pass); }
};

template <class Math>
INLINE void stage_queries(Shared<Math> &shared, const attention_op &op, const Tile &tile)
{
    using Cache = typename Math::Cache;
    constexpr int D = Cache::D, LANES = D / 8;
    int lane = threadIdx.x % LANES;
#pragma unroll 4
    for (int query = threadIdx.x / LANES; query < QUERIES; query += FLASH_THREADS / LANES) {
        Vector<float, 8> q = load_query<D>(op, tile.item(op, query), 8 * lane);
        if constexpr (Math::int8_products) {
            Int8Group rounded = round_to_int8<SCALE_DIMS / 8>(q);
            reinterpret_cast<uint2 *>(shared.queries[query])[lane] =
                Math::LEFT_SWAP ? uint2{rounded.codes.y, rounded.codes.x} : rounded.codes;
            if (8 * lane % SCALE_DIMS == 0)
                shared.query_scales[8 * lane / SCALE_DIMS][query] =
                    rounded.scale * code_worth(Cache::KEY_BITS);
        } else {
            shared.queries[query][lane] = as_left_operand<Math>(to_halves(q));
        }
    }
    if (Math::shifts_keys && threadIdx.x < LANES) {
        const auto &page = Cache::keys(op, tile.page(op, tile.span.position), tile.kv_head);
        shared.reference_key[lane] = bit_cast<Halves>(page.chunks[lane][tile.span.position % PAGE_TOKENS]);
    }
}

// A warp's own. A shift of the keys takes a query's product with the reference from its scores, and so from
// its sink.
template <class Math>
INLINE void stage_sinks(Shared<Math> &shared, const attention_op &op, const Tile &tile)
{
    constexpr int D = Math::Cache::D, LANES = WARP / WARP_QUERIES;
    int query = threadIdx.x / LANES, item = tile.item(op, query);
    float shift = 0;
    ROLLED
    for (int chunk = threadIdx.x % LANES; Math::shifts_keys && chunk < D / CHUNK; chunk += LANES) {
        Vector<float, 8> q = load_query<D>(op, item, CHUNK * chunk);
        UNROLL
        for (int i = 0; i < CHUNK; i++)
            shift = fmaf(q[i], half_at(shared.reference_key[chunk], i), shift);
    }
    shift = reduce_lanes<Sum, 1, LANES>(shift);
    float sink = sink_of(op, item, 0) - shift;
    if (threadIdx.x % LANES == 0) // a greatest score must be finite, since a tile may hide all its keys
        shared.sinks[query] = sink < NO_SCORE ? NO_SCORE : sink;
    __syncwarp(); // the sinks are written
}

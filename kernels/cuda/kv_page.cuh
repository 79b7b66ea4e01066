// One head's share of a KV page. Both halves are cut into chunks that run along the sum they take part in,
// dimensions for keys and tokens for values, so that Q·K and P·V are the same kind of product.
#pragma once

#include "kernels/cuda/lanes.cuh"

#include <type_traits>

constexpr int CHUNK = 8;        // FP16 values in 16 bytes
constexpr int SCALE_DIMS = 32;  // of Q8_0 and Q4_0
constexpr int VALUE_BIAS = 128; // unsigned codes become FP16 with one byte permutation

// A 4-bit code, which is 8 too great, is computed with as the high half of a byte that is VALUE_BIAS too
// great.
constexpr __host__ __device__ float code_worth(int bits)
{
    return bits == 4 ? 1.0F / 16 : 1;
}
INLINE uint32_t nibbles(uint32_t word, int which)
{
    return (which ? word : word << 4) & 0xf0f0f0f0;
}

// Eight codes, each VALUE_BIAS too great, times their scales.
template <int Bits>
INLINE Halves widen_biased(uint2 codes, Halves scales)
{
    // A byte under the exponent 0x64 is the FP16 number 1024 + byte, and under 0x54 a sixteenth of that.
    constexpr uint32_t EXPONENT = Bits == 4 ? 0x54 : 0x64;
    UNROLL
    for (int i = 0; i < CHUNK / 2; i++) {
        uint32_t pair = __byte_perm(i < 2 ? codes.x : codes.y, EXPONENT, i % 2 ? 0x4342 : 0x4140);
        scales[i] *= bit_cast<half2>(pair) - __float2half2_rn((1024 + VALUE_BIAS) * code_worth(Bits));
    }
    return scales;
}

// With 4 bits, a word has four dimensions in its low nibbles and the next four in its high ones.
template <int D, int Bits>
struct KeyPage {
    static constexpr int CHUNKS = D * Bits / 8 / sizeof(uint4);
    uint4 chunks[CHUNKS][PAGE_TOKENS];
    half scales[D / SCALE_DIMS][PAGE_TOKENS];

    // The signed bytes of dimensions 16 · i and up, among a key's neighbouring chunks.
    static INLINE uint4 codes(const uint4 *chunks, int i)
    {
        if constexpr (Bits == 8)
            return chunks[i];
        uint2 words = bit_cast<Vector<uint2, 2>>(chunks[i / 2])[i % 2];
        auto bytes = [](uint32_t word, int which) { return nibbles(word, which) ^ 0x80808080; };
        return {bytes(words.x, 0), bytes(words.x, 1), bytes(words.y, 0), bytes(words.y, 1)};
    }
};

template <int D>
struct KeyPage<D, 16> {
    static constexpr int CHUNKS = D / CHUNK;
    uint4 chunks[CHUNKS][PAGE_TOKENS];
};

INLINE void load_four(uint4 &to, int which, const half *from)
{
    uint2 four = __ldg(reinterpret_cast<const uint2 *>(from));
    (which ? to.z : to.x) = four.x, (which ? to.w : to.y) = four.y;
}

// Values lie in columns, ordered so that a lane reads eight neighbouring dimensions and a warp whole lines.
// With 4 bits, a byte has two neighbouring dimensions, since its token's row must write all of it.
template <int D, int Bits>
struct ValuePage {
    Vector<uint8_t, CHUNK> chunks[PAGE_TOKENS / CHUNK][D * Bits / 8];
    half scales[D / SCALE_DIMS][PAGE_TOKENS];

    struct Chunk {
        uint2 codes;
        uint4 scales;
        // Takes the i of its load, or any that is as even.
        INLINE Halves halves(int i) const
        {
            uint2 bytes = Bits == 4 ? uint2{nibbles(codes.x, i % 2), nibbles(codes.y, i % 2)} : codes;
            return widen_biased<Bits>(bytes, bit_cast<Halves>(scales));
        }
    };
    // Dimension 8 · lane + i.
    INLINE Chunk load(int chunk, int lane, int i) const
    {
        return {__ldg(reinterpret_cast<const uint2 *>(&chunks[chunk][lane] + (i >> (Bits == 4)) * (D / 8))),
                __ldg(reinterpret_cast<const uint4 *>(&scales[lane * 8 / SCALE_DIMS][chunk * CHUNK]))};
    }
    // Four tokens, as the first or second half of a chunk.
    INLINE void load_half(Chunk &to, int half, int token, int lane, int i) const
    {
        (half ? to.codes.y : to.codes.x) = __ldg(reinterpret_cast<const uint32_t *>(
            &chunks[token / CHUNK][lane + (i >> (Bits == 4)) * (D / 8)].at[token % CHUNK]));
        load_four(to.scales, half, &scales[lane * 8 / SCALE_DIMS][token]);
    }
};

template <int D>
struct ValuePage<D, 16> {
    Vector<half, CHUNK> chunks[PAGE_TOKENS / CHUNK][D];

    struct Chunk {
        uint4 bits;
        INLINE Halves halves(int) const { return bit_cast<Halves>(bits); }
    };
    INLINE Chunk load(int chunk, int lane, int i) const
    {
        return {__ldg(reinterpret_cast<const uint4 *>(&chunks[chunk][lane] + i * (D / 8)))};
    }
    INLINE void load_half(Chunk &to, int half, int token, int lane, int i) const
    {
        load_four(to.bits, half, &chunks[token / CHUNK][lane + i * (D / 8)].at[token % CHUNK]);
    }
};

// As hadamard() on the host, where D / 8 neighbouring lanes have a head.
template <int D>
INLINE Vector<float, 8> hadamard(Vector<float, 8> x)
{
    UNROLL
    for (int bit = 1; bit < D; bit *= 2) {
        Vector<float, 8> before = x;
        UNROLL
        for (int i = 0; i < 8; i++) {
            float other = bit < 8 ? before[i ^ bit % 8] : __shfl_xor_sync(ALL_LANES, before[i], bit / 8);
            x[i] = (8 * lane_id() + i) & bit ? other - before[i] : other + before[i];
        }
    }
    UNROLL
    for (int i = 0; i < 8; i++)
        x[i] *= 1 / sqrtf(D);
    return x;
}

// Zeroes all but a chunk's first tokens. A weight of zero would not do: the rest may be NaN.
INLINE Halves keep_tokens(const Halves &values, int n_tokens)
{
    auto words = bit_cast<Vector<uint32_t, CHUNK / 2>>(values);
    UNROLL
    for (int i = 0; i < CHUNK / 2; i++)
        words[i] &= n_tokens > 2 * i + 1 ? ~0U : n_tokens > 2 * i ? 0xffffU : 0;
    return bit_cast<Halves>(words);
}

// Zeroes a chunk's first tokens.
INLINE Halves drop_tokens(const Halves &values, int n_tokens)
{
    auto words = bit_cast<Vector<uint32_t, CHUNK / 2>>(values);
    UNROLL
    for (int i = 0; i < CHUNK / 2; i++)
        words[i] &= n_tokens > 2 * i + 1 ? 0 : n_tokens > 2 * i ? 0xffff0000U : ~0U;
    return bit_cast<Halves>(words);
}

// A kernel's view of the cache.
template <int HeadSize, int KeyBits, int ValueBits>
struct CacheLayout {
    static constexpr int D = HeadSize;
    static constexpr int KEY_BITS = KeyBits, VALUE_BITS = ValueBits;
    static constexpr bool has_key_codes = KeyBits < 16;
    using Keys = KeyPage<D, KeyBits>;
    using Values = ValuePage<D, ValueBits>;

    template <class Op>
    static INLINE Keys &keys(const Op &op, int page, int head)
    {
        return static_cast<Keys *>(op.cache.keys)[size_t(page) * op.shape.n_kv_heads + head];
    }
    template <class Op>
    static INLINE Values &values(const Op &op, int page, int head)
    {
        return static_cast<Values *>(op.cache.values)[size_t(page) * op.shape.n_kv_heads + head];
    }
};

// The one shape of sparse attention, and of its indexer.
constexpr int SPARSE_HEAD_SIZE = 256, SPARSE_BLOCK = 4, INDEX_HEADS = 4, INDEX_SIZE = 128;

INLINE half *index_key_at(const rope_store_op &op, int slot, int position)
{
    size_t page = page_of(op.cache.pages, slot, position);
    return static_cast<half *>(op.cache.keys) +
           (page * PAGE_TOKENS + unsigned(position) % PAGE_TOKENS) * INDEX_SIZE;
}

// A wider key has each strip laid out as a key of its own, and so has its value.
inline bool has_strips(const attention_shape &shape)
{
    return key_size(&shape) > MAX_WHOLE_HEAD;
}

constexpr int MAX_STRIPS = 8; // of a head, without its tail

template <int Bits>
using StripPage = KeyPage<STRIP_SIZE, Bits>;

template <int Bits>
INLINE StripPage<Bits> &strip_of(void *pages, const attention_shape &shape, int page, int head, int strip)
{
    int n_strips = key_size(&shape) / STRIP_SIZE;
    return static_cast<StripPage<Bits> *>(pages)[(size_t(page) * shape.n_kv_heads + head) * n_strips + strip];
}

#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ void visit_bits(tensor_type type, Visit visit)
{
    if (type == TYPE_F16)
        visit(std::integral_constant<int, 16>());
    else if (type == TYPE_Q8_0)
        visit(std::integral_constant<int, 8>());
    else
        visit(std::integral_constant<int, 4>());
}

template <int D, class Visit>
void visit_cache_types(const attention_shape &shape, Visit visit)
{
    visit_bits(shape.key_type, [&](auto keys) {
        visit_bits(shape.value_type, [&](auto values) {
            visit(CacheLayout<D, decltype(keys)::value, decltype(values)::value>());
        });
    });
}

// Calls visit(CacheLayout()) for a shape that cuda_check_attention has passed, and that has no strips.
template <class Visit>
void visit_cache(const attention_shape &shape, Visit visit)
{
    if (shape.head_size == 64)
        visit_cache_types<64>(shape, visit);
    else if (shape.head_size == 128)
        visit_cache_types<128>(shape, visit);
    else
        visit_cache_types<256>(shape, visit);
}

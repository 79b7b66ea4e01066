// One head's share of a KV page. Both halves are cut into chunks that run along the sum they take part in,
// dimensions for keys and tokens for values, so that Q·K and P·V are the same kind of product.
#pragma once

#include "kernels/cuda/lanes.cuh"

constexpr int CHUNK = 8;        // FP16 values in 16 bytes
constexpr int SCALE_DIMS = 32;  // of Q8_0
constexpr int VALUE_BIAS = 128; // unsigned codes become FP16 with one byte permutation

// Eight codes, each VALUE_BIAS too great, times their scales.
INLINE Halves widen_biased(uint2 codes, Halves scales)
{
    UNROLL
    for (int i = 0; i < CHUNK / 2; i++) {
        // A byte under the exponent 0x64 is the FP16 number 1024 + byte.
        uint32_t pair = __byte_perm(i < 2 ? codes.x : codes.y, 0x64, i % 2 ? 0x4342 : 0x4140);
        scales[i] *= bit_cast<half2>(pair) - __float2half2_rn(1024 + VALUE_BIAS);
    }
    return scales;
}

template <int D, bool Int8>
struct KeyPage {
    static constexpr int CHUNKS = D / CHUNK;
    uint4 chunks[CHUNKS][PAGE_TOKENS];
};

template <int D>
struct KeyPage<D, true> {
    static constexpr int CHUNKS = D / sizeof(uint4);
    uint4 chunks[CHUNKS][PAGE_TOKENS];
    half scales[D / SCALE_DIMS][PAGE_TOKENS];
};

// Values lie in columns, ordered so that a lane reads eight neighbouring dimensions and a warp whole lines.
template <int D>
INLINE int column_dimension(int column)
{
    return column % (D / 8) * 8 + column / (D / 8);
}

template <int D, bool Int8>
struct ValuePage {
    Vector<half, CHUNK> chunks[PAGE_TOKENS / CHUNK][D];

    struct Chunk {
        uint4 bits;
        INLINE Halves halves() const { return bit_cast<Halves>(bits); }
    };
    // Column lane + i · D / 8.
    INLINE Chunk load(int chunk, int lane, int i) const
    {
        return {__ldg(reinterpret_cast<const uint4 *>(&chunks[chunk][lane] + i * (D / 8)))};
    }
};

template <int D>
struct ValuePage<D, true> {
    Vector<uint8_t, CHUNK> chunks[PAGE_TOKENS / CHUNK][D];
    half scales[D / SCALE_DIMS][PAGE_TOKENS];

    struct Chunk {
        uint2 codes;
        uint4 scales;
        INLINE Halves halves() const { return widen_biased(codes, bit_cast<Halves>(scales)); }
    };
    INLINE Chunk load(int chunk, int lane, int i) const
    {
        return {__ldg(reinterpret_cast<const uint2 *>(&chunks[chunk][lane] + i * (D / 8))),
                __ldg(reinterpret_cast<const uint4 *>(&scales[lane * 8 / SCALE_DIMS][chunk * CHUNK]))};
    }
};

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
template <int HeadSize, bool Int8Keys, bool Int8Values>
struct CacheLayout {
    static constexpr int D = HeadSize;
    static constexpr bool int8_keys = Int8Keys, int8_values = Int8Values;
    using Keys = KeyPage<D, Int8Keys>;
    using Values = ValuePage<D, Int8Values>;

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

template <int D, class Visit>
void visit_cache_types(const attention_shape &shape, Visit visit)
{
    bool int8_values = shape.value_type == TYPE_Q8_0;
    if (shape.key_type == TYPE_Q8_0)
        int8_values ? visit(CacheLayout<D, true, true>()) : visit(CacheLayout<D, true, false>());
    else
        int8_values ? visit(CacheLayout<D, false, true>()) : visit(CacheLayout<D, false, false>());
}

// Calls visit(CacheLayout()) for a shape that cuda_check_attention has passed.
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

// Small device helpers: reductions, bit casts, and the arithmetic that several kernels share.
#pragma once

#include "kernels/cuda/backend.cuh"

#include <cuda_fp16.h>
#include <math.h>

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0U;

INLINE int lane_id()
{
    return threadIdx.x % WARP;
}

INLINE int warp_id()
{
    return threadIdx.x / WARP;
}

// The same, in a form from which the compiler sees that a branch on it keeps the warp together.
INLINE int uniform_warp_id()
{
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

struct Sum {
    template <class T>
    INLINE T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Max {
    template <class T>
    INLINE T operator()(T a, T b) const
    {
        return max(a, b);
    }
};

// Over the lanes that differ only in the bits from First up to, but not including, Last.
template <class Op, int First = 1, int Last = WARP, class T>
INLINE T reduce_lanes(T value)
{
    UNROLL
    for (int bit = First; bit < Last; bit *= 2)
        value = Op()(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// The sum over the lanes up to and including this one.
template <class T>
INLINE T sum_through_lane(T value)
{
    UNROLL
    for (int step = 1; step < WARP; step *= 2)
        if (T before = __shfl_up_sync(ALL_LANES, value, step); lane_id() >= step)
            value += before;
    return value;
}

// Every thread gets the result. The block has a power of two of warps.
template <class Op, int Threads, class T>
INLINE T reduce_block(T value)
{
    constexpr int WARPS = Threads / WARP;
    __shared__ T of_warp[WARPS];
    value = reduce_lanes<Op>(value);
    __syncthreads(); // an earlier call has read of_warp
    if (lane_id() == 0)
        of_warp[warp_id()] = value;
    __syncthreads();
    return reduce_lanes<Op, 1, WARPS>(of_warp[lane_id() % WARPS]);
}

template <class To, class From>
INLINE To bit_cast(const From &from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Integers in the order of the floats.
INLINE uint32_t to_key(float value)
{
    uint32_t bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

INLINE float from_key(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & INT32_MAX : ~key);
}

// N values that move as one aligned load or store.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
    INLINE T &operator[](int i) { return at[i]; }
    INLINE const T &operator[](int i) const { return at[i]; }
};

template <int N, class T>
INLINE Vector<T, N> load_vector(const T *from)
{
    return *reinterpret_cast<const Vector<T, N> *>(from);
}

template <int N, class T>
INLINE void store_vector(T *to, const Vector<T, N> &vector)
{
    *reinterpret_cast<Vector<T, N> *>(to) = vector;
}

template <int N>
INLINE void add_scaled(Vector<float, N> &sum, const Vector<float, N> &values, float factor)
{
    UNROLL
    for (int i = 0; i < N; i++)
        sum[i] = fmaf(values[i], factor, sum[i]);
}

template <int N>
INLINE float sum_of_squares(const Vector<float, N> &x)
{
    float sum = 0;
    UNROLL
    for (int i = 0; i < N; i++)
        sum = fmaf(x[i], x[i], sum);
    return sum;
}

INLINE float half_in(uint32_t word, int index)
{
    half2 pair = bit_cast<half2>(word);
    return index ? __high2float(pair) : __low2float(pair);
}

using Halves = Vector<half2, 4>;

INLINE Halves to_halves(const Vector<float, 8> &values)
{
    Halves halves;
    UNROLL
    for (int i = 0; i < 4; i++)
        halves[i] = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
    return halves;
}

INLINE float half_at(const Halves &halves, int i)
{
    return i % 2 ? __high2float(halves[i / 2]) : __low2float(halves[i / 2]);
}

INLINE float exp2_fast(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float reciprocal(float x)
{
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float sigmoid(float x)
{
    return reciprocal(1 + exp2_fast(-float(M_LOG2E) * x));
}

INLINE float silu(float x)
{
    return x * sigmoid(x);
}

struct Int8Group {
    uint2 codes;
    float scale;
};

// Rounds a lane's eight values to int8, under one scale for each run of Lanes lanes.
template <int Lanes>
INLINE Int8Group round_to_int8(const Vector<float, 8> &values)
{
    // Compared as integers, a NaN is the greatest magnitude: it reaches the scale, and so the result.
    int bits = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        bits = max(bits, __float_as_int(values[i]) & INT32_MAX);
    float scale = __int_as_float(reduce_lanes<Max, 1, Lanes>(bits)) * (1.0F / 127);
    float inverse = scale > 1e-36F ? reciprocal(scale) : 0;

    // Adding 1.5 · 2^23 leaves the rounded integer in the low byte.
    uint32_t low[8];
    UNROLL
    for (int i = 0; i < 8; i++)
        low[i] = __float_as_uint(fmaf(values[i], inverse, 0x1.8p23F));
    auto gather = [&](int i) {
        return __byte_perm(__byte_perm(low[i], low[i + 1], 0x40), __byte_perm(low[i + 2], low[i + 3], 0x40),
                           0x5410);
    };
    return {{gather(0), gather(4)}, scale};
}

INLINE int page_of(const page_table &pages, int slot, int position)
{
    return pages.entries[size_t(slot) * pages.pages_per_slot + unsigned(position) / PAGE_TOKENS];
}

INLINE step_span span_of_row(const step &step, int row)
{
    int first = 0;
    for (int end = step.counts->n_spans; end - first > 1;) {
        int middle = (first + end) / 2;
        (step.spans[middle].first_row <= row ? first : end) = middle;
    }
    return step.spans[first];
}

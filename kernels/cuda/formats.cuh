// All the formats, and the dispatch on a tensor's type.
#pragma once

#include "kernels/cuda/formats_codebook.cuh"
#include "kernels/cuda/formats_integer.cuh"

// The float types stay as the file has them.
struct F32 {
    float value;
    INLINE operator float() const { return value; }
};

struct F16 {
    half value;
    INLINE operator float() const { return __half2float(value); }
};

struct BF16 {
    uint16_t value;
    INLINE operator float() const { return __uint_as_float(uint32_t(value) << 16); }
};

// At the bottom of a float's exponent, its seven low bits are 2^120 times too small. All ones are NaN.
struct F8_E4M3 {
    int8_t value;
    INLINE operator float() const
    {
        float x = __uint_as_float(uint32_t(value) << 20 & 0x87f00000) * 0x1p120F;
        return fabsf(x) > 448 ? NAN : x;
    }
};

// A set of types has a bit for each.
#define TYPE_BIT(name, ...) | 1ULL << TYPE_##name
constexpr uint64_t QUANTIZED_SET = 0 QUANTIZED_TYPES(TYPE_BIT), FLOAT_SET = 0 FLOAT_TYPES(TYPE_BIT);
// What most files mix. Finding one format's code among all costs a short kernel up to a tenth of its time.
#define COMMON_TYPES(X) X(Q4_K) X(Q6_K) X(Q5_K) X(Q8_0) X(Q5_0) // the commonest first
constexpr uint64_t COMMON_SET = 0 COMMON_TYPES(TYPE_BIT);

inline uint64_t types_of(const matmul_op &op)
{
    uint64_t types = 0;
    for (int i = 0; i < op.n_products; i++)
        types |= 1ULL << op.products[i].weight.type;
    return types;
}

#define VISIT_TYPE(name, id, values, bytes)                                                                  \
    case TYPE_##name:                                                                                        \
        if constexpr (Types >> id & 1)                                                                       \
            return void(visit(name()));                                                                      \
        break;

// Calls visit(Format()) for a type of the set.
#pragma nv_exec_check_disable
template <uint64_t Types, class Visit>
__host__ __device__ __forceinline__ void visit_among(tensor_type type, Visit visit)
{
    switch (type) {
        TENSOR_TYPES(VISIT_TYPE)
    }
    __builtin_unreachable();
}

// These do so if the type is of their kind, and say whether it was.
template <class Visit>
bool visit_quantized(tensor_type type, Visit visit)
{
    return QUANTIZED_SET >> type & 1 && (visit_among<QUANTIZED_SET>(type, visit), true);
}

template <class Visit>
bool visit_float(tensor_type type, Visit visit)
{
    return FLOAT_SET >> type & 1 && (visit_among<FLOAT_SET>(type, visit), true);
}

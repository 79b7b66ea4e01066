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

#define VISIT_TYPE(name, id, values, bytes)                                                                  \
    case TYPE_##name:                                                                                        \
        visit(name());                                                                                       \
        return true;

// These call visit(Format()) if the type is of their kind, and say whether it was.
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ bool visit_quantized(tensor_type type, Visit visit)
{
    switch (type) {
        QUANTIZED_TYPES(VISIT_TYPE)
    default:
        return false;
    }
}

template <class Visit>
bool visit_float(tensor_type type, Visit visit)
{
    switch (type) {
        FLOAT_TYPES(VISIT_TYPE)
    default:
        return false;
    }
}

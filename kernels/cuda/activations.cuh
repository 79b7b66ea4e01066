// A matmul's input: formed from FP32 rows, and rounded to int8 for DP4A. A warp takes 256 columns of a row.
#pragma once

#include "kernels/cuda/panels.cuh"

constexpr int TILE_ROWS = 16; // of the activations in scratch memory, and of a GEMM warp

// 32 bytes of one row: a slice's codes, or the unit's scales.
union ActivationPart {
    uint4 codes[2];
    float slice_scales[UNIT_SLICES];       // for formats with a scale a slice
    struct {                               // for wide formats
        Vector<int16_t, UNIT_SLICES> sums; // of each slice's codes, to apply the minimums
        float scale;
    } wide;
};

template <int Rows>
struct ActivationUnit {
    ActivationPart slices[UNIT_SLICES][Rows];
    ActivationPart scales[Rows];
};

// Scratch memory holds [tile of rows][unit].
using ActivationTile = ActivationUnit<TILE_ROWS>;

static_assert(2 * NARROW_ROWS <= TILE_ROWS);

INLINE const float *source_row(const input &in, int row)
{
    return in.x + size_t(in.picks && row < *in.n_rows ? in.picks[row].row : row) * (in.width + in.x_gap);
}

INLINE const float *gate_row(const input &in, int row)
{
    return in.gate + size_t(row) * (in.width + in.gate_gap);
}

INLINE bool normalises_rows(const input &in)
{
    return in.norm && in.norm_width == in.width;
}

INLINE float norm_factor(const input &in, float sum_of_squares)
{
    return rsqrtf(fmaf(sum_of_squares, reciprocal(in.norm_width), in.epsilon));
}

// A NaN passes through the clamps.
template <int N>
INLINE void activate(Vector<float, N> &values, Vector<float, N> gates, activation kind)
{
    float linear = kind == ACTIVATION_GELU ? GELU_LINEAR : 1,
          cubic = kind == ACTIVATION_GELU ? GELU_CUBIC : 0;
    if (kind == ACTIVATION_CLAMPED) {
        linear = CLAMPED_LINEAR;
        UNROLL
        for (int i = 0; i < N; i++) {
            values[i] =
                (fabsf(values[i]) > CLAMPED_LIMIT ? copysignf(CLAMPED_LIMIT, values[i]) : values[i]) + 1;
            gates[i] = gates[i] > CLAMPED_LIMIT ? CLAMPED_LIMIT : gates[i];
        }
    }
    UNROLL
    for (int i = 0; i < N; i++) {
        float g = gates[i];
        values[i] *= (kind == ACTIVATION_SIGMOID ? 1 : g) * sigmoid(g * fmaf(cubic * g, g, linear));
    }
}

INLINE float activated(float value, float gate, activation kind)
{
    Vector<float, 1> values = {value};
    activate(values, {gate}, kind);
    return values[0];
}

// By a whole block.
template <int Threads>
INLINE float run_norm_factor(const input &in, const float *run)
{
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < in.norm_width; i += Threads)
        sum = fmaf(run[i], run[i], sum);
    return norm_factor(in, reduce_block<Sum, Threads>(sum));
}

// A lane's eight columns. Loading is apart from forming, so that other loads can be issued in between.
struct InputColumns {
    Vector<float, 8> x = {}, norm = {}, gate = {};

    INLINE InputColumns(const input &in, int row, int unit)
    {
        int column = unit * UNIT_COLUMNS + 8 * lane_id();
        if (column >= in.width)
            return;
        x = load_vector<8>(source_row(in, row) + column);
        if (in.norm)
            norm = load_vector<8>(in.norm + (normalises_rows(in) ? column : column % HEAD_NORM_WIDTH));
        if (in.gate)
            gate = load_vector<8>(gate_row(in, row) + column);
    }

    // The input, but for the factor of a norm over the whole row, which the caller applies.
    INLINE Vector<float, 8> form(const input &in) const
    {
        Vector<float, 8> values = x;
        if (in.norm) {
            float factor = 1;
            if (!normalises_rows(in))
                factor = norm_factor(in, reduce_lanes<Sum, 1, HEAD_NORM_WIDTH / 8>(sum_of_squares(x)));
            UNROLL
            for (int i = 0; i < 8; i++)
                values[i] *= factor * norm[i];
        }
        if (in.gate)
            activate(values, gate, in.activation);
        return values;
    }
};

template <bool Wide, bool WithSums = Wide, int Rows>
INLINE void quantize_unit(ActivationUnit<Rows> &unit, int row, const Vector<float, 8> &values, float factor)
{
    constexpr int SLICE_LANES = SLICE_COLUMNS / 8;
    int slice = lane_id() / SLICE_LANES;
    Int8Group group = round_to_int8 < Wide ? WARP : SLICE_LANES > (values);
    reinterpret_cast<uint2 *>(unit.slices[slice][row].codes)[lane_id() % SLICE_LANES] = group.codes;

    bool leads_slice = lane_id() % SLICE_LANES == 0;
    if constexpr (WithSums) {
        int sum = __dp4a(int(group.codes.x), 0x01010101, __dp4a(int(group.codes.y), 0x01010101, 0));
        sum = reduce_lanes<Sum, 1, SLICE_LANES>(sum);
        if (leads_slice)
            unit.scales[row].wide.sums[slice] = sum;
    }
    if constexpr (Wide) {
        if (lane_id() == 0)
            unit.scales[row].wide.scale = group.scale * factor;
    } else if (leads_slice) {
        unit.scales[row].slice_scales[slice] = group.scale * factor;
    }
}

// The DP4A arithmetic that the GEMM and the GEMV share.
//
// A lane owns one weight row in each of Panels panels, held in registers, and Rows rows of activations,
// which the whole warp reads from the same shared-memory words. On Volta a multiply takes the place of a dot
// product, so wide formats apply sub-scales as integers and convert to FP32 once in 256 columns.
#pragma once

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/formats.cuh"

template <bool Signed>
INLINE int dot4(uint32_t weights, uint32_t activations, int sum)
{
    if constexpr (Signed)
        return __dp4a(int(weights), int(activations), sum);
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(activations));
    return sum;
}

// Lanes look entries up at random, which only shared memory serves quickly. By a whole block.
template <class Format>
INLINE const uint32_t *stage_codebook(void *shared)
{
    if constexpr (Format::codebook_words > 0) {
        constexpr int VECTORS = Format::codebook_words / 4, AHEAD = ceil_div(VECTORS, 4 * WARP);
        for (int first = threadIdx.x; first < VECTORS; first += AHEAD * blockDim.x) {
            UNROLL
            for (int a = 0; a < AHEAD; a++)
                if (int i = first + a * blockDim.x; i < VECTORS)
                    static_cast<uint4 *>(shared)[i] = reinterpret_cast<const uint4 *>(Format::codebook())[i];
        }
        __syncthreads(); // it is written
    }
    return static_cast<const uint32_t *>(shared);
}

constexpr size_t MAX_CODEBOOK_BYTES = sizeof IQ1_S_CODEBOOK;

// The most that any of the products needs.
inline size_t codebook_bytes(const matmul_op &op)
{
    size_t bytes = 0;
    for (int i = 0; i < op.n_products; i++)
        visit_quantized(op.products[i].weight.type,
                        [&](auto format) { bytes = max(bytes, format.codebook_words * sizeof(uint32_t)); });
    return bytes;
}

// A lane's 32 weights, ready for DP4A.
template <class Format>
struct UnpackedSlice {
    static constexpr int PARTS = SLICE_COLUMNS / Format::sub_scale_columns;
    static constexpr int OFFSETS = Format::offset_columns ? SLICE_COLUMNS / Format::offset_columns : 0;
    uint32_t bytes[8];
    decltype(Format::sub_scale({}, {}, 0, 0)) sub_scales[PARTS];
    float scale, offsets[2];

    INLINE void unpack(const typename Format::Head &head, const typename Format::Slice &slice, int s,
                       const uint32_t *codebook)
    {
        Format::unpack(bytes, slice, codebook);
        UNROLL
        for (int part = 0; part < PARTS; part++)
            sub_scales[part] = Format::sub_scale(head, slice, s, part);
        scale = Format::scale(head, slice);
        if constexpr (OFFSETS > 0) {
            UNROLL
            for (int part = 0; part < OFFSETS; part++)
                offsets[part] = Format::offset(head, slice, part);
        }
    }
};

template <class Format, int Panels, int Rows>
class DotProducts
{
    static constexpr float WORTH = Format::WORTH;
    float sums[Panels][Rows] = {}; // in steps of an unpacked byte
    int unit_sums[Panels][Rows] = {};

  public:
    INLINE float result(int panel, int row) const { return sums[panel][row] * WORTH; }

    // Slice s of a unit: `codes` and `scales` are that slice's and that unit's [Rows]. Rows from n_rows on
    // are skipped, Step at a time.
    template <int Step = Rows>
    INLINE void add_slice(const UnpackedSlice<Format> (&weights)[Panels], const ActivationPart *codes,
                          const ActivationPart *scales, int s, int n_rows = Rows)
    {
        constexpr int PARTS = UnpackedSlice<Format>::PARTS, PART_WORDS = 8 / PARTS;
        UNROLL
        for (int row = 0; row < Rows; row++) {
            auto words = load_vector<8>(reinterpret_cast<const uint32_t *>(codes[row].codes));
            if (row > 0 && row % Step == 0 && row >= n_rows)
                break;
            float scaled[Panels];
            UNROLL
            for (int part = 0; part < PARTS; part++) {
                int dots[Panels] = {};
                UNROLL
                for (int w = part * PART_WORDS; w < (part + 1) * PART_WORDS; w++) {
                    UNROLL
                    for (int p = 0; p < Panels; p++)
                        dots[p] = dot4<Format::is_signed>(weights[p].bytes[w], words[w], dots[p]);
                }
                UNROLL
                for (int p = 0; p < Panels; p++) {
                    if constexpr (Format::wide)
                        unit_sums[p][row] += dots[p] * weights[p].sub_scales[part];
                    else
                        scaled[p] = part ? fmaf(float(dots[p]), weights[p].sub_scales[part], scaled[p])
                                         : float(dots[p]) * weights[p].sub_scales[part];
                }
            }
            UNROLL
            for (int p = 0; !Format::wide && p < Panels; p++)
                sums[p][row] = fmaf(scaled[p], weights[p].scale * scales[row].slice_scales[s], sums[p][row]);
        }
        if constexpr (Format::offset_columns > 0)
            add_offsets(weights, codes, scales, s);
    }

    INLINE void end_unit(const typename Format::Head (&heads)[Panels], const ActivationPart *scales)
    {
        if constexpr (Format::wide) {
            UNROLL
            for (int row = 0; row < Rows; row++) {
                UNROLL
                for (int p = 0; p < Panels; p++) {
                    float scale = Format::scale(heads[p], {}), sum = float(unit_sums[p][row]);
                    if constexpr (Format::has_mins)
                        sum = fmaf(scale, sum, minimums(heads[p], scales[row]));
                    else
                        sum *= scale;
                    sums[p][row] = fmaf(sum, scales[row].wide.scale, sums[p][row]);
                    unit_sums[p][row] = 0;
                }
            }
        }
    }

  private:
    // An offset multiplies the sum of its columns. Each lane sums half a row's slice, for all the warp to
    // use.
    INLINE void add_offsets(const UnpackedSlice<Format> (&weights)[Panels], const ActivationPart *codes,
                            const ActivationPart *scales, int s)
    {
        constexpr int OFFSETS = UnpackedSlice<Format>::OFFSETS;
        int own_row = lane_id() / 2 % Rows, sum = 0;
        auto words = load_vector<4>(&codes[own_row].codes[lane_id() % 2].x);
        UNROLL
        for (int w = 0; w < 4; w++)
            sum = dot4<true>(0x01010101, words[w], sum);
        sum = reduce_lanes<Sum, OFFSETS, 2>(sum);
        float scale = Format::wide ? scales[own_row].wide.scale : scales[own_row].slice_scales[s];
        float own_sum = float(sum) * (scale / WORTH);
        UNROLL
        for (int i = 0; i < Rows * OFFSETS; i++) {
            int row = i / OFFSETS, part = i % OFFSETS;
            float columns_sum = __shfl_sync(ALL_LANES, own_sum, 2 * row + part);
            UNROLL
            for (int p = 0; p < Panels; p++)
                sums[p][row] = fmaf(weights[p].offsets[part], columns_sum, sums[p][row]);
        }
    }

    // What the minimums add. Summed onto the bits of 1.5 · 2^23, their integer needs no conversion.
    static INLINE float minimums(const typename Format::Head &head, const ActivationPart &scales)
    {
        constexpr float ZERO = 0x1.8p23F;
        uint2 mins = Format::mins(head);
        uint4 pairs = scales.codes[0];
        int sum =
            __dp2a_hi(int(pairs.y), int(mins.x), __dp2a_lo(int(pairs.x), int(mins.x), __float_as_int(ZERO)));
        sum = __dp2a_hi(int(pairs.w), int(mins.y), __dp2a_lo(int(pairs.z), int(mins.y), sum));
        float scale = Format::min_scale(head) / WORTH;
        return fmaf(__int_as_float(sum), -scale, ZERO * scale);
    }
};

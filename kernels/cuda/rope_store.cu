// Head norms, rotation, and the write to the KV cache. A lane has eight dimensions of one head of one row.
#include "kernels/cuda/kv_page.cuh"

namespace
{

constexpr int THREADS = 128;
using Eight = Vector<float, 8>;

template <int D>
INLINE void normalise(Eight &x, const float *weights, float epsilon)
{
    Eight weight = load_vector<8>(weights);
    float sum = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        sum = fmaf(x[i], x[i], sum);
    float factor = rsqrtf(reduce_lanes<Sum, 1, D / 8>(sum) / D + epsilon);
    UNROLL
    for (int i = 0; i < 8; i++)
        x[i] *= factor * weight[i];
}

// `head` is the whole head in shared memory, where a dimension finds its partner.
INLINE void rotate(Eight &x, const float *head, int first, const float2 *angles, const rope_store_op &op)
{
    UNROLL
    for (int i = 0; i < 8; i++) {
        int d = first + i;
        if (d >= 2 * op.n_pairs)
            break;
        bool second = op.halves ? d >= op.n_pairs : d % 2;
        int partner = op.halves ? (second ? d - op.n_pairs : d + op.n_pairs) : d ^ 1;
        float2 angle = angles[op.halves ? min(d, partner) : d / 2];
        x[i] = x[i] * angle.x + head[partner] * (second ? angle.y : -angle.y);
    }
}

// As encode_head() on the host, with a code in each byte. As integers, a NaN is the greatest magnitude.
INLINE Int8Group round_to_int4(const Eight &x)
{
    int above = 0, below = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        above = max(above, __float_as_int(x[i])), below = max(below, __float_as_int(x[i]) ^ INT32_MIN);
    above = reduce_lanes<Max, 1, SCALE_DIMS / 8>(above), below = reduce_lanes<Max, 1, SCALE_DIMS / 8>(below);
    auto share = [](int bits, float part) { return __float_as_int(__int_as_float(bits) * part); };
    float step = __int_as_float(max(share(max(above, below), 1.0F / 8), share(min(above, below), 1.0F / 7)));
    Int8Group rounded = {{}, above > below ? -step : step};
    float inverse = step > 1e-36F ? reciprocal(rounded.scale) : 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        (i < 4 ? rounded.codes.x : rounded.codes.y) |= (__float2int_rn(x[i] * inverse) + 8 & 15) << i % 4 * 8;
    return rounded;
}

// By a whole warp.
template <int Bits>
INLINE Int8Group round_codes(const Eight &x)
{
    return Bits == 8 ? round_to_int8<SCALE_DIMS / 8>(x) : Bits == 4 ? round_to_int4(x) : Int8Group();
}

template <int D, int Bits>
INLINE void store_key(KeyPage<D, Bits> &page, int token, int lane, const Eight &x, const Int8Group &rounded)
{
    if constexpr (Bits == 16)
        page.chunks[lane][token] = bit_cast<uint4>(to_halves(x));
    else if constexpr (Bits == 8)
        reinterpret_cast<uint2 *>(&page.chunks[lane / 2][token])[lane % 2] = rounded.codes;
    else
        (&page.chunks[lane / 4][token].x)[lane % 4] = rounded.codes.x | rounded.codes.y << 4;
    if constexpr (Bits < 16)
        if (lane * 8 % SCALE_DIMS == 0)
            page.scales[lane * 8 / SCALE_DIMS][token] = rounded.scale;
}

template <int D, int Bits>
INLINE void store_value(ValuePage<D, Bits> &page, int token, int lane, const Eight &x,
                        const Int8Group &rounded)
{
    auto code = [&](int i) { return (i < 4 ? rounded.codes.x : rounded.codes.y) >> i % 4 * 8; };
    UNROLL
    for (int i = 0; i < min(Bits, 8); i++) {
        auto &to = page.chunks[token / CHUNK][lane + i * (D / 8)][token % CHUNK];
        if constexpr (Bits == 16)
            to = x[i];
        else
            to = Bits == 8 ? code(i) + VALUE_BIAS : code(2 * i) | code(2 * i + 1) << 4;
    }
    if constexpr (Bits < 16)
        if (lane * 8 % SCALE_DIMS == 0)
            page.scales[lane * 8 / SCALE_DIMS][token] = rounded.scale;
}

// A row's heads are numbered through q, then k, then v.
template <class Cache>
__global__ void __launch_bounds__(THREADS) rope_store(rope_store_op op)
{
    constexpr int D = Cache::D, LANES = D / 8, HEADS = THREADS / LANES;
    __shared__ alignas(16) float heads[HEADS][D];
    __shared__ float2 angles[D / 2];
    int row = blockIdx.x, lane = threadIdx.x % LANES, n_kv = op.shape.n_kv_heads;
    int head = blockIdx.y * HEADS + threadIdx.x / LANES, key_head = head - op.shape.n_heads;
    bool is_query = key_head < 0, is_value = key_head >= n_kv;

    float *query = op.q + (size_t(row) * op.shape.n_heads + head) * (op.shape.gated ? 2 * D : D);
    const float *from =
        is_query ? query : (is_value ? op.v : op.k) + (size_t(row) * n_kv + key_head % n_kv) * D;
    const Eight raw = load_vector<8>(from + 8 * lane);
    uint64_t frequency = threadIdx.x < op.n_pairs ? op.frequencies[threadIdx.x] : 0;
    step_row entry = op.step.rows[row];
    if (row >= op.step.counts->n_rows)
        return;
    int page = page_of(op.cache.pages, entry.slot, entry.position), token = entry.position % PAGE_TOKENS;

    // Whole circles overflow away, so the angle is as exact at the last position as at the first.
    if (threadIdx.x < D / 2) {
        float sine, cosine;
        sincospif(float(int32_t(frequency * entry.position >> 32)) * 0x1p-31F, &sine, &cosine);
        angles[threadIdx.x] = {cosine * op.magnitude, sine * op.magnitude};
    }
    Eight x = raw;
    if (op.q_norm)
        normalise<D>(x, (is_query ? op.q_norm : op.k_norm) + 8 * lane, op.epsilon);
    float *own = heads[threadIdx.x / LANES];
    store_vector(own + 8 * lane, x);
    __syncthreads(); // the heads and angles are written
    if (is_value)
        x = raw;
    else
        rotate(x, own, 8 * lane, angles, op);

    if (op.temperature != 0 && is_query) {
        float gain = 1 + op.temperature * logf(float(1 + entry.position / op.temperature_period));
        UNROLL
        for (int i = 0; i < 8; i++)
            x[i] *= gain;
    }

    if constexpr (Cache::KEY_BITS < 16 || Cache::VALUE_BITS < 16) {
        Eight spread = hadamard<D>(x); // a warp may have heads of both kinds
        if (is_value ? Cache::VALUE_BITS < 16 : Cache::KEY_BITS < 16)
            x = spread;
    }
    Int8Group key_codes = round_codes<Cache::KEY_BITS>(x);
    Int8Group value_codes =
        Cache::VALUE_BITS == Cache::KEY_BITS ? key_codes : round_codes<Cache::VALUE_BITS>(x);
    if (is_query)
        store_vector(query + 8 * lane, x);
    else if (!is_value)
        store_key(Cache::keys(op, page, key_head), token, lane, x, key_codes);
    else if (key_head < 2 * n_kv)
        store_value(Cache::values(op, page, key_head - n_kv), token, lane, x, value_codes);
}

} // namespace

void cuda_rope_store(queue *queue, const rope_store_op *op)
{
    int lanes = (op->shape.n_heads + 2 * op->shape.n_kv_heads) * op->shape.head_size / 8;
    Grid grid = {dim3(op->step.shape.max_rows, ceil_div(lanes, THREADS)), THREADS};
    visit_cache(op->shape, [&](auto cache) { launch(queue, rope_store<decltype(cache)>, grid, *op); });
}

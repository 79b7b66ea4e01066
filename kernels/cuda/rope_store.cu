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

template <int D, bool Int8>
INLINE void store_key(KeyPage<D, Int8> &page, int token, int lane, const Eight &x, const Int8Group &rounded)
{
    if constexpr (Int8) {
        reinterpret_cast<uint2 *>(&page.chunks[lane / 2][token])[lane % 2] = rounded.codes;
        if (lane * 8 % SCALE_DIMS == 0)
            page.scales[lane * 8 / SCALE_DIMS][token] = rounded.scale;
    } else {
        page.chunks[lane][token] = bit_cast<uint4>(to_halves(x));
    }
}

template <int D, bool Int8>
INLINE void store_value(ValuePage<D, Int8> &page, int token, int lane, const Eight &x,
                        const Int8Group &rounded)
{
    UNROLL
    for (int i = 0; i < 8; i++) {
        auto &to = page.chunks[token / CHUNK][lane + i * (D / 8)][token % CHUNK];
        if constexpr (Int8)
            to = ((i < 4 ? rounded.codes.x : rounded.codes.y) >> i % 4 * 8) + VALUE_BIAS;
        else
            to = x[i];
    }
    if constexpr (Int8)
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

    Int8Group rounded = {};
    if constexpr (Cache::int8_keys || Cache::int8_values)
        rounded = round_to_int8<SCALE_DIMS / 8>(x);
    if (is_query)
        store_vector(query + 8 * lane, x);
    else if (!is_value)
        store_key(Cache::keys(op, page, key_head), token, lane, x, rounded);
    else if (key_head < 2 * n_kv)
        store_value(Cache::values(op, page, key_head - n_kv), token, lane, x, rounded);
}

} // namespace

void cuda_rope_store(queue *queue, const rope_store_op *op)
{
    int lanes = (op->shape.n_heads + 2 * op->shape.n_kv_heads) * op->shape.head_size / 8;
    Grid grid = {dim3(op->step.shape.max_rows, ceil_div(lanes, THREADS)), THREADS};
    visit_cache(op->shape, [&](auto cache) { launch(queue, rope_store<decltype(cache)>, grid, *op); });
}

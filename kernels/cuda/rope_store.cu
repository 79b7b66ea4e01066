// Head norms, rotation, and the write to the KV cache. A lane has eight dimensions of one head of one row.
#include "kernels/cuda/kv_page.cuh"

namespace
{

constexpr int THREADS = 128;
using Eight = Vector<float, 8>;

// The weights may be NULL.
INLINE void scale(Eight &x, float factor, const float *weights)
{
    Eight weight = weights ? load_vector<8>(weights) : Eight();
    UNROLL
    for (int i = 0; i < 8; i++)
        x[i] *= weights ? factor * weight[i] : factor;
}

// Whole circles overflow away, so the angle is as exact at the last position as at the first.
INLINE float2 angle_at(const rope_store_op &op, uint64_t frequency, int position)
{
    float sine, cosine;
    sincospif(float(int32_t(frequency * position >> 32)) * 0x1p-31F, &sine, &cosine);
    return {cosine * op.magnitude, sine * op.magnitude};
}

INLINE void sharpen(Eight &query, const rope_store_op &op, int position)
{
    if (op.temperature != 0)
        scale(query, 1 + op.temperature * logf(float(1 + position / op.temperature_period)), nullptr);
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
        is_query ? query : (is_value ? op.v : op.k) + (size_t(row) * n_kv + key_head % max(n_kv, 1)) * D;
    const Eight raw = load_vector<8>(from + 8 * lane);
    uint64_t frequency = threadIdx.x < op.n_pairs ? op.frequencies[threadIdx.x] : 0;
    step_row entry = op.step.rows[row];
    if (row >= op.step.counts->n_rows)
        return;
    int page = page_of(op.cache.pages, entry.slot, entry.position), token = entry.position % PAGE_TOKENS;

    if (threadIdx.x < D / 2)
        angles[threadIdx.x] = angle_at(op, frequency, entry.position);
    Eight x = raw;
    if (op.q_norm) {
        float factor = rsqrtf(reduce_lanes<Sum, 1, LANES>(sum_of_squares(x)) / D + op.epsilon);
        scale(x, is_value && !op.normalises_values ? 1 : factor,
              is_value ? nullptr : (is_query ? op.q_norm : op.k_norm) + 8 * lane);
    }
    float *own = heads[threadIdx.x / LANES];
    store_vector(own + 8 * lane, x);
    __syncthreads(); // the heads and angles are written
    if (!is_value)
        rotate(x, own, 8 * lane, angles, op);
    if (is_query)
        sharpen(x, op, entry.position);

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

// The same for heads in strips, which take a block each.
__global__ void __launch_bounds__(THREADS) rope_store_strips(const __grid_constant__ rope_store_op op)
{
    constexpr int MAX_SIZE = MAX_STRIPS * STRIP_SIZE;
    __shared__ alignas(16) float rotated[MAX_SIZE];
    __shared__ float2 angles[MAX_SIZE / 2];
    const attention_shape &shape = op.shape;
    int row = blockIdx.x, first = 8 * threadIdx.x, size = shape.head_size, tail = shape.tail_size;
    int key_head = blockIdx.y - shape.n_heads, kv_head = key_head % max(shape.n_kv_heads, 1);
    bool is_query = key_head < 0, is_value = key_head >= shape.n_kv_heads, in_tail = first >= size;
    tensor_type type = is_value ? shape.value_type : shape.key_type;
    step_row entry = op.step.rows[row];
    if (row >= op.step.counts->n_rows)
        return;

    size_t item = size_t(row) * shape.n_heads + blockIdx.y;
    float *query = in_tail ? op.q_tails + item * tail + first - size : op.q + item * size + first;
    const float *from = is_query ? query
                                 : (is_value ? op.v : op.k) +
                                       (size_t(row) * shape.n_kv_heads + kv_head) * (size + tail) + first;
    bool is_unchanged = is_query && tail && !in_tail && type == TYPE_F16 && op.temperature == 0;
    bool exists = first < size + tail && !is_unchanged;
    Eight x = exists ? load_vector<8>(from) : Eight();
    for (int i = threadIdx.x; !is_value && i < op.n_pairs; i += THREADS)
        angles[i] = angle_at(op, op.frequencies[i], entry.position);
    if (const float *norm = is_query ? op.q_norm : op.k_norm;
        is_value ? op.normalises_values : norm != nullptr) {
        float factor = rsqrtf(reduce_block<Sum, THREADS>(in_tail ? 0 : sum_of_squares(x)) * reciprocal(size) +
                              op.epsilon);
        if (!in_tail)
            scale(x, factor, is_value ? nullptr : norm + first);
    }
    int first_rotated = tail ? first - size : first;
    bool rotates = exists && !is_value && first_rotated >= 0;
    if (rotates)
        store_vector(rotated + first_rotated, x);
    __syncthreads(); // the head and angles are written
    if (rotates)
        rotate(x, rotated, first_rotated, angles, op);
    if (is_query)
        sharpen(x, op, entry.position);

    if (type != TYPE_F16)
        x = hadamard<STRIP_SIZE>(x);
    if (is_query) {
        if (exists)
            store_vector(query, x);
        return;
    }
    int page = page_of(op.cache.pages, entry.slot, entry.position);
    visit_bits(type, [&](auto bits) {
        Int8Group codes = round_codes<bits.value>(x);
        if (exists)
            store_key(strip_of<bits.value>(is_value ? op.cache.values : op.cache.keys, shape, page, kv_head,
                                           first / STRIP_SIZE),
                      entry.position % PAGE_TOKENS, first % STRIP_SIZE / 8, x, codes);
    });
}

// A warp a row. Its two halves do the same.
__global__ void __launch_bounds__(WARP) store_index_key(const __grid_constant__ rope_store_op op)
{
    constexpr int LANES = INDEX_SIZE / 8;
    __shared__ alignas(16) float head[INDEX_SIZE];
    __shared__ float2 angles[INDEX_SIZE / 2];
    int row = blockIdx.x, first = threadIdx.x % LANES * 8;
    step_row entry = op.step.rows[row];
    if (row >= op.step.counts->n_rows)
        return;
    auto *to = reinterpret_cast<Halves *>(index_key_at(op, entry.slot, entry.position) + first);
    auto raw_key = [&](int back) {
        bool is_in_step = back <= row && op.step.rows[row - back].slot == entry.slot;
        return is_in_step ? to_halves(load_vector<8>(op.k + size_t(row - back) * INDEX_SIZE + first))
                          : to[-back * LANES];
    };
    Halves key = raw_key(0);
    if (int start = entry.position + 1 - SPARSE_BLOCK; start % SPARSE_BLOCK == 0) {
        Eight mean = {};
        UNROLL
        for (int back = SPARSE_BLOCK - 1; back >= 0; back--) {
            Halves raw = raw_key(back);
            UNROLL
            for (int i = 0; i < 8; i++)
                mean[i] = fmaf(half_at(raw, i), 1.0F / SPARSE_BLOCK, mean[i]);
        }
        scale(mean, rsqrtf(reduce_lanes<Sum, 1, LANES>(sum_of_squares(mean)) / INDEX_SIZE + op.epsilon),
              op.k_norm + first);
        if (threadIdx.x < LANES)
            store_vector(head + first, mean);
        for (int i = threadIdx.x; i < op.n_pairs; i += WARP)
            angles[i] = angle_at(op, op.frequencies[i], start);
        __syncwarp(); // the head and angles are written
        rotate(mean, head, first, angles, op);
        key = to_halves(mean);
    }
    if (threadIdx.x < LANES)
        *to = key;
}

} // namespace

void store_index_keys(queue *queue, const rope_store_op &op)
{
    launch(queue, store_index_key, {op.step.shape.max_rows, WARP}, op);
}

void cuda_rope_store(queue *queue, const rope_store_op *given)
{
    rope_store_op op = *given;
    if (!op.shape.n_kv_heads) // a block's surplus lanes load values
        op.v = op.q;
    if (has_strips(op.shape)) {
        int n_heads = op.shape.n_heads + (op.shape.tail_size ? 1 : 2) * op.shape.n_kv_heads;
        return launch(queue, rope_store_strips, {dim3(op.step.shape.max_rows, n_heads), THREADS}, op);
    }
    int lanes = (op.shape.n_heads + 2 * op.shape.n_kv_heads) * op.shape.head_size / 8;
    Grid grid = {dim3(op.step.shape.max_rows, ceil_div(lanes, THREADS)), THREADS};
    visit_cache(op.shape, [&](auto cache) { launch(queue, rope_store<decltype(cache)>, grid, op); });
}

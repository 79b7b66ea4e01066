// The attention operation: spans of one row, all of a narrow step and sparse attention go to one kernel, the
// rest to another.
#include "kernels/cuda/attention.cuh"

namespace
{

constexpr int THREADS = 256;

struct Combine {
    Attention from;
    bool decodes;
};

// A block an item. Groups of D / 4 threads take turns at its splits.
template <int D>
__global__ void __launch_bounds__(THREADS) attention_combine(Combine args)
{
    constexpr int LANES = D / 4, GROUPS = THREADS / LANES;
    __shared__ Four of_group[GROUPS][LANES];
    const Attention &from = args.from;
    int item = blockIdx.x, row = item / from.op.shape.n_heads;
    int n_splits = min(from.splits, from.op.step.rows[row].position / from.tile_keys + 1);
    step_counts counts = *from.op.step.counts;
    if (row >= counts.n_rows || (row < count_decoded_rows(from.op)) != args.decodes)
        return;

    auto at = [&](int split) { return size_t(split) * from.n_items + item; };
    float greatest = NO_SCORE, sum = 0;
    for (int split = lane_id(); split < n_splits; split += WARP)
        greatest = max(greatest, from.weights[at(split)].x);
    greatest = reduce_lanes<Max>(greatest);
    for (int split = lane_id(); split < n_splits; split += WARP)
        sum += from.weights[at(split)].y * exp2_fast(from.weights[at(split)].x - greatest);
    sum = reduce_lanes<Sum>(sum);

    int lane = threadIdx.x % LANES;
    Four values = {};
#pragma unroll 8
    for (int split = threadIdx.x / LANES; split < n_splits; split += GROUPS)
        add_scaled(values, load_vector<4>(from.partials + at(split) * D + 4 * lane),
                   exp2_fast(from.weights[at(split)].x - greatest));
    of_group[threadIdx.x / LANES][lane] = values;
    __syncthreads(); // every group's sum is written
    if (threadIdx.x >= LANES)
        return;
    UNROLL
    for (int group = 1; group < GROUPS; group++)
        add_scaled(values, of_group[group][lane], 1);
    store_output<D>(from.op, item, 4 * lane, values, sum);
}

void combine(queue *queue, const Attention &from, bool decodes)
{
    int size = from.op.shape.head_size;
    auto kernel = size == 64    ? attention_combine<64>
                  : size == 128 ? attention_combine<128>
                  : size == 256 ? attention_combine<256>
                                : attention_combine<512>;
    if (from.splits > 1)
        launch(queue, kernel, {from.n_items, THREADS}, {from, decodes});
}

// Transforms the outputs of spread values back, and gates them. A thread has eight dimensions.
template <int D>
__global__ void __launch_bounds__(THREADS) attention_unspread(attention_op op)
{
    int index = blockIdx.x * THREADS + threadIdx.x, item = index / (D / 8), first = index % (D / 8) * 8;
    bool is_real = item < op.step.counts->n_rows * op.shape.n_heads;
    item = min(item, op.step.shape.max_rows * op.shape.n_heads - 1);
    float *out = op.out + size_t(item) * D + first;
    Vector<float, 8> gate =
        op.shape.gated ? load_vector<8>(query_of<D>(op, item) + D + first) : Vector<float, 8>();
    Vector<float, 8> x = hadamard<D>(is_real ? load_vector<8>(out) : Vector<float, 8>());
    UNROLL
    for (int i = 0; op.shape.gated && i < 8; i++)
        x[i] *= sigmoid(gate[i]);
    if (is_real)
        store_vector(out, x);
}

void unspread(queue *queue, attention_op op)
{
    if (has_strips(op.shape))
        op.shape.n_heads *= op.shape.head_size / STRIP_SIZE, op.shape.head_size = STRIP_SIZE;
    int n_threads = op.step.shape.max_rows * op.shape.n_heads * (op.shape.head_size / 8);
    visit_cache(op.shape, [&](auto cache) {
        launch(queue, attention_unspread<cache.D>, {ceil_div(n_threads, THREADS), THREADS}, op);
    });
}

} // namespace

status cuda_check_attention(const attention_shape *shape, error *err)
{
    int size = shape->head_size;
    if (shape->tail_size && (shape->tail_size != STRIP_SIZE || (size != 256 && size != 512)))
        return fail(
            err, ERR_UNSUPPORTED,
            "latent attention with %d + %d values cannot run on a card, which has 256 + 64 and 512 + 64",
            size, shape->tail_size);
    if (size != 64 && size != 128 && size != 256 && size != 512)
        return fail(err, ERR_UNSUPPORTED,
                    "attention with head size %d cannot run on a card, which has 64, 128, 256 and 512", size);
    if (shape->gated && has_strips(*shape))
        return fail(err, ERR_UNSUPPORTED, "gated attention with head size %d cannot run on a card", size);
    for (tensor_type type : {shape->key_type, shape->value_type})
        if (type != TYPE_F16 && type != TYPE_Q8_0 && type != TYPE_Q4_0)
            return fail(err, ERR_UNSUPPORTED, "a KV cache can be F16, Q8_0 or Q4_0, not %s",
                        type_info(type)->name);
    return STATUS_OK;
}

size_t cuda_attention_scratch_bytes(const device *device, const attention_shape *shape, int32_t)
{
    return size_t(device->n_cores) * MAX_PARTIALS_PER_SM *
           (shape->head_size * sizeof(float) + sizeof(float2));
}

int useful_splits(const attention_op &op, int n_more, int tile_keys)
{
    return op.window ? int(ceil_div<int64_t>(int64_t(op.window) + n_more, tile_keys)) : INT32_MAX;
}

int choose_splits(int n_sms, int n_blocks, int block_queries, int most)
{
    int best = 1;
    float best_time = ceil_div(n_blocks, n_sms);
    for (int splits = 2; splits <= most && splits * n_blocks * block_queries <= n_sms * MAX_PARTIALS_PER_SM;
         splits++) {
        float time = float(ceil_div(n_blocks * splits, n_sms)) / splits;
        if (time < 0.95F * best_time)
            best = splits, best_time = time;
    }
    return best;
}

Attention split_attention(const attention_op &op, int max_rows, int splits, int tile_keys)
{
    int n_items = max_rows * op.shape.n_heads;
    auto *partials = static_cast<float *>(op.scratch);
    auto *weights = reinterpret_cast<float2 *>(partials + size_t(splits) * n_items * op.shape.head_size);
    Attention args = {op, splits, tile_keys, n_items, partials, weights};
    args.op.window = op.window ? op.window : INT32_MAX;
    return args;
}

void cuda_attention(queue *queue, const attention_op *op)
{
    auto run = [&](bool decodes, Attention (*of_whole_heads)(::queue *, const attention_op &)) {
        combine(queue,
                has_strips(op->shape) ? run_attention_strips(queue, *op, decodes)
                                      : of_whole_heads(queue, *op),
                decodes);
    };
    bool goes_by_row = is_narrow(op->step.shape) || op->chosen;
    if (op->step.shape.has_decodes || goes_by_row)
        run(true, run_attention_decode);
    if (op->step.shape.has_chunks && !goes_by_row)
        run(false, op->on_tensor_cores ? run_attention_mma : run_attention_prefill);
    if (is_spread(op->shape.value_type))
        unspread(queue, *op);
}

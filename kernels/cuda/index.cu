// The indexer of sparse attention scores every block of positions for each row, and lists the best. A long
// context has many scores, so the rows take turns at one buffer, a piece at a time.
#include "kernels/cuda/kv_page.cuh"

namespace
{

constexpr size_t MAX_SCORES = 16 << 20;
constexpr int SCORE_THREADS = 256, TILE_ROWS = 16, TILE_BLOCKS = 128;
constexpr int CHOOSE_THREADS = 1024, CHOOSE_WARPS = CHOOSE_THREADS / WARP, DIGIT_BITS = 12;

struct Piece {
    index_op op;
    float *scores; // [row of the piece][max_blocks]
    int first_row, max_blocks;
};

INLINE int count_blocks(int position)
{
    return (position + 1) / SPARSE_BLOCK;
}

// The padding puts neighbouring rows in different banks.
struct Operands {
    alignas(16) float queries[TILE_ROWS][INDEX_HEADS * INDEX_SIZE + 4];
    Halves keys[TILE_BLOCKS][INDEX_SIZE / CHUNK + 1];
};

constexpr int BLOCK_LANES = SCORE_THREADS / TILE_ROWS, OWN_BLOCKS = TILE_BLOCKS / BLOCK_LANES;

// In FP32, and in an order that the other rows do not change.
INLINE void score_tile(float (&scores)[OWN_BLOCKS], const float *queries, const Operands &operands,
                       int block_lane)
{
    float dots[OWN_BLOCKS][INDEX_HEADS] = {};
    ROLLED
    for (int chunk = 0; chunk < INDEX_SIZE / CHUNK; chunk++) {
        Vector<float, CHUNK> q[INDEX_HEADS];
        UNROLL
        for (int h = 0; h < INDEX_HEADS; h++)
            q[h] = load_vector<CHUNK>(queries + h * INDEX_SIZE + chunk * CHUNK);
        UNROLL
        for (int b = 0; b < OWN_BLOCKS; b++) {
            Halves key = bit_cast<Halves>(
                *reinterpret_cast<const uint4 *>(&operands.keys[b * BLOCK_LANES + block_lane][chunk]));
            UNROLL
            for (int i = 0; i < CHUNK * INDEX_HEADS; i++)
                dots[b][i % INDEX_HEADS] = fmaf(q[i % INDEX_HEADS][i / INDEX_HEADS],
                                                half_at(key, i / INDEX_HEADS), dots[b][i % INDEX_HEADS]);
        }
    }
    UNROLL
    for (int i = 0; i < OWN_BLOCKS * INDEX_HEADS; i++)
        scores[i / INDEX_HEADS] += max(0.0F, dots[i / INDEX_HEADS][i % INDEX_HEADS]);
}

// A block has 16 rows, and takes turns with others at the tiles of their keys. Rows of one sequence share
// those.
__global__ void __launch_bounds__(SCORE_THREADS, 1) score_blocks(const __grid_constant__ Piece args)
{
    constexpr int KEY_CHUNKS = INDEX_SIZE / CHUNK, TURNS = TILE_BLOCKS * KEY_CHUNKS / SCORE_THREADS;
    extern __shared__ uint4 memory[];
    auto &operands = *reinterpret_cast<Operands *>(memory);
    const rope_store_op &op = args.op.heads;
    int first_row = args.first_row + blockIdx.x * TILE_ROWS,
        n_rows = min(TILE_ROWS, op.step.counts->n_rows - first_row);
    int own = 2 * warp_id() + lane_id() % 2, block_lane = lane_id() / 2;
    step_row entry = lane_id() < n_rows ? op.step.rows[first_row + lane_id()] : step_row{0, 0, -1};
    int own_blocks = count_blocks(__shfl_sync(ALL_LANES, entry.position, own));
    float *scores = args.scores + size_t(blockIdx.x * TILE_ROWS + own) * args.max_blocks;

    for (int first = 0, end; first < n_rows; first = end) {
        int slot = __shfl_sync(ALL_LANES, entry.slot, first);
        end = first + __popc(__ballot_sync(ALL_LANES, entry.slot == slot));
        int n_blocks = count_blocks(__shfl_sync(ALL_LANES, entry.position, end - 1));
        if (n_blocks <= args.op.sparsity.n_chosen)
            continue;
        bool has_row = own >= first && own < end;
        for (int i = 4 * block_lane; has_row && i < INDEX_HEADS * INDEX_SIZE; i += 4 * BLOCK_LANES)
            store_vector(&operands.queries[own][i],
                         load_vector<4>(op.q + size_t(first_row + own) * INDEX_HEADS * INDEX_SIZE + i));

        uint4 fetched[TURNS];
        auto key_of = [&](int turn) { return (turn * SCORE_THREADS + threadIdx.x) / KEY_CHUNKS; };
        auto fetch = [&](int start) {
            UNROLL
            for (int turn = 0; turn < TURNS; turn++) {
                int last = min(start + int(key_of(turn)), n_blocks - 1) * SPARSE_BLOCK + SPARSE_BLOCK - 1;
                fetched[turn] = __ldg(reinterpret_cast<const uint4 *>(index_key_at(op, slot, last)) +
                                      threadIdx.x % KEY_CHUNKS);
            }
        };
        fetch(blockIdx.y * TILE_BLOCKS);
        for (int start = blockIdx.y * TILE_BLOCKS; start < n_blocks; start += gridDim.y * TILE_BLOCKS) {
            __syncthreads(); // the last keys have been read
            UNROLL
            for (int turn = 0; turn < TURNS; turn++)
                *reinterpret_cast<uint4 *>(&operands.keys[key_of(turn)][threadIdx.x % KEY_CHUNKS]) =
                    fetched[turn];
            fetch(start + gridDim.y * TILE_BLOCKS);
            __syncthreads(); // and these are written
            if (!has_row)
                continue;
            float sums[OWN_BLOCKS] = {};
            score_tile(sums, operands.queries[own], operands, block_lane);
            UNROLL
            for (int b = 0; b < OWN_BLOCKS; b++)
                if (int block = start + b * BLOCK_LANES + block_lane; block < own_blocks)
                    scores[block] = sums[b];
        }
    }
}

// The sum over the threads before this one.
INLINE int sum_before(int value)
{
    __shared__ int of_warp[CHOOSE_WARPS];
    int through = sum_through_lane(value);
    __syncthreads(); // an earlier call has read of_warp
    if (lane_id() == WARP - 1)
        of_warp[warp_id()] = through;
    __syncthreads();
    return through - value + reduce_lanes<Sum>(lane_id() < warp_id() ? of_warp[lane_id()] : 0);
}

// The least score that is chosen, and how many of those that have it.
struct Threshold {
    uint32_t bits;
    int n_equal;
};

// Radix selection. No score is negative, so their bits are in their order.
INLINE Threshold find_threshold(const uint32_t *scores, int n_blocks, int n_chosen)
{
    constexpr int N_DIGITS = 1 << DIGIT_BITS, OWN_DIGITS = N_DIGITS / CHOOSE_THREADS;
    __shared__ int counts[N_DIGITS];
    __shared__ Threshold found;
    Threshold so_far = {0, n_chosen};
    for (int known = 31, shift; known > 0; known = shift) {
        shift = max(0, known - DIGIT_BITS);
        int top = N_DIGITS - 1 - OWN_DIGITS * threadIdx.x, n_own = 0;
        UNROLL
        for (int i = 0; i < OWN_DIGITS; i++)
            counts[top - i] = 0;
        __syncthreads(); // the counts are zero
#pragma unroll 8
        for (int block = threadIdx.x; block < n_blocks; block += CHOOSE_THREADS)
            if (uint32_t rest = (scores[block] & INT32_MAX) ^ so_far.bits; rest >> known == 0)
                atomicAdd(&counts[rest >> shift], 1);
        __syncthreads(); // and final
        UNROLL
        for (int i = 0; i < OWN_DIGITS; i++)
            n_own += counts[top - i];
        int n_left = so_far.n_equal - sum_before(n_own);
        UNROLL
        for (int i = 0; i < OWN_DIGITS; n_left -= counts[top - i++])
            if (n_left > 0 && n_left <= counts[top - i])
                found = {so_far.bits | uint32_t(top - i) << shift, n_left};
        __syncthreads(); // one thread has found the digit
        so_far = found;
    }
    return so_far;
}

// A block a row. Each warp lists those of a run of the scores.
__global__ void __launch_bounds__(CHOOSE_THREADS, 1) choose_blocks(const __grid_constant__ Piece args)
{
    const rope_store_op &op = args.op.heads;
    int row = args.first_row + blockIdx.x, n_chosen = args.op.sparsity.n_chosen;
    step_row entry = op.step.rows[row];
    if (row >= op.step.counts->n_rows)
        return;
    int32_t *chosen = args.op.chosen + size_t(row) * (n_chosen + 1);
    auto list = [&](int place, int block) {
        int position = block * SPARSE_BLOCK;
        chosen[place] = page_of(op.cache.pages, entry.slot, position) * PAGE_TOKENS + position % PAGE_TOKENS;
    };
    int n_blocks = count_blocks(entry.position);
    if (threadIdx.x == 0 && n_blocks * SPARSE_BLOCK <= entry.position)
        list(min(n_blocks, n_chosen), n_blocks);
    if (n_blocks <= n_chosen) {
        for (int block = threadIdx.x; block < n_blocks; block += CHOOSE_THREADS)
            list(block, block);
        return;
    }

    auto *scores = reinterpret_cast<const uint32_t *>(args.scores) + size_t(blockIdx.x) * args.max_blocks;
    Threshold threshold = find_threshold(scores, n_blocks, n_chosen);
    int run = ceil_div(n_blocks, CHOOSE_THREADS) * WARP, first = warp_id() * run,
        end = min(first + run, n_blocks);
    auto order_of = [&](int block) { // against the threshold
        return block < end ? int(scores[block] & INT32_MAX) - int(threshold.bits) : -1;
    };
    int n_greater = 0, n_equal = 0;
#pragma unroll 8
    for (int block = first + lane_id(); block < end; block += WARP)
        n_greater += order_of(block) > 0, n_equal += order_of(block) == 0;
    n_greater = __shfl_sync(ALL_LANES, sum_before(n_greater), 0);
    n_equal = __shfl_sync(ALL_LANES, sum_before(n_equal), 0);

    constexpr int AHEAD = 8;
    for (unsigned earlier = (1U << lane_id()) - 1; first < end; first += AHEAD * WARP) {
        int orders[AHEAD];
        UNROLL
        for (int a = 0; a < AHEAD; a++)
            orders[a] = order_of(first + a * WARP + lane_id());
        UNROLL
        for (int a = 0; a < AHEAD; a++) {
            unsigned greater = __ballot_sync(ALL_LANES, orders[a] > 0),
                     equal = __ballot_sync(ALL_LANES, orders[a] == 0);
            int equal_before = n_equal + __popc(equal & earlier);
            if (orders[a] > 0 || (orders[a] == 0 && equal_before < threshold.n_equal))
                list(n_greater + __popc(greater & earlier) + min(equal_before, threshold.n_equal),
                     first + a * WARP + lane_id());
            n_greater += __popc(greater), n_equal += __popc(equal);
        }
    }
}

int piece_rows(int max_rows, int max_blocks)
{
    int fitting = int(MAX_SCORES / max(max_blocks, 1) / TILE_ROWS) * TILE_ROWS;
    return min(max_rows, max(fitting, TILE_ROWS));
}

} // namespace

status cuda_check_sparsity(const attention_shape *attention, const attention_shape *index, sparsity sparsity,
                           error *err)
{
    if (attention->head_size != SPARSE_HEAD_SIZE || sparsity.block_size != SPARSE_BLOCK ||
        index->n_heads != INDEX_HEADS || index->head_size != INDEX_SIZE)
        return fail(err, ERR_UNSUPPORTED,
                    "sparse attention can run on a card only with heads of %d, blocks of %d and an indexer "
                    "of %d heads of %d",
                    SPARSE_HEAD_SIZE, SPARSE_BLOCK, INDEX_HEADS, INDEX_SIZE);
    return STATUS_OK;
}

size_t cuda_index_scratch_bytes(int32_t max_rows, int32_t max_blocks)
{
    return sizeof(float) *
           min(size_t(max_rows) * max_blocks, max(MAX_SCORES, size_t(TILE_ROWS) * max_blocks));
}

void cuda_index(queue *queue, const index_op *op)
{
    store_index_keys(queue, op->heads);
    if (!op->heads.shape.n_heads)
        return;
    rope_store_op queries = op->heads;
    queries.shape.n_kv_heads = 0;
    cuda_rope_store(queue, &queries);

    int max_rows = queries.step.shape.max_rows,
        max_blocks = queries.cache.pages.pages_per_slot * (PAGE_TOKENS / SPARSE_BLOCK);
    int each = piece_rows(max_rows, max_blocks);
    for (int first = 0; first < max_rows; first += each) {
        Piece piece = {*op, static_cast<float *>(op->scratch), first, max_blocks};
        int n_rows = min(each, max_rows - first), n_tiles = ceil_div(n_rows, TILE_ROWS);
        int splits = min(max(1, queue->device->n_cores / n_tiles), ceil_div(max_blocks, TILE_BLOCKS));
        if (max_blocks > op->sparsity.n_chosen)
            launch(queue, score_blocks, {dim3(n_tiles, splits), SCORE_THREADS, sizeof(Operands)}, piece);
        launch(queue, choose_blocks, {n_rows, CHOOSE_THREADS}, piece);
    }
}

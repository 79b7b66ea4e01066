// Routed experts. Each choice of each row becomes a row of two ordinary matmuls, whose weights change from
// one group of rows to the next. With few choices a group is one row, for the GEMV. With many, they are
// sorted by expert into the GEMM's tiles.
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/expert_cache.cuh"

namespace
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;
static_assert(MAX_USED_EXPERTS <= WARP);

// A tile costs about as much as a row and a half, so tiles win once experts begin to be shared. A narrow step
// never takes them, since they sum in another order.
int group_rows_for(const experts_shape &shape, int max_rows)
{
    return max_rows > NARROW_ROWS && max_rows * shape.n_used > shape.n_experts ? TILE_ROWS : 1;
}

int max_grouped_rows(const experts_shape &shape, int max_rows)
{
    int group_rows = group_rows_for(shape, max_rows);
    return (max_rows * shape.n_used + shape.n_experts * (group_rows - 1)) / group_rows * group_rows;
}

// Cuts a block of memory into aligned parts.
struct Parts {
    size_t bytes = 0;

    template <class T>
    void take(T *&part, void *memory, size_t part_bytes)
    {
        part = reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(memory) + bytes);
        bytes += stack_pitch(part_bytes);
    }
};

struct Choices : Parts {
    int32_t *chosen, *places; // [choice]: its expert, or NO_EXPERT for padding, and its grouped row
    float *weights;           // [choice]
    int32_t *tile_experts, *n_grouped;
    step_output *picks; // [grouped row]

    Choices(void *memory, const experts_shape &shape, int max_rows)
    {
        size_t n_choices = size_t(max_rows) * shape.n_used,
               n_grouped_rows = max_grouped_rows(shape, max_rows);
        take(chosen, memory, n_choices * sizeof *chosen);
        take(places, memory, n_choices * sizeof *places);
        take(weights, memory, n_choices * sizeof *weights);
        take(tile_experts, memory, n_grouped_rows / TILE_ROWS * sizeof *tile_experts);
        take(n_grouped, memory, sizeof *n_grouped);
        take(picks, memory, n_grouped_rows * sizeof *picks);
    }
};

struct Work : Parts {
    float *gate, *up;
    void *first_scratch, *second_scratch; // the first also takes the second matmul's results

    Work(void *scratch, const experts_shape &shape, int max_rows)
    {
        size_t n_grouped_rows = max_grouped_rows(shape, max_rows);
        take(gate, scratch, n_grouped_rows * shape.n_hidden * sizeof *gate);
        take(up, scratch, n_grouped_rows * shape.n_hidden * sizeof *up);
        take(first_scratch, scratch, cuda_matmul_scratch_bytes(int(n_grouped_rows), shape.width));
        take(second_scratch, scratch, cuda_matmul_scratch_bytes(int(n_grouped_rows), shape.n_hidden));
    }
};

struct Choose {
    choose_op op;
    Choices choices;
};

struct Experts {
    experts_op op;
    Choices choices;
    const float *results; // [grouped row][width]
};

// Greater for a better expert: by score with NaN the greatest, and then by the lower index. Never 0.
INLINE unsigned long long merit(float score, int expert)
{
    return (isnan(score) ? ~0ULL : to_key(score + 0)) << 32 | ~uint32_t(expert);
}

// A warp a row, and a lane a choice. Each choice is left as a group of its own.
__global__ void __launch_bounds__(THREADS) choose_experts(const __grid_constant__ Choose args)
{
    const experts_shape &shape = args.op.shape;
    const Choices &choices = args.choices;
    int row = blockIdx.x * WARPS + uniform_warp_id(), n_rows = *args.op.n_rows, lane = lane_id();
    if (row >= args.op.max_rows)
        return;
    const float *scores = args.op.scores + size_t(row) * shape.n_experts;
    int expert = NO_EXPERT, choice = row * shape.n_used + lane;
    unsigned long long last = 0;
    for (int k = 0; row < n_rows && k < shape.n_used; k++) {
        unsigned long long best = 0;
#pragma unroll 8
        for (int e = lane; e < shape.n_experts; e += WARP)
            if (auto candidate = merit(scores[e], e); k == 0 || candidate < last)
                best = max(best, candidate);
        last = reduce_lanes<Max>(best);
        expert = lane == k ? int(~uint32_t(last)) : expert;
    }
    float score = expert == NO_EXPERT ? -INFINITY : scores[expert];
    float weight = expf(score - __shfl_sync(ALL_LANES, score, 0));
    weight *= reciprocal(reduce_lanes<Sum>(weight));
    if (lane < shape.n_used) {
        choices.chosen[choice] = expert;
        choices.weights[choice] = weight;
        choices.places[choice] = choice;
        choices.picks[choice].row = row;
    }
    if (choice == 0)
        *choices.n_grouped = n_rows * shape.n_used;
}

// One block, and a thread an expert. An expert's rows come in any order, which changes no bit of their
// results.
__global__ void __launch_bounds__(MAX_EXPERTS) group_by_expert(const __grid_constant__ Choose args)
{
    __shared__ int counts[MAX_EXPERTS], first_tiles[MAX_EXPERTS];
    const experts_shape &shape = args.op.shape;
    const Choices &choices = args.choices;
    int expert = threadIdx.x, n_choices = *args.op.n_rows * shape.n_used;
    counts[expert] = 0;
    __syncthreads(); // the counts are zero
    for (int choice = threadIdx.x; choice < n_choices; choice += MAX_EXPERTS)
        choices.places[choice] = atomicAdd(&counts[choices.chosen[choice]], 1);
    __syncthreads(); // and final

    if (expert < shape.n_experts) {
        int first = 0;
        for (int earlier = 0; earlier < expert; earlier++)
            first += ceil_div<unsigned>(counts[earlier], TILE_ROWS);
        first_tiles[expert] = first;
        int end = first + ceil_div(counts[expert], TILE_ROWS);
        for (int tile = first; tile < end; tile++)
            choices.tile_experts[tile] = expert;
        for (int filler = first * TILE_ROWS + counts[expert]; filler < end * TILE_ROWS; filler++)
            choices.picks[filler].row = 0;
        if (expert == shape.n_experts - 1)
            *choices.n_grouped = end * TILE_ROWS;
    }
    __syncthreads(); // the first tiles are written
    for (int choice = threadIdx.x; choice < n_choices; choice += MAX_EXPERTS) {
        int place = choices.places[choice] += first_tiles[choices.chosen[choice]] * TILE_ROWS;
        choices.picks[place].row = choice / shape.n_used;
    }
}

// A thread a value.
__global__ void __launch_bounds__(THREADS) add_experts(const __grid_constant__ Experts args)
{
    const experts_op &op = args.op;
    const Choices &choices = args.choices;
    int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= *op.input.n_rows || column >= op.shape.width)
        return;
    const float *results = args.results + column;
    size_t at = size_t(row) * op.shape.width + column;
    float sum = 0;
#pragma unroll 8
    for (int choice = row * op.shape.n_used; choice < (row + 1) * op.shape.n_used; choice++)
        sum = fmaf(choices.weights[choice], results[size_t(choices.places[choice]) * op.shape.width], sum);
    if (op.shared)
        sum = fmaf(sigmoid(op.shared_scores[row]), op.shared[at], sum);
    op.out[at] += sum;
}

} // namespace

size_t cuda_experts_scratch_bytes(const experts_shape *shape, int32_t max_rows)
{
    return Work(nullptr, *shape, max_rows).bytes;
}

size_t cuda_choices_bytes(const experts_shape *shape, int32_t max_rows)
{
    return Choices(nullptr, *shape, max_rows).bytes;
}

void cuda_choose_experts(queue *queue, const choose_op *op)
{
    Choose args = {*op, {op->choices, op->shape, op->max_rows}};
    launch(queue, choose_experts, {ceil_div(op->max_rows, WARPS), THREADS}, args);
    if (group_rows_for(op->shape, op->max_rows) > 1)
        launch(queue, group_by_expert, {1, MAX_EXPERTS}, args);
}

void cuda_experts(queue *queue, const experts_op *op)
{
    int max_rows = op->input.max_rows, group_rows = group_rows_for(op->shape, max_rows);
    Choices choices(op->choices, op->shape, max_rows);
    Work work(op->scratch, op->shape, max_rows);
    auto *results = static_cast<float *>(work.first_scratch);
    Experts args = {*op, choices, results};
    ExpertMap map = {group_rows > 1 ? choices.tile_experts : choices.chosen, group_rows, 0, op->shape.n_used};
    if (op->cache.frames)
        map_to_frames(queue, args.op, map, choices.n_grouped);

    input grouped = op->input;
    grouped.picks = choices.picks;
    grouped.max_rows = max_grouped_rows(op->shape, max_rows);
    grouped.n_rows = choices.n_grouped;
    run_matmul_without_blas(
        queue, {grouped, {{work.gate, args.op.gate}, {work.up, args.op.up}}, 2, work.first_scratch}, map);

    input hidden = {.x = work.up,
                    .gate = work.gate,
                    .width = op->shape.n_hidden,
                    .max_rows = grouped.max_rows,
                    .n_rows = grouped.n_rows};
    run_matmul_without_blas(queue, {hidden, {{results, args.op.down}}, 1, work.second_scratch}, map);

    launch(queue, add_experts, {dim3(max_rows, ceil_div(op->shape.width, THREADS)), THREADS}, args);
    queue->tallies[TALLY_experts]++;
}

// Routed experts. Each choice of each row becomes a row of two ordinary matmuls, whose weights change from
// one group of rows to the next. The choices are sorted into groups by expert, so that each is read once for
// all its rows. Only in a narrow step is each choice a group.
#include "kernels/cuda/experts.cuh"

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/expert_cache.cuh"

namespace
{

constexpr int THREADS = 256;
static_assert(TILE_ROWS - 1 <= MAX_FILLERS && MAX_EXPERT_GROUPS <= WARP);

int group_rows_for(const experts_shape &shape, int max_rows)
{
    constexpr int MAX_PAIRED_ROWS = 6; // of a mean expert; with more, the GEMM's tiles are full enough
    if (max_rows <= NARROW_ROWS)
        return 1;
    return max_rows * shape.n_used > MAX_PAIRED_ROWS * shape.n_experts ? TILE_ROWS : 2;
}

int max_grouped_rows(const experts_shape &shape, int max_rows)
{
    int group_rows = group_rows_for(shape, max_rows), n_choices = max_rows * shape.n_used;
    return (n_choices + min(n_choices, shape.n_experts) * (group_rows - 1)) / group_rows * group_rows;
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
    int32_t *group_experts, *group_frames, *group_sizes, *n_grouped;
    step_output *picks; // [grouped row]

    Choices(void *memory, const experts_shape &shape, int max_rows)
    {
        size_t n_choices = size_t(max_rows) * shape.n_used,
               n_grouped_rows = max_grouped_rows(shape, max_rows);
        take(chosen, memory, n_choices * sizeof *chosen);
        take(places, memory, n_choices * sizeof *places);
        take(weights, memory, n_choices * sizeof *weights);
        take(group_experts, memory, (n_choices + shape.n_experts) * sizeof *group_experts);
        take(group_frames, memory, (n_choices + shape.n_experts) * sizeof *group_frames);
        take(group_sizes, memory, (n_choices + shape.n_experts) * sizeof *group_sizes);
        take(n_grouped, memory, sizeof *n_grouped);
        take(picks, memory, n_grouped_rows * sizeof *picks);
    }
};

struct Work : Parts {
    float *gate, *up;
    void *first_scratch, *second_scratch; // the first also takes the second matmul's results
    void *shared_scratch;

    Work(void *scratch, const experts_shape &shape, int max_rows)
    {
        size_t n_grouped_rows = max_grouped_rows(shape, max_rows);
        take(gate, scratch, n_grouped_rows * shape.n_hidden * sizeof *gate);
        take(up, scratch, n_grouped_rows * shape.n_hidden * sizeof *up);
        take(first_scratch, scratch, cuda_matmul_scratch_bytes(int(n_grouped_rows), shape.width));
        take(second_scratch, scratch, cuda_matmul_scratch_bytes(int(n_grouped_rows), shape.n_hidden));
        take(shared_scratch, scratch, cuda_matmul_scratch_bytes(max_rows, shape.width));
    }
};

struct Experts {
    experts_op op;
    Choices choices;
    int group_rows, max_groups;
    const float *results; // [grouped row][width]
};

// Leaves only the experts of the best groups a chance. Each lane of one warp takes a group.
INLINE void drop_groups(float *merits, int n_experts, const routing &way)
{
    int size = n_experts / way.n_groups, first = min(lane_id(), way.n_groups - 1) * size, rank = 0;
    float best = -INFINITY, second = -INFINITY;
    for (int i = first; i < first + size; i++)
        second = max(second, min(best, merits[i])), best = max(best, merits[i]);
    unsigned long long own = merit(best + second, lane_id());
    for (int group = 0; group < way.n_groups; group++)
        rank += __shfl_sync(ALL_LANES, own, group) > own;
    __syncwarp(); // the merits have been read
    for (int i = first; lane_id() < way.n_groups && rank >= way.n_used_groups && i < first + size; i++)
        merits[i] = isnan(merits[i]) ? NAN : -INFINITY;
}

// Ranks by any routing, and returns the weight of the lane's choice.
INLINE float route(Ranking &ranking, const experts_op &op, const float *scores)
{
    __shared__ float shares[MAX_EXPERTS], merits[MAX_EXPERTS];
    const routing &way = op.routing;
    int n_experts = op.shape.n_experts;
    float greatest = -INFINITY, sum = 0;
    for (int e = lane_id(); !way.is_sigmoid && e < n_experts; e += WARP)
        greatest = max(greatest, scores[e]);
    greatest = reduce_lanes<Max>(greatest);
    for (int e = lane_id(); !way.is_sigmoid && e < n_experts; e += WARP)
        sum += expf(scores[e] - greatest);
    sum = reduce_lanes<Sum>(sum);
    for (int e = threadIdx.x; e < n_experts; e += THREADS) {
        shares[e] = way.is_sigmoid ? sigmoid(scores[e]) : expf(scores[e] - greatest) * reciprocal(sum);
        merits[e] = shares[e] + (op.choice_bias ? op.choice_bias[e] : 0);
    }
    __syncthreads(); // the shares and merits are written
    if (way.n_groups > 1 && warp_id() == 0)
        drop_groups(merits, n_experts, way);
    __syncthreads(); // and the groups dropped
    ranking.rank(op.shape, merits);
    float share = lane_id() < op.shape.n_used ? shares[ranking.expert(lane_id())] : 0;
    return share * (way.gain ? way.gain : 1) *
           reciprocal(way.keeps_sum ? 1 : reduce_lanes<Sum>(share) + 1e-20F);
}

// A block a row. Each choice is left as a group of its own.
template <bool IsPlain>
__global__ void __launch_bounds__(THREADS) choose_experts(const __grid_constant__ Experts args)
{
    __shared__ Ranking ranking;
    const Choices &choices = args.choices;
    int row = blockIdx.x, n_rows = *args.op.input.n_rows, n_used = args.op.shape.n_used;
    const float *scores = args.op.scores + size_t(row) * args.op.shape.n_experts;
    if (IsPlain)
        ranking.rank(args.op.shape, scores);
    float weight = IsPlain ? ranking.weight(n_used) : route(ranking, args.op, scores);
    if (int choice = row * n_used + threadIdx.x; threadIdx.x < n_used) {
        choices.chosen[choice] = row < n_rows ? ranking.expert(threadIdx.x) : NO_EXPERT;
        choices.weights[choice] = weight;
        choices.places[choice] = row < n_rows ? choice : INT_MAX;
        choices.picks[choice].row = row;
        if (choice == 0)
            *choices.n_grouped = n_rows * n_used;
    }
}

// One block, and a thread an expert. An expert's rows come in any order, which changes no bit of their
// results.
__global__ void __launch_bounds__(MAX_EXPERTS) group_by_expert(const __grid_constant__ Experts args)
{
    __shared__ int counts[MAX_EXPERTS], first_groups[MAX_EXPERTS], warp_groups[WARP];
    const experts_shape &shape = args.op.shape;
    const Choices &choices = args.choices;
    int expert = threadIdx.x, n_choices = *args.op.input.n_rows * shape.n_used, group_rows = args.group_rows;
    counts[expert] = 0;
    __syncthreads(); // the counts are zero
    for (int choice = threadIdx.x; choice < n_choices; choice += MAX_EXPERTS)
        choices.places[choice] = atomicAdd(&counts[choices.chosen[choice]], 1);
    __syncthreads(); // and final

    int n_groups = ceil_div(counts[expert], group_rows), end = sum_through_lane(n_groups);
    if (lane_id() == WARP - 1)
        warp_groups[warp_id()] = end;
    __syncthreads(); // the warps' counts of groups are written
    end += reduce_lanes<Sum>(lane_id() < warp_id() ? warp_groups[lane_id()] : 0);
    int first = first_groups[expert] = end - n_groups;
    for (int group = first; group < end; group++) {
        choices.group_experts[group] = expert;
        choices.group_sizes[group] = min(group_rows, counts[expert] - (group - first) * group_rows);
    }
    for (int filler = first * group_rows + counts[expert]; filler < end * group_rows; filler++)
        choices.picks[filler].row = 0;
    if (expert == MAX_EXPERTS - 1)
        *choices.n_grouped = end * group_rows;
    for (int padding = reduce_lanes<Sum>(warp_groups[lane_id()]) + threadIdx.x; padding < args.max_groups;
         padding += MAX_EXPERTS)
        choices.group_experts[padding] = NO_EXPERT;
    __syncthreads(); // the first groups are written
    for (int choice = threadIdx.x; choice < n_choices; choice += MAX_EXPERTS) {
        int place = choices.places[choice] += first_groups[choices.chosen[choice]] * group_rows;
        choices.picks[place].row = choice / shape.n_used;
    }
}

constexpr int ADDED = 4; // of a thread's values, so that it finds the row's choices only once for them all

__global__ void __launch_bounds__(THREADS) add_experts(const __grid_constant__ Experts args)
{
    const experts_op &op = args.op;
    const Choices &choices = args.choices;
    int row = blockIdx.x, width = op.shape.width, first = blockIdx.y * ADDED * THREADS + threadIdx.x;
    if (row >= *op.input.n_rows)
        return;
    using Values = Vector<float, ADDED>;
    auto load = [&](const float *rows, size_t index) {
        Values values;
        UNROLL
        for (int i = 0; i < ADDED; i++)
            values[i] = first + i * THREADS < width ? rows[index * width + first + i * THREADS] : 0;
        return values;
    };
    Values before = op.overwrites ? Values() : load(op.out, row), sums = {};
#pragma unroll 4
    for (int choice = row * op.shape.n_used; choice < (row + 1) * op.shape.n_used; choice++)
        add_scaled(sums, load(args.results, choices.places[choice]), choices.weights[choice]);
    if (op.has_shared)
        add_scaled(sums, load(op.shared_down.out, row),
                   op.shared_scores ? sigmoid(op.shared_scores[row]) : 1);
    UNROLL
    for (int i = 0; i < ADDED && first + i * THREADS < width; i++)
        op.out[size_t(row) * width + first + i * THREADS] = before[i] + sums[i];
}

input gated(const float *gate, const float *up, int32_t width, const input &rows)
{
    return {.x = up,
            .gate = gate,
            .activation = rows.activation,
            .width = width,
            .max_rows = rows.max_rows,
            .n_rows = rows.n_rows};
}

void run_shared_expert(queue *queue, const experts_op &op, void *scratch)
{
    input hidden = gated(op.shared_gate.out, op.shared_up.out, op.shared_down.weight.n_in, op.input);
    for (matmul_op half : {matmul_op{op.input, {op.shared_gate, op.shared_up}, 2, scratch, op.blas},
                           matmul_op{hidden, {op.shared_down}, 1, scratch, op.blas}}) {
        half.reduced = op.reduced;
        cuda_matmul(queue, &half);
    }
}

// Leaves each grouped row's result in the first scratch.
void run_routed_experts(queue *queue, experts_op op, const input &grouped, const Work &work, ExpertMap map)
{
    auto multiply = [&](matmul_op half) {
        half.reduced = op.reduced;
        run_matmul_without_blas(queue, half, map);
        add_adapters(queue, half, map);
    };
    bool is_joined = !op.up.weight.n_out;
    op.gate.out = work.gate;
    op.up.out = is_joined ? work.gate + op.shape.n_hidden : work.up;
    op.down.out = static_cast<float *>(work.first_scratch);
    multiply({grouped, {op.gate, op.up}, is_joined ? 1 : 2, work.first_scratch});
    input hidden = gated(op.gate.out, op.up.out, op.shape.n_hidden, grouped);
    hidden.x_gap = hidden.gate_gap = is_joined ? op.shape.n_hidden : 0;
    map.places = nullptr;
    multiply({hidden, {op.down}, 1, work.second_scratch});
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

void cuda_experts(queue *queue, const experts_op *op)
{
    queue->tallies[TALLY_experts]++;
    int max_rows = op->input.max_rows, group_rows = group_rows_for(op->shape, max_rows);
    Choices choices(op->choices, op->shape, max_rows);
    Work work(op->scratch, op->shape, max_rows);
    input grouped = op->input;
    grouped.picks = choices.picks;
    grouped.max_rows = max_grouped_rows(op->shape, max_rows);
    grouped.n_rows = choices.n_grouped;
    Experts args = {*op, choices, group_rows, grouped.max_rows / group_rows,
                    static_cast<float *>(work.first_scratch)};
    int32_t *experts = group_rows > 1 ? choices.group_experts : choices.chosen;
    ExpertMap map = {experts,          op->cache.frames ? choices.group_frames : experts,
                     group_rows,       0,
                     op->shape.n_used, choices.group_sizes,
                     choices.places,   max_rows};

    bool is_fused = suits_narrow_experts(*op), has_shared = op->has_shared && !is_fused;
    if (has_shared && !op->blas && op->shared_down.weight.n_in <= op->shape.width &&
        !has_adapters(list_products(*op, true)))
        run_on_branch(queue, SIDE_BRANCH, [&] { run_shared_expert(queue, *op, work.shared_scratch); });
    else if (has_shared)
        run_shared_expert(queue, *op, op->scratch);
    if (!is_fused || op->cache.frames || !routes_plainly(op)) {
        launch(queue, routes_plainly(op) ? choose_experts<true> : choose_experts<false>, {max_rows, THREADS},
               args);
        args.op.scores = nullptr;
    }
    if (group_rows > 1)
        launch(queue, group_by_expert, {1, MAX_EXPERTS}, args);
    if (op->cache.frames)
        map_to_frames(queue, args.op, map, grouped);
    if (is_fused)
        return run_narrow_experts(queue, args.op, map, choices.weights, work.up);
    run_routed_experts(queue, args.op, grouped, work, map);
    join_branch(queue, SIDE_BRANCH);
    launch(queue, add_experts, {dim3(max_rows, ceil_div(op->shape.width, ADDED * THREADS)), THREADS}, args);
}

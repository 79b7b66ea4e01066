// A narrow step's experts, whose time is mostly that of starting and ending kernels. So there are only two.
// The shared expert counts as one more choice of each row.
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/matvec_dp4a.cuh"

namespace
{

constexpr int UP_WARPS = 8;
constexpr int DOWN_WARPS = 20; // two for each of eight choices and a shared expert

struct Narrow {
    experts_op op;
    int32_t *experts, *frames; // [choice]
    float *weights, *hidden;   // [choice], and [choice][n_hidden]
    size_t gate_pitch, up_pitch, down_pitch;
    int first_up_panel; // if the gate's matrix has the up rows too
    int codebook_words; // the most that any matrix has
    Warming warming;
};

INLINE matrix in_frame(matrix stack, size_t pitch, int frame)
{
    stack.data = static_cast<char *>(stack.data) + frame * pitch;
    return stack;
}

// A block's warps have matrices of two types, and their codebooks follow the warps' memory.
template <uint64_t Types>
INLINE const uint32_t *stage_codebooks(WarpMemory<1> *memory, const Narrow &args, tensor_type first,
                                       tensor_type second, bool wants_second)
{
    auto *codebooks = reinterpret_cast<uint32_t *>(memory + blockDim.x / WARP);
    ROLLED
    for (int i = 0; args.codebook_words && i < 2; i++)
        visit_among<Types>(i ? second : first, [&](auto format) {
            stage_codebook<decltype(format)>(codebooks + i * args.codebook_words);
        });
    return codebooks + wants_second * args.codebook_words;
}

template <uint64_t Types>
INLINE void multiply(WarpMemory<1> &memory, const input &in, int row, const matrix &weight, int panel,
                     int unit, int n_warps, const uint32_t *codebook)
{
    visit_among<Types>(weight.type, [&](auto format) {
        multiply_panel<decltype(format)>(memory, in, nullptr, row, weight, panel, unit, n_warps, codebook);
    });
}

// A block has one panel of one choice: half of its warps the gate's, and half the up matrix's. The shared
// expert's blocks come first, since they need not choose.
template <uint64_t Types>
__global__ void __launch_bounds__(SM_WARPS *WARP, 1) experts_up(const __grid_constant__ Narrow args)
{
    extern __shared__ WarpMemory<1> memory[];
    // The product leaves no registers for these. The first two are [is_up].
    __shared__ float scales[2], biases[2][PANEL_ROWS], *outs[PANEL_ROWS];
    const experts_op &op = args.op;
    int panel = blockIdx.x, row = blockIdx.y, k = blockIdx.z - op.has_shared;
    int warp = uniform_warp_id(), each = blockDim.x / WARP / 2, n_used = op.shape.n_used;
    const product &gate = k < 0 ? op.shared_gate : op.gate, &up = k < 0 ? op.shared_up : op.up;
    int n_hidden = k < 0 ? gate.weight.n_out : op.shape.n_hidden, output = panel * PANEL_ROWS + lane_id();
    if (panel * PANEL_ROWS >= n_hidden)
        return;
    int n_rows = *op.input.n_rows, expert = 0, frame = 0;
    if (k >= 0 && op.scores) {
        auto &ranking = *reinterpret_cast<Ranking *>(memory);
        ranking.rank(op.shape, op.scores + size_t(row) * op.shape.n_experts);
        expert = frame = ranking.expert(k);
        if (panel == 0 && k == 0 && warp == 0) {
            float weight = ranking.weight(n_used);
            if (int choice = row * n_used + lane_id(); lane_id() < n_used)
                args.weights[choice] = weight, args.experts[choice] = ranking.expert(lane_id());
        }
        __syncthreads(); // the ranking has been read
    } else if (k >= 0) {
        expert = args.experts[row * n_used + k], frame = args.frames[row * n_used + k];
    }
    if (row >= n_rows)
        return;

    bool is_up = warp >= each;
    const product &stack = is_up ? up : gate;
    panel += is_up && k >= 0 ? args.first_up_panel : 0;
    if (warp == is_up * each) {
        product to = of_expert(stack, expert);
        float *hidden =
            k < 0 ? op.shared_up.out + row * n_hidden : args.hidden + (row * n_used + k) * n_hidden;
        if (!is_up)
            outs[lane_id()] = output < n_hidden ? hidden + output : nullptr;
        if (lane_id() == 0)
            scales[is_up] = to.scale ? *to.scale : 1;
        biases[is_up][lane_id()] = to.bias && output < n_hidden ? to.bias[panel * PANEL_ROWS + lane_id()] : 0;
    }
    __builtin_assume(!op.input.gate && !op.input.picks); // which spares each format their code
    multiply<Types>(memory[warp], op.input, row,
                    in_frame(stack.weight, is_up ? args.up_pitch : args.gate_pitch, frame), panel,
                    warp - is_up * each, each,
                    stage_codebooks<Types>(memory, args, gate.weight.type, up.weight.type, is_up));
    __syncthreads(); // every warp's results are written
    if (warp > 0 || !outs[lane_id()])
        return;
    float factor = normalises_rows(op.input) ? row_norm_factor(memory, each, op.input) : 1;
    auto finish = [&](int half) {
        float sum = sum_warps(memory + half * each, each,
                              [](auto &of_warp) { return of_warp.results[0][lane_id()]; });
        return fmaf(sum, factor * scales[half], biases[half][lane_id()]);
    };
    *outs[lane_id()] = activated(finish(1), finish(0), op.input.activation);
}

// A block has one panel of one row, and each choice gets one or more of its warps.
template <uint64_t Types>
__global__ void __launch_bounds__(DOWN_WARPS *WARP, 1) experts_down(const __grid_constant__ Narrow args)
{
    extern __shared__ WarpMemory<1> memory[];
    // So many warps have no registers for these.
    __shared__ float weights[DOWN_WARPS], biases[DOWN_WARPS][PANEL_ROWS], before[PANEL_ROWS],
        *outs[PANEL_ROWS];
    const experts_op &op = args.op;
    int panel = blockIdx.x, row = blockIdx.y, warp = uniform_warp_id(), n_warps = blockDim.x / WARP;
    int each = n_warps / (op.shape.n_used + op.has_shared);
    int k = warp / each, choice = row * op.shape.n_used + min(k, op.shape.n_used - 1);
    int frame = args.frames[choice], output = panel * PANEL_ROWS + lane_id();
    bool is_shared = k == op.shape.n_used;
    float weight = !is_shared ? args.weights[choice] : op.shared_scores ? op.shared_scores[row] : INFINITY;
    if (warp == 0) {
        float *out = outs[lane_id()] =
            output < op.shape.width ? op.out + size_t(row) * op.shape.width + output : nullptr;
        before[lane_id()] = out && !op.overwrites ? *out : 0;
    }
    if (row >= *op.input.n_rows)
        return;
    const product &stack = is_shared ? op.shared_down : op.down;
    float scale = 1, bias = 0;
    if (stack.scale || stack.bias) {
        product to = of_expert(stack, is_shared ? 0 : args.experts[choice]);
        scale = to.scale ? *to.scale : 1;
        bias = to.bias && warp % each == 0 && output < op.shape.width ? to.bias[output] : 0;
    }
    weight = is_shared ? sigmoid(weight) : weight;
    if (lane_id() == 0)
        weights[warp] = weight * scale;
    biases[warp][lane_id()] = weight * bias;

    matrix down = in_frame(stack.weight, args.down_pitch, is_shared ? 0 : frame);
    input hidden = {.x = is_shared ? op.shared_up.out + row * down.n_in : args.hidden + choice * down.n_in,
                    .width = down.n_in};
    multiply<Types>(
        memory[warp], hidden, 0, down, panel, warp % each, each,
        stage_codebooks<Types>(memory, args, op.down.weight.type, op.shared_down.weight.type, is_shared));
    __syncthreads(); // every warp's results are written
    auto result = [](auto &of_warp) {
        return fmaf(of_warp.results[0][lane_id()], weights[&of_warp - memory],
                    biases[&of_warp - memory][lane_id()]);
    };
    if (warp == 0 && outs[lane_id()])
        *outs[lane_id()] = before[lane_id()] + sum_warps(memory, n_warps, result);
    if (row == 0)
        args.warming.prefetch(panel);
}

} // namespace

bool suits_narrow_experts(const experts_op &op)
{
    bool suits = op.input.max_rows <= NARROW_ROWS && op.shape.n_used < SM_WARPS;
    for (const matmul_op &list : {list_products(op, false), list_products(op, true)})
        for (int i = 0; i < list.n_products; i++)
            suits &=
                !list.products[i].n_adapters && visit_quantized(list.products[i].weight.type, [](auto) {});
    return suits;
}

void run_narrow_experts(queue *queue, const experts_op &op, ExpertMap map, float *weights, float *hidden)
{
    const experts_shape &shape = op.shape;
    int n_choices = shape.n_used + op.has_shared, n_panels = ceil_div(shape.width, PANEL_ROWS);
    size_t codebook = max(codebook_bytes(list_products(op, false)), codebook_bytes(list_products(op, true)));
    auto pitch_of = [&](const matrix &stack) {
        return map.pitch ? map.pitch : stack_pitch(cuda_matrix_bytes(&stack));
    };
    bool is_joined = !op.up.weight.n_out;
    Narrow args = {op,
                   map.experts,
                   map.frames,
                   weights,
                   hidden,
                   pitch_of(op.gate.weight),
                   pitch_of((is_joined ? op.gate : op.up).weight),
                   pitch_of(op.down.weight),
                   is_joined ? shape.n_hidden / PANEL_ROWS : 0,
                   int(codebook / sizeof(uint32_t)),
                   Warming(queue->device, op.upcoming, n_panels)};
    args.op.up = is_joined ? op.gate : op.up;

    int widest = max(shape.n_hidden, op.has_shared ? op.shared_up.weight.n_out : 0), warps = UP_WARPS;
    bool are_common =
        !((types_of(list_products(op, false)) | types_of(list_products(op, true))) & ~COMMON_SET);
    launch(queue, are_common ? experts_up<COMMON_SET> : experts_up<QUANTIZED_SET>,
           {dim3(ceil_div(widest, PANEL_ROWS), op.input.max_rows, n_choices), warps * WARP,
            max(sizeof(Ranking), warps * sizeof(WarpMemory<1>) + 2 * codebook)},
           args);
    warps = n_choices * min(DOWN_WARPS / n_choices, ceil_div(shape.n_hidden, UNIT_COLUMNS));
    launch(queue, are_common ? experts_down<COMMON_SET> : experts_down<QUANTIZED_SET>,
           {dim3(n_panels, op.input.max_rows), warps * WARP, warps * sizeof(WarpMemory<1>) + 2 * codebook},
           args);
    queue->tallies[TALLY_matvec_dp4a] += 2;
}

// The matmul operation: prepares the input in each form that its weights need, and picks their kernels.
#include "kernels/cuda/matmul.cuh"

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/formats.cuh"

namespace
{

constexpr int THREADS = 256, WARPS = THREADS / WARP;

struct Quantize {
    ActivationTile *out;
    input in;
    Partials *partials;
    const int32_t *places; // as in an ExpertMap
    int n_used, n_heads;
};

// A warp forms and rounds one unit of one row. With places, that is a row's first choice, and the
// others get copies. A tile of rows has all the units of one head, and then the next head's.
template <bool Wide>
__global__ void __launch_bounds__(THREADS) quantize_rows(Quantize args)
{
    const input &in = args.in;
    const int32_t *places = args.places ? args.places + blockIdx.x * args.n_used : nullptr;
    int row = places ? *places : blockIdx.x;
    int unit = blockIdx.y * WARPS + warp_id(), head_units = ceil_div(in.width, UNIT_COLUMNS);
    int n_units = args.n_heads * head_units,
        head = args.n_heads > 1 ? min(unit / head_units, args.n_heads - 1) : 0;
    for (int i = threadIdx.x; blockIdx.x == 0 && i < Partials::MAX_BLOCKS; i += blockDim.x)
        args.partials->n_arrived[i] = 0;
    if (row >= *in.n_rows)
        return;
    InputColumns columns(in, row * args.n_heads + head, unit - head * head_units);
    float factor = normalises_rows(in) ? run_norm_factor<THREADS>(in, source_row(in, row)) : 1;
    if (unit >= n_units)
        return;
    auto part_of = [&](int row) -> ActivationTile & {
        return args.out[size_t(row / TILE_ROWS) * n_units + unit];
    };
    quantize_unit<Wide>(part_of(row), row % TILE_ROWS, columns.form(in), factor);
    __syncwarp(); // the unit is written
    if (!places || lane_id() >= 2 * (UNIT_SLICES + 1))
        return;
    auto share_of = [&](int row) -> uint4 & { // the scales follow the slices
        return (&part_of(row).slices[0][row % TILE_ROWS])[lane_id() / 2 * TILE_ROWS].codes[lane_id() % 2];
    };
    uint4 share = share_of(row);
    for (int k = 1; k < args.n_used; k++)
        share_of(places[k]) = share;
}

enum class Form { FLOAT, INT8_BY_SLICE, INT8_BY_UNIT };

Form form_for(const product &product)
{
    Form form = Form::FLOAT;
    visit_quantized(product.weight.type,
                    [&](auto format) { form = format.wide ? Form::INT8_BY_UNIT : Form::INT8_BY_SLICE; });
    return form;
}

template <class Keep>
matmul_op select(const matmul_op &op, Keep keep)
{
    matmul_op kept = op;
    kept.n_products = 0;
    for (int i = 0; i < op.n_products; i++)
        if (keep(op.products[i]))
            kept.products[kept.n_products++] = op.products[i];
    return kept;
}

bool is_like(const matmul_op &op, const product &other)
{
    return other.weight.type == op.products[0].weight.type && other.is_late == op.products[0].is_late;
}

template <class Visit>
void for_each_type(matmul_op left, Visit visit)
{
    while (left.n_products) {
        visit(select(left, [&](const product &p) { return is_like(left, p); }));
        left = select(left, [&](const product &p) { return !is_like(left, p); });
    }
}

size_t tiles_bytes(int max_rows, int width)
{
    return size_t(ceil_div(max_rows, TILE_ROWS)) * ceil_div(width, UNIT_COLUMNS) * sizeof(ActivationTile);
}

size_t form_bytes(int max_rows, int width)
{
    return tiles_bytes(max_rows, width) + sizeof(Partials);
}

// Returns what follows the tiles in scratch memory.
Partials *round_rows(queue *queue, const matmul_op &op, ExpertMap map, void (*quantize)(Quantize))
{
    const input &in = op.input;
    int n_heads = max(1, op.n_heads), n_units = n_heads * ceil_div(in.width, UNIT_COLUMNS);
    auto *partials = reinterpret_cast<Partials *>(static_cast<char *>(op.scratch) +
                                                  tiles_bytes(in.max_rows, n_units * UNIT_COLUMNS));
    dim3 blocks(map.places ? map.max_step_rows : in.max_rows, ceil_div(n_units, WARPS));
    int warps = in.norm ? WARPS : min(WARPS, n_units); // idle warps would keep other rows off the SM
    if (op.n_products)
        launch(queue, quantize, {blocks, warps * WARP},
               {static_cast<ActivationTile *>(op.scratch), in, partials, map.places, map.n_used, n_heads});
    return partials;
}

// Each type that suits the GEMM is a launch, and all the others are one. The first product is the largest,
// so it stays on the queue's own stream, where it waits for no small kernel. The others go on branches.
void multiply_rounded(queue *queue, matmul_op op, ExpertMap map, Partials *partials)
{
    int n_taken = 0;
    std::reverse(op.products, op.products + op.n_products);
    for_each_type(op, [&](const matmul_op &alike) {
        if (map.experts ? map.group_rows < TILE_ROWS
                        : op.n_heads <= 1 && !matmul_dp4a_is_faster(queue->device, alike))
            return;
        op = select(op, [&](const product &p) { return !is_like(alike, p); });
        auto run = [&] { run_matmul_dp4a(queue, alike, map, partials, n_taken); };
        if (alike.products[0].is_late)
            run_on_branch(queue, LATE_BRANCH, run);
        else
            op.n_products ? run_on_branch(queue, SIDE_BRANCH, run) : run();
    });
    run_matvec_dp4a(queue, op, map);
}

void multiply_quantized(queue *queue, matmul_op by_slice, const matmul_op &by_unit, ExpertMap map)
{
    auto run_by_slice = [&] {
        multiply_rounded(queue, by_slice, map, round_rows(queue, by_slice, map, quantize_rows<false>));
    };
    const input &in = by_slice.input;
    if (!by_unit.n_products)
        return run_by_slice();
    by_slice.scratch = static_cast<char *>(by_slice.scratch) + form_bytes(in.max_rows, in.width);
    // The branch starts after this rounding, or it would take SMs from a GEMM that has one block for each.
    Partials *partials = round_rows(queue, by_unit, map, quantize_rows<true>);
    if (by_slice.n_products)
        run_on_branch(queue, SIDE_BRANCH, run_by_slice);
    multiply_rounded(queue, by_unit, map, partials);
}

} // namespace

void run_matmul_without_blas(queue *queue, const matmul_op &op, ExpertMap map)
{
    auto of_form = [&](Form form) {
        return select(op, [&](const product &p) { return form_for(p) == form; });
    };

    for_each_type(of_form(Form::FLOAT), [&](const matmul_op &alike) { run_matmul_float(queue, alike, map); });
    if (has_few_rows(op, map))
        run_matvec_dp4a(queue, select(op, [](const product &p) { return form_for(p) != Form::FLOAT; }), map);
    else
        multiply_quantized(queue, of_form(Form::INT8_BY_SLICE), of_form(Form::INT8_BY_UNIT), map);
    // One type forks nothing, and leaves a shared expert on the branch to run on.
    if (select(op, [&](const product &p) { return !is_like(op, p); }).n_products)
        join_branch(queue, SIDE_BRANCH);
}

void add_adapters(queue *queue, const matmul_op &op, ExpertMap map)
{
    auto multiply = [&](const input &in, const product &to) {
        matmul_op half = {in, {to}, 1, op.scratch, op.blas};
        map.experts ? run_matmul_without_blas(queue, half, map) : cuda_matmul(queue, &half);
    };
    map.frames = map.experts, map.pitch = 0, map.places = nullptr;
    for (const product *to = op.products; to < op.products + op.n_products; to++) {
        for (const low_rank *term = to->adapters; term < to->adapters + to->n_adapters; term++) {
            multiply(op.input, {op.reduced, term->a});
            multiply({.x = op.reduced,
                      .width = term->a.n_out,
                      .max_rows = op.input.max_rows,
                      .n_rows = op.input.n_rows},
                     {.out = to->out, .weight = term->b, .accumulate = true, .scale = term->scale});
        }
    }
}

size_t cuda_matmul_scratch_bytes(int32_t max_rows, int32_t width)
{
    // There are tiles in both forms, or else a narrow step's factors follow them.
    return max(size_t(max_rows) * width * sizeof(float), 2 * form_bytes(max_rows, width));
}

void cuda_matmul(queue *queue, const matmul_op *op)
{
    queue->tallies[TALLY_FUSED] += op->input.norm || op->input.gate;
    auto on_tensor_cores = [&](const product &p) { return op->blas && suits_tensor_cores(p.weight); };
    run_matmul_tensor(queue, select(*op, on_tensor_cores));
    run_matmul_without_blas(queue, select(*op, [&](const product &p) { return !on_tensor_cores(p); }), {});
    if (has_adapters(*op))
        join_branch(queue, LATE_BRANCH);
    add_adapters(queue, *op, {});
}

// Weights into the card's layout, and back out of it for the embedding lookup and the tensor route.
#include "kernels/cuda/weights.cuh"

#include "kernels/cuda/formats.cuh"
#include "kernels/drafts.h"

namespace
{

constexpr int THREADS = 128, SURVEY_THREADS = 1024;

struct Repack {
    matrix weight;
    const uint8_t *file_rows;
    int first_row, n_rows;
    int block_bytes;
};

// A warp fills one slice of one panel. Lanes past the last row write zeros.
template <class Format>
__global__ void __launch_bounds__(THREADS) repack(Repack args)
{
    constexpr int BLOCK_SLICES = Format::block_slices;
    int n_slices = args.weight.n_in / SLICE_COLUMNS, index = blockIdx.y * (THREADS / WARP) + warp_id();
    if (index >= n_slices)
        return;
    int row = blockIdx.x * PANEL_ROWS + lane_id(), in_block = index % BLOCK_SLICES;

    typename Format::Head head;
    typename Format::Slice slice;
    if (row < args.n_rows) {
        auto block_of = [&](int index) {
            return args.file_rows + (size_t(row) * n_slices + index) / BLOCK_SLICES * args.block_bytes;
        };
        const uint8_t *block = block_of(index);
        if constexpr (Format::code_bits > 0)
            Codes<Format::code_bits>::pack(
                slice.word, [&](int i) { return Format::code(block, in_block * SLICE_COLUMNS + i); });
        Format::pack(head, slice, block, in_block);
        if constexpr (Panel<Format>::HEAD_IS_BLOCK) {
            UNROLL
            for (int s = 0; s < UNIT_SLICES; s += BLOCK_SLICES)
                if (index % UNIT_SLICES == 0 && index + s < n_slices)
                    Format::gather(head, block_of(index + s), s);
        }
    }
    const uint8_t *unit =
        Panel<Format>::unit(args.weight, args.first_row / PANEL_ROWS + blockIdx.x, index / UNIT_SLICES);
    if (index % UNIT_SLICES == 0)
        head.template move<Write>(unit, lane_id());
    slice.template move<Write>(unit + Panel<Format>::slice_offset(index % UNIT_SLICES), lane_id());
}

// Calls visit(first column, eight weights) over slice s of a lane's unit.
template <class Format, class Visit>
INLINE void decode_slice(const uint8_t *unit, int s, int lane, Visit visit)
{
    typename Format::Head head;
    typename Format::Slice slice;
    head.template move<Read>(unit, lane);
    slice.template move<Read>(unit + Panel<Format>::slice_offset(s), lane);

    uint32_t bytes[8];
    Format::unpack(bytes, slice, Format::codebook());
    float offset = 0;
    if constexpr (Format::has_mins)
        offset =
            -Format::min_scale(head) * (__byte_perm(Format::mins(head).x, Format::mins(head).y, s) & 0xff);
    UNROLL
    for (int first = 0; first < SLICE_COLUMNS; first += 8) {
        float scale = Format::scale(head, slice) * Format::WORTH *
                      Format::sub_scale(head, slice, s, first / Format::sub_scale_columns);
        if constexpr (Format::offset_columns > 0)
            offset = Format::offset(head, slice, first / Format::offset_columns);
        Vector<float, 8> values;
        UNROLL
        for (int i = 0; i < 8; i++) {
            uint8_t byte = bytes[(first + i) / 4] >> i % 4 * 8;
            values[i] = scale * (Format::is_signed ? int(int8_t(byte)) : int(byte)) + offset;
        }
        visit(first, values);
    }
}

// A block a row, and a thread a slice.
template <class Format>
__global__ void __launch_bounds__(THREADS) embed_quantized(embed_op op)
{
    int row = blockIdx.x;
    if (row >= op.step.counts->n_rows)
        return;
    int token = token_of_row(op.step.rows[row], op.next_tokens);
    for (int index = threadIdx.x; index < op.table.n_in / SLICE_COLUMNS; index += THREADS) {
        float *out = op.out + size_t(row) * op.table.n_in + index * SLICE_COLUMNS;
        decode_slice<Format>(Panel<Format>::unit(op.table, token / PANEL_ROWS, index / UNIT_SLICES),
                             index % UNIT_SLICES, token % PANEL_ROWS,
                             [&](int first, const auto &values) { store_vector(out + first, values); });
    }
}

struct Expand {
    half *out;
    matrix weight;
    int first_row, n_rows;
};

// A block takes one unit of one panel. A warp reads down a slice, and then writes along rows.
template <class Format>
__global__ void __launch_bounds__(UNIT_SLICES *WARP, 4) expand(Expand args)
{
    __shared__ Halves rows[PANEL_ROWS][UNIT_COLUMNS / 8 + 1];
    int n_in = args.weight.n_in, n_units = ceil_div(n_in, UNIT_COLUMNS);
    int panel = blockIdx.x / n_units, unit = blockIdx.x % n_units, s = warp_id();
    if (unit * UNIT_COLUMNS + s * SLICE_COLUMNS < n_in)
        decode_slice<Format>(Panel<Format>::unit(args.weight, args.first_row / PANEL_ROWS + panel, unit), s,
                             lane_id(), [&](int first, const auto &values) {
                                 rows[lane_id()][(s * SLICE_COLUMNS + first) / 8] = to_halves(values);
                             });
    __syncthreads(); // the rows are written
    int column = unit * UNIT_COLUMNS + 8 * lane_id();
    UNROLL
    for (int i = 0; i < PANEL_ROWS; i += UNIT_SLICES)
        if (int row = panel * PANEL_ROWS + i + s; row < args.n_rows && column < n_in)
            *reinterpret_cast<uint4 *>(args.out + size_t(row) * n_in + column) =
                bit_cast<uint4>(rows[i + s][lane_id()]);
}

struct Survey {
    Magnitudes *groups;
    const BF16 *rows;
    int n_rows, n_in;
};

// A block a group of rows.
__global__ void __launch_bounds__(SURVEY_THREADS) survey_bf16(Survey args)
{
    const BF16 *values = args.rows + size_t(blockIdx.x) * PANEL_ROWS * args.n_in;
    int count = min(PANEL_ROWS, args.n_rows - int(blockIdx.x) * PANEL_ROWS) * args.n_in;
    uint32_t greatest = 0, inverted_least = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += SURVEY_THREADS) {
        uint32_t bits = __float_as_uint(values[i]) & INT32_MAX;
        greatest = max(greatest, bits);
        inverted_least = max(inverted_least, bits ? ~bits : 0);
    }
    Magnitudes group = {reduce_block<Max, SURVEY_THREADS>(greatest),
                        ~reduce_block<Max, SURVEY_THREADS>(inverted_least)};
    if (threadIdx.x == 0)
        args.groups[blockIdx.x] = group;
}

template <class Float>
__global__ void __launch_bounds__(THREADS) embed_float(embed_op op)
{
    int row = blockIdx.x, width = op.table.n_in;
    if (row >= op.step.counts->n_rows)
        return;
    const Float *values = static_cast<const Float *>(op.table.data) +
                          size_t(token_of_row(op.step.rows[row], op.next_tokens)) * width;
    for (int i = threadIdx.x; i < width; i += THREADS)
        op.out[size_t(row) * width + i] = values[i];
}

} // namespace

#define X(name, id, values, bytes)                                                                           \
    static_assert(Panel<name>::UNIT_BYTES == UNIT_COLUMNS / (values) * (bytes)*PANEL_ROWS, #name);
QUANTIZED_TYPES(X)
#undef X

size_t cuda_matrix_bytes(const matrix *weight)
{
    if (weight->type == TYPE_BF16)
        return magnitudes_offset(*weight) + ceil_div(weight->n_out, PANEL_ROWS) * sizeof(Magnitudes);
    size_t bytes = weight->n_out * type_bytes(weight->type, weight->n_in);
    visit_quantized(weight->type, [&](auto format) {
        using Layout = Panel<decltype(format)>;
        size_t n_panels = ceil_div(weight->n_out, TILE_OUTPUTS) * TILE_PANELS;
        bytes = n_panels * Layout::count_blocks(weight->n_in) * Layout::BLOCK_BYTES;
    });
    return bytes;
}

void cuda_repack(queue *queue, const matrix *weight, const void *file_rows, int32_t first_row, int32_t n_rows)
{
    Repack args = {*weight, static_cast<const uint8_t *>(file_rows), first_row, n_rows,
                   type_info(weight->type)->block_bytes};
    dim3 blocks(ceil_div(n_rows, PANEL_ROWS), ceil_div(weight->n_in / SLICE_COLUMNS, THREADS / WARP));
    if (visit_quantized(weight->type, [&](auto format) {
            launch(queue, repack<decltype(format)>, {blocks, THREADS}, args);
        }))
        return;
    if (weight->type == TYPE_BF16)
        launch(queue, survey_bf16, {blocks.x, SURVEY_THREADS},
               {magnitudes_of(*weight) + first_row / PANEL_ROWS, static_cast<const BF16 *>(file_rows), n_rows,
                weight->n_in});
    size_t row_bytes = type_bytes(weight->type, weight->n_in);
    auto transfer = weight->is_on_host ? queue->device->api->download : queue->device->api->copy;
    transfer(queue, static_cast<char *>(weight->data) + first_row * row_bytes, file_rows, n_rows * row_bytes);
}

void expand_quantized(queue *queue, half *out, const matrix &weight, int first_row, int n_rows)
{
    Grid grid = {ceil_div(n_rows, PANEL_ROWS) * ceil_div(weight.n_in, UNIT_COLUMNS), UNIT_SLICES * WARP};
    visit_quantized(weight.type, [&](auto format) {
        launch(queue, expand<decltype(format)>, grid, {out, weight, first_row, n_rows});
    });
}

void cuda_embed(queue *queue, const embed_op *op)
{
    Grid grid = {op->step.shape.max_rows, THREADS};
    visit_quantized(op->table.type,
                    [&](auto format) { launch(queue, embed_quantized<decltype(format)>, grid, *op); });
    visit_float(op->table.type, [&](auto type) { launch(queue, embed_float<decltype(type)>, grid, *op); });
}

// Weights into the card's layout, and rows back out of it for the embedding lookup.
#include "kernels/cuda/formats.cuh"

namespace
{

constexpr int THREADS = 128;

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
    constexpr int BLOCK_SLICES = Panel<Format>::BLOCK_SLICES;
    int n_slices = args.weight.n_in / SLICE_COLUMNS, index = blockIdx.y * (THREADS / WARP) + warp_id();
    if (index >= n_slices)
        return;
    int row = blockIdx.x * PANEL_ROWS + lane_id(), in_block = index % BLOCK_SLICES;

    typename Format::Head head;
    typename Format::Slice slice;
    if (row < args.n_rows) {
        const uint8_t *block =
            args.file_rows + (size_t(row) * n_slices + index) / BLOCK_SLICES * args.block_bytes;
        Codes<Format::bits>::pack(slice.word,
                                  [&](int i) { return Format::code(block, in_block * SLICE_COLUMNS + i); });
        Format::pack_scales(head, slice, block, in_block);
    }
    const uint8_t *unit =
        Panel<Format>::unit(args.weight, args.first_row / PANEL_ROWS + blockIdx.x, index / UNIT_SLICES);
    if (in_block == 0)
        head.template move<Write>(unit, lane_id());
    slice.template move<Write>(unit + Panel<Format>::slice_offset(index % UNIT_SLICES), lane_id());
}

INLINE int token_of_row(const embed_op &op, int row)
{
    step_row entry = op.step.rows[row];
    return entry.token == TOKEN_LAST_DRAWN ? op.last_drawn[entry.slot] : entry.token;
}

// A block a row, and a thread a slice.
template <class Format>
__global__ void __launch_bounds__(THREADS) embed_quantized(embed_op op)
{
    int row = blockIdx.x;
    if (row >= op.step.counts->n_rows)
        return;
    int token = token_of_row(op, row);
    for (int index = threadIdx.x; index < op.table.n_in / SLICE_COLUMNS; index += THREADS) {
        const uint8_t *unit = Panel<Format>::unit(op.table, token / PANEL_ROWS, index / UNIT_SLICES);
        int s = index % UNIT_SLICES;
        typename Format::Head head;
        typename Format::Slice slice;
        head.template move<Read>(unit, token % PANEL_ROWS);
        slice.template move<Read>(unit + Panel<Format>::slice_offset(s), token % PANEL_ROWS);

        uint32_t bytes[8];
        Codes<Format::bits>::unpack(bytes, slice.word);
        float offset = 0;
        if constexpr (Format::has_mins)
            offset =
                Format::min_scale(head) * (__byte_perm(Format::mins(head).x, Format::mins(head).y, s) & 0xff);
        UNROLL
        for (int w = 0; w < 8; w++) {
            float scale = Format::scale(head, slice) * Codes<Format::bits>::WORTH *
                          Format::sub_scale(head, slice, s, 4 * w / Format::sub_scale_columns);
            Vector<float, 4> values;
            UNROLL
            for (int i = 0; i < 4; i++) {
                uint8_t byte = bytes[w] >> 8 * i;
                values[i] = scale * (Format::is_signed ? int(int8_t(byte)) : int(byte)) - offset;
            }
            store_vector(op.out + size_t(row) * op.table.n_in + index * SLICE_COLUMNS + 4 * w, values);
        }
    }
}

template <class Float>
__global__ void __launch_bounds__(THREADS) embed_float(embed_op op)
{
    int row = blockIdx.x, width = op.table.n_in;
    if (row >= op.step.counts->n_rows)
        return;
    const Float *values = static_cast<const Float *>(op.table.data) + size_t(token_of_row(op, row)) * width;
    for (int i = threadIdx.x; i < width; i += THREADS)
        op.out[size_t(row) * width + i] = values[i];
}

} // namespace

size_t cuda_matrix_bytes(const matrix *weight)
{
    bool in_panels = visit_quantized(weight->type, [](auto) {});
    size_t n_rows = in_panels ? ceil_div(weight->n_out, TILE_OUTPUTS) * TILE_OUTPUTS : weight->n_out;
    return n_rows * type_bytes(weight->type, weight->n_in);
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
    size_t row_bytes = type_bytes(weight->type, weight->n_in);
    queue->device->api->copy(queue, static_cast<char *>(weight->data) + first_row * row_bytes, file_rows,
                             n_rows * row_bytes);
}

void cuda_embed(queue *queue, const embed_op *op)
{
    Grid grid = {op->step.shape.max_rows, THREADS};
    visit_quantized(op->table.type,
                    [&](auto format) { launch(queue, embed_quantized<decltype(format)>, grid, *op); });
    visit_float(op->table.type, [&](auto type) { launch(queue, embed_float<decltype(type)>, grid, *op); });
}

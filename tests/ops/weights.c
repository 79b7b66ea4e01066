#include "tests/ops/weights.h"

#include "kernels/random_block.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <string.h>

const enum tensor_type tensor_types[] = {
#define X(name, id, values, bytes) TYPE_##name,
    TENSOR_TYPES(X)
#undef X
};

/* Every code and sub-scale is random. The scales have either sign, and put the weights near `size`. */
static void make_block(uint8_t *block, enum tensor_type type, float size)
{
    for (int i = 0; is_quantized(type) && i < type_info(type)->block_bytes; i++)
        block[i] = (uint8_t)random_bits();
    set_block_size(block, type, size * random_between(0.3F, 1) * (random_bits() & 1 ? 1.0F : -1.0F));
}

static float extreme_size(enum tensor_type type, int pattern)
{
    if (type == TYPE_F16)
        return pattern % 2 ? 1e-6F : 6e4F;
    return pattern % 2 ? 1e-8F : 1e5F;
}

/* In two parts where it can, the later rows first, as a loader's threads might. */
static void repack(const struct matrix *matrix, const uint8_t *file)
{
    size_t row_bytes = type_bytes(matrix->type, matrix->n_in);
    int32_t cut = (matrix->n_out + MATRIX_ROW_GROUP - 1) / MATRIX_ROW_GROUP / 2 * MATRIX_ROW_GROUP;
    int32_t n_later = matrix->n_out - cut;
    tested.ops->repack(tested.queue, matrix, device_input(file + cut * row_bytes, n_later * row_bytes), cut,
                       n_later);
    if (cut)
        tested.ops->repack(tested.queue, matrix, device_input(file, cut * row_bytes), 0, cut);
}

static struct weights fill_matrix(struct matrix matrix, bool extreme)
{
    enum tensor_type type = matrix.type;
    int32_t n_in = matrix.n_in, n_out = matrix.n_out;
    struct weights w = {
        .matrix = matrix,
        .n_patterns = n_out < WEIGHT_PATTERNS ? n_out : WEIGHT_PATTERNS,
        .pattern_of = HOST_ARRAY(int, n_out),
    };
    struct error err;
    require_ok(tested.ops->check_matrix(&w.matrix, &err), &err);

    size_t row_bytes = type_bytes(type, n_in);
    uint8_t *file = host_zeros(n_out * row_bytes);
    for (int row = 0; row < n_out; row++) {
        w.pattern_of[row] = row < w.n_patterns ? row : random_below(w.n_patterns);
        if (row >= w.n_patterns)
            memcpy(file + row * row_bytes, file + w.pattern_of[row] * row_bytes, row_bytes);
        else
            for (size_t at = 0; at < row_bytes; at += type_info(type)->block_bytes)
                make_block(file + row * row_bytes + at, type, extreme ? extreme_size(type, row) : 0.05F);
    }
    w.patterns = HOST_ARRAY(float, (size_t)w.n_patterns *n_in);
    decode_blocks(w.patterns, type, file, (size_t)w.n_patterns * n_in);

    repack(&w.matrix, file);
    return w;
}

struct weights random_weights(enum tensor_type type, int32_t n_in, int32_t n_out, bool extreme)
{
    struct matrix matrix = {.type = type, .n_in = n_in, .n_out = n_out};
    matrix.data = device_output("weights", tested.ops->matrix_bytes(&matrix));
    return fill_matrix(matrix, extreme);
}

struct weights *random_stack(enum tensor_type type, int32_t n_in, int32_t n_out, int count)
{
    struct matrix matrix = {.type = type, .n_in = n_in, .n_out = n_out};
    size_t pitch = stack_pitch(tested.ops->matrix_bytes(&matrix));
    char *first = device_output("stack", count * pitch);
    struct weights *stack = HOST_ARRAY(struct weights, count);
    for (int i = 0; i < count; i++) {
        matrix.data = first + i * pitch;
        stack[i] = fill_matrix(matrix, false);
    }
    return stack;
}

#include "tests/ops/weights.h"

#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <string.h>

const enum tensor_type tensor_types[] = {
#define X(name, id, values, bytes) TYPE_##name,
    TENSOR_TYPES(X)
#undef X
};

static void put_half(uint8_t *to, float value)
{
    uint16_t half = float_to_half(value);
    memcpy(to, &half, sizeof half);
}

/* Every code and sub-scale is random. The scales have either sign, and put the weights near `size`. */
static void make_block(uint8_t *block, enum tensor_type type, float size)
{
    for (int i = 0; is_quantized(type) && i < type_info(type)->block_bytes; i++)
        block[i] = (uint8_t)random_bits();
    float scale = size * random_between(0.3F, 1) * (random_bits() & 1 ? 1.0F : -1.0F);
    switch (type) {
    case TYPE_F32:
        memcpy(block, &scale, sizeof scale);
        break;
    case TYPE_F16:
        put_half(block, scale);
        break;
    case TYPE_BF16:
        memcpy(block, (const char *)&scale + 2, 2);
        break;
    case TYPE_Q4_0:
        put_half(block, scale / 4);
        break;
    case TYPE_Q5_0:
        put_half(block, scale / 8);
        break;
    case TYPE_Q8_0:
        put_half(block, scale / 64);
        break;
    case TYPE_Q4_K:
    case TYPE_Q5_K:
        put_half(block, scale / (type == TYPE_Q4_K ? 256.0F : 512.0F));
        put_half(block + 2, scale / random_between(24, 48));
        break;
    case TYPE_Q6_K:
        put_half(block + 208, scale / 1024);
        break;
    }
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

struct weights random_weights(enum tensor_type type, int32_t n_in, int32_t n_out, bool extreme)
{
    struct weights w = {
        .matrix = {.type = type, .n_in = n_in, .n_out = n_out},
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

    w.matrix.data = device_output("weights", tested.ops->matrix_bytes(&w.matrix));
    repack(&w.matrix, file);
    return w;
}

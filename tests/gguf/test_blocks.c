/* The block decoders against llama.cpp's output and against the formats' formulas; FP16 exhaustively. */
#include "tests/gguf/support.h"

#include <math.h>

#define X(name, id, values, bytes) TYPE_##name,
static const enum tensor_type all_types[] = {TENSOR_TYPES(X)};
#undef X

enum { N_VALUES = 2048, N_IDS = 64 };

static double half_by_definition(unsigned half)
{
    int exponent = (int)(half >> 10 & 31), fraction = (int)(half & 1023);
    double sign = half & 0x8000 ? -1 : 1;
    if (exponent == 31)
        return fraction ? NAN : sign * INFINITY;
    return sign * (exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24));
}

static void every_half_converts_both_ways(void **state)
{
    (void)state;
    for (unsigned half = 0; half <= 0xffff; half++) {
        float got = half_to_float((uint16_t)half);
        double want = half_by_definition(half);
        if (isnan(want)) {
            assert_true(isnan(got) && isnan(half_by_definition(float_to_half(got))));
        } else {
            assert_true(got == want);
            assert_int_equal(float_to_half(got), half);
        }
    }
}

static void floats_round_to_nearest_and_ties_to_even(void **state)
{
    (void)state;
    for (unsigned below = 0; below < 0x7c00; below++) {
        double above = below == 0x7bff ? 65536 : half_by_definition(below + 1);
        float middle = (float)((half_by_definition(below) + above) / 2);
        assert_int_equal(float_to_half(nextafterf(middle, 0)), below);
        assert_int_equal(float_to_half(middle), below + below % 2);
        assert_int_equal(float_to_half(-nextafterf(middle, INFINITY)), 0x8000 + below + 1);
    }
    assert_int_equal(float_to_half(1e30f), 0x7c00);
    assert_int_equal(float_to_half(-1e-40f), 0x8000);
}

static double half_at(const uint8_t *bytes)
{
    return half_by_definition(bytes[0] | bytes[1] << 8);
}

/* Field i, of `width` bits, where each run of `run` bytes holds `run` fields at each bit position in turn. */
static int field(const uint8_t *bytes, int width, int run, int i)
{
    int per_byte = 8 / width;
    return bytes[run * (i / (run * per_byte)) + i % run] >> width * (i / run % per_byte) & ((1 << width) - 1);
}

static double value_with_min(const uint8_t *b, int group, int code)
{
    int scale = group < 4 ? b[4 + group] & 63 : (b[8 + group] & 15) + 16 * (b[group] >> 6);
    int min = group < 4 ? b[8 + group] & 63 : (b[8 + group] >> 4) + 16 * (b[4 + group] >> 6);
    return half_at(b) * scale * code - half_at(b + 2) * min;
}

static double value_by_formula(enum tensor_type type, const uint8_t *b, int i)
{
    float value = 0;
    switch (type) {
    case TYPE_F32:
        memcpy(&value, b, 4);
        return value;
    case TYPE_BF16:
        memcpy((char *)&value + 2, b, 2);
        return value;
    case TYPE_F16:
        return half_at(b);
    case TYPE_Q4_0:
        return half_at(b) * (field(b + 2, 4, 16, i) - 8);
    case TYPE_Q5_0:
        return half_at(b) * (field(b + 6, 4, 16, i) + 16 * field(b + 2, 1, 1, i) - 16);
    case TYPE_Q8_0:
        return half_at(b) * (int8_t)b[2 + i];
    case TYPE_Q4_K:
        return value_with_min(b, i / 32, field(b + 16, 4, 32, i));
    case TYPE_Q5_K:
        return value_with_min(b, i / 32, field(b + 48, 4, 32, i) + 16 * field(b + 16, 1, 32, i));
    case TYPE_Q6_K:
        return half_at(b + 208) * (int8_t)b[192 + i / 16] *
               (field(b, 4, 64, i) + 16 * field(b + 128, 2, 32, i) - 32);
    }
    fail_msg("no formula for type %d", type);
    return 0;
}

/* Only the last operation of each formula rounds, so the results must be equal. */
static void unaligned_random_blocks_follow_the_formulas(void **state)
{
    (void)state;
    uint64_t seed = 1;
    uint8_t bytes[1 + 4 * N_VALUES];
    for (size_t t = 0; t < COUNT(all_types); t++) {
        const struct type_info *type = type_info(all_types[t]);
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (uint8_t)random_below(&seed, 256);
        uint8_t *copy = exact_copy(bytes, 1 + type_bytes(all_types[t], N_VALUES));
        float got[N_VALUES + 1] = {[N_VALUES] = 7};
        decode_blocks(got, all_types[t], copy + 1, N_VALUES);
        for (int i = 0; i < N_VALUES; i++) {
            const uint8_t *block = copy + 1 + (size_t)(i / type->block_values) * type->block_bytes;
            float want = (float)value_by_formula(all_types[t], block, i % type->block_values);
            if (got[i] != want && !(isnan(got[i]) && isnan(want)))
                fail_msg("%s, value %d: got %g, expected %g", type->name, i, got[i], want);
        }
        assert_true(got[N_VALUES] == 7);
        free(copy);
    }
}

static void blocks_decode_as_in_llama_cpp(void **state)
{
    (void)state;
    for (size_t t = 0; t < COUNT(all_types); t++) {
        const struct type_info *type = type_info(all_types[t]);
        if (type->block_values == 1)
            continue;
        size_t n_block_bytes, n_float_bytes;
        char *blocks = read_test_data(&n_block_bytes, "quant", type->name, ".blocks");
        char *want = read_test_data(&n_float_bytes, "quant", type->name, ".f32");
        float got[N_VALUES];
        assert_int_equal(n_block_bytes, type_bytes(all_types[t], N_VALUES));
        assert_int_equal(n_float_bytes, sizeof got);
        decode_blocks(got, all_types[t], blocks, N_VALUES);
        assert_memory_equal(got, want, sizeof got);
        free(blocks);
        free(want);
    }
}

static void unsupported_types_have_names_and_sizes(void **state)
{
    (void)state;
    size_t n_defined = 0, n_supported = 0;
    for (uint32_t id = 0; id < N_IDS; id++) {
        n_defined += type_info(id) != NULL;
        n_supported += type_info(id) && type_info(id)->supported;
    }
    assert_int_equal(n_defined, 35);
    assert_int_equal(n_supported, COUNT(all_types));
    assert_string_equal(type_info(23)->name, "IQ4_XS");
    assert_int_equal(type_bytes(23, 512), 272);
    assert_null(type_info(4)); /* withdrawn */
    assert_null(type_info(UINT32_MAX));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_converts_both_ways),
        cmocka_unit_test(floats_round_to_nearest_and_ties_to_even),
        cmocka_unit_test(unaligned_random_blocks_follow_the_formulas),
        cmocka_unit_test(blocks_decode_as_in_llama_cpp),
        cmocka_unit_test(unsupported_types_have_names_and_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

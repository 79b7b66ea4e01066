/* The block decoders against llama.cpp's output and against the formats' formulas; FP16 exhaustively. */
#include "gguf/bits.h"
#include "tests/gguf/support.h"

#include <math.h>

#define CODEBOOK static const uint32_t
#include "gguf/codebooks.h"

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
        float got = load_half((const uint8_t *)&(uint16_t){(uint16_t)half});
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

static double e4m3_at(const uint8_t *byte)
{
    int exponent = *byte >> 3 & 15, fraction = *byte & 7;
    return exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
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

/* Bits from `first` of a little-endian number. */
static int bits_at(const uint8_t *bytes, int first, int count)
{
    int value = 0;
    for (int i = 0; i < count; i++)
        value |= field(bytes, 1, 1, first + i) << i;
    return value;
}

/* Of value j of eight, from seven bits that start at `first`, and their parity. */
static int sign_of_seven(const uint8_t *bytes, int first, int j)
{
    return 1 - 2 * (j < 7 ? bits_at(bytes, first + j, 1) : __builtin_parity(bits_at(bytes, first, 7)));
}

static double iq1_level(int index, int j, int shifts_down)
{
    return (IQ1_S_CODEBOOK[index] >> 4 * j & 15) - 1.0 + (1 - 2 * shifts_down) / 8.0;
}

static double iq2_level(uint32_t entry, int j)
{
    return (double[]){8, 25, 43}[entry >> 4 * j & 15] / 8;
}

static double iq3_level(uint32_t entry, int j)
{
    return entry >> j % 4 * 8 & 255;
}

static double value_by_formula(enum tensor_type type, const uint8_t *b, int i)
{
    static const int iq4[] = {IQ4_LEVELS}, fp4[] = {DOUBLED_FP4_LEVELS};
    int s = i / 32, u = i / 16, g = i / 8, f = i / 4, l = g % 4, j = i % 8;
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
    case TYPE_F8_E4M3:
        return *b % 128 == 127 ? NAN : e4m3_at(b) * (1 - 2 * (*b >> 7));
    case TYPE_Q1_0:
        return half_at(b) * (2 * field(b + 2, 1, 1, i) - 1);
    case TYPE_Q2_0:
        return half_at(b) * (field(b + 2, 2, 1, i) - 1);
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
    case TYPE_Q4_1:
        return half_at(b) * field(b + 4, 4, 16, i) + half_at(b + 2);
    case TYPE_Q5_1:
        return half_at(b) * (field(b + 8, 4, 16, i) + 16 * field(b + 4, 1, 1, i)) + half_at(b + 2);
    case TYPE_Q2_K:
        return half_at(b + 80) * (b[u] & 15) * field(b + 16, 2, 32, i) - half_at(b + 82) * (b[u] >> 4);
    case TYPE_Q3_K:
        return half_at(b + 108) * (field(b + 96, 4, 8, u) + 16 * field(b + 104, 2, 4, u) - 32) *
               (field(b + 32, 2, 32, i) + 4 * field(b, 1, 32, i) - 4);
    case TYPE_IQ4_NL:
        return half_at(b) * iq4[field(b + 2, 4, 16, i)];
    case TYPE_IQ4_XS:
        return half_at(b) * (field(b + 4, 4, 1, s) + 16 * field(b + 2, 2, 1, s) - 32) *
               iq4[field(b + 8, 4, 16, i)];
    case TYPE_MXFP4:
        return ldexp(fp4[field(b + 1, 4, 16, i)], b[0] - 128);
    case TYPE_NVFP4:
        return b[u] == 127 ? 0 : e4m3_at(b + u) * fp4[field(b + 4, 4, 8, i)] / 2;
    case TYPE_IQ3_S:
        return half_at(b) * (1 + 2 * field(b + 106, 4, 1, s)) * (1 - 2 * field(b + 74, 1, 1, i)) *
               iq3_level(IQ3_S_CODEBOOK[b[2 + f] + 256 * field(b + 66, 1, 1, f)], j);
    case TYPE_IQ3_XXS:
        return half_at(b) * (1 + 2 * bits_at(b + 66, 32 * s + 28, 4)) / 4 *
               sign_of_seven(b + 66, 32 * s + 7 * l, j) * iq3_level(IQ3_XXS_CODEBOOK[b[2 + f]], j);
    case TYPE_IQ2_S:
        return half_at(b) * (1 + 2 * field(b + 74, 4, 1, u)) * (1 - 2 * field(b + 34, 1, 1, i)) *
               iq2_level(IQ2_S_CODEBOOK[b[2 + g] + 256 * field(b + 66, 2, 1, g)], j);
    case TYPE_IQ2_XS:
        return half_at(b) * (1 + 2 * field(b + 66, 4, 1, u)) * sign_of_seven(b + 2, 16 * g + 9, j) *
               iq2_level(IQ2_XS_CODEBOOK[bits_at(b + 2, 16 * g, 9)], j);
    case TYPE_IQ2_XXS:
        return half_at(b) * (1 + 2 * bits_at(b + 6, 64 * s + 28, 4)) *
               sign_of_seven(b + 6, 64 * s + 7 * l, j) * iq2_level(IQ2_XXS_CODEBOOK[b[2 + 8 * s + l]], j);
    case TYPE_IQ1_S:
        return half_at(b) * (1 + 2 * bits_at(b + 34, 16 * s + 12, 3)) *
               iq1_level(b[2 + g] + 256 * bits_at(b + 34, 16 * s + 3 * l, 3), j,
                         bits_at(b + 34, 16 * s + 15, 1));
    case TYPE_IQ1_M:
        return half_by_definition(b[49] >> 4 | b[51] >> 4 << 4 | b[53] >> 4 << 8 | b[55] >> 4 << 12) *
               (1 + 2 * bits_at(b + 48, u / 4 * 16 + u % 4 * 3, 3)) *
               iq1_level(b[g] + 256 * bits_at(b + 32, 4 * g, 3), j, bits_at(b + 32, 4 * g + 3, 1));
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
        if (type->block_values == 1 && all_types[t] != TYPE_F8_E4M3)
            continue;
        const char *folder = all_types[t] >= TYPE_NVFP4 ? "next/quant" : "quant";
        size_t n_block_bytes, n_float_bytes;
        char *blocks = read_test_data(&n_block_bytes, folder, type->name, ".blocks");
        char *want = read_test_data(&n_float_bytes, folder, type->name, ".f32");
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
    assert_int_equal(n_defined, 36);
    assert_int_equal(n_supported, COUNT(all_types));
    assert_string_equal(type_info(35)->name, "TQ2_0");
    assert_int_equal(type_bytes(35, 512), 132);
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

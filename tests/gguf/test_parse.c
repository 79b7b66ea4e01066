/* The parser on a good file, on each cut of it, on damaged fields, and on things that are not GGUF. */
#include "tests/gguf/support.h"

#include <sys/stat.h>
#include <unistd.h>

enum { DATA_BYTES = 64 + 3 * 68 };

static void build_sample(struct builder *b)
{
    start_file(b);
    put_string_key(b, "title", "sample");
    put_u32_key(b, "general.alignment", 64);
    put_key(b, "ratio", GGUF_F32);
    put_bytes(b, &(float){0.25f}, 4);
    put_array_key(b, "words", GGUF_STRING, 2);
    put_string(b, "");
    put_string(b, "second");
    put_array_key(b, "shorts", GGUF_I16, 2);
    put_integer(b, 5, 2);
    put_integer(b, 0xfffe, 2);
    put_tensor(b, "weight", TYPE_Q8_0, 64, 3, 64);
    put_tensor(b, "bias", TYPE_F32, 5, 1, 0);
    put_data(b, 64, DATA_BYTES);
}

static void expect_refusal(const void *bytes, size_t n_bytes, enum status status, const char *phrase)
{
    struct gguf file;
    struct error err = {0};
    void *copy = exact_copy(bytes, n_bytes);
    expect_error(gguf_parse(&file, copy, n_bytes, &err), &err, status, phrase);
    assert_true(!file.values && !file.tensors);
    free(copy);
}

static void a_good_file_reads_back(void **state)
{
    (void)state;
    struct builder b;
    struct gguf file;
    struct error err;
    build_sample(&b);
    assert_int_equal(gguf_parse(&file, b.bytes, b.n_bytes, &err), STATUS_OK);

    struct gguf_string title;
    double ratio;
    int64_t integer = 7;
    assert_int_equal(gguf_get_string(&file, "title", &title, &err), STATUS_OK);
    expect_text(title, TEXT("sample"));
    assert_int_equal(gguf_get_real(&file, "ratio", &ratio, &err), STATUS_OK);
    assert_true(ratio == 0.25);
    assert_int_equal(gguf_get_integer(&file, "titl", &integer, &err), STATUS_OK);
    assert_int_equal(integer, 7);
    assert_true(gguf_integer_at(gguf_find_value(&file, "shorts"), 1, &integer) && integer == -2);
    const uint8_t *cursor = gguf_find_value(&file, "words")->data;
    expect_text(gguf_next_string(&cursor), TEXT(""));
    expect_text(gguf_next_string(&cursor), TEXT("second"));

    expect_error(gguf_get_integer(&file, "ratio", &integer, &err), &err, ERR_FORMAT, "ratio");
    expect_error(gguf_get_integer(&file, "shorts", &integer, &err), &err, ERR_FORMAT,
                 "shorts holds an array");
    expect_error(gguf_get_real(&file, "title", &ratio, &err), &err, ERR_FORMAT, "title");
    expect_error(gguf_get_string(&file, "words", &title, &err), &err, ERR_FORMAT, "words");

    const struct gguf_tensor *weight = gguf_find_tensor(&file, "weight");
    assert_int_equal(weight->type, TYPE_Q8_0);
    assert_int_equal(weight->rank, 2);
    assert_memory_equal(weight->shape, ((int64_t[]){64, 3, 1, 1}), sizeof weight->shape);
    assert_int_equal(weight->bytes, 204);
    assert_int_equal(weight->offset, b.n_bytes - 204);
    assert_int_equal(gguf_find_tensor(&file, "bias")->offset, b.n_bytes - DATA_BYTES);
    assert_null(gguf_find_tensor(&file, "weights"));
    gguf_close(&file);
}

static void each_integer_kind_keeps_its_sign(void **state)
{
    (void)state;
    static const int64_t all_ones[] = {
        [GGUF_U8] = 255, [GGUF_I8] = -1,  [GGUF_U16] = 65535, [GGUF_I16] = -1, [GGUF_U32] = 4294967295,
        [GGUF_I32] = -1, [GGUF_BOOL] = 1, [GGUF_I64] = -1,    [GGUF_F64] = 0};
    const uint64_t ones = UINT64_MAX;
    struct gguf_value value = {.count = 1, .data = (const uint8_t *)&ones};
    for (size_t kind = 0; kind < COUNT(all_ones); kind++) {
        int64_t got = 0;
        value.kind = (enum gguf_kind)kind;
        if (kind != GGUF_ARRAY)
            assert_int_equal(gguf_integer_at(&value, 0, &got), all_ones[kind] != 0);
        assert_int_equal(got, all_ones[kind]);
    }
    double real;
    value.kind = GGUF_U64;
    assert_true(gguf_real_at(&value, 0, &real) && real == 0x1p64);
}

static void unusual_files_are_accepted(void **state)
{
    (void)state;
    struct builder b;
    struct gguf file;
    struct error err;
    start_file(&b);
    overwrite(&b, VERSION_AT, 2, 4);
    assert_int_equal(gguf_parse(&file, b.bytes, b.n_bytes, &err), STATUS_OK);
    assert_true(!gguf_find_value(&file, "a") && !gguf_find_tensor(&file, "a"));
    gguf_close(&file);

    put_tensor(&b, "from a fork", 137, 100, 2, 0);
    put_data(&b, 32, 1);
    assert_int_equal(gguf_parse(&file, b.bytes, b.n_bytes, &err), STATUS_OK);
    assert_true(file.tensors[0].type == 137 && file.tensors[0].bytes == 0);
    gguf_close(&file);
}

static void every_cut_is_incomplete(void **state)
{
    (void)state;
    struct builder b;
    build_sample(&b);
    size_t table_end = offset_after(&b, "bias") + 32;
    for (size_t n_bytes = 1; n_bytes < b.n_bytes; n_bytes++) {
        char phrase[128];
        if (n_bytes < table_end)
            snprintf(phrase, sizeof phrase, "incomplete: it has %zu bytes, and needs at least", n_bytes);
        else
            snprintf(phrase, sizeof phrase, "incomplete: it has %zu bytes, and needs %zu ", n_bytes,
                     b.n_bytes);
        expect_refusal(b.bytes, n_bytes, ERR_FORMAT, phrase);
    }
}

static void damaged_fields_are_named(void **state)
{
    (void)state;
    static const struct {
        const char *after;
        size_t distance, width;
        uint64_t value;
        enum status status;
        const char *phrase;
    } cases[] = {
        {"GGUF", 0, 4, 1, ERR_UNSUPPORTED, "version 1, which is obsolete"},
        {"GGUF", 0, 4, 4, ERR_UNSUPPORTED, "version 4"},
        {"GGUF", 0, 4, 0x03000000, ERR_UNSUPPORTED, "big-endian"},
        {"GGUF", 4, 8, UINT64_MAX, ERR_LIMIT, "tensor count"},
        {"GGUF", 4, 8, 65537, ERR_LIMIT, "limit of 65536"},
        {"GGUF", 12, 8, UINT64_C(1) << 61, ERR_LIMIT, "key count"},
        {"GGUF", 20, 8, UINT64_MAX - 7, ERR_LIMIT, "name length"},
        {"title", 0, 4, 13, ERR_FORMAT, "title has the value type 13"},
        {"title", 4, 8, UINT64_MAX, ERR_LIMIT, "string length in the metadata at title"},
        {"title", 4, 8, 100000, ERR_FORMAT, "string in the metadata at title"},
        {"shorts", 4, 4, GGUF_ARRAY, ERR_UNSUPPORTED, "shorts is an array of arrays"},
        {"shorts", 8, 8, UINT64_C(1) << 63, ERR_LIMIT, "array length in the metadata at shorts"},
        {"shorts", 8, 8, 100000, ERR_FORMAT, "array in the metadata at shorts"},
        {"alignment", 0, 4, GGUF_F32, ERR_FORMAT, "general.alignment"},
        {"alignment", 4, 4, 0, ERR_FORMAT, "general.alignment is 0"},
        {"alignment", 4, 4, 48, ERR_FORMAT, "general.alignment is 48"},
        {"weight", 0, 4, 5, ERR_LIMIT, "rank in the tensor table at weight"},
        {"weight", 4, 8, 48, ERR_FORMAT, "weight: rows of 48 values are not whole Q8_0 blocks"},
        {"weight", 12, 8, 0, ERR_FORMAT, "weight has a dimension of 0"},
        {"weight", 12, 8, UINT64_C(1) << 58, ERR_LIMIT, "dimension in the tensor table at weight"},
        {"weight", 12, 8, UINT64_C(1) << 47, ERR_LIMIT, "dimensions of weight"},
        {"weight", 24, 8, UINT64_MAX - 63, ERR_LIMIT, "offset in the tensor table at weight"},
        {"weight", 24, 8, 32, ERR_FORMAT, "offset of weight, 32, is not a multiple"},
        {"bias", 24, 8, 1 << 20, ERR_FORMAT, "offset and size of bias"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct builder b;
        build_sample(&b);
        overwrite(&b, offset_after(&b, cases[i].after) + cases[i].distance, cases[i].value, cases[i].width);
        expect_refusal(b.bytes, b.n_bytes, cases[i].status, cases[i].phrase);
    }
}

/* PrismML's fork once gave Q2_0 blocks of 128 values in 34 bytes. */
static void tensors_in_another_layout_are_refused(void **state)
{
    (void)state;
    struct builder b;
    start_file(&b);
    put_tensor(&b, "ternary", TYPE_Q2_0, 128, 16, 0);
    put_tensor(&b, "next", TYPE_F32, 1, 1, 544);
    put_data(&b, 32, 548);
    expect_refusal(b.bytes, b.n_bytes, ERR_FORMAT, "ternary has 544 bytes, where Q2_0 needs 576");
}

static void repeated_names_are_refused(void **state)
{
    (void)state;
    static const char *const names[] = {"twin", "other", "twin"};
    struct builder keys, tensors;
    start_file(&keys);
    start_file(&tensors);
    for (size_t i = 0; i < COUNT(names); i++) {
        put_u32_key(&keys, names[i], 1);
        put_tensor(&tensors, names[i], TYPE_F32, 8, 1, 32 * i);
    }
    put_data(&tensors, 32, 96);
    expect_refusal(keys.bytes, keys.n_bytes, ERR_FORMAT, "key twin appears twice");
    expect_refusal(tensors.bytes, tensors.n_bytes, ERR_FORMAT, "tensor twin appears twice");
}

static void other_formats_are_recognized(void **state)
{
    (void)state;
    const struct {
        struct gguf_string start;
        const char *phrase;
    } cases[] = {
        {TEXT("<!DOCTYPE html>\n<html>"), "an HTML page"},
        {TEXT("\xef\xbb\xbf\r\n  <HTML lang=en>"), "/resolve/"},
        {TEXT("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "git lfs pull"},
        {TEXT("\x10\0\0\0\0\0\0\0{\"__metadata__\":"), "safetensors file; get a GGUF"},
        {TEXT("{\"error\":\"Invalid username or password.\"}"), "JSON"},
        {TEXT("PK\3\4\0\0"), "PyTorch"},
        {TEXT("\x1f\x8b\x08"), "gzip"},
        {TEXT("\3757zXZ\0"), "xz"},
        {TEXT("tjgg\3\0\0\0"), "GGML file"},
        {TEXT("\0\0\0\0\0\0\0\0\0\0\0\0"), "not a GGUF"},
        {TEXT("\n"), "not a GGUF"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_refusal(cases[i].start.bytes, cases[i].start.length, ERR_FORMAT, cases[i].phrase);
}

static void only_regular_files_open(void **state)
{
    (void)state;
    char folder[] = "/tmp/voltaic-test-XXXXXX", path[64];
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/model.gguf", folder);
    struct gguf file;
    struct error err;
    expect_error(gguf_open(&file, folder, &err), &err, ERR_IO, "a folder");
    expect_error(gguf_open(&file, path, &err), &err, ERR_IO, "model.gguf: No such file");
    assert_int_equal(mkfifo(path, 0600), 0);
    expect_error(gguf_open(&file, path, &err), &err, ERR_IO, "a pipe");
    unlink(path);

    struct builder b;
    build_sample(&b);
    write_file(path, b.bytes, 0);
    expect_error(gguf_open(&file, path, &err), &err, ERR_FORMAT, "empty");
    write_file(path, b.bytes, b.n_bytes - 1);
    expect_error(gguf_open(&file, path, &err), &err, ERR_FORMAT, "incomplete");
    write_file(path, b.bytes, b.n_bytes);
    assert_int_equal(gguf_open(&file, path, &err), STATUS_OK);
    assert_int_equal(byte_of(&file, "weight", 1), 65);
    gguf_close(&file);
    unlink(path);
    rmdir(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_good_file_reads_back),     cmocka_unit_test(each_integer_kind_keeps_its_sign),
        cmocka_unit_test(unusual_files_are_accepted), cmocka_unit_test(every_cut_is_incomplete),
        cmocka_unit_test(damaged_fields_are_named),   cmocka_unit_test(tensors_in_another_layout_are_refused),
        cmocka_unit_test(repeated_names_are_refused), cmocka_unit_test(other_formats_are_recognized),
        cmocka_unit_test(only_regular_files_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* A model in three parts, of which the first has no tensors. */
#include "tests/gguf/support.h"

#include <unistd.h>

static const char *const paths[] = {"m-00001-of-00003.gguf", "m-00002-of-00003.gguf",
                                    "m-00003-of-00003.gguf"};

/* Returns its size. The tensor's first byte is 32 times the part's index. */
static size_t write_part(const char *path, uint32_t index, uint32_t n_parts, uint32_t n_tensors,
                         const char *tensor)
{
    struct builder b;
    start_file(&b);
    put_u32_key(&b, "split.no", index);
    put_u32_key(&b, "split.count", n_parts);
    put_u32_key(&b, "split.tensors.count", n_tensors);
    if (index == 0)
        put_string_key(&b, "title", "whole");
    if (tensor) {
        put_tensor(&b, tensor, TYPE_F32, 8, 1, 32 * index);
        put_data(&b, 32, 32 * index + 32);
    }
    write_file(path, b.bytes, b.n_bytes);
    return b.n_bytes;
}

static size_t write_model(void)
{
    return write_part(paths[0], 0, 3, 2, NULL) + write_part(paths[1], 1, 3, 2, "weight") +
           write_part(paths[2], 2, 3, 2, "bias");
}

static void expect_refusal(const char *path, enum status status, const char *phrase)
{
    struct gguf file;
    struct error err = {0};
    expect_error(gguf_open(&file, path, &err), &err, status, phrase);
    assert_true(!file.source && !file.later_parts);
}

static void any_part_opens_the_whole(void **state)
{
    (void)state;
    size_t n_bytes = write_model();
    for (size_t i = 0; i < COUNT(paths); i++) {
        struct gguf file;
        struct error err;
        assert_int_equal(gguf_open(&file, paths[i], &err), STATUS_OK);
        assert_non_null(gguf_find_value(&file, "title"));
        assert_int_equal(file.n_tensors, 2);
        assert_int_equal(byte_of(&file, "weight", 0), 32);
        assert_int_equal(byte_of(&file, "bias", 0), 64);
        assert_int_equal(gguf_file_bytes(&file), n_bytes);
        gguf_close(&file);
    }
}

static void a_merged_file_stands_alone(void **state)
{
    (void)state;
    for (uint32_t n_parts = 0; n_parts <= 1; n_parts++) {
        struct gguf file;
        struct error err;
        write_part(paths[1], 0, n_parts, 1, "weight");
        assert_int_equal(gguf_open(&file, paths[1], &err), STATUS_OK);
        assert_int_equal(file.n_tensors, 1);
        gguf_close(&file);
    }
}

static void a_missing_or_cut_part_is_named(void **state)
{
    (void)state;
    write_model();
    assert_int_equal(truncate(paths[2], 40), 0);
    expect_refusal(paths[0], ERR_FORMAT, "part 3 of 3: m-00003-of-00003.gguf: the file is incomplete");
    assert_int_equal(unlink(paths[2]), 0);
    expect_refusal(paths[1], ERR_IO, "part 3 of 3: cannot open m-00003-of-00003.gguf");
    assert_int_equal(unlink(paths[0]), 0);
    expect_refusal(paths[1], ERR_IO, "part 1 of 3: cannot open m-00001-of-00003.gguf");
}

static void a_renamed_part_is_told_its_name(void **state)
{
    (void)state;
    write_part("m", 1, 3, 2, "weight");
    expect_refusal("m", ERR_FORMAT,
                   "part 2 of 3 of a split model; its name must end in -00002-of-00003.gguf");
    assert_int_equal(rename("m", paths[0]), 0);
    expect_refusal(paths[0], ERR_FORMAT, "must end in -00002-of-00003.gguf");
}

static void parts_that_disagree_are_refused(void **state)
{
    (void)state;
    static const struct {
        uint32_t index, n_parts, n_tensors;
        enum status status;
        const char *tensor, *phrase;
    } third_parts[] = {
        {1, 3, 2, ERR_FORMAT, "bias", "m-00003-of-00003.gguf: its split.* keys"},
        {2, 4, 2, ERR_FORMAT, "bias", "m-00003-of-00003.gguf: its split.* keys"},
        {2, 3, 5, ERR_FORMAT, "bias", "m-00003-of-00003.gguf: its split.* keys"},
        {3, 3, 2, ERR_FORMAT, "bias", "split.no is 3"},
        {2, UINT32_MAX, 2, ERR_LIMIT, "bias", "split.count is 4294967295"},
        {2, 3, 2, ERR_FORMAT, NULL, "the parts hold 1 tensors, but split.tensors.count is 2"},
        {2, 3, 2, ERR_FORMAT, "weight", "tensor weight appears twice"},
    };
    write_model();
    for (size_t i = 0; i < COUNT(third_parts); i++) {
        write_part(paths[2], third_parts[i].index, third_parts[i].n_parts, third_parts[i].n_tensors,
                   third_parts[i].tensor);
        expect_refusal(paths[0], third_parts[i].status, third_parts[i].phrase);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_part_opens_the_whole),        cmocka_unit_test(a_merged_file_stands_alone),
        cmocka_unit_test(a_missing_or_cut_part_is_named),  cmocka_unit_test(a_renamed_part_is_told_its_name),
        cmocka_unit_test(parts_that_disagree_are_refused),
    };
    char folder[] = "/tmp/voltaic-test-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder))
        return 1;
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    for (size_t i = 0; i < COUNT(paths); i++)
        unlink(paths[i]);
    rmdir(folder);
    return n_failed;
}

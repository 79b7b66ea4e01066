/* What voltaic_model_digest tells apart, and what it does not. */
#include "tests/support/edit.h"

static uint64_t digest_of(struct edit *edit)
{
    voltaic_model *model = edited(edit);
    uint64_t digest = 0;
    OK(voltaic_model_digest(model, &digest, &error));
    voltaic_model_close(model);
    return digest;
}

CASE(ON_HOST, a_digest_covers_keys_and_tensors_but_not_the_labels_of_parts)
{
    uint64_t plain = digest_of(edit_fixture("qwen3"));
    struct edit *edit = edit_fixture("qwen3");
    set_integer(edit, "split.count", 0);
    assert_int_equal(digest_of(edit), plain);

    edit = edit_fixture("qwen3");
    set_string(edit, "tokenizer.chat_template", "another");
    assert_int_not_equal(digest_of(edit), plain);

    edit = edit_fixture("qwen3");
    tensor_named(edit, "output_norm.weight")->name = (struct gguf_string){"output_norm.weighs", 18};
    assert_int_not_equal(digest_of(edit), plain);
    REFUSED(voltaic_model_digest(NULL, &plain, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
}

static uint64_t digest_with_tensor(const uint8_t *bytes, size_t n_bytes)
{
    struct edit *edit = edit_fixture("qwen3");
    edit->tensors[edit->n_tensors++] = (struct tensor){.name = {"v.extra", 7},
                                                       .type = TYPE_F32,
                                                       .rank = 1,
                                                       .shape = {(int64_t)(n_bytes / sizeof(float)), 1, 1, 1},
                                                       .data = bytes,
                                                       .bytes = n_bytes};
    return digest_of(edit);
}

CASE(ON_HOST | HEAVY, a_digest_notices_any_byte_of_a_small_model_and_any_hole_in_a_large_one)
{
    for (size_t n_bytes = 8 << 20; n_bytes <= 128 << 20; n_bytes *= 16) {
        uint8_t *bytes = temporary(n_bytes);
        uint64_t plain = digest_with_tensor(bytes, n_bytes);
        size_t hole = n_bytes < 64 << 20 ? 1 : n_bytes / 2000;
        const size_t changes[][2] = {{0, 1}, {n_bytes / 3, hole}, {n_bytes - 1, 1}};
        for (size_t i = 0; i < COUNT(changes); i++) {
            memset(bytes + changes[i][0], 1, changes[i][1]);
            assert_int_not_equal(digest_with_tensor(bytes, n_bytes), plain);
            memset(bytes + changes[i][0], 0, changes[i][1]);
        }
    }
}

/* From the bytes of a prompt to its tokens. */
#include "tests/cli/harness.h"

static const char *ids_of_file(const char *bytes, size_t n_bytes)
{
    write_bytes("text", bytes, n_bytes);
    const char *ids = output_of(shell("voltaic tokenize" BYTES "-f text"));
    assert_string_equal(output_of(shell("cat text | voltaic tokenize" BYTES)), ids);
    return ids;
}
#define assert_file_ids(literal, ids) assert_string_equal(ids_of_file(literal, sizeof(literal) - 1), ids)

TEST(every_byte_of_a_file_is_kept)
{
    assert_file_ids("", "");
    assert_file_ids("A\r\nB\n", "65\n13\n10\n66\n10\n");
    assert_file_ids("A\0B", "65\n0\n66\n");
    assert_file_ids("C:\\n\\t", "67\n58\n92\n110\n92\n116\n");
    assert_file_ids("\xF0\x9F\x98\x80", "240\n159\n152\n128\n");
}

TEST(one_leading_bom_is_dropped)
{
    assert_file_ids("\xEF\xBB\xBF", "");
    assert_file_ids("\xEF\xBB\xBFZ", "90\n");
    assert_file_ids("\xEF\xBB\xBF\xEF\xBB\xBFZ", "239\n187\n191\n90\n");
    assert_file_ids("Z\xEF\xBB\xBF", "90\n239\n187\n191\n");
}

TEST(backslashes_are_unescaped_only_with_e)
{
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-p '\\n'")), "92\n110\n");
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-p '\\n' -e --no-escape")), "92\n110\n");
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-e -p '\\n\\r\\t\\\"\\\\n\\x00\\x41'")),
                        "10\n13\n9\n34\n92\n110\n0\n65\n");
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-e -p '\\q\\x4\\'")),
                        "92\n113\n92\n120\n52\n92\n");
}

TEST(invalid_utf8_gives_the_offset_in_the_file)
{
    write_literal("bad", "\x61\xF4\x90\x80\x80\x62");
    static const char *const commands[] = {"tokenize", "score", "run"};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        assert_refused(shell("voltaic %s" BYTES "-f bad", commands[i]), 1,
                       "bad: the text is not valid UTF-8 at offset 1 (byte 0xF4)");
    write_literal("bad", "\xEF\xBB\xBF\x61\xF4\x90\x80\x80\x62");
    assert_refused(shell("voltaic tokenize" BYTES "<bad"), 1,
                   "standard input: the text is not valid UTF-8 at offset 4 (byte 0xF4)");
}

TEST(utf16_is_named)
{
    write_literal("little", "\xFF\xFEH\0i\0");
    write_literal("big", "\xFE\xFF\0H\0i");
    assert_refused(shell("voltaic run" BYTES "-f little"), 1, "little is UTF-16; save it as UTF-8");
    assert_refused(shell("voltaic run" BYTES "<big"), 1, "standard input is UTF-16; save it as UTF-8");
}

TEST(an_unreadable_text_is_a_failure)
{
    assert_refused(shell("voltaic run" BYTES "-f gone"), 1, "cannot read gone: No such file or directory");
    assert_refused(shell("voltaic run" BYTES "-f ."), 1, "cannot read .: Is a directory");
    assert_refused(shell("voltaic run" BYTES "<&-"), 1, "cannot read standard input: Bad file descriptor");
    assert_refused(shell("voltaic run" BYTES "-f /dev/zero"), 1,
                   "/dev/zero is longer than the limit of 256 MiB");
}

TEST(a_long_text_is_read_whole)
{
    output_of(shell("head -c 1048576 /dev/zero | tr '\\0' Z | voltaic tokenize" BYTES ">ids"));
    assert_string_equal(output_of(shell("grep -cx 90 ids; wc -l <ids")), "1048576\n1048576\n");
}

TEST(there_is_one_bos_where_the_model_adds_it)
{
    assert_string_equal(output_of(shell("voltaic tokenize" PIECES "-p ''")), "1\n");
    const char *with_bos = output_of(shell("voltaic tokenize" PIECES "-p Hi"));
    assert_memory_equal(with_bos, "1\n", 2);
    assert_string_equal(output_of(shell("voltaic tokenize" PIECES "-p Hi --no-bos")), with_bos + 2);
    assert_string_equal(output_of(shell("voltaic tokenize" PIECES "-p '<s>Hi' --parse-special")), with_bos);
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-p Hi")), "72\n105\n");
}

TEST(control_tokens_are_parsed_by_default_only_in_run)
{
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-p '<|im_end|>'")),
                        "60\n124\n105\n109\n95\n101\n110\n100\n124\n62\n");
    assert_string_equal(output_of(shell("voltaic tokenize" BYTES "-p '<|im_end|>' --parse-special")),
                        "300\n");
    assert_says(shell("voltaic score" BYTES ON_CPU "-p 'A<|im_end|>'"), 0, "text: 11 tokens");
    assert_says(shell("voltaic score" BYTES ON_CPU "-p 'A<|im_end|>' --parse-special"), 0, "text: 2 tokens");
    assert_says(shell("voltaic run" BYTES ON_CPU "-n 1 -p 'A<|im_end|>'"), 0, "prompt: 2 tokens");
    assert_says(shell("voltaic run" BYTES ON_CPU "-n 1 -p 'A<|im_end|>' --no-parse-special"), 0,
                "prompt: 11 tokens");
}

TEST(a_vocabulary_alone_is_enough)
{
    need_outside_data();
    output_of(shell("xz -dc \"$VOLTAIC_TEST_DATA/tokenizer/llama-spm.gguf.xz\" >vocabulary.gguf"));
    assert_string_equal(output_of(shell("voltaic tokenize -m vocabulary.gguf -p 'Hello world'")),
                        "1\n15043\n3186\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_byte_of_a_file_is_kept),
        cmocka_unit_test(one_leading_bom_is_dropped),
        cmocka_unit_test(backslashes_are_unescaped_only_with_e),
        cmocka_unit_test(invalid_utf8_gives_the_offset_in_the_file),
        cmocka_unit_test(utf16_is_named),
        cmocka_unit_test(an_unreadable_text_is_a_failure),
        cmocka_unit_test(a_long_text_is_read_whole),
        cmocka_unit_test(there_is_one_bos_where_the_model_adds_it),
        cmocka_unit_test(control_tokens_are_parsed_by_default_only_in_run),
        cmocka_unit_test(a_vocabulary_alone_is_enough),
    };
    return run_in_scratch(tests);
}

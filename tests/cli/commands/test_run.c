/* voltaic run */
#include "tests/cli/harness.h"

#include <stdlib.h>
#include <string.h>

#define RUN "voltaic run" BYTES ON_CPU "--ignore-eos "
#define STORY "voltaic run -m \"$VOLTAIC_TEST_DATA/stories260K/stories260K.gguf\"" ON_CPU "-p '' --temp 0 "

TEST(stories260k_tells_its_published_story)
{
    need_outside_data();
    const char *story = output_of(shell(STORY "-n 200 -c 256"));
    assert_int_equal(story[0], ' '); /* the first token's, which llama2.c drops */
    assert_string_equal(story + 1, output_of(shell("cat \"$VOLTAIC_TEST_DATA/stories260K/greedy200.txt\"")));
}

TEST(no_part_of_a_stop_string_leaks_and_no_text_is_lost)
{
    need_outside_data();
    struct result over_tokens = shell(STORY "-n 40 -r unicorn -r 'time, there was a'");
    assert_string_equal(output_of(over_tokens), " Once upon a ");
    assert_says(over_tokens, 0, "finish: stop\n");
    assert_string_equal(output_of(shell(STORY "-n 40 -r po")), " Once u");
    assert_string_equal(output_of(shell(STORY "-n 4 -r 'a time machine'")), " Once upon a time");
    assert_string_equal(output_of(shell(STORY "-n 40 -r '\\x2C' -e")), " Once upon a time");
}

TEST(a_stop_string_cuts_the_text_of_a_run_without_it)
{
    const char *whole = output_of(shell(RUN "-p hello -s 5 -n 200"));
    const char *stop = strstr(whole, " w");
    assert_true(stop && stop > whole);
    const char *cut = output_of(shell(RUN "-p hello -s 5 -n 200 -r ' w'"));
    assert_int_equal(strlen(cut), stop - whole);
    assert_memory_equal(cut, whole, strlen(cut));
}

TEST(a_stop_string_that_is_not_utf8_is_refused_before_the_load)
{
    assert_refused(shell(RUN "-p x -e -r ok -r 'a\\xFF'"), 1,
                   "stop string 2: the text is not valid UTF-8 at offset 1 (byte 0xFF)");
}

TEST(random_bytes_come_out_as_whole_characters)
{
    for (int n_tokens = 60; n_tokens < 66; n_tokens++) {
        output_of(shell(RUN "-p x -s 2 --temp 100 --top-k 0 -n %d >text", n_tokens));
        assert_string_not_equal(output_of(shell("iconv -f UTF-8 -t UTF-32 text")), "");
    }
}

TEST(the_printed_seed_repeats_a_run)
{
    struct result first = shell(RUN "-p hello -n 40 --temp 5");
    assert_says(first, 0, "seed: ");
    long long seed = strtoll(strstr(first.err, "seed: ") + strlen("seed: "), NULL, 10);
    assert_string_equal(output_of(shell(RUN "-p hello -n 40 --temp 5 -s %lld", seed)), first.out);
    assert_string_not_equal(output_of(shell(RUN "-p hello -n 40 --temp 5")), first.out);

    struct result greedy = shell(RUN "-p hello -n 1 --temp 0");
    assert_says(greedy, 0, "finish: ");
    assert_null(strstr(greedy.err, "seed"));
}

TEST(each_sampling_flag_takes_effect)
{
    const char *greedy = output_of(shell(RUN "-p hello -n 60 --temp 0"));
    assert_string_not_equal(output_of(shell(RUN "-p hello -n 60 -s 1")), greedy);
    static const char *const greedy_too[] = {"--top-k 1", "--top-p 0", "--min-p 1",
                                             "--temp 0 --presence-penalty -9 --repeat-last-n 0"};
    for (size_t i = 0; i < sizeof greedy_too / sizeof *greedy_too; i++)
        assert_string_equal(output_of(shell(RUN "-p hello -n 60 -s 1 %s", greedy_too[i])), greedy);
    static const char *const penalties[] = {"--repeat-penalty 0.1", "--presence-penalty -9",
                                            "--frequency-penalty -9"};
    for (size_t i = 0; i < sizeof penalties / sizeof *penalties; i++)
        assert_string_not_equal(output_of(shell(RUN "-p hello -n 60 --temp 0 %s", penalties[i])), greedy);
}

TEST(a_prompt_is_never_truncated)
{
    /* Each digit is a token. */
    struct result fits = shell(RUN "-c 10 -p 123456789");
    assert_says(fits, 0, "prompt: 9 tokens");
    assert_says(fits, 0, "finish: length (the context of 10 tokens is full; -c sets it)\n");
    assert_refused(shell(RUN "-c 10 -p 1234567890"), 1,
                   "a prompt of 10 tokens leaves no room in a context of 10; shorten it or raise -c");
    assert_refused(shell(RUN "-c 10 -p 12345678901"), 1,
                   "a prompt of 11 tokens leaves no room in a context of 10; shorten it or raise -c");
    assert_string_equal(output_of(shell(RUN "-c 10 -p 1234567890 -n 0")), "");
}

TEST(the_context_is_the_models_unless_c_raises_it)
{
    assert_refused(shell("printf %%0512d 0 | " RUN), 1,
                   "a prompt of 512 tokens leaves no room in a context of 512; shorten it or raise -c");
    assert_says(shell("printf %%0512d 0 | " RUN "-c 513"), 0, "warning: ");
}

TEST(the_reason_for_finishing_is_said)
{
    struct result limited = shell(RUN "-c 64 -p 123 -n 5");
    assert_says(limited, 0, "decode: 4 tokens");
    assert_says(limited, 0, "finish: length\n");
    struct result full = shell(RUN "-c 8 -p 123 -n 100");
    assert_says(full, 0, "decode: 4 tokens");
    assert_says(full, 0, "finish: length (the context of 8 tokens is full");
    assert_says(shell("voltaic run" BYTES ON_CPU "-p x -s 1 --temp 100 --top-k 0 -c 4096"), 0,
                "finish: stop\n");
}

TEST(an_empty_prompt_needs_a_bos)
{
    assert_refused(shell(RUN "-p ''"), 1,
                   "the prompt is empty, and this model adds no BOS token to start from");
    assert_says(shell("voltaic run" PIECES ON_CPU "-n 1"), 0, "prompt: 1 token in");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stories260k_tells_its_published_story),
        cmocka_unit_test(no_part_of_a_stop_string_leaks_and_no_text_is_lost),
        cmocka_unit_test(a_stop_string_cuts_the_text_of_a_run_without_it),
        cmocka_unit_test(a_stop_string_that_is_not_utf8_is_refused_before_the_load),
        cmocka_unit_test(random_bytes_come_out_as_whole_characters),
        cmocka_unit_test(the_printed_seed_repeats_a_run),
        cmocka_unit_test(each_sampling_flag_takes_effect),
        cmocka_unit_test(a_prompt_is_never_truncated),
        cmocka_unit_test(the_context_is_the_models_unless_c_raises_it),
        cmocka_unit_test(the_reason_for_finishing_is_said),
        cmocka_unit_test(an_empty_prompt_needs_a_bos),
    };
    return run_in_scratch(tests);
}

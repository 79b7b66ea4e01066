/* A batch job's input, streams and shards. */
#include "tests/cli/jobs.h"
#include "tests/cli/terminal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

TEST(a_file_from_any_editor_gives_the_clean_files_results)
{
    new_plain_job(2);
    add_line("{'prompt': 'no id'}");
    const json_t *clean = run_job(BYTES "-np 1", 0);
    static const char *const edits[] = {
        "printf '\\357\\273\\277'; cat in.jsonl",  "sed 's/$/\\r/' in.jsonl",
        "echo; sed 's/$/\\n \\t\\r\\n/' in.jsonl", "head -c -1 in.jsonl",
        "sed 's/^/\\xEF\\xBB\\xBF/' in.jsonl",
    };
    for (size_t i = 0; i < sizeof edits / sizeof *edits; i++) {
        output_of(shell("{ %s; } >edited; " BATCH BYTES "-np 1 -i edited -o - >results", edits[i]));
        const json_t *records = read_records("results");
        assert_int_equal(json_array_size(records), 3);
        for (size_t j = 0; j < 3; j++) {
            const json_t *got = json_array_get(records, j), *want = json_array_get(clean, j);
            assert_string_equal(text_at(got, "id"), text_at(want, "id"));
            assert_true(json_equal(at(got, "response.body.choices"), at(want, "response.body.choices")));
        }
    }
}

TEST(a_file_of_another_kind_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {"iconv -t UTF-16 in.jsonl", "edited is UTF-16; save it as UTF-8"},
        {"iconv -t UTF-16LE in.jsonl", "edited is UTF-16; save it as UTF-8"},
        {"iconv -t UTF-16BE in.jsonl", "edited is UTF-16; save it as UTF-8"},
        {"printf '[\\r\\n  {\\r\\n'",
         "edited is a JSON array, not one request a line; convert it with jq -c '.[]'"},
        {"tr '\\n' '\\r' <in.jsonl", "edited ends its lines with CR alone; save it with LF or CRLF"},
        {"printf '[{}]'", "edited is a JSON array, not one request a line; convert it with jq -c '.[]'"},
        {"printf '{\\n  \"prompt\"'",
         "edited is pretty-printed, not one request a line; convert it with jq -c ."},
        {"printf '\\37\\213\\10'", "edited is compressed; pipe it through zcat, with -i -"},
    };
    new_plain_job(2);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(shell("%s >edited; " BATCH BYTES "-i edited -o out.jsonl", cases[i][0]), 1,
                       cases[i][1]);
    assert_refused(shell(BATCH BYTES "-i . -o out.jsonl"), 1, "cannot read .: Is a directory");
    assert_refused(shell(BATCH BYTES "-i gone -o out.jsonl"), 1,
                   "cannot read gone: No such file or directory");
    assert_int_equal(access("out.jsonl", F_OK), -1);
    assert_refused(shell("iconv -t UTF-16 in.jsonl | " BATCH BYTES "-i - -o -"), 1,
                   "standard input is UTF-16; save it as UTF-8");
}

TEST(a_bad_line_gets_an_error_and_the_rest_run)
{
    new_plain_job(1);
    add_line("{'custom_id': 'cut', 'prompt': 'x");
    add_line("%s", "");
    add_line("{'custom_id': 'long', 'prompt': ['fits', '%040d']}", 0);
    add_line("{'custom_id': 'r1', 'prompt': 'x'}");
    add_line("{'prompt': 'a\xF4\x90\x80\x80 b'}");
    add_line("['prompt']");
    add_line("{'prompt': 'x', 'prompt': 'y'}");
    output_of(shell("printf '%%03000d\\n' 0 | tr 0 '[' >>in.jsonl"));
    add_line("{'prompt': '%0*d'}", 17 << 20, 0);
    add_line("{'custom_id': 'last', 'prompt': 'x'}");

    const json_t *records = run_job(BYTES "-c 32", 1);
    assert_int_equal(json_array_size(records), 10);
    assert_error(records, 2, "invalid_json", "not valid JSON at column 33");
    assert_error(records, 4, "context_length_exceeded", "40 tokens > 31 maximum");
    assert_error(records, 5, "duplicate_custom_id", "line 1 already has the custom_id \"r1\"");
    assert_error(records, 6, "invalid_json", "not valid UTF-8 at offset 13 (byte 0xF4)");
    assert_error(records, 7, "invalid_json", "must be a JSON object");
    assert_error(records, 8, "invalid_json", "duplicate object key");
    assert_error(records, 9, "limit_exceeded", "limit of 2048 levels");
    assert_error(records, 10, "limit_exceeded", "limit of 16 MiB");
    assert_json(at(record_of_line(records, 4), "custom_id"), "'long'");
    assert_json(at(record_of_line(records, 5), "custom_id"), "null");
    assert_int_equal(count_at(body_of_line(records, 1), "usage.completion_tokens"), 3);
    assert_int_equal(count_at(body_of_line(records, 11), "usage.prompt_tokens"), 1);
}

TEST(a_request_past_a_limit_is_refused)
{
    new_job();
    output_of(shell("echo \"{\\\"n\\\": 128, \\\"prompt\\\": [$(seq -f '[%%g]' -s, 33)]}\" >>in.jsonl"));
    output_of(shell("echo \"{\\\"prompt\\\": [1], \\\"stop\\\": [$(seq -f '\"%%g\"' -s, 65)]}\" >>in.jsonl"));
    add_line("{'prompt': 'x', 'stop': '%01025d'}", 0);
    add_line("{'prompt': '%0131073d', 'n': 128}", 0);
    const json_t *records = run_job(BYTES, 1);
    assert_error(records, 1, "limit_exceeded", "4224 results passes the limit of 4096");
    assert_error(records, 2, "limit_exceeded", "more than 64 strings");
    assert_error(records, 3, "limit_exceeded", "longer than 1024 bytes");
    assert_error(records, 4, "limit_exceeded", "limit of 16777216");
}

TEST(results_are_written_while_the_input_stalls)
{
    assert_int_equal(mkfifo("stalls", 0600), 0);
    pid_t process = start(BATCH BYTES "-i stalls -o -");
    int writer = open("stalls", O_WRONLY);
    dprintf(writer, "{\"custom_id\": \"one\", \"prompt\": \"x\"}\n{\"custom_id\": ");
    await_text(process, "out", "\"one\"");
    dprintf(writer, "\"two\", \"prompt\": \"x\"}\n");
    await_text(process, "out", "\"two\"");
    assert_says(interrupt(process), 130, "lines: 2 written (0 failed)");
    close(writer);
}

TEST(only_a_window_of_lines_is_read_ahead)
{
    /* A bad line is answered as soon as it is read, so its place shows how far the reading was ahead. */
    new_plain_job(20);
    add_line("bad");
    const json_t *records = run_job(BYTES "-np 2", 1);
    assert_ptr_equal(record_of_line(records, 21), json_array_get(records, 20 - 4 * 2 + 1));
}

TEST(shards_share_out_the_whole_jobs_results)
{
    new_job();
    for (int i = 1; i <= 150; i++)
        add_line(i % 5 ? "{'custom_id': 'r%d', 'prompt': 'x'}" : "{'prompt': '%d'}", i % 139);
    const json_t *whole = run_job(BYTES "-n 2", 1);
    assert_error(whole, 141, "duplicate_custom_id", "line 2 ");
    for (int shard = 1; shard <= 3; shard++) {
        assert_says(shell(BATCH BYTES "-n 2 -i in.jsonl -o part%d --shard %d/3 || true", shard, shard), 0,
                    "lines: ");
        assert_in_range(strtol(output_of(shell("wc -l <part%d", shard)), NULL, 10), 47, 53);
    }
    output_of(shell("cat part1 part2 part3 >joined"));
    assert_same_results(read_records("joined"), whole);
    /* The split is frozen: single lines at first, and then runs of them. */
    assert_contains(output_of(shell("sed 's/.*\"line\":\\([0-9]*\\).*/\\1/' part1 | sort -n | paste -sd' '")),
                    " 43 46 49 50 55 56 ");
}

TEST(progress_is_redrawn_only_on_a_terminal)
{
    new_plain_job(5);
    struct result piped = shell(BATCH BYTES FILES "-np 2 --ignore-eos");
    assert_says(piped, 0, "/5 lines, prompts ");
    assert_says(piped, 0, " left\n");
    assert_says(piped, 0, "\ntokens: 5 of prompts (0 cached), 15 generated; ");
    assert_null(strpbrk(piped.err, "\r\033"));

    struct terminal terminal = open_terminal();
    output_of(shell(BATCH BYTES "-np 2 -i in.jsonl -o - 2>%s", terminal.path));
    assert_contains(close_terminal(terminal), " left\033[K\r");
}

TEST(the_summary_counts_replies_that_hit_a_limit)
{
    new_job();
    add_line("{'prompt': 'x', 'max_tokens': 2, 'n': 2}");
    add_line("{'prompt': 'x', 'max_tokens': -1}");
    add_line("{'prompt': 'scored', 'max_tokens': 0, 'echo': true, 'logprobs': 0}");
    add_line("{'input': 'x'}");
    assert_says(shell(BATCH BYTES FILES "-c 32 --ignore-eos"), 0,
                "replies that hit a limit of length: 3 written, 0 already in the output\n");
    add_line("{'prompt': 'y'}");
    assert_says(shell(BATCH BYTES FILES "-c 32 --ignore-eos"), 0, "length: 1 written, 3 already");
}

TEST(wrong_usage_is_status_2)
{
    static const char *const cases[][2] = {
        {"-i in", "batch needs -i IN.jsonl and -o OUT.jsonl; either may be - for a stream"},
        {"--shard 0/2", "--shard takes K/N, with K from 1 to N, not '0/2'"},
        {"--shard 3/2", "--shard takes K/N, with K from 1 to N, not '3/2'"},
        {"--shard 1", "--shard takes K/N, with K from 1 to N, not '1'"},
        {"--pooling max", "--pooling takes model|mean|cls|last|rank, not 'max'"},
        {FILES "--prompt-cache c --prefixes 0", "--prompt-cache needs --prefixes to be 1 or more"},
        {FILES "--prompt-cache-ro", "--prompt-cache-ro needs --prompt-cache FILE"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(shell(BATCH "-m absent %s", cases[i][0]), 2, cases[i][1]);
}

TEST(the_alternatives_of_scores_count_towards_a_lines_tokens)
{
    new_job();
    add_line("{'prompt': '%07000d', 'n': 128, 'logprobs': 20, 'echo': true}", 0);
    add_line("{'prompt': '%07000d', 'n': 128, 'logprobs': 20}", 0);
    const json_t *records = run_job(BYTES, 1);
    assert_error(records, 1, "limit_exceeded", "times n and logprobs, pass the limit of 16777216");
    assert_error(records, 2, "context_length_exceeded", "7000 tokens");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_from_any_editor_gives_the_clean_files_results),
        cmocka_unit_test(a_file_of_another_kind_is_refused_by_name),
        cmocka_unit_test(a_bad_line_gets_an_error_and_the_rest_run),
        cmocka_unit_test(a_request_past_a_limit_is_refused),
        cmocka_unit_test(results_are_written_while_the_input_stalls),
        cmocka_unit_test(only_a_window_of_lines_is_read_ahead),
        cmocka_unit_test(shards_share_out_the_whole_jobs_results),
        cmocka_unit_test(progress_is_redrawn_only_on_a_terminal),
        cmocka_unit_test(the_summary_counts_replies_that_hit_a_limit),
        cmocka_unit_test(wrong_usage_is_status_2),
        cmocka_unit_test(the_alternatives_of_scores_count_towards_a_lines_tokens),
    };
    return run_jobs_in_scratch(tests);
}

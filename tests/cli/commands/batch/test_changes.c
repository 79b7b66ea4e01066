/* Resuming a batch job whose input, model or flags have changed. */
#include "tests/cli/jobs.h"

#include <string.h>

#define TEMPLATE " --chat-template-file template "
/* A load would fail, for want of the card. */
#define NO_LOAD " -dev CUDA0 "

static void new_finished_job(void)
{
    write_literal("template", "{{ messages[0].content }}");
    new_job();
    add_line("{'custom_id': 'text', 'prompt': 'x', 'top_k': 5, 'stop': ['\\u00e9', 'b']}");
    add_line("{'prompt': 'first'}");
    add_line("{'prompt': 'second'}");
    add_line("{'custom_id': 'chat', 'messages': [{'role': 'user', 'content': 'x'}], 'max_tokens': 2}");
    add_line("{'custom_id': 'vector', 'input': 'x'}");
    run_job(BYTES TEMPLATE, 0);
}

/* `edit` is a command that prints the input. */
static void assert_untouched(const char *edit, const char *flags, int status, const char *message)
{
    const char *before = read_text("out.jsonl");
    assert_says(shell("{ %s; } <in.jsonl >edited; " BATCH BYTES TEMPLATE NO_LOAD "-i edited -o out.jsonl %s",
                      edit, flags),
                status, message);
    assert_string_equal(read_text("out.jsonl"), before);
}

TEST(another_request_is_refused_before_the_load)
{
    new_finished_job();
    output_of(shell("printf '{\"id\":\"torn' >>out.jsonl"));
    static const char *const cases[][2] = {
        {"sed '1s/\"x\"/\"y\"/'", "line 1 of the input is not the request that line "},
        {"sed '1s/5/6/'", "restore the input, remove that record, or name another output\n"},
        {"sed '4s/user/system/'", "line 4 of the input"},
        {"sed '5s/input/prompt/'", "line 5 of the input"},
        {"echo '{\"prompt\": \"new\"}'; cat", "line 3 of the input"},
        {"sed 2d", "line 2 of the input"},
        {"sed 2G", "with no custom_id, a line is known by its number"},
        {"sed '2s/{/{\"custom_id\": \"named\", /'", "line 2 of the input"},
        {"sed '1i{\"custom_id\": \"text\", \"prompt\": \"takes the id\"}'", "line 1 of the input"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_untouched(cases[i][0], "", 1, cases[i][1]);
    assert_says(shell("sed 's/second/other/' in.jsonl | " BATCH BYTES TEMPLATE NO_LOAD "-i - -o out.jsonl"),
                1, "line 3 of the input is not the request");
}

TEST(what_a_template_may_print_counts_as_it_is_written)
{
    write_literal("template", "{{ chosen | tojson }}");
    new_job();
    add_line("{'messages': [{'role': 'user', 'content': 'x'}], 'max_tokens': 1, "
             "'chat_template_kwargs': {'chosen': {'a': 1, 'b': 1}}}");
    run_job(BYTES TEMPLATE, 0);
    assert_untouched("sed 's/\"a\": 1, \"b\"/\"b\": 1, \"a\"/'", "", 1, "line 1 of the input is not");
    assert_untouched("sed 's/\"a\": 1/&.0/'", "", 1, "line 1 of the input is not");
}

TEST(another_model_or_other_flags_are_refused_before_the_load)
{
    new_finished_job();
    write_literal("other", "{{ messages[0].role }}");
    static const char *const flags[] = {"--temp 0.1",
                                        "--top-k 3",
                                        "--top-p 0.5",
                                        "--min-p 0.2",
                                        "--repeat-penalty 2",
                                        "--repeat-last-n 3",
                                        "--presence-penalty 1",
                                        "--frequency-penalty 1",
                                        "--ignore-eos",
                                        "-n 3",
                                        "-r x",
                                        "-s 1",
                                        "-s -1",
                                        "-ctk q8_0",
                                        "-ctv q8_0",
                                        "--pooling mean",
                                        "--parse-special",
                                        "--no-parse-special",
                                        "--reasoning off",
                                        "--chat-template-kwargs '{\"a\": 1}'",
                                        "--chat-template-file other"};
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        assert_untouched("cat", flags[i], 1, "of out.jsonl was made with other flags");
    output_of(shell("{ head -c -300 qwen2.gguf; printf tuned; tail -c 295 qwen2.gguf; } >tuned.gguf"));
    assert_untouched("cat", "-m tuned.gguf", 1, "line 1 of out.jsonl was made by another model");
}

TEST(what_changes_no_result_still_resumes)
{
    new_finished_job();
    static const char *const edits[] = {
        "printf '\\357\\273\\277'; sed 's/$/\\r/; s/: /:/g; s/,/ ,\\t/g'",
        "sed 's/\\(\"role\": \"user\"\\), \\(\"content\": \"x\"\\)/\\2, \\1/'",
        "sed '1s/\\(\"prompt\": \"x\"\\), \\(\"top_k\": 5\\)/\\2.0, \\1/; s/.u00e9/\xC3\xA9/'",
        "sed 's/}$/, \"model\": \"any\", \"n\": null, \"metadata\": {}}/'",
        "sed '2s|.*|{\"url\": \"/v1/completions\", \"body\": &}|'",
    };
    for (size_t i = 0; i < sizeof edits / sizeof *edits; i++)
        assert_untouched(edits[i], "", 0, "0 written (0 failed), 5 already");
    output_of(shell("cp qwen2.gguf moved.gguf"));
    assert_untouched("cat", "-m moved.gguf -np 3 -c 99 -ub 8 -t 2 --prefixes 1 --temp 0.8", 0, "5 already");
    assert_untouched("head -n 2", "", 0, "out.jsonl keeps 3 records of lines that are not in the input");

    add_line("{'prompt': 'appended'}");
    assert_says(shell(BATCH BYTES TEMPLATE FILES), 0, "1 written (0 failed), 5 already");
}

TEST(a_flag_counts_only_for_the_lines_that_heed_it)
{
    new_job();
    add_line("{'prompt': 'x', 'max_tokens': 1, 'seed': 1, 'repetition_penalty': 1}");
    add_line("{'input': 'x'}");
    run_job(BYTES, 0);
    write_literal("template", "any");
    assert_untouched("cat", "-n 9 -s 9 --repeat-penalty 2 --reasoning on", 0, "2 already");

    add_line("{'prompt': 'x'}");
    run_job(BYTES "-s -1", 0);
    assert_untouched("cat", "-s -1", 0, "3 already");
}

TEST(stored_outputs_resume)
{
    static const char notice[] = "have no digest (4) could not be checked";
    write_literal("template", "{{ messages[0].content }}");
    for (int version = 1; version <= 2; version++) {
        const char *stored = output_of(shell("cat \"$VOLTAIC_FIXTURES/job.jsonl\" >in.jsonl; "
                                             "tee out.jsonl <\"$VOLTAIC_FIXTURES/job.v%d.jsonl\"",
                                             version));
        struct result result = shell(BATCH "-m qwen35.gguf" TEMPLATE FILES NO_LOAD);
        assert_says(result, 1, "0 written (0 failed), 5 already in the output (1 failed)");
        assert_string_equal(read_text("out.jsonl"), stored);
        const char *said = strstr(result.err, notice);
        assert_true(version == 1 ? said && !strstr(said + 1, notice) : !said);

        output_of(shell("sed -i 's/\"n\": 0/\"n\": 1/' in.jsonl"));
        body_of_line(run_job("-m qwen35.gguf" TEMPLATE, 0), 3);
    }
}

TEST(a_mended_line_runs_and_keeps_one_record)
{
    new_plain_job(1);
    add_line("{'custom_id': 'value', 'prompt': 'x', 'n': 0}");
    add_line("{'custom_id': 'syntax', 'prompt': 'x'");
    add_line("{'custom_id': 'r1', 'prompt': 'x'}");
    add_line("{'prompt': 'x', 'n': 0}");
    add_line("{'custom_id': 'worse', 'prompt': 'x', 'top_p': 2}");
    const json_t *first = body_of_line(run_job(BYTES, 1), 1);
    output_of(shell("sed -i 's/: 0/: 1/; 3s/$/}/; 4s/r1/r4/; s/top_p/min_p/' in.jsonl && "
                    "chmod 640 out.jsonl && mv out.jsonl real && ln -s real out.jsonl"));
    const json_t *records = run_job(BYTES, 1);
    assert_int_equal(json_array_size(records), 6);
    assert_true(json_equal(body_of_line(records, 1), first));
    for (int line = 2; line <= 5; line++)
        body_of_line(records, line);
    assert_error(records, 6, "invalid_value", "min_p");
    assert_string_equal(output_of(shell("test -L out.jsonl && stat -c '%%n %%a' real*")), "real 640\n");
}

TEST(a_line_runs_once_it_has_what_it_lacked)
{
    new_plain_job(1);
    add_line("{'prompt': '%040d'}", 0);
    add_line("{'messages': [{'role': 'user', 'content': 'x'}], 'max_tokens': 1}");
    add_line("{'prompt': 'AB', 'save_state': 'folder/state'}");
    run_job(BYTES "-c 32", 1);
    assert_says(shell(BATCH BYTES FILES NO_LOAD "-c 32"), 1, "4 already in the output (3 failed)");
    write_literal("template", "{{ messages[0].content }}");
    assert_says(shell("mkdir folder; cat in.jsonl | " BATCH BYTES TEMPLATE "-c 64 -i - -o out.jsonl"), 0,
                "3 written (0 failed), 1 already");
    for (int line = 1; line <= 4; line++)
        body_of_line(read_records("out.jsonl"), line);
}

TEST(an_error_that_could_not_be_taken_out_goes_with_the_next_run)
{
    new_plain_job(12);
    add_line("{'custom_id': 'bad', 'prompt': 'x', 'n': 0}");
    run_job(BYTES, 1);
    output_of(shell("grep '\"bad\"' out.jsonl >error && sed -i 's/: 0/: 1/' in.jsonl"));
    run_job(BYTES, 0);
    const char *clean = read_text("out.jsonl");
    /* As a job leaves it that is killed before its end, and as joining outputs may. */
    const char *both = output_of(shell("cat error out.jsonl error | tee both; mv both out.jsonl"));
    assert_says(shell("ulimit -f 4; " BATCH BYTES FILES NO_LOAD), 1, "File too large; no record is lost");
    assert_string_equal(output_of(shell("cat out.jsonl*")), both);
    run_job(BYTES NO_LOAD, 0);
    assert_string_equal(read_text("out.jsonl"), clean);
}

TEST(shards_resume_only_as_they_were_dealt)
{
    new_plain_job(6);
    output_of(shell(BATCH BYTES "-i in.jsonl -o second --shard 2/2"));
    run_job(BYTES "--shard 1/2", 0);
    write_literal("template", "any");
    assert_untouched("cat", "--shard 1/2", 0, "3 already");
    assert_untouched("cat", "--shard 1/3", 1, "line 1 of out.jsonl was made with --shard 1/2; keep --shard");
    assert_untouched("cat", "--shard 2/2", 1, "was made with --shard 1/2");
    assert_untouched("sed 2d", "--shard 1/2", 1, "is for a line that shard 1/2 does not run");
    output_of(shell("cat second >>out.jsonl"));
    assert_untouched("cat", "", 0, "6 already");
    output_of(shell(BATCH BYTES "-i in.jsonl -o - --shard 3/3 >>out.jsonl"));
    assert_says(shell(BATCH BYTES FILES), 0, "6 already");
    assert_string_equal(output_of(shell("wc -l <out.jsonl")), "6\n");
    /* Records without digests name no shard either. */
    output_of(shell("sed 's/,\"digest\".*/}/' second >out.jsonl"));
    assert_untouched("cat", "--shard 2/3", 1, "is for a line that shard 2/3 does not run");
}

TEST(a_prompt_that_was_too_long_is_tried_again_once_the_sequences_may_yield)
{
    new_job();
    add_line("{'prompt': '%0100000d'}", 0);
    assert_says(shell(BATCH BYTES FILES "-np 32"), 1, "1 written (1 failed)");
    assert_says(shell(BATCH BYTES FILES "-np 32"), 1, "0 written");
    assert_says(shell(BATCH BYTES FILES), 1, "1 written (1 failed)");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_request_is_refused_before_the_load),
        cmocka_unit_test(what_a_template_may_print_counts_as_it_is_written),
        cmocka_unit_test(another_model_or_other_flags_are_refused_before_the_load),
        cmocka_unit_test(what_changes_no_result_still_resumes),
        cmocka_unit_test(a_flag_counts_only_for_the_lines_that_heed_it),
        cmocka_unit_test(stored_outputs_resume),
        cmocka_unit_test(a_mended_line_runs_and_keeps_one_record),
        cmocka_unit_test(a_line_runs_once_it_has_what_it_lacked),
        cmocka_unit_test(an_error_that_could_not_be_taken_out_goes_with_the_next_run),
        cmocka_unit_test(shards_resume_only_as_they_were_dealt),
        cmocka_unit_test(a_prompt_that_was_too_long_is_tried_again_once_the_sequences_may_yield),
    };
    return run_jobs_in_scratch(tests);
}

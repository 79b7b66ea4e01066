/* A batch job's output: resuming it, and keeping it and the other files safe. */
#include "tests/cli/jobs.h"
#include "tests/cli/terminal.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Ids, lines with none, a repeated id and a malformed line, both early and late. */
static const json_t *new_mixed_job(void)
{
    new_job();
    for (int half = 0; half < 2; half++) {
        add_line("{'custom_id': 'a%d', 'prompt': 'x'}", half);
        add_line("{'custom_id': 'a0', 'prompt': 'y'}");
        add_line("{'prompt': 'z'}");
        add_line("malformed");
        add_line("{'custom_id': '%d', 'prompt': 'an id like a line number'}", 8 - 5 * half);
        add_line("{'custom_id': 'a\\u0000%d', 'prompt': '\\u0000', 'echo': true, 'logprobs': 0}", half);
    }
    const json_t *whole = run_job(BYTES "-n 4", 1);
    output_of(shell("mv out.jsonl whole"));
    return whole;
}

/* The job cannot end, since its input is a pipe that stays open. */
static pid_t start_held_job(int *writer, const char *lines, const char *flags)
{
    unlink("held");
    assert_int_equal(mkfifo("held", 0600), 0);
    write_literal("out.jsonl", "");
    pid_t process = start(BATCH BYTES "-i held -o out.jsonl %s", flags);
    *writer = open("held", O_WRONLY | O_CLOEXEC);
    assert_int_equal(write(*writer, lines, strlen(lines)), strlen(lines));
    return process;
}

TEST(after_kill_9_the_same_job_gives_every_line_once)
{
    const json_t *whole = new_mixed_job();
    int writer;
    pid_t process = start_held_job(&writer, output_of(shell("head -n 9 in.jsonl")), "-n 4 -np 1");
    await_text(process, "out.jsonl", "\"a0\",");
    assert_int_equal(kill(process, SIGKILL), 0);
    assert_int_equal(finish(process).status, -SIGKILL);
    close(writer);
    output_of(shell("truncate -s -40 out.jsonl"));
    assert_same_results(run_job(BYTES "-n 4 -np 1", 1), whole);
}

TEST(a_job_resumes_from_any_cut_of_its_output)
{
    const json_t *whole = new_mixed_job();
    for (int n_lines = 1; n_lines <= 12; n_lines++) {
        /* Whole lines, a lost newline, and a torn line. */
        output_of(
            shell("head -n %d whole | head -c -%d >out.jsonl", n_lines, (int[]){0, 30, 1}[n_lines % 3]));
        const char *kept = output_of(shell("head -n %d whole", n_lines - (n_lines % 3 == 1)));
        assert_same_results(run_job(BYTES "-n 4", 1), whole);
        assert_memory_equal(read_text("out.jsonl"), kept, strlen(kept));
    }
    write_literal("out.jsonl", "{\"i");
    assert_same_results(run_job(BYTES "-n 4", 1), whole);
}

TEST(a_finished_job_loads_nothing_and_keeps_its_status)
{
    new_mixed_job();
    /* A load would fail, for want of the card. */
    assert_says(shell("cp whole out.jsonl; " BATCH BYTES FILES "-n 4 -dev CUDA0"), 1,
                "lines: 0 written (0 failed), 12 already in the output (4 failed)\nvoltaic: 4 lines failed");
    assert_string_equal(read_text("out.jsonl"), read_text("whole"));
    /* Errors of lines that are gone from the input no longer count. */
    assert_says(shell("head -n 1 in.jsonl | " BATCH BYTES "-i - -o out.jsonl -n 4 -dev CUDA0"), 0,
                "1 already");
}

TEST(ids_are_matched_wherever_their_lines_have_moved)
{
    new_plain_job(5);
    output_of(shell(BATCH BYTES "-i in.jsonl -o out.jsonl --shard 1/2"));
    assert_says(shell("tac in.jsonl | " BATCH BYTES "-i - -o out.jsonl"), 0,
                "2 written (0 failed), 3 already");
    assert_string_equal(output_of(shell("cut -d'\"' -f8 out.jsonl | sort | paste -sd' '")),
                        "r1 r2 r3 r4 r5\n");
}

TEST(ctrl_c_leaves_no_trace_of_the_lines_that_it_cancels)
{
    new_plain_job(1);
    for (int i = 0; i < 3; i++)
        add_line("{'prompt': 'x'}");
    write_literal("out.jsonl", "");
    pid_t process = start(BATCH BYTES FILES "-np 2 -c 200000 -n 90000 --ignore-eos");
    await_text(process, "out.jsonl", "\"r1\"");
    assert_says(interrupt(process), 130, "voltaic: interrupted\n");
    assert_int_equal(json_array_size(read_records("out.jsonl")), 1);
    assert_int_equal(json_array_size(run_job(BYTES "--ignore-eos", 0)), 4);
}

TEST(a_second_job_on_one_output_is_refused)
{
    new_plain_job(2);
    int writer;
    pid_t process = start_held_job(&writer, output_of(shell("head -n 1 in.jsonl")), "2>first");
    await_text(process, "out.jsonl", "\"r1\"");
    assert_refused(shell(BATCH BYTES FILES), 1,
                   "another job is writing to out.jsonl; give each job or shard its own output");
    close(writer);
    assert_int_equal(finish(process).status, 0);
    assert_int_equal(json_array_size(read_records("out.jsonl")), 1);
}

TEST(a_file_that_is_not_batch_output_is_left_alone)
{
    new_plain_job(1);
    static const char *const makers[] = {"echo notes", "printf notes", "cat in.jsonl", "head -c -1 in.jsonl",
                                         "printf '{\"id\":\"batch_req_\\n'"};
    for (size_t i = 0; i < sizeof makers / sizeof *makers; i++) {
        const char *before = output_of(shell("%s | tee out.jsonl", makers[i]));
        assert_refused(shell(BATCH BYTES FILES), 1,
                       "line 1 of out.jsonl is not batch output; remove it, or name another file");
        assert_string_equal(read_text("out.jsonl"), before);
    }
}

TEST(the_jobs_own_files_are_never_overwritten)
{
    new_plain_job(1);
    const char *input = read_text("in.jsonl");
    output_of(shell("ln -s in.jsonl soft && ln in.jsonl hard && ln -s qwen2.gguf model"));
    static const char *const cases[][2] = {
        {"-i in.jsonl -o in.jsonl", "the output would overwrite the input in.jsonl"},
        {"-i in.jsonl -o soft", "the output would overwrite the input soft"},
        {"-i - -o hard <in.jsonl", "the output would overwrite the input hard"},
        {"-i in.jsonl -o - >>in.jsonl", "the output would overwrite the input"},
        {"-i in.jsonl -o model", "the output would overwrite the model model"},
        {FILES "--report-json soft", "the report would overwrite the input soft"},
        {"-i in.jsonl -o new --report-json ./new", "the report would overwrite the output ./new"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(shell(BATCH BYTES "%s", cases[i][0]), 1, cases[i][1]);
    assert_string_equal(read_text("in.jsonl"), input);
    output_of(shell("cmp qwen2.gguf \"$VOLTAIC_FIXTURES/qwen2.gguf\""));
}

TEST(an_output_that_cannot_be_written_is_found_before_the_load)
{
    new_plain_job(1);
    assert_refused(shell(BATCH BYTES "-i in.jsonl -o /dev/full"), 1,
                   "cannot write to /dev/full: No space left on device");
    assert_refused(shell(BATCH BYTES "-i in.jsonl -o gone/out"), 1,
                   "cannot write to gone/out: No such file or directory");
    assert_refused(shell(BATCH BYTES "-i in.jsonl -o - >&-"), 1,
                   "cannot write to standard output: Bad file descriptor");
}

TEST(a_disk_that_fills_loses_nothing)
{
    new_plain_job(12);
    const json_t *whole = run_job(BYTES, 0);
    assert_says(shell("rm out.jsonl; ulimit -f 4; " BATCH BYTES FILES), 1,
                "voltaic: cannot write to out.jsonl: File too large\n");
    assert_in_range(json_array_size(read_records("out.jsonl")), 1, 11);
    assert_same_results(run_job(BYTES, 0), whole);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(after_kill_9_the_same_job_gives_every_line_once),
        cmocka_unit_test(a_job_resumes_from_any_cut_of_its_output),
        cmocka_unit_test(a_finished_job_loads_nothing_and_keeps_its_status),
        cmocka_unit_test(ids_are_matched_wherever_their_lines_have_moved),
        cmocka_unit_test(ctrl_c_leaves_no_trace_of_the_lines_that_it_cancels),
        cmocka_unit_test(a_second_job_on_one_output_is_refused),
        cmocka_unit_test(a_file_that_is_not_batch_output_is_left_alone),
        cmocka_unit_test(the_jobs_own_files_are_never_overwritten),
        cmocka_unit_test(an_output_that_cannot_be_written_is_found_before_the_load),
        cmocka_unit_test(a_disk_that_fills_loses_nothing),
    };
    return run_jobs_in_scratch(tests);
}

/* Terminals, output that cannot be written, and Ctrl-C. */
#include "tests/cli/terminal.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#define RUN "voltaic run" BYTES ON_CPU "--ignore-eos -s 1 "
/* So long a context takes far longer to fill than a test waits. */
#define ENDLESS "-c 200000 "

TEST(only_a_terminal_gets_a_final_newline)
{
    const char *piped = output_of(shell(RUN "-p hello -n 8"));
    size_t length = strlen(piped);
    assert_true(length && piped[length - 1] != '\n');

    struct terminal terminal = open_terminal();
    output_of(shell(RUN "-p hello -n 8 >%s", terminal.path));
    const char *shown = close_terminal(terminal);
    assert_memory_equal(shown, piped, length);
    assert_string_equal(shown + length, "\n");
}

TEST(messages_start_a_line_where_both_streams_meet)
{
    assert_contains(output_of(shell(RUN "-p hello -n 8 2>&1")), "\nprompt: 5 tokens");
}

TEST(only_a_terminal_gets_a_progress_bar)
{
    struct result piped = shell(RUN "-p x -n 1");
    assert_says(piped, 0, "route cpu");
    assert_null(strpbrk(piped.err, "\r\033"));

    struct terminal terminal = open_terminal();
    output_of(shell(RUN "-p x -n 1 2>%s", terminal.path));
    assert_contains(close_terminal(terminal), "#] 100% of ");
}

TEST(a_full_or_closed_output_is_a_failure)
{
    static const char *const lines[] = {
        "voltaic --help",
        "voltaic tokenize" BYTES "-p x",
        "voltaic info" BYTES ON_CPU,
        "voltaic score" BYTES ON_CPU "-p xyz",
        "voltaic bench" BYTES ON_CPU "-p 1 -n 0 -r 1 -o json",
        RUN ENDLESS "-p x --report-json report.json",
    };
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++) {
        assert_says(shell("%s >/dev/full", lines[i]), 1,
                    "voltaic: cannot write to standard output: No space left on device\n");
        assert_says(shell("%s >&-", lines[i]), 1,
                    "voltaic: cannot write to standard output: Bad file descriptor\n");
    }
}

TEST(generation_ends_when_the_reader_leaves)
{
    assert_says(shell("{ " RUN ENDLESS "-p x; echo \"status $?\" >&2; } | head -c 1"), 0,
                "voltaic: cannot write to standard output: Broken pipe\nstatus 1\n");
}

TEST(ctrl_c_ends_the_wait_for_a_prompt)
{
    assert_int_equal(mkfifo("prompt.fifo", 0600), 0);
    pid_t process = start(RUN "-f prompt.fifo");
    int writer = open("prompt.fifo", O_WRONLY);
    assert_int_equal(interrupt(process).status, 130);
    close(writer);
}

TEST(ctrl_c_ends_a_load)
{
    /* Opening the report's pipe shows that the load is next, and a stopped terminal holds it at its bar. */
    struct terminal terminal = open_terminal();
    assert_int_equal(tcflow(terminal.line, TCOOFF), 0);
    assert_int_equal(mkfifo("report.fifo", 0600), 0);
    pid_t process = start(RUN "-p x --report-json report.fifo 2>%s", terminal.path);
    int reader = open("report.fifo", O_RDONLY);
    assert_int_equal(kill(process, SIGINT), 0);
    assert_int_equal(tcflow(terminal.line, TCOON), 0);

    assert_int_equal(finish(process).status, 130);
    close(reader);
    const char *shown = close_terminal(terminal);
    assert_contains(shown, "voltaic: interrupted\n");
    assert_null(strstr(shown, "loaded in"));
}

TEST(ctrl_c_ends_a_prefill)
{
    output_of(shell("printf %%0199999d 0 >long"));
    static const char *const lines[] = {
        RUN ENDLESS "-f long",
        "voltaic score" BYTES ON_CPU "-f long",
        "voltaic bench" BYTES ON_CPU "-p 199999 -o json",
    };
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++) {
        pid_t process = start("%s -ub 64", lines[i]);
        await_text(process, "err", "loaded in");
        struct result result = interrupt(process);
        assert_says(result, 130, "voltaic: interrupted\n");
        assert_string_equal(result.out, "");
    }
}

TEST(text_is_streamed_and_ctrl_c_ends_it_with_a_report)
{
    pid_t process = start(RUN ENDLESS "-p x --report-json cut.json");
    await_text(process, "out", "");
    assert_says(interrupt(process), 130, "voltaic: interrupted\n");
    assert_contains(read_text("cut.json"), "\"tokens_computed\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_terminal_gets_a_final_newline),
        cmocka_unit_test(messages_start_a_line_where_both_streams_meet),
        cmocka_unit_test(only_a_terminal_gets_a_progress_bar),
        cmocka_unit_test(a_full_or_closed_output_is_a_failure),
        cmocka_unit_test(generation_ends_when_the_reader_leaves),
        cmocka_unit_test(ctrl_c_ends_the_wait_for_a_prompt),
        cmocka_unit_test(ctrl_c_ends_a_load),
        cmocka_unit_test(ctrl_c_ends_a_prefill),
        cmocka_unit_test(text_is_streamed_and_ctrl_c_ends_it_with_a_report),
    };
    return run_in_scratch(tests);
}

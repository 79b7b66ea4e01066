#include "cli/common/console.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINE_BYTES = 2 * PATH_MAX };

static int output_errno;
static atomic_bool status_is_shown, line_is_open, aside_is_open; /* the server's threads all speak */

void prepare_streams(void)
{
    /* A reader that left, or a file at its size limit, should fail the write and not kill us. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    /* The next file opened would take a closed stream's number, and receive what is meant for the stream.
     * A stand-in that is open the wrong way round holds the number and fails every use. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

static void check_output(void)
{
    if (!output_errno && ferror(stdout))
        output_errno = errno ? errno : EIO;
}

void print(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    check_output();
}

void print_aside(const char *bytes, size_t n_bytes)
{
    aside_is_open = true;
    fwrite(bytes, 1, n_bytes, stderr);
}

static void end_aside(void)
{
    if (aside_is_open)
        fputc('\n', stderr);
    aside_is_open = false;
}

void print_generated(const char *bytes, size_t n_bytes)
{
    end_aside();
    if (n_bytes)
        line_is_open = bytes[n_bytes - 1] != '\n';
    fwrite(bytes, 1, n_bytes, stdout);
    check_output();
}

enum outcome flush_output(void)
{
    fflush(stdout);
    check_output();
    if (!output_errno)
        return SUCCEEDED;
    if (was_interrupted()) {
        clearerr(stdout); /* a conversation goes on */
        output_errno = 0;
        return INTERRUPTED;
    }
    return complain(FAILED, "cannot write to standard output: %s", strerror(output_errno));
}

void make_printable(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xC2 && at[1] >= 0x80 && at[1] < 0xA0) /* U+0080 to U+009F */
            at[0] = at[1] = '?';
        else if (*at < ' ' || *at == 0x7F)
            *at = '?';
    }
}

/* The library's messages name its options, where our users need the flags. */
static void name_flags(char *text, size_t capacity)
{
    static const char *const names[][2] = {{"`devices`", "-dev"},
                                           {"`split`", "-ts"},
                                           {"`mtp_path`", "-md"},
                                           {"`voltaic_model_add_adapter`", "--lora"},
                                           {"`n_context`", "-c"},
                                           {"`chunk_rows`", "-ub"},
                                           {"`n_parallel`", "-np"},
                                           {"`key_type`", "-ctk"},
                                           {"`value_type`", "-ctv"},
                                           {"`n_prefixes`", "--prefixes"},
                                           {"`budget_bytes`", "--mem-budget-mb"},
                                           {"`n_offloaded_layers`", "--n-cpu-moe"},
                                           {"`expert_pool_bytes`", "--moe-cache-mib"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        for (char *at; (at = strstr(text, names[i][0]));) {
            char rest[MAX_LINE_BYTES];
            snprintf(rest, sizeof rest, "%s", at + strlen(names[i][0]));
            snprintf(at, capacity - (size_t)(at - text), "%s%s", names[i][1], rest);
        }
}

void say(const char *format, ...)
{
    end_aside();
    if (status_is_shown)
        fputs("\r\033[K", stderr);
    /* A pipe gets the text alone, but may lead to the same screen as standard error. */
    if (line_is_open)
        fputc('\n', isatty(STDOUT_FILENO) ? stdout : stderr);
    status_is_shown = line_is_open = false;

    char line[MAX_LINE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    name_flags(line, sizeof line);
    make_printable(line);
    fprintf(stderr, "%s\n", line);
}

void say_log_line(void *user, int32_t level, const char *line)
{
    (void)user;
    say("%s%s", level == VOLTAIC_LOG_WARNING ? "warning: " : "", line);
}

void show_bar(const char *activity, uint64_t done_bytes, uint64_t total_bytes)
{
    static const char full_bar[] = "##############################";
    const int width = sizeof full_bar - 1;
    if (isatty(STDERR_FILENO)) {
        double share = done_bytes < total_bytes ? (double)done_bytes / (double)total_bytes : 1;
        fprintf(stderr, "\r%s [%-*.*s] %3d%% of %s\033[K", activity, width, (int)(share * width), full_bar,
                (int)(share * 100), format_size(total_bytes).text);
        status_is_shown = true;
    }
}

int32_t show_progress(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)user;
    show_bar("loading", done_bytes, total_bytes);
    return was_interrupted();
}

void show_status(const char *text)
{
    fprintf(stderr, "\r%s\033[K", text);
    status_is_shown = true;
}

struct size_text format_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    struct size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 2 : 0, amount, units[unit]);
    return size;
}

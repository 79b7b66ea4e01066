#include "tests/cli/harness.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Ends a command that hangs, or that a failed test left behind. */
enum { DEADLINE_SECONDS = 200 };

static char *scratch;
static const char *started_line;
static void *kept[4096];
static size_t n_kept;

static char *keep(char *memory)
{
    if (!memory || n_kept == sizeof kept / sizeof *kept)
        abort();
    kept[n_kept++] = memory;
    return memory;
}

static char *read_bytes(const char *path, size_t *n_bytes)
{
    int fd = open(path, O_RDONLY);
    struct stat file = {0};
    if (fd < 0 || fstat(fd, &file))
        fail_msg("cannot read %s", path);
    char *bytes = calloc((size_t)file.st_size + 1, 1);
    assert_int_equal(read(fd, bytes, (size_t)file.st_size), file.st_size);
    close(fd);
    *n_bytes = (size_t)file.st_size;
    return bytes;
}

/* A NUL becomes \1, so that it does not hide what follows from a comparison. */
static char *read_string(const char *path)
{
    size_t n_bytes;
    char *text = read_bytes(path, &n_bytes);
    for (size_t i = 0; i < n_bytes; i++)
        if (!text[i])
            text[i] = '\1';
    return text;
}

const char *read_text(const char *path)
{
    return keep(read_string(path));
}

void write_bytes(const char *path, const char *bytes, size_t n_bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    assert_int_equal(write(fd, bytes, n_bytes), n_bytes);
    close(fd);
}

void copy_replacing(const char *to, const char *from, const char *old, const char *replacement)
{
    size_t n_bytes, length = strlen(old), n_replaced = 0;
    assert_int_equal(strlen(replacement), length);
    char *bytes = keep(read_bytes(from, &n_bytes));
    for (char *at = bytes; (at = memmem(at, n_bytes - (size_t)(at - bytes), old, length)); n_replaced++)
        at = mempcpy(at, replacement, length);
    assert_true(n_replaced);
    write_bytes(to, bytes, n_bytes);
}

void copy_poking(const char *to, const char *from, const char *name, size_t distance, uint8_t byte)
{
    size_t n_bytes;
    char *bytes = keep(read_bytes(from, &n_bytes));
    char *found = memmem(bytes, n_bytes, name, strlen(name));
    assert_non_null(found);
    size_t at = (size_t)(found - bytes) + strlen(name) + distance;
    assert_true(at < n_bytes);
    bytes[at] = (char)byte;
    write_bytes(to, bytes, n_bytes);
}

static void redirect(int fd, const char *path, int mode)
{
    int opened = open(path, mode | O_CLOEXEC);
    if (opened < 0 || dup2(opened, fd) < 0)
        _exit(127);
}

static pid_t spawn(const char *prefix, const char *format, va_list values)
{
    char *line, *script;
    if (vasprintf(&line, format, values) < 0 || asprintf(&script, "%s%s", prefix, line) < 0)
        abort();
    started_line = keep(line);
    write_literal("out", "");
    write_literal("err", "");

    pid_t process = fork();
    if (!process) {
        redirect(STDIN_FILENO, "/dev/null", O_RDONLY);
        redirect(STDOUT_FILENO, "out", O_WRONLY);
        redirect(STDERR_FILENO, "err", O_WRONLY);
        signal(SIGPIPE, SIG_DFL);
        alarm(DEADLINE_SECONDS);
        execl("/bin/sh", "sh", "-c", script, (char *)NULL);
        _exit(127);
    }
    free(script);
    assert_true(process > 0);
    return process;
}

pid_t start(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    pid_t process = spawn("exec ", format, values);
    va_end(values);
    return process;
}

struct result shell(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    pid_t process = spawn("", format, values);
    va_end(values);
    return finish(process);
}

void await_text(pid_t process, const char *path, const char *text)
{
    for (;; usleep(2000)) {
        char *so_far = read_string(path);
        int is_there = *so_far && strstr(so_far, text);
        free(so_far);
        if (is_there)
            return;
        if (waitpid(process, NULL, WNOHANG))
            fail_msg("%s\nended without printing '%s':\n%s", started_line, text, read_text("err"));
    }
}

struct result finish(pid_t process)
{
    int status = 0;
    assert_int_equal(waitpid(process, &status, 0), process);
    return (struct result){started_line, WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
                           read_text("out"), read_text("err")};
}

void assert_says(struct result result, int status, const char *part)
{
    if (result.status != status || !strstr(result.err, part))
        fail_msg("%s\nshould give status %d and '%s', but gave %d and:\n%s", result.line, status, part,
                 result.status, result.err);
}

const char *output_of(struct result result)
{
    assert_says(result, 0, "");
    return result.out;
}

void assert_refused(struct result result, int status, const char *message)
{
    assert_says(result, status, message);
    char whole[1024];
    snprintf(whole, sizeof whole, "voltaic: %s\n", message);
    assert_string_equal(result.err, whole);
    assert_string_equal(result.out, "");
}

void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("'%s' is not in:\n%s", part, text);
}

void need_outside_data(void)
{
    const char *folder = getenv("VOLTAIC_TEST_DATA");
    if (!folder || !*folder)
        skip();
}

int enter_scratch(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR"), *old_path = getenv("PATH");
    char *path;
    if (asprintf(&scratch, "%s/voltaic-test-XXXXXX", temporary ? temporary : "/tmp") < 0 ||
        !mkdtemp(keep(scratch)) || chdir(scratch) ||
        asprintf(&path, "%s:%s", scratch, old_path ? old_path : "/usr/bin:/bin") < 0)
        return -1;
    setenv("PATH", keep(path), 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    /* Copies, since some tests tempt the command to overwrite a model. */
    return shell("ln -s \"${VOLTAIC_EXECUTABLE:?}\" voltaic && cp \"${VOLTAIC_FIXTURES:?}\"/*.gguf .").status;
}

int leave_scratch(void **state)
{
    (void)state;
    int status = -1;
    waitpid(start("rm -rf '%s'", scratch), &status, 0);
    while (n_kept)
        free(kept[--n_kept]);
    return status;
}

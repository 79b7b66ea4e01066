#include "report.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const section_names[] = {
    [VOLTAIC_REPORT_COUNT] = "counts",
    [VOLTAIC_REPORT_SELECTOR] = "selectors",
    [VOLTAIC_REPORT_KERNEL] = "kernels",
    [VOLTAIC_REPORT_OPERATION] = "operations",
};

static bool is_known(const voltaic_report_line *line)
{
    return (uint64_t)line->section < sizeof section_names / sizeof *section_names;
}

/* ---- As text ---- */

static void say_line(void *user, const voltaic_report_line *line)
{
    int64_t *last_section = user;
    if (!is_known(line))
        return;
    if (line->section != *last_section)
        say("%s:", section_names[line->section]);
    *last_section = line->section;

    if (line->section == VOLTAIC_REPORT_OPERATION)
        say("  %-32s %12.3f ms", line->name, line->seconds * 1e3);
    else
        say("  %-24s %-7s %12" PRIu64, line->name, line->value ? line->value : "", line->count);
}

enum outcome say_report(voltaic_context *context)
{
    int64_t last_section = -1;
    voltaic_error error;
    if (voltaic_context_report(context, say_line, &last_section, &error))
        return library_failure(&error);
    return SUCCEEDED;
}

/* ---- As JSON ---- */

struct json_report {
    json_t *root;
    bool is_incomplete;
};

static json_t *json_of_line(const voltaic_report_line *line)
{
    switch (line->section) {
    case VOLTAIC_REPORT_SELECTOR:
        return json_pack("{s:s?, s:I}", "value", line->value, "count", (json_int_t)line->count);
    case VOLTAIC_REPORT_OPERATION:
        return json_pack("{s:f}", "seconds", line->seconds);
    default:
        return json_integer((json_int_t)line->count);
    }
}

static void add_line(void *user, const voltaic_report_line *line)
{
    struct json_report *report = user;
    if (!is_known(line))
        return;
    json_t *parent = report->root;
    if (line->section != VOLTAIC_REPORT_COUNT) {
        const char *section = section_names[line->section];
        if (!json_object_get(parent, section))
            json_object_set_new(parent, section, json_object());
        parent = json_object_get(parent, section);
    }
    if (json_object_set_new(parent, line->name, json_of_line(line)))
        report->is_incomplete = true;
}

/* ---- The file ---- */

static enum outcome cannot_write(const char *path)
{
    return complain(FAILED, "cannot write the report to %s: %s", path, strerror(errno));
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool is_open_as(const struct stat *file, int fd)
{
    struct stat other;
    return !fstat(fd, &other) && is_same_file(file, &other);
}

static bool holds_prompt(const struct stat *file, const struct settings *settings)
{
    struct stat other;
    if (settings->prompt_path)
        return !stat(settings->prompt_path, &other) && is_same_file(file, &other);
    return is_open_as(file, STDIN_FILENO);
}

/* By its contents, since -m names only one part of a split model. */
static bool holds_model(const char *path)
{
    char magic[4];
    int fd = open(path, O_RDONLY);
    if (fd < 0)
        return false;
    bool matches = read(fd, magic, sizeof magic) == sizeof magic && !memcmp(magic, "GGUF", sizeof magic);
    close(fd);
    return matches;
}

enum outcome report_file_open(struct report_file *file, const struct settings *settings)
{
    const char *path = settings->report_path;
    *file = (struct report_file){.path = path};
    if (!path)
        return SUCCEEDED;

    struct stat existing;
    if (!stat(path, &existing) && S_ISREG(existing.st_mode)) {
        if (holds_model(path))
            return complain(FAILED, "the report would overwrite the model %s", path);
        if (holds_prompt(&existing, settings))
            return complain(FAILED, "the report would overwrite the prompt file %s", path);
    }
    file->stream = fopen(path, "ax");
    file->is_placeholder = file->stream;
    if (!file->stream)
        file->stream = fopen(path, "a");
    return file->stream ? SUCCEEDED : cannot_write(path);
}

static enum outcome replace_contents(struct report_file *file, const json_t *root)
{
    int fd = fileno(file->stream);
    struct stat old;
    if (fstat(fd, &old))
        return cannot_write(file->path);
    /* With /dev/stdout or /dev/stderr, the report follows what we printed there. */
    bool is_stale =
        S_ISREG(old.st_mode) && !is_open_as(&old, STDOUT_FILENO) && !is_open_as(&old, STDERR_FILENO);
    if ((is_stale && ftruncate(fd, 0)) ||
        json_dumpf(root, file->stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) ||
        fputc('\n', file->stream) == EOF || fflush(file->stream))
        return cannot_write(file->path);
    file->is_placeholder = false;
    return SUCCEEDED;
}

enum outcome report_file_write(struct report_file *file, voltaic_context *context)
{
    if (!file->stream)
        return SUCCEEDED;
    struct json_report report = {.root = json_object()};
    voltaic_error error;
    enum outcome outcome;
    if (voltaic_context_report(context, add_line, &report, &error))
        outcome = library_failure(&error);
    else if (report.is_incomplete)
        outcome = out_of_memory();
    else
        outcome = replace_contents(file, report.root);
    json_decref(report.root);
    return outcome;
}

void report_file_close(struct report_file *file)
{
    if (file->stream)
        fclose(file->stream);
    if (file->is_placeholder)
        unlink(file->path);
}

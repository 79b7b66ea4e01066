/* --report and --report-json. */
#include "cli/common/files.h"
#include "cli/common/runner.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>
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

struct text_report {
    int64_t last_section;
    struct rounds rounds;
};

static void say_line(void *user, const voltaic_report_line *line)
{
    struct text_report *report = user;
    if (!is_known(line))
        return;
    if (line->section != report->last_section)
        say("%s:", section_names[line->section]);
    report->last_section = line->section;

    if (line->section == VOLTAIC_REPORT_OPERATION)
        say("  %-32s %12.3f ms", line->name, line->seconds * 1e3);
    else
        say("  %-24s %-7s %12" PRIu64, line->name, line->value ? line->value : "", line->count);
    if (!strcmp(line->name, "draft_rounds"))
        report->rounds.count = (int64_t)line->count;
    if (!strcmp(line->name, "drafts_accepted") && report->rounds.count) {
        report->rounds.n_accepted = (int64_t)line->count;
        say("  %-32s %12.2f", "tokens a round", tokens_per_round(report->rounds));
    }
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

enum outcome report_open(struct report *report, const struct settings *settings)
{
    const char *path = settings->report_path;
    *report = (struct report){.is_said = settings->report, .path = path};
    if (!path)
        return SUCCEEDED;

    /* Made first, so that it shows if another file that is yet to be written has the same name. */
    report->stream = fopen(path, "ax");
    report->is_placeholder = report->stream;
    const char *use = other_use_of(path, FILE_REPORT, settings);
    if (use)
        return complain(FAILED, "the report would overwrite %s %s", use, path);
    if (!report->stream)
        report->stream = fopen(path, "a");
    return report->stream ? SUCCEEDED : cannot_write(path);
}

static enum outcome replace_contents(struct report *report, const json_t *root)
{
    int fd = fileno(report->stream);
    struct stat old;
    if (fstat(fd, &old))
        return cannot_write(report->path);
    /* With /dev/stdout or /dev/stderr, the report follows what we printed there. */
    bool is_stale =
        S_ISREG(old.st_mode) && !is_open_as(&old, STDOUT_FILENO) && !is_open_as(&old, STDERR_FILENO);
    if ((is_stale && ftruncate(fd, 0)) ||
        json_dumpf(root, report->stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) ||
        fputc('\n', report->stream) == EOF || fflush(report->stream))
        return cannot_write(report->path);
    report->is_placeholder = false;
    return SUCCEEDED;
}

static enum outcome write_json(struct report *report, voltaic_context *context)
{
    struct json_report json = {.root = json_object()};
    voltaic_error error;
    enum outcome outcome;
    if (voltaic_context_report(context, add_line, &json, &error))
        outcome = library_failure(&error);
    else
        outcome = json.is_incomplete ? out_of_memory() : replace_contents(report, json.root);
    json_decref(json.root);
    return outcome;
}

enum outcome report_close(struct report *report, voltaic_context *context)
{
    struct text_report text = {.last_section = -1};
    voltaic_error error;
    enum outcome outcome = SUCCEEDED;
    if (context && report->is_said && voltaic_context_report(context, say_line, &text, &error))
        outcome = library_failure(&error);
    else if (context && report->stream)
        outcome = write_json(report, context);
    if (report->stream)
        fclose(report->stream);
    if (report->is_placeholder)
        unlink(report->path);
    return outcome;
}

/* --report and --report-json. */
#pragma once

#include "cli/common/settings.h"

#include <stdio.h>

enum outcome say_report(voltaic_context *context);

/* Without --report-json it stays zeroed, and the calls do nothing. */
struct report_file {
    const char *path;
    FILE *stream;
    bool is_placeholder; /* we made it, and it holds no report yet */
};

/* Makes sure, before a long load, that the file can be written and is no input. What it holds stays
 * until there is a report to replace it. */
enum outcome report_file_open(struct report_file *file, const struct settings *settings);
enum outcome report_file_write(struct report_file *file, voltaic_context *context);
void report_file_close(struct report_file *file);

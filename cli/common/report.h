/* --report and --report-json. */
#pragma once

#include "cli/common/settings.h"

#include <stdio.h>

struct report {
    bool is_said;     /* on standard error */
    const char *path; /* of the JSON, or NULL */
    FILE *stream;
    bool is_placeholder; /* we made the file, and it holds no report yet */
};

/* Makes sure, before a long load, that the file can be written and is no input. What it holds stays
 * until there is a report to replace it. */
enum outcome report_open(struct report *report, const struct settings *settings);

/* First makes the reports, unless `context` is NULL. A run that was cut short is still worth them. */
enum outcome report_close(struct report *report, voltaic_context *context);

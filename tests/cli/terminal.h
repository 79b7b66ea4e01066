/* A terminal for a command to write to, and Ctrl-C. */
#pragma once

#include "tests/cli/harness.h"

struct terminal {
    int screen, line; /* what is written to `line` can be read from `screen` */
    const char *path; /* of `line` */
};

struct terminal open_terminal(void);

/* Returns all that it showed. */
const char *close_terminal(struct terminal terminal);

struct result interrupt(pid_t process);

/* Expects an edited model to open, and then to be refused before any upload. */
#pragma once

#include "tests/support/edit.h"

/* By the plan and the load alike. The message stays in `error`. */
void expect_refusal_on(const char *device, struct edit *edit, voltaic_status status, const char *phrase);
void expect_refusal(struct edit *edit, voltaic_status status, const char *phrase); /* on the CPU */

/* Judges what is applied beside a model's weights by a copy that has it within them. */
#pragma once

#include "tests/support/edit.h"
#include "tests/support/session.h"

/* The model must score as `whole` does on the CPU, in a chunk and token by token. Closes both. */
void expect_as_merged(const struct fixture *fixture, voltaic_model *model, struct edit *whole,
                      const char *device, struct setup setup);

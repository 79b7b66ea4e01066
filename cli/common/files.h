/* Keeps one file of a command from being written over another. */
#pragma once

#include "cli/common/settings.h"

#include <sys/stat.h>

enum file_role { FILE_NONE, FILE_OUTPUT, FILE_PROMPT_CACHE, FILE_REPORT };

/* What else than `role` the regular file at `path` is to the command, by any name: "the model", or NULL. */
const char *other_use_of(const char *path, enum file_role role, const struct settings *settings);

bool is_open_as(const struct stat *file, int fd);

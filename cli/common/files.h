/* Where a command may write: never over another of its files, and a body's state only in its folder. */
#pragma once

#include "cli/api/job.h"
#include "cli/common/settings.h"

#include <sys/stat.h>

enum file_role { FILE_NONE, FILE_OUTPUT, FILE_PROMPT_CACHE, FILE_REPORT };

/* What else than `role` the regular file at `path` is to the command, by any name: "the model", or NULL. */
const char *other_use_of(const char *path, enum file_role role, const struct settings *settings);

bool is_open_as(const struct stat *file, int fd);

enum outcome check_state_folder(const struct settings *settings);

/* Allows a path below --state-dir, or else below the working folder. Its `user` is the settings. */
place_state_fn place_state;

/* Where a line's save_state may write: below --state-dir, or else below the working folder. */
#pragma once

#include "cli/common/service.h"

enum outcome check_state_folder(const struct settings *settings);

/* Its `user` is the settings. */
place_state_fn place_state;

/* Turns on a terminal, until Ctrl-D. */
#pragma once

#include "cli/commands/chat/messages.h"

/* Loads the model. The chat has a system message at most. */
enum outcome converse(struct chat *chat, const voltaic_model_info *facts);

/* Drafters get only the memory that a plan without them can spare. Its cards and its chunk, on which a
 * reply's bits depend, are the same either way, and so are its sequences and its cached experts. */
#pragma once

#include "engine/plan/plan.h"

struct context_settings without_drafters(const struct context_settings *settings);

enum layer_freedom { LAYERS_MAY_MOVE, LAYERS_ARE_SPLIT, LAYERS_ARE_LOADED };

/* Takes a plan without drafters, and adds those wanted ones that fit. The MTP block yields first. */
void add_drafters(struct plan *plan, const struct blueprint *model, const struct context_settings *wanted,
                  enum layer_freedom freedom);

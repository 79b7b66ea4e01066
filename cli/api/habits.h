/* Some templates want a conversation in a form of their own, and would otherwise fail or lose a part of it.
 */
#pragma once

#include "cli/api/text.h"

/* Replaces members of `variables`, and changes nothing that those refer to. False without memory. */
bool suit_template(json_t *variables, struct slice source);

/* --messages: a JSON array of OpenAI messages. */
#pragma once

#include "cli/common/console.h"

#include <jansson.h>

/* Appends them in the form that templates expect. `messages` holds a system message at most. */
enum outcome read_message_file(json_t *messages, const char *path);

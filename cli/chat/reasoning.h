/* Templates want a reply's reasoning apart from its content, to drop it or to put their own tags around it.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Whether the template has already written the reply's <think>. */
bool opens_reasoning(const char *prompt, size_t length);

/* The text is followed by a NUL. `is_reasoning` says that its prompt opened the reasoning. NULL without
 * memory. */
json_t *message_of_reply(const char *text, size_t length, bool is_reasoning);

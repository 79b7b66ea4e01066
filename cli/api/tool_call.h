/* What Qwen writes between <tool_call> and </tool_call>: JSON, or from Qwen3.5 on, nested tags. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#define PARAMETER_START "<parameter="
#define PARAMETER_END "</parameter>"

/* Makes OpenAI's {"name", "arguments"}, or NULL if the text is no well-formed call to one of `tools`, or
 * breaks a strict one's schema. Returns false without memory. */
bool read_tool_call(json_t **function, const char *bytes, size_t n_bytes, const json_t *tools);

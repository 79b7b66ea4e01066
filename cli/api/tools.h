/* Calls to tools, and the schemas of their parameters. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* ---- tool_call.c: what Qwen writes within <tool_call>: JSON, or from Qwen3.5 on, nested tags ---- */

#define PARAMETER_START "<parameter="
#define PARAMETER_END "</parameter>"

/* Makes OpenAI's {"name", "arguments"}, or NULL if the text is no well-formed call to one of `tools`, or
 * breaks a strict one's schema. Returns false without memory. */
bool read_tool_call(json_t **function, const char *bytes, size_t n_bytes, const json_t *tools);

/* ---- schema.c: the part of JSON Schema that tools use. `root` is what a $ref refers into ---- */

/* Looks at the value's own type alone. A schema that names none allows all. */
bool schema_allows_type(const json_t *root, const json_t *schema, const json_t *value);

/* The first keyword that schema_is_met could not check, or NULL. */
const char *schema_unchecked_keyword(const json_t *root);

bool schema_is_met(const json_t *root, const json_t *value);

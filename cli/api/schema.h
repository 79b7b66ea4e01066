/* The part of JSON Schema that tools' parameters use. `root` is what a $ref refers into. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Looks at the value's own type alone. A schema that names none allows all. */
bool schema_allows_type(const json_t *root, const json_t *schema, const json_t *value);

/* The first keyword that schema_is_met could not check, or NULL. */
const char *schema_unchecked_keyword(const json_t *root);

bool schema_is_met(const json_t *root, const json_t *value);

#include "cli/api/fields.h"
#include "cli/api/tools.h"

#include <string.h>

/* References can go round in circles, and branch as they do. Past these, a value does not match. */
enum { MAX_STEPS = 1 << 20, MAX_DEPTH = 256 };

/* NULL unless it names the root or one of its definitions. */
static const json_t *follow(const json_t *root, const json_t *reference)
{
    static const char *const places[][2] = {{"#/$defs/", "$defs"}, {"#/definitions/", "definitions"}};
    const char *path = c_string_of(reference);
    for (int i = 0; path && i < 2; i++)
        if (!strncmp(path, places[i][0], strlen(places[i][0])))
            return json_object_get(json_object_get(root, places[i][1]), path + strlen(places[i][0]));
    return is_word(reference, "#") ? root : NULL;
}

/* ---- Matching ---- */

struct match {
    const json_t *root;
    bool is_shallow; /* only the type matters */
    int n_steps, depth;
};

static bool matches(struct match *match, const json_t *schema, const json_t *value);

static bool step(struct match *match)
{
    match->n_steps += match->n_steps < MAX_STEPS;
    return match->n_steps < MAX_STEPS;
}

static bool has_type(struct match *match, const json_t *type, const json_t *value)
{
    (void)match;
    static const char *const names[] = {
        [JSON_OBJECT] = "object",   [JSON_ARRAY] = "array", [JSON_STRING] = "string",
        [JSON_INTEGER] = "integer", [JSON_REAL] = "number", [JSON_TRUE] = "boolean",
        [JSON_FALSE] = "boolean",   [JSON_NULL] = "null"};
    int64_t whole;
    return is_word(type, names[json_typeof(value)]) || (is_word(type, "number") && json_is_number(value)) ||
           (is_word(type, "integer") && is_whole_number(value, &whole));
}

static bool equals(struct match *match, const json_t *member, const json_t *value)
{
    (void)match;
    return json_equal(member, value);
}

typedef bool test_fn(struct match *match, const json_t *option, const json_t *value);

/* `options` is an array, or else a single one. Their absence rules nothing out. */
static bool passes_any(struct match *match, test_fn *passes, const json_t *options, const json_t *value)
{
    if (!json_is_array(options))
        return !options || passes(match, options, value);
    for (size_t i = 0; i < json_array_size(options) && step(match); i++)
        if (passes(match, json_array_get(options, i), value))
            return true;
    return false;
}

static bool is_within(const json_t *schema, const char *low, const char *high, double number, bool is_open)
{
    const json_t *min = field_of(schema, low), *max = field_of(schema, high);
    double from = json_number_value(min), to = json_number_value(max);
    return (!min || (is_open ? number > from : number >= from)) &&
           (!max || (is_open ? number < to : number <= to));
}

static bool has_fields(struct match *match, const json_t *schema, const json_t *object)
{
    const json_t *required = field_of(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (!step(match) || !json_object_get(object, c_string_of(json_array_get(required, i))))
            return false;
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)object, name, value)
    {
        const json_t *own = field_of(field_of(schema, "properties"), name);
        if (!matches(match, own ? own : field_of(schema, "additionalProperties"), value))
            return false;
    }
    return true;
}

static bool has_contents(struct match *match, const json_t *schema, const json_t *value)
{
    if (json_is_object(value))
        return has_fields(match, schema, value);
    if (json_is_number(value))
        return is_within(schema, "minimum", "maximum", json_number_value(value), false) &&
               is_within(schema, "exclusiveMinimum", "exclusiveMaximum", json_number_value(value), true);
    if (json_is_string(value))
        return is_within(schema, "minLength", "maxLength",
                         (double)count_characters(json_string_value(value), json_string_length(value)),
                         false);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!matches(match, field_of(schema, "items"), json_array_get(value, i)))
            return false;
    return !json_is_array(value) ||
           is_within(schema, "minItems", "maxItems", (double)json_array_size(value), false);
}

static bool matches(struct match *match, const json_t *schema, const json_t *value)
{
    if (!json_is_object(schema))
        return !json_is_false(schema);
    if (!step(match) || match->depth == MAX_DEPTH)
        return false;
    const json_t *constant = json_object_get(schema, "const");
    match->depth++;
    bool is_match = passes_any(match, has_type, field_of(schema, "type"), value) &&
                    passes_any(match, equals, field_of(schema, "enum"), value) &&
                    (!constant || json_equal(constant, value)) &&
                    passes_any(match, matches, field_of(schema, "anyOf"), value) &&
                    passes_any(match, matches, field_of(schema, "oneOf"), value) &&
                    matches(match, follow(match->root, field_of(schema, "$ref")), value) &&
                    (match->is_shallow || has_contents(match, schema, value));
    match->depth--;
    return is_match;
}

bool schema_allows_type(const json_t *root, const json_t *schema, const json_t *value)
{
    return matches(&(struct match){.root = root, .is_shallow = true}, schema, value);
}

bool schema_is_met(const json_t *root, const json_t *value)
{
    return matches(&(struct match){.root = root}, root, value);
}

/* ---- What matching would overlook ---- */

static const char *unchecked_in(const json_t *root, const json_t *schema, const char *keyword);

static const char *unchecked_under(const json_t *root, const char *keyword, json_t *value)
{
    const char *found = NULL;
    if (is_among(keyword, "items|additionalProperties"))
        return unchecked_in(root, value, keyword);
    if (is_among(keyword, "properties|$defs|definitions") && json_is_object(value)) {
        for (void *at = json_object_iter(value); at && !found; at = json_object_iter_next(value, at))
            found = unchecked_in(root, json_object_iter_value(at), keyword);
        return found;
    }
    if (!strcmp(keyword, "anyOf") && json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value) && !found; i++)
            found = unchecked_in(root, json_array_get(value, i), keyword);
        return found;
    }
    bool is_checked =
        is_among(keyword, "type|const|title|description|default|examples|deprecated|$comment|$schema") ||
        (is_among(keyword, "enum|required") && json_is_array(value)) ||
        (is_among(keyword, "minimum|maximum|exclusiveMinimum|exclusiveMaximum|"
                           "minLength|maxLength|minItems|maxItems") &&
         json_is_number(value)) ||
        (!strcmp(keyword, "$ref") && follow(root, value));
    return is_checked ? NULL : keyword;
}

/* `keyword` is the one that the schema stands under. */
static const char *unchecked_in(const json_t *root, const json_t *schema, const char *keyword)
{
    const char *found = json_is_object(schema) || json_is_boolean(schema) ? NULL : keyword;
    json_t *object = (json_t *)schema;
    for (void *at = json_object_iter(object); at && !found; at = json_object_iter_next(object, at))
        found = unchecked_under(root, json_object_iter_key(at), json_object_iter_value(at));
    return found;
}

const char *schema_unchecked_keyword(const json_t *root)
{
    return root ? unchecked_in(root, root, "parameters") : NULL;
}

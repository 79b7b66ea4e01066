#include "cli/api/fields.h"
#include "cli/api/tools.h"

#include <stdlib.h>
#include <string.h>

struct slice {
    const char *start, *end;
};

struct reader {
    struct slice rest;
    const json_t *tools;
    bool lacks_memory;
};

static size_t length_of(struct slice slice)
{
    return (size_t)(slice.end - slice.start);
}

/* Passes on what an allocation gave. */
static json_t *made(struct reader *reader, json_t *value)
{
    reader->lacks_memory |= !value;
    return value;
}

/* NULL if it is not JSON. */
static json_t *parse_json(struct reader *reader, struct slice text)
{
    json_error_t error = {0};
    json_t *value = json_loadb(text.start, length_of(text),
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    reader->lacks_memory |= !value && (!*error.text || json_error_code(&error) == json_error_out_of_memory);
    return value;
}

static const json_t *find_function(const json_t *tools, const json_t *name)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (json_equal(json_object_get(function, "name"), name))
            return function;
    }
    return NULL;
}

/* ---- JSON ---- */

static json_t *read_json_call(struct reader *reader)
{
    json_t *call = parse_json(reader, reader->rest);
    const json_t *given = json_object_get(call, "arguments");
    if (json_is_string(given)) { /* as in OpenAI's own shape */
        const char *text = json_string_value(given);
        return with_field(call, "arguments",
                          parse_json(reader, (struct slice){text, text + json_string_length(given)}));
    }
    return given || !json_is_object(call) ? call : made(reader, with_field(call, "arguments", json_object()));
}

/* ---- Tags, whose values are bare text until the tool's schema gives them a type ---- */

static bool skip_past(struct slice *text, const char *tag)
{
    while (text->start < text->end && is_blank(*text->start))
        text->start++;
    bool is_next = begins_with(text->start, length_of(*text), tag);
    text->start += is_next ? strlen(tag) : 0;
    return is_next;
}

static bool is_only(struct slice text, const char *word)
{
    return skip_past(&text, word) && skip_past(&text, "") && !length_of(text);
}

static bool take_until(struct slice *text, const char *tag, struct slice *taken)
{
    *taken = (struct slice){text->start, memmem(text->start, length_of(*text), tag, strlen(tag))};
    if (taken->end)
        text->start = taken->end + strlen(tag);
    return taken->end;
}

/* Templates print earlier calls' constants as Python does, and so the model may. */
static json_t *parse_literal(struct reader *reader, struct slice text)
{
    if (is_only(text, "True") || is_only(text, "False"))
        return json_boolean(is_only(text, "True"));
    return is_only(text, "None") ? json_null() : parse_json(reader, text);
}

static json_t *typed_value(struct reader *reader, struct slice text, const json_t *root, const json_t *schema)
{
    /* The format puts a value on lines of its own. All other white space belongs to it. */
    text.start += length_of(text) && text.start[0] == '\n';
    text.end -= length_of(text) && text.end[-1] == '\n';
    json_t *value = parse_literal(reader, text);
    if (value && !json_is_string(value) && schema_allows_type(root, schema, value))
        return value;
    json_decref(value);
    return made(reader, repaired_string(text.start, length_of(text)));
}

static bool read_parameter(struct reader *reader, json_t *arguments, const json_t *root)
{
    static const char next_parameter[] = "\n" PARAMETER_START; /* within a value, it shows a missing end */
    struct slice key, text;
    if (!take_until(&reader->rest, ">", &key) || !take_until(&reader->rest, PARAMETER_END, &text) ||
        memchr(key.start, '\n', length_of(key)) || json_object_getn(arguments, key.start, length_of(key)) ||
        memmem(text.start, length_of(text), next_parameter, strlen(next_parameter)))
        return false;
    const json_t *schema = json_object_getn(field_of(root, "properties"), key.start, length_of(key));
    json_t *value = typed_value(reader, text, root, schema);
    reader->lacks_memory |= json_object_setn_new(arguments, key.start, length_of(key), value) != 0;
    return true;
}

static json_t *read_tagged_call(struct reader *reader)
{
    struct slice spelling;
    if (!take_until(&reader->rest, ">", &spelling))
        return NULL;
    json_t *name = made(reader, repaired_string(spelling.start, length_of(spelling)));
    const json_t *schema = field_of(find_function(reader->tools, name), "parameters");
    json_t *arguments = made(reader, json_object());
    bool is_well_formed = true;
    while (is_well_formed && skip_past(&reader->rest, PARAMETER_START))
        is_well_formed = read_parameter(reader, arguments, schema);
    json_t *call = made(reader, json_pack("{s:o, s:o}", "name", name, "arguments", arguments));
    if (is_well_formed && is_only(reader->rest, "</function>"))
        return call;
    json_decref(call);
    return NULL;
}

/* ---- Either ---- */

/* Seventeen digits give back every number, but would spell 0.1 as 0.10000000000000001. */
static json_t *arguments_string(const json_t *arguments)
{
    char *text = json_dumps(arguments, JSON_REAL_PRECISION(15));
    json_t *read_back = json_loads(text, JSON_ALLOW_NUL, NULL);
    if (!json_equal(read_back, arguments)) {
        free(text);
        text = json_dumps(arguments, JSON_REAL_PRECISION(17));
    }
    json_t *string = json_string(text);
    json_decref(read_back);
    free(text);
    return string;
}

static bool accepts(const json_t *function, const json_t *arguments)
{
    return function && json_is_object(arguments) &&
           (!json_is_true(field_of(function, "strict")) ||
            schema_is_met(field_of(function, "parameters"), arguments));
}

bool read_tool_call(json_t **function, const char *bytes, size_t n_bytes, const json_t *tools)
{
    struct reader reader = {.rest = {bytes, bytes + n_bytes}, .tools = tools};
    json_t *call =
        skip_past(&reader.rest, "<function=") ? read_tagged_call(&reader) : read_json_call(&reader);
    json_t *name = json_object_get(call, "name"), *arguments = json_object_get(call, "arguments");
    *function = NULL;
    /* Any third field would be lost. */
    if (json_object_size(call) == 2 && accepts(find_function(tools, name), arguments))
        *function =
            made(&reader, json_pack("{s:O, s:o}", "name", name, "arguments", arguments_string(arguments)));
    json_decref(call);
    return !reader.lacks_memory;
}

/* Turns the caller's JSON into a template's variables, and marks its text as data. */
#include "engine/text/template/internal.h"

#include <errno.h>
#include <jansson.h>

/* Jansson's stack and memory are outside our accounts, so they are bounded before it starts. */
static void check_size(struct render *r, struct gguf_string json)
{
    if (json.length > MAX_VARIABLES_BYTES)
        render_fail(r, ERR_LIMIT, "the chat's variables have %zu bytes, over the limit of %d", json.length,
                    MAX_VARIABLES_BYTES);
    int depth = 0, n_values = 0;
    bool is_quoted = false;
    for (size_t at = 0; at < json.length; at++) {
        char c = json.bytes[at];
        is_quoted ^= c == '"';
        if (is_quoted) {
            at += c == '\\';
            continue;
        }
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        n_values += c == '[' || c == '{' || c == ',';
        if (depth > MAX_JSON_DEPTH)
            render_fail(r, ERR_LIMIT, "the chat's variables nest deeper than the limit of %d",
                        MAX_JSON_DEPTH);
        if (n_values > MAX_JSON_VALUES)
            render_fail(r, ERR_LIMIT, "the chat's variables have more values than the limit of %d",
                        MAX_JSON_VALUES);
    }
}

static struct value convert(struct render *r, json_t *json)
{
    struct value v = NONE;
    if (json_is_object(json)) {
        v = (struct value){.kind = KIND_DICT, .dict = render_allocate(r, sizeof *v.dict)};
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *key = json_object_iter_key(at);
            dict_set(r, v.dict, STRING(string_from(r, key, strlen(key), true)),
                     convert(r, json_object_iter_value(at)));
        }
    } else if (json_is_array(json)) {
        v = (struct value){.kind = KIND_LIST};
        for (size_t i = 0; i < json_array_size(json); i++)
            list_push(r, &v.list, convert(r, json_array_get(json, i)));
    } else if (json_is_string(json)) {
        v = STRING(string_from(r, json_string_value(json), json_string_length(json), true));
    } else if (json_is_number(json)) {
        v = json_is_real(json) ? FLOAT(json_real_value(json)) : INTEGER(json_integer_value(json));
    } else if (json_is_boolean(json)) {
        v = BOOLEAN(json_is_true(json));
    }
    return v;
}

/* Some templates spell a turn's control token as '<|' + role + '|>'. A standard role only chooses among
 * turns that the template offers anyway, so it counts as the template's own word. */
static void adopt_roles(struct render *r, struct list messages)
{
    struct value key = STRING(string_own(r, "role"));
    for (size_t i = 0; i < messages.length; i++) {
        struct value message = list_at(messages, i);
        if (message.kind != KIND_DICT)
            render_fail(r, ERR_ARGUMENT, "messages[%zu] is not an object", i);
        struct value *role = dict_find(r, message.dict, key);
        if (role && role->kind == KIND_STRING &&
            string_is_among(role->string, "system developer user assistant tool"))
            role->string = string_from(r, string_bytes(role->string), role->string.length, false);
    }
}

static void set_default(struct render *r, struct dict *variables, const char *name, struct value v)
{
    struct value key = STRING(string_own(r, name));
    if (!dict_find(r, variables, key))
        dict_set(r, variables, key, v);
}

static void set_token(struct render *r, struct dict *variables, const char *name, struct gguf_string spelling)
{
    if (spelling.bytes)
        dict_set(r, variables, STRING(string_own(r, name)),
                 STRING(string_from(r, spelling.bytes, spelling.length, false)));
}

void variables_read(struct render *r, struct dict *variables, const struct template_input *input)
{
    check_size(r, input->variables);
    json_error_t error;
    errno = 0;
    r->json = json_loadb(input->variables.bytes, input->variables.length, JSON_ALLOW_NUL, &error);
    if (!r->json && errno == ENOMEM) /* Jansson reports that as a syntax error, or not at all */
        render_fail(r, ERR_MEMORY, "out of memory for the chat's variables");
    if (!r->json)
        render_fail(r, ERR_ARGUMENT, "the chat's variables are not JSON, at byte %d: %s", error.position,
                    error.text);
    struct value object = convert(r, r->json);
    const struct value *messages =
        object.kind == KIND_DICT ? dict_find(r, object.dict, STRING(string_own(r, "messages"))) : NULL;
    if (!messages || messages->kind != KIND_LIST)
        render_fail(r, ERR_ARGUMENT, "the chat's variables must be an object with an array of \"messages\"");
    adopt_roles(r, messages->list);

    *variables = *object.dict;
    set_default(r, variables, "add_generation_prompt", BOOLEAN(true));
    set_default(r, variables, "tools", NONE);
    set_default(r, variables, "documents", NONE);
    set_token(r, variables, "bos_token", input->bos_token);
    set_token(r, variables, "eos_token", input->eos_token);
}

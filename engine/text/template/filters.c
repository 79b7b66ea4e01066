/* Jinja's filters, and Hugging Face's tojson. */
#include "engine/text/template/internal.h"

#include <math.h>
#include <stdlib.h>

static bool flag(struct render *r, struct call *call, size_t index, const char *name)
{
    return value_is_true(call_argument(r, call, index, name, NONE));
}

/* A number of spaces, or the string itself. */
static struct string indentation(struct render *r, struct value width)
{
    if (width.kind == KIND_STRING)
        return width.string;
    return value_operate(r, OP_MULTIPLY, STRING(string_own(r, " ")), width).string;
}

/* Follows a path such as "function.name". None leads to the item itself. */
static struct value follow(struct render *r, struct value item, struct value path)
{
    if (path.kind != KIND_STRING)
        return path.kind == KIND_NONE ? item : value_item(r, item, path);
    struct string dot = string_own(r, ".");
    struct list keys = string_split(r, path.string, &dot, -1);
    for (size_t i = 0; i < keys.length; i++) {
        struct value key = list_at(keys, i);
        const char *digit = string_bytes(key.string);
        item = value_item(
            r, item, key.string.length == 1 && *digit >= '0' && *digit <= '9' ? INTEGER(*digit - '0') : key);
    }
    return item;
}

/* The call of the filter or test that is named by argument `index`. It gets the arguments after that. */
static struct call inner_call(struct render *r, struct call *call, size_t index)
{
    struct call inner = {.name = value_string(r, list_at(call->positional, index)), .named = call->named};
    for (size_t i = index + 1; i < call->positional.length; i++)
        list_push(r, &inner.positional, list_at(call->positional, i));
    call->n_taken = call->positional.length + call->named.count;
    return inner;
}

static struct value filter_string(struct render *r, struct call *call)
{
    struct value text = STRING(print_text(r, call->subject));
    text.is_markup = call->subject.is_markup || string_is(call->name, "safe");
    return text;
}

static struct value filter_by_method(struct render *r, struct call *call)
{
    call->subject = filter_string(r, call);
    if (string_is(call->name, "trim"))
        call->name = string_own(r, "strip");
    return call_method(r, call);
}

static struct value filter_length(struct render *r, struct call *call)
{
    return INTEGER((int64_t)value_length(r, call->subject));
}

static struct value filter_default(struct render *r, struct call *call)
{
    struct value fallback = call_argument(r, call, 0, "default_value", (struct value){.kind = KIND_STRING});
    bool is_missing =
        flag(r, call, 1, "boolean") ? !value_is_true(call->subject) : call->subject.kind == KIND_UNDEFINED;
    return is_missing ? fallback : call->subject;
}

static struct value filter_tojson(struct render *r, struct call *call)
{
    struct value indent = call_argument(r, call, 1, "indent", NONE);
    struct value separators = call_argument(r, call, 2, "separators", NONE);
    struct json_style style = {.is_ascii = flag(r, call, 0, "ensure_ascii"),
                               .has_lines = indent.kind != KIND_NONE,
                               .sorts_keys = flag(r, call, 3, "sort_keys")};
    if (style.has_lines)
        style.indent = indentation(r, indent);
    if (separators.kind == KIND_NONE) {
        style.comma = string_from(r, ", ", style.has_lines ? 1 : 2, true);
        style.colon = string_from(r, ": ", 2, true);
    } else {
        style.comma = value_string(r, value_item(r, separators, INTEGER(0)));
        style.colon = value_string(r, value_item(r, separators, INTEGER(1)));
    }
    return STRING(print_json(r, call->subject, &style));
}

static struct value filter_indent(struct render *r, struct call *call)
{
    struct string indent = indentation(r, call_argument(r, call, 0, "width", INTEGER(4)));
    bool indents_first = flag(r, call, 1, "first"), indents_blank = flag(r, call, 2, "blank");
    struct string whole = value_string(r, call->subject), text = {0};
    string_put(r, &whole, "\n", 1, true);
    struct list lines = string_lines(r, whole);
    for (size_t i = 0; i < lines.length; i++) {
        struct string line = list_at(lines, i).string;
        if (i)
            string_put(r, &text, "\n", 1, true);
        if (i ? line.length || indents_blank : indents_first)
            string_append(r, &text, indent);
        string_append(r, &text, line);
    }
    return STRING(text);
}

static struct value filter_int(struct render *r, struct call *call)
{
    struct value v = call->subject, fallback = call_argument(r, call, 0, "default", INTEGER(0));
    if (v.kind == KIND_UNDEFINED)
        value_refuse(r, v, "a number");
    if (v.kind == KIND_FLOAT && !(fabs(v.real) < 0x1p63))
        render_fail(r, ERR_LIMIT, "an integer is past the limit of 64 bits");
    if (v.kind != KIND_STRING)
        return !value_is_number(v) ? fallback : INTEGER(v.kind == KIND_FLOAT ? (int64_t)v.real : v.integer);

    struct string text = string_strip(r, v.string, NULL, SIDE_BOTH), digits = string_own(r, "0123456789");
    const char *bytes = string_bytes(text);
    size_t n_signs = text.length && (*bytes == '-' || *bytes == '+');
    struct string tail = string_strip(r, string_slice(text, n_signs, text.length), &digits, SIDE_LEFT);
    size_t end = text.length - tail.length;
    if (end == n_signs || (tail.length && !string_is(string_strip(r, tail, &digits, SIDE_RIGHT), ".")))
        return fallback;
    struct value number = INTEGER(0);
    for (size_t i = n_signs; i < end; i++)
        number = value_operate(r, *bytes == '-' ? OP_SUBTRACT : OP_ADD,
                               value_operate(r, OP_MULTIPLY, number, INTEGER(10)), INTEGER(bytes[i] - '0'));
    return number;
}

static struct value filter_float(struct render *r, struct call *call)
{
    struct value v = call->subject, fallback = call_argument(r, call, 0, "default", FLOAT(0));
    if (v.kind == KIND_UNDEFINED || value_is_number(v))
        return FLOAT(value_real(r, v));
    if (v.kind != KIND_STRING)
        return fallback;

    struct string text = string_strip(r, v.string, NULL, SIDE_BOTH);
    render_spend(r, text.length);
    char *digits = memcpy(render_allocate(r, text.length + 1), string_bytes(text), text.length), *end;
    if (!text.length || strspn(digits, "0123456789+-.eE") < text.length) /* strtod would read hexadecimal */
        return fallback;
    locale_t english = english_locale(r);
    double number = strtod_l(digits, &end, english);
    freelocale(english);
    return *end ? fallback : FLOAT(number);
}

static struct value filter_list(struct render *r, struct call *call)
{
    return SEQUENCE(KIND_LIST, value_items(r, call->subject));
}

static struct value filter_items(struct render *r, struct call *call)
{
    if (call->subject.kind == KIND_UNDEFINED)
        return (struct value){.kind = KIND_GENERATOR};
    if (call->subject.kind != KIND_DICT)
        value_refuse(r, call->subject, "a dict");
    return SEQUENCE(KIND_GENERATOR, dict_pairs(r, call->subject.dict));
}

static struct value filter_first_or_last(struct render *r, struct call *call)
{
    return value_item(r, filter_list(r, call), INTEGER(string_is(call->name, "first") ? 0 : -1));
}

static struct value filter_reverse(struct render *r, struct call *call)
{
    struct list bounds = {0};
    for (int i = 0; i < 3; i++)
        list_push(r, &bounds, i < 2 ? NONE : INTEGER(-1));
    if (call->subject.kind == KIND_STRING)
        return value_slice(r, call->subject, bounds);
    return SEQUENCE(KIND_GENERATOR, value_slice(r, filter_list(r, call), bounds).list);
}

static struct value filter_join(struct render *r, struct call *call)
{
    struct string separator = print_text(r, call_argument(r, call, 0, "d", UNDEFINED)), joined = {0};
    struct value path = call_argument(r, call, 1, "attribute", NONE);
    struct list items = value_items(r, call->subject);
    render_spend(r, items.length);
    for (size_t i = 0; i < items.length; i++) {
        if (i)
            string_append(r, &joined, separator);
        string_append(r, &joined, print_text(r, follow(r, list_at(items, i), path)));
    }
    return STRING(joined);
}

/* Jinja's map and select take anything false, such as none, for an empty list. */
static struct list lenient_items(struct render *r, struct value v)
{
    return value_is_true(v) ? value_items(r, v) : (struct list){0};
}

static struct value filter_select(struct render *r, struct call *call)
{
    bool has_path = string_is_among(call->name, "selectattr rejectattr");
    bool has_test = call->positional.length > has_path,
         wanted = string_is_among(call->name, "select selectattr");
    struct value path = has_path ? call_argument(r, call, 0, "", UNDEFINED) : NONE;
    struct call test = has_test ? inner_call(r, call, has_path) : (struct call){0};
    struct list items = lenient_items(r, call->subject), chosen = {0};
    render_spend(r, items.length);
    for (size_t i = 0; i < items.length; i++) {
        test.subject = follow(r, list_at(items, i), path);
        test.n_taken = 0;
        if (value_is_true(has_test ? call_test(r, &test) : test.subject) == wanted)
            list_push(r, &chosen, list_at(items, i));
    }
    return SEQUENCE(KIND_GENERATOR, chosen);
}

static struct value filter_map(struct render *r, struct call *call)
{
    bool has_filter = call->positional.length > 0;
    struct value path = has_filter ? NONE : call_argument(r, call, 0, "attribute", UNDEFINED);
    struct value fallback = has_filter ? NONE : call_argument(r, call, 1, "default", NONE);
    struct list items = lenient_items(r, call->subject), mapped = {0};
    for (size_t i = 0; i < items.length; i++) {
        struct value item = follow(r, list_at(items, i), path);
        if (has_filter) {
            struct call filter = inner_call(r, call, 0);
            filter.subject = item;
            item = call_filter(r, &filter);
        }
        list_push(r, &mapped, item.kind == KIND_UNDEFINED && fallback.kind != KIND_NONE ? fallback : item);
    }
    return SEQUENCE(KIND_GENERATOR, mapped);
}

static struct list sort_keys(struct render *r, struct list items, struct value path, bool keeps_case)
{
    struct list keys = {0};
    for (size_t i = 0; i < items.length; i++) {
        struct value key = follow(r, list_at(items, i), path);
        if (key.kind == KIND_STRING && !keeps_case)
            key.string = unicode_change_case(r, key.string, CASE_LOWER);
        list_push(r, &keys, key);
    }
    return keys;
}

static struct value filter_sort(struct render *r, struct call *call)
{
    struct list items = value_items(r, call->subject);
    struct list keys =
        sort_keys(r, items, call_argument(r, call, 2, "attribute", NONE), flag(r, call, 1, "case_sensitive"));
    return SEQUENCE(KIND_LIST, list_sort(r, items, keys, flag(r, call, 0, "reverse")));
}

static struct value filter_dictsort(struct render *r, struct call *call)
{
    if (call->subject.kind != KIND_DICT)
        value_refuse(r, call->subject, "a dict");
    struct list pairs = dict_pairs(r, call->subject.dict);
    struct list keys = sort_keys(r, pairs, INTEGER(0), flag(r, call, 0, "case_sensitive"));
    return SEQUENCE(KIND_LIST, list_sort(r, pairs, keys, false));
}

static struct value filter_unique(struct render *r, struct call *call)
{
    struct list items = value_items(r, call->subject), kept = {0};
    struct list keys =
        sort_keys(r, items, call_argument(r, call, 1, "attribute", NONE), flag(r, call, 0, "case_sensitive"));
    struct dict seen = {0};
    for (size_t i = 0; i < items.length; i++) {
        dict_set(r, &seen, list_at(keys, i), NONE);
        if (seen.count > kept.length)
            list_push(r, &kept, list_at(items, i));
    }
    return SEQUENCE(KIND_GENERATOR, kept);
}

static struct value filter_min_or_max(struct render *r, struct call *call)
{
    struct list items = value_items(r, call->subject);
    struct list keys =
        sort_keys(r, items, call_argument(r, call, 1, "attribute", NONE), flag(r, call, 0, "case_sensitive"));
    return list_at(list_sort(r, items, keys, string_is(call->name, "max")), 0);
}

static const struct {
    const char *names;
    struct value (*apply)(struct render *r, struct call *call);
} filters[] = {
    {"trim lower upper capitalize replace", filter_by_method},
    {"length count", filter_length},
    {"string safe", filter_string},
    {"tojson", filter_tojson},
    {"default d", filter_default},
    {"indent", filter_indent},
    {"int", filter_int},
    {"float", filter_float},
    {"list", filter_list},
    {"items", filter_items},
    {"first last", filter_first_or_last},
    {"reverse", filter_reverse},
    {"join", filter_join},
    {"select reject selectattr rejectattr", filter_select},
    {"map", filter_map},
    {"sort", filter_sort},
    {"dictsort", filter_dictsort},
    {"unique", filter_unique},
    {"min max", filter_min_or_max},
};

struct value call_filter(struct render *r, struct call *call)
{
    for (size_t i = 0; i < COUNT_OF(filters); i++) {
        if (!string_is_among(call->name, filters[i].names))
            continue;
        r->depth++; /* map can call map, with a frame as large as two others */
        render_descend(r);
        struct value result = filters[i].apply(r, call);
        r->depth -= 2;
        return call_finish(r, call, result);
    }
    render_fail(r, ERR_UNSUPPORTED, "the filter \"%.*s\" is not supported", STRING_PRINT(call->name));
}

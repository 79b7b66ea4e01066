/* Python's operators, and Jinja's rules for attributes, items and slices. */
#include "engine/text/template/internal.h"

static bool contains(struct render *r, struct value whole, struct value part)
{
    if (whole.kind == KIND_STRING)
        return string_find(r, whole.string, value_string(r, part), 0) >= 0;
    if (whole.kind == KIND_DICT)
        return dict_find(r, whole.dict, part);
    struct list items = value_items(r, whole);
    for (size_t i = 0; i < items.length; i++)
        if (value_equals(r, list_at(items, i), part))
            return true;
    return false;
}

/* Even without autoescaping, Jinja escapes a string that is added to one marked `safe`. */
static struct string as_markup(struct render *r, struct value v)
{
    static const char signs[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    struct string s = value_string(r, v), escaped = {0};
    if (v.is_markup)
        return s;
    for (size_t at = 0; at < s.length; at++) {
        const char *byte = string_bytes(s) + at, *sign = memchr(signs, *byte, COUNT_OF(entities));
        const char *text = sign ? entities[sign - signs] : byte;
        string_put(r, &escaped, text, sign ? strlen(text) : 1, string_marks(s)[at]);
    }
    return escaped;
}

static struct value concatenate(struct render *r, struct value a, struct value b)
{
    if (a.is_markup || b.is_markup) {
        a.string = as_markup(r, a);
        a.is_markup = true;
        string_append(r, &a.string, as_markup(r, b));
    } else if (a.kind == KIND_STRING) {
        string_append(r, &a.string, value_string(r, b));
    } else {
        if (a.kind != b.kind)
            value_refuse(r, b, a.kind == KIND_LIST ? "a list" : "a tuple");
        for (size_t i = 0; i < b.list.length; i++)
            list_push(r, &a.list, list_at(b.list, i));
    }
    return a;
}

static struct value repeat(struct render *r, struct value v, int64_t count)
{
    struct value all = {.kind = v.kind, .is_markup = v.is_markup};
    for (; count > 0 && value_is_true(v); count--)
        all = concatenate(r, all, v);
    return all;
}

static struct value integer_arithmetic(struct render *r, enum operation operation, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflows;
    if (operation == OP_ADD) {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (operation == OP_SUBTRACT) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OP_MULTIPLY) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else {
        overflows = a == INT64_MIN && b == -1;
        bool rounded_up = !overflows && a % b && (a < 0) != (b < 0); /* C rounds to zero, Python down */
        if (!overflows)
            result = operation == OP_MODULO ? a % b + rounded_up * b : a / b - rounded_up;
    }
    if (overflows)
        render_fail(r, ERR_LIMIT, "an integer is past the limit of 64 bits");
    return INTEGER(result);
}

static struct value arithmetic(struct render *r, enum operation operation, struct value a, struct value b)
{
    double x = value_real(r, a), y = value_real(r, b);
    if (operation >= OP_DIVIDE && y == 0)
        render_fail(r, ERR_ARGUMENT, "division by zero");
    if (operation == OP_DIVIDE)
        return FLOAT(x / y);
    if (a.kind != KIND_FLOAT && b.kind != KIND_FLOAT)
        return integer_arithmetic(r, operation, a.integer, b.integer);
    if (operation > OP_DIVIDE)
        render_fail(r, ERR_UNSUPPORTED, "// and %% on floats are not supported");
    return FLOAT(operation == OP_ADD ? x + y : operation == OP_SUBTRACT ? x - y : x * y);
}

static bool is_sequence(struct value v)
{
    return v.kind == KIND_STRING || v.kind == KIND_LIST || v.kind == KIND_TUPLE;
}

struct value value_operate(struct render *r, enum operation operation, struct value a, struct value b)
{
    switch (operation) {
    case OP_EQUAL:
    case OP_UNEQUAL:
        return BOOLEAN(value_equals(r, a, b) == (operation == OP_EQUAL));
    case OP_LESS:
    case OP_AT_LEAST:
        return BOOLEAN((value_order(r, a, b) < 0) == (operation == OP_LESS));
    case OP_GREATER:
    case OP_AT_MOST:
        return BOOLEAN((value_order(r, a, b) > 0) == (operation == OP_GREATER));
    case OP_IN:
    case OP_NOT_IN:
        return BOOLEAN(contains(r, b, a) == (operation == OP_IN));
    case OP_JOIN:
        return concatenate(r, STRING(print_text(r, a)), STRING(print_text(r, b)));
    default:
        if (operation == OP_ADD && is_sequence(a))
            return concatenate(r, a, b);
        if (operation == OP_MULTIPLY && (is_sequence(a) || is_sequence(b)))
            return is_sequence(a) ? repeat(r, a, value_integer(r, b)) : repeat(r, b, value_integer(r, a));
        if (operation == OP_MODULO && a.kind == KIND_STRING)
            render_fail(r, ERR_UNSUPPORTED, "formatting with %% is not supported");
        return arithmetic(r, operation, a, b);
    }
}

/* A method hides a key of its name, so even those that we cannot call must be known. */
static bool has_method(struct value v, struct string name)
{
    if (v.kind == KIND_STRING)
        return string_is_among(name, "capitalize count endswith find format index join lower lstrip replace "
                                     "rstrip split startswith strip title upper");
    return v.kind == KIND_DICT && string_is_among(name, "copy get items keys values");
}

struct value value_attribute(struct render *r, struct value v, struct string name)
{
    if (has_method(v, name))
        return (struct value){.kind = KIND_FUNCTION, .string = name};
    if (v.kind == KIND_DICT && string_is_among(name, "clear pop popitem setdefault update"))
        return (struct value){.kind = KIND_UNDEFINED, .string = name}; /* the sandbox hides these methods */
    return value_item(r, v, STRING(name));
}

struct value value_item(struct render *r, struct value v, struct value key)
{
    if (v.kind == KIND_UNDEFINED)
        value_refuse(r, v, "something with items");
    const struct value *found =
        v.kind == KIND_DICT || v.kind == KIND_NAMESPACE ? dict_find(r, v.dict, key) : NULL;
    if (found)
        return *found;
    if (key.kind == KIND_STRING)
        return (struct value){.kind = has_method(v, key.string) ? KIND_FUNCTION : KIND_UNDEFINED,
                              .string = key.string};
    if ((key.kind != KIND_INTEGER && key.kind != KIND_BOOLEAN) || (!is_sequence(v) && v.kind != KIND_VIEW))
        return UNDEFINED;
    int64_t length = (int64_t)value_length(r, v), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length)
        return UNDEFINED;
    if (v.kind != KIND_STRING)
        return list_at(v.list, index);
    size_t at = string_skip(r, v.string, 0, index);
    return STRING(string_slice(v.string, at, string_skip(r, v.string, at, 1)));
}

static int64_t slice_bound(struct render *r, struct value bound, int64_t length, bool is_backward,
                           bool is_stop)
{
    int64_t least = is_backward ? -1 : 0, most = least + length;
    if (bound.kind == KIND_NONE)
        return is_backward == is_stop ? least : most;
    int64_t index = value_integer(r, bound);
    index += index < 0 ? length : 0;
    return index < least ? least : index > most ? most : index;
}

struct value value_slice(struct render *r, struct value v, struct list bounds)
{
    if (!is_sequence(v) && v.kind != KIND_VIEW)
        value_refuse(r, v, "something to slice");
    int64_t length = (int64_t)value_length(r, v);
    int64_t step = list_at(bounds, 2).kind == KIND_NONE ? 1 : value_integer(r, list_at(bounds, 2));
    if (step == 0)
        render_fail(r, ERR_ARGUMENT, "a slice's step is zero");
    int64_t start = slice_bound(r, list_at(bounds, 0), length, step < 0, false);
    int64_t stop = slice_bound(r, list_at(bounds, 1), length, step < 0, true);
    if (step == 1) {
        size_t count = stop > start ? stop - start : 0;
        if (v.kind != KIND_STRING)
            return SEQUENCE(v.kind, ((struct list){v.list.store, v.list.start + start, count}));
        size_t at = string_skip(r, v.string, 0, start);
        v.string = string_slice(v.string, at, string_skip(r, v.string, at, count));
        return v;
    }
    struct list items = value_items(r, v);
    struct value taken = {.kind = v.kind, .is_markup = v.is_markup};
    for (int64_t i = start; step > 0 ? i < stop : i > stop;) {
        if (v.kind == KIND_STRING)
            string_append(r, &taken.string, list_at(items, i).string);
        else
            list_push(r, &taken.list, list_at(items, i));
        if (__builtin_add_overflow(i, step, &i))
            break;
    }
    return taken;
}

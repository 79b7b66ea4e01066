/* Functions, methods and tests. */
#include "engine/text/template/internal.h"

#include <time.h>

/* ---- Arguments ---- */

struct value call_argument(struct render *r, struct call *call, size_t index, const char *name,
                           struct value fallback)
{
    call->n_taken += index < call->positional.length;
    if (index < call->positional.length)
        return list_at(call->positional, index);
    const struct value *named =
        call->named.count ? dict_find(r, &call->named, STRING(string_own(r, name))) : NULL;
    call->n_taken += named != NULL;
    return named ? *named : fallback;
}

struct value call_finish(struct render *r, const struct call *call, struct value result)
{
    if (call->n_taken < call->positional.length + call->named.count)
        render_fail(r, ERR_UNSUPPORTED, "an argument of \"%.*s\" is not supported", STRING_PRINT(call->name));
    return result;
}

static struct string string_argument(struct render *r, struct call *call, size_t index, const char *name)
{
    return value_string(r, call_argument(r, call, index, name, UNDEFINED));
}

/* ---- Functions ---- */

static struct value make_range(struct render *r, struct call *call)
{
    bool has_start = call->positional.length > 1;
    int64_t start = has_start ? value_integer(r, call_argument(r, call, 0, "", UNDEFINED)) : 0;
    int64_t stop = value_integer(r, call_argument(r, call, has_start, "", UNDEFINED));
    int64_t step = value_integer(r, call_argument(r, call, 2, "", INTEGER(1)));
    if (step == 0)
        render_fail(r, ERR_ARGUMENT, "a range's step is zero");
    struct list numbers = {0};
    for (int64_t i = start; step > 0 ? i < stop : i > stop;) {
        if (numbers.length == MAX_RANGE)
            render_fail(r, ERR_LIMIT, "a range is longer than the limit of %d", MAX_RANGE);
        list_push(r, &numbers, INTEGER(i));
        if (__builtin_add_overflow(i, step, &i))
            break;
    }
    return SEQUENCE(KIND_VIEW, numbers);
}

static struct value make_dict(struct render *r, struct call *call, enum kind kind)
{
    struct dict *dict = render_allocate(r, sizeof *dict);
    *dict = call->named;
    call->n_taken = dict->count;
    return (struct value){.kind = kind, .dict = dict};
}

/* Dates and numbers are English whatever the caller's locale, as in Python unless it is told otherwise. */
locale_t english_locale(struct render *r)
{
    locale_t english = newlocale(LC_ALL_MASK, "C", NULL);
    if (!english)
        render_fail(r, ERR_MEMORY, "out of memory for a locale");
    return english;
}

static struct value format_now(struct render *r, struct string format)
{
    size_t capacity = 16 * (size_t)format.length + 64;
    char *text = render_allocate(r, capacity), *pattern = render_allocate(r, format.length + 1);
    memcpy(pattern, string_bytes(format), format.length);
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    locale_t english = english_locale(r);
    size_t length = strftime_l(text, capacity, pattern, &now, english);
    freelocale(english);
    return STRING(string_from(r, text, length, memchr(string_marks(format), true, format.length)));
}

struct value call_function(struct render *r, struct call *call)
{
    if (call->subject.kind != KIND_FUNCTION)
        value_refuse(r, call->subject, "something to call");
    struct string name = call->name = call->subject.string;
    if (string_is(name, "range"))
        return call_finish(r, call, make_range(r, call));
    if (string_is_among(name, "dict namespace"))
        return call_finish(r, call, make_dict(r, call, string_is(name, "dict") ? KIND_DICT : KIND_NAMESPACE));
    if (string_is(name, "strftime_now"))
        return call_finish(r, call, format_now(r, string_argument(r, call, 0, "format")));
    if (!string_is(name, "raise_exception"))
        render_fail(r, ERR_UNSUPPORTED, "the function \"%.*s\" is not supported", STRING_PRINT(name));
    struct string message = print_text(r, call_argument(r, call, 0, "message", UNDEFINED));
    r->line = 0; /* the message is for the user, and not about the template */
    render_fail(r, ERR_ARGUMENT, "the chat template refuses this conversation: %.*s", (int)message.length,
                string_bytes(message));
}

/* ---- Methods ---- */

static bool has_affix(struct render *r, struct string s, struct value affixes, bool is_suffix)
{
    bool is_tuple = affixes.kind == KIND_TUPLE;
    for (size_t i = 0; i < (is_tuple ? affixes.list.length : 1); i++) {
        render_spend(r, 1);
        struct string affix = value_string(r, is_tuple ? list_at(affixes.list, i) : affixes);
        size_t at = is_suffix ? s.length - affix.length : 0;
        if (affix.length <= s.length && string_compare(r, string_slice(s, at, at + affix.length), affix) == 0)
            return true;
    }
    return false;
}

static struct value join(struct render *r, struct string separator, struct list parts)
{
    struct string joined = {0};
    render_spend(r, parts.length);
    for (size_t i = 0; i < parts.length; i++) {
        if (i)
            string_append(r, &joined, separator);
        string_append(r, &joined, value_string(r, list_at(parts, i)));
    }
    return STRING(joined);
}

static struct value strip_or_split(struct render *r, struct call *call, struct string s)
{
    bool splits = string_is(call->name, "split");
    struct value given = call_argument(r, call, 0, splits ? "sep" : "chars", NONE);
    if (given.kind != KIND_NONE && given.kind != KIND_STRING)
        value_refuse(r, given, "a string");
    const struct string *where = given.kind == KIND_NONE ? NULL : &given.string;
    if (splits) {
        int64_t most = value_integer(r, call_argument(r, call, 1, "maxsplit", INTEGER(-1)));
        return SEQUENCE(KIND_LIST, string_split(r, s, where, most));
    }
    enum side sides = string_is(call->name, "lstrip")   ? SIDE_LEFT
                      : string_is(call->name, "rstrip") ? SIDE_RIGHT
                                                        : SIDE_BOTH;
    return STRING(string_strip(r, s, where, sides));
}

/* This and dict_method return false if there is no such method. */
static bool string_method(struct render *r, struct value *result, struct call *call, struct string s)
{
    static const char *const cases[] = {"lower", "upper", "capitalize", "title"};
    struct string name = call->name;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (string_is(name, cases[i])) {
            *result = STRING(unicode_change_case(r, s, (enum letter_case)i));
            return true;
        }
    }
    if (string_is_among(name, "startswith endswith")) {
        *result =
            BOOLEAN(has_affix(r, s, call_argument(r, call, 0, "", UNDEFINED), string_is(name, "endswith")));
    } else if (string_is_among(name, "strip lstrip rstrip split")) {
        *result = strip_or_split(r, call, s);
    } else if (string_is(name, "replace")) {
        struct string old = string_argument(r, call, 0, "old"), new = string_argument(r, call, 1, "new");
        int64_t most = value_integer(r, call_argument(r, call, 2, "count", INTEGER(-1)));
        *result = join(r, new, string_split(r, s, &old, most));
    } else if (string_is(name, "join")) {
        *result = join(r, s, value_items(r, call_argument(r, call, 0, "", NONE)));
    } else if (string_is(name, "format")) {
        *result = call_format(r, call);
    } else if (string_is(name, "find")) {
        ptrdiff_t at = string_find(r, s, string_argument(r, call, 0, ""), 0);
        *result = INTEGER(at < 0 ? -1 : (int64_t)string_count(r, string_slice(s, 0, at)));
    } else {
        return false;
    }
    return true;
}

static bool dict_method(struct render *r, struct value *result, struct call *call, const struct dict *dict)
{
    if (string_is(call->name, "get")) {
        const struct value *found = dict_find(r, dict, call_argument(r, call, 0, "", UNDEFINED));
        struct value fallback = call_argument(r, call, 1, "", NONE);
        *result = found ? *found : fallback;
    } else if (string_is(call->name, "items")) {
        *result = SEQUENCE(KIND_VIEW, dict_pairs(r, dict));
    } else if (string_is_among(call->name, "keys values")) {
        *result = (struct value){.kind = KIND_VIEW};
        for (size_t i = 0; i < dict->count; i++)
            list_push(r, &result->list,
                      string_is(call->name, "keys") ? dict->entries[i].key : dict->entries[i].value);
    } else {
        return false;
    }
    return true;
}

struct value call_method(struct render *r, struct call *call)
{
    struct value subject = call->subject, result;
    if (subject.kind == KIND_STRING && string_method(r, &result, call, subject.string)) {
        result.is_markup = subject.is_markup && result.kind == KIND_STRING;
        return call_finish(r, call, result);
    }
    if (subject.kind == KIND_DICT && dict_method(r, &result, call, subject.dict))
        return call_finish(r, call, result);
    /* A method that exists for another kind means that the variables are wrong, and not that we lack it. */
    if (string_is_among(call->name, "get items keys values"))
        value_refuse(r, subject, "a dict");
    if (subject.kind < KIND_STRING ||
        string_is_among(call->name, "startswith endswith strip lstrip rstrip split replace "
                                    "join format find lower upper capitalize title"))
        value_refuse(r, subject, "a string");
    render_fail(r, ERR_UNSUPPORTED, "the method \"%.*s\" is not supported", STRING_PRINT(call->name));
}

/* ---- Tests ---- */

#define BIT(kind) (1U << KIND_##kind)
#define SIZED (BIT(UNDEFINED) | BIT(STRING) | BIT(LIST) | BIT(TUPLE) | BIT(DICT))

static const struct {
    const char *name;
    unsigned kinds;
} kind_tests[] = {
    {"defined", ~BIT(UNDEFINED)},
    {"undefined", BIT(UNDEFINED)},
    {"none", BIT(NONE)},
    {"string", BIT(STRING)},
    {"mapping", BIT(DICT)},
    {"sequence", SIZED},
    {"iterable", SIZED | BIT(VIEW) | BIT(GENERATOR) | BIT(LOOP)},
    {"boolean", BIT(BOOLEAN)},
    {"integer", BIT(INTEGER)},
    {"float", BIT(FLOAT)},
    {"number", BIT(BOOLEAN) | BIT(INTEGER) | BIT(FLOAT)},
};

static const char *const comparison_tests[] = {
    [OP_EQUAL] = "== eq equalto",
    [OP_UNEQUAL] = "!= ne",
    [OP_LESS] = "< lt lessthan",
    [OP_AT_MOST] = "<= le",
    [OP_GREATER] = "> gt greaterthan",
    [OP_AT_LEAST] = ">= ge",
    [OP_IN] = "in",
};

/* Whether two equal strings or numbers are one object is Python's own affair. */
static bool is_same(struct render *r, struct value a, struct value b)
{
    if (a.kind == b.kind && a.kind != KIND_NONE && a.kind != KIND_BOOLEAN)
        render_fail(r, ERR_UNSUPPORTED, "\"sameas\" is supported only with true, false and none");
    return a.kind == b.kind && value_equals(r, a, b);
}

static bool passes(struct render *r, struct call *call)
{
    struct value v = call->subject;
    struct string name = call->name;
    for (size_t i = 0; i < COUNT_OF(kind_tests); i++)
        if (string_is(name, kind_tests[i].name))
            return kind_tests[i].kinds >> v.kind & 1;
    if (string_is_among(name, "true false"))
        return v.kind == KIND_BOOLEAN && v.integer == string_is(name, "true");
    if (string_is(name, "sameas"))
        return is_same(r, v, call_argument(r, call, 0, "other", UNDEFINED));
    for (size_t i = 0; i < COUNT_OF(comparison_tests); i++)
        if (string_is_among(name, comparison_tests[i]))
            return value_operate(r, (enum operation)i, v, call_argument(r, call, 0, "", UNDEFINED)).integer;
    if (!string_is_among(name, "odd even divisibleby"))
        render_fail(r, ERR_UNSUPPORTED, "the test \"%.*s\" is not supported", STRING_PRINT(name));
    struct value divisor =
        string_is(name, "divisibleby") ? call_argument(r, call, 0, "num", UNDEFINED) : INTEGER(2);
    return value_operate(r, OP_MODULO, v, divisor).integer == string_is(name, "odd");
}

struct value call_test(struct render *r, struct call *call)
{
    return call_finish(r, call, BOOLEAN(passes(r, call)));
}

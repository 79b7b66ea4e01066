/* Values as text: Python's str() and repr(), and json.dumps. What is made up here, such as digits, brackets
 * and escapes, counts as data, since the variables decide it. */
#include "engine/text/template/internal.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct printer {
    struct render *r;
    const struct json_style *json; /* NULL for repr() */
    struct string text;
    int level;
};

static __attribute__((format(printf, 2, 3))) void put(struct printer *p, const char *format, ...)
{
    char text[48];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    string_put(p->r, &p->text, text, length, true);
}

struct decimal {
    uint64_t digits;
    int exponent; /* of the last digit */
};

/* The fewest digits that read back as x > 0. No decimal point is parsed, since it depends on the locale. */
static struct decimal shortest_decimal(struct render *r, double x)
{
    for (int n_decimals = 0;; n_decimals++) {
        render_spend(r, 8);
        char text[48];
        snprintf(text, sizeof text, "%.*e", n_decimals, x);
        const char *c = text;
        struct decimal d = {0};
        for (; *c != 'e'; c++)
            if (*c >= '0' && *c <= '9')
                d.digits = 10 * d.digits + (*c - '0');
        d.exponent = (int)strtol(c + 1, NULL, 10) - n_decimals;
        /* Above a power of two the gap is wider, so the farther neighbour may read back as x too. */
        for (int n_tries = 0; n_tries < 2; n_tries++, d.digits++) {
            snprintf(text, sizeof text, "%" PRIu64 "e%d", d.digits, d.exponent);
            if (strtod(text, NULL) == x || n_decimals == 16)
                return d;
        }
    }
}

static void put_float(struct printer *p, double x)
{
    const char *sign = signbit(x) && !isnan(x) ? "-" : "", *zeros = "0000000000000000";
    if (x == 0 || !isfinite(x)) {
        put(p, "%s%s", sign,
            x == 0     ? "0.0"
            : isnan(x) ? (p->json ? "NaN" : "nan")
            : p->json  ? "Infinity"
                       : "inf");
        return;
    }
    struct decimal d = shortest_decimal(p->r, fabs(x));
    char digits[24];
    int n_digits = snprintf(digits, sizeof digits, "%" PRIu64, d.digits), point = n_digits + d.exponent;
    if (point > 16 || point < -3)
        put(p, "%s%c%s%se%+03d", sign, digits[0], n_digits > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        put(p, "%s0.%.*s%s", sign, -point, zeros, digits);
    else if (point >= n_digits)
        put(p, "%s%s%.*s.0", sign, digits, point - n_digits, zeros);
    else
        put(p, "%s%.*s.%s", sign, point, digits, digits + point);
}

static void put_escape(struct printer *p, uint32_t code, char quote)
{
    static const char controls[] = "\n\r\t\b\f", letters[] = "nrtbf";
    const char *control = code < ' ' ? memchr(controls, (int)code, p->json ? 5 : 3) : NULL;
    if (control || code == '\\' || code == (uint32_t)quote)
        put(p, "\\%c", control ? letters[control - controls] : (char)code);
    else if (code > 0xffff && p->json)
        put(p, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    else if (code > 0xffff)
        put(p, "\\U%08x", code);
    else if (code > 0xff || p->json)
        put(p, "\\u%04x", code);
    else
        put(p, "\\x%02x", code);
}

static void put_quoted(struct printer *p, struct string s)
{
    render_spend(p->r, s.length / 4);
    const char *bytes = string_bytes(s);
    char quote = p->json || (memchr(bytes, '\'', s.length) && !memchr(bytes, '"', s.length)) ? '"' : '\'';
    put(p, "%c", quote);
    size_t done = 0;
    for (size_t at = 0; at < s.length;) {
        struct character c = string_character(s, at);
        bool is_plain = p->json ? c.code >= ' ' && (c.code <= '~' || !p->json->is_ascii)
                                : unicode_is_printable(p->r, string_slice(s, at, at + c.length));
        if (!is_plain || c.code == '\\' || c.code == (uint32_t)quote) {
            string_append(p->r, &p->text, string_slice(s, done, at));
            put_escape(p, c.code, quote);
            done = at + c.length;
        }
        at += c.length;
    }
    string_append(p->r, &p->text, string_slice(s, done, s.length));
    put(p, "%c", quote);
}

static void put_line_break(struct printer *p)
{
    if (!p->json || !p->json->has_lines)
        return;
    put(p, "\n");
    render_spend(p->r, p->level);
    for (int i = 0; i < p->level; i++)
        string_append(p->r, &p->text, p->json->indent);
}

static void put_value(struct printer *p, struct value v);

static void put_key(struct printer *p, struct value key)
{
    const char *quote = p->json && key.kind != KIND_STRING ? "\"" : "";
    if (*quote && key.kind != KIND_NONE && !value_is_number(key))
        value_refuse(p->r, key, "a key that JSON has");
    put(p, "%s", quote);
    put_value(p, key);
    put(p, "%s%s", quote, p->json ? "" : ": ");
    if (p->json)
        string_append(p->r, &p->text, p->json->colon);
}

static void put_container(struct printer *p, struct value v)
{
    bool is_dict = v.kind == KIND_DICT, is_tuple = v.kind == KIND_TUPLE && !p->json;
    const char *brackets = is_dict ? "{}" : is_tuple ? "()" : "[]";
    struct list items = value_items(p->r, v);
    if (is_dict && p->json && p->json->sorts_keys)
        items = list_sort(p->r, items, items, false);
    put(p, "%c", brackets[0]);
    p->level++;
    for (size_t i = 0; i < items.length; i++) {
        if (i && p->json)
            string_append(p->r, &p->text, p->json->comma);
        else if (i)
            put(p, ", ");
        put_line_break(p);
        if (is_dict)
            put_key(p, list_at(items, i));
        put_value(p, is_dict ? value_item(p->r, v, list_at(items, i)) : list_at(items, i));
    }
    p->level--;
    if (items.length)
        put_line_break(p);
    put(p, "%s%c", is_tuple && items.length == 1 ? "," : "", brackets[1]);
}

static void put_value(struct printer *p, struct value v)
{
    render_descend(p->r);
    if (v.kind == KIND_NONE)
        put(p, "%s", p->json ? "null" : "None");
    else if (v.kind == KIND_BOOLEAN)
        put(p, "%s", v.integer ? (p->json ? "true" : "True") : p->json ? "false" : "False");
    else if (v.kind == KIND_INTEGER)
        put(p, "%" PRId64, v.integer);
    else if (v.kind == KIND_FLOAT)
        put_float(p, v.real);
    else if (v.kind == KIND_STRING)
        put_quoted(p, v.string);
    else if (v.kind == KIND_LIST || v.kind == KIND_TUPLE || v.kind == KIND_DICT)
        put_container(p, v);
    else if (p->json)
        value_refuse(p->r, v, "a value that JSON has");
    else if (v.kind == KIND_UNDEFINED)
        put(p, "Undefined");
    else
        render_fail(p->r, ERR_UNSUPPORTED, "printing values that JSON lacks is not supported");
    p->r->depth--;
}

struct string print_text(struct render *r, struct value v)
{
    struct printer p = {.r = r};
    if (v.kind == KIND_STRING)
        return v.string;
    if (v.kind != KIND_UNDEFINED)
        put_value(&p, v);
    return p.text;
}

struct string print_json(struct render *r, struct value v, const struct json_style *style)
{
    struct printer p = {.r = r, .json = style};
    put_value(&p, v);
    return p.text;
}

/* Python's str.format, for the fields {}, {0} and {name}. */
#include "engine/text/template/internal.h"

struct numbering {
    size_t n_automatic; /* the {} so far */
    bool is_manual;
};

static struct value field_value(struct render *r, const struct call *call, struct string field,
                                struct numbering *numbering)
{
    const char *bytes = string_bytes(field);
    size_t index = 0, n_digits = 0;
    for (size_t at = 0; at < field.length; at++) {
        if (bytes[at] && strchr(":!.[", bytes[at]))
            render_fail(r, ERR_UNSUPPORTED, "the field {%.*s} of \"format\" is not supported",
                        STRING_PRINT(field));
        n_digits += bytes[at] >= '0' && bytes[at] <= '9';
        if (n_digits > at && index < call->positional.length) /* past the arguments, it need not grow */
            index = 10 * index + (bytes[at] - '0');
    }
    if (n_digits < field.length) {
        const struct value *named = dict_find(r, &call->named, STRING(field));
        if (named)
            return *named;
    } else {
        numbering->is_manual |= n_digits > 0;
        index = n_digits ? index : numbering->n_automatic++;
        if (numbering->is_manual && numbering->n_automatic)
            render_fail(r, ERR_ARGUMENT, "\"format\" cannot mix {} with numbered fields");
        if (index < call->positional.length)
            return list_at(call->positional, index);
    }
    render_fail(r, ERR_ARGUMENT, "\"format\" has no argument for the field {%.*s}", STRING_PRINT(field));
}

struct value call_format(struct render *r, struct call *call)
{
    struct string pattern = call->subject.string, closer = string_own(r, "}");
    const char *bytes = string_bytes(pattern);
    struct value text = {.kind = KIND_STRING, .is_markup = call->subject.is_markup};
    struct numbering numbering = {0};
    size_t done = 0;
    render_spend(r, pattern.length);
    for (size_t at = 0; at < pattern.length; at++) {
        if (bytes[at] != '{' && bytes[at] != '}')
            continue;
        bool is_doubled = at + 1 < pattern.length && bytes[at + 1] == bytes[at];
        string_append(r, &text.string, string_slice(pattern, done, at + is_doubled));
        ptrdiff_t end = is_doubled ? (ptrdiff_t)at + 1 : string_find(r, pattern, closer, at);
        if (end <= (ptrdiff_t)at)
            render_fail(r, ERR_ARGUMENT, "\"format\" found a single %c", bytes[at]);
        if (!is_doubled) {
            struct value given = field_value(r, call, string_slice(pattern, at + 1, end), &numbering);
            struct value printed = STRING(print_text(r, given));
            printed.is_markup = text.is_markup && given.is_markup; /* a `safe` pattern escapes the others */
            text = value_operate(r, OP_ADD, text, printed);
        }
        at = end;
        done = at + 1;
    }
    string_append(r, &text.string, string_slice(pattern, done, pattern.length));
    call->n_taken = call->positional.length + call->named.count; /* Python lets arguments go unused */
    return text;
}

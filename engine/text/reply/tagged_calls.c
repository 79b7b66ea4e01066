/* Calls with a tag for each argument, such as Qwen's from 3.5 on: <function=NAME> around <parameter=KEY>. A
 * value is bare text until the tool's schema gives it a type. */
#include "engine/text/reply/internal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* ---- Values ---- */

static unsigned type_of(const json_t *value)
{
    static const unsigned types[] = {[JSON_OBJECT] = GRAMMAR_OBJECT,
                                     [JSON_ARRAY] = GRAMMAR_ARRAY,
                                     [JSON_TRUE] = GRAMMAR_BOOLEAN,
                                     [JSON_FALSE] = GRAMMAR_BOOLEAN,
                                     [JSON_NULL] = GRAMMAR_NULL};
    if (json_is_real(value))
        return json_real_value(value) == floor(json_real_value(value)) ? GRAMMAR_INTEGER : GRAMMAR_FRACTION;
    return value ? types[json_typeof(value)] : 0;
}

static void decide_value(struct reply_parser *p)
{
    struct gguf_string text = {p->input.data + p->call.value_start, p->at - p->call.value_start};
    if (!p->syntax->enforces_calls)
        text = from_python(text);
    json_t *value = parse_json(p, text.bytes, text.length);
    if (type_of(value) & p->call.types) {
        add_arguments(p, text.bytes, text.length);
    } else {
        add_text(p, "\"");
        add_escaped(p, p->call.value_start, p->at);
        add_text(p, "\"");
    }
    json_decref(value);
}

/* Qwen puts a value on lines of its own. All other white space belongs to it. */
static bool read_value(struct reply_parser *p)
{
    struct call *call = &p->call;
    const char *end = p->syntax->format->tags->after_value;
    bool forgives = !p->syntax->enforces_calls && *end == '\n';
    end += forgives && match_at(p, p->at, "\n") == NO;
    enum match ends = match_at(p, p->at, end);
    if (ends == YES) {
        if (call->value == VALUE_UNDECIDED)
            decide_value(p);
        add_text(p, call->value == VALUE_STRING ? "\"" : "");
        return proceed(p, take(p, end), read_tagged_arguments);
    }
    enum match lacks_end = forgives ? match_at(p, p->at, "\n" PARAMETER_START) : NO;
    if (ends == MAYBE || lacks_end == MAYBE)
        return false;
    if (lacks_end == YES || p->at == p->input.length)
        return fail_call(p);
    const char *byte = p->input.data + p->at++;
    if (call->value == VALUE_STRING)
        add_escaped(p, p->at - 1, p->at);
    else if (call->value == VALUE_JSON)
        add_arguments(p, byte, !is_marker_byte(*byte));
    return true;
}

/* The types other than a string that a value may have if it begins so. */
static unsigned types_beginning_with(char byte)
{
    if (byte == '{' || byte == '[')
        return byte == '{' ? GRAMMAR_OBJECT : GRAMMAR_ARRAY;
    if (byte == '-' || (byte >= '0' && byte <= '9'))
        return GRAMMAR_INTEGER | GRAMMAR_FRACTION;
    if (byte == 'n' || byte == 'N')
        return GRAMMAR_NULL;
    return (byte | 0x20) == 't' || (byte | 0x20) == 'f' ? GRAMMAR_BOOLEAN : 0;
}

/* A value is passed on as it comes, unless only its end can show its type. An array or an object may be
 * long, so it does not wait to prove well formed. */
static bool read_value_start(struct reply_parser *p)
{
    struct call *call = &p->call;
    skip_blanks(p, &call->lookahead);
    if (call->lookahead == p->input.length)
        return p->is_last && fail_call(p);
    unsigned possible = call->types & types_beginning_with(p->input.data[call->lookahead]);
    bool is_surely_json = p->syntax->enforces_calls && !call->tool->is_loose;
    bool is_worth_the_risk =
        !p->syntax->enforces_calls && call->is_open && possible & (GRAMMAR_OBJECT | GRAMMAR_ARRAY);
    if (!possible)
        call->value = VALUE_STRING;
    else if (!(call->types & GRAMMAR_STRING) && (is_surely_json || is_worth_the_risk))
        call->value = VALUE_JSON;
    else
        call->value = VALUE_UNDECIDED;
    add_text(p, call->value == VALUE_STRING ? "\"" : "");
    return proceed(p, YES, read_value);
}

/* ---- Tags ---- */

/* A line feed may be missing here, and white space may come before a tag. */
static bool read_before_value(struct reply_parser *p)
{
    const char *text = p->syntax->format->tags->before_value;
    bool is_tag = *text == '<';
    if (is_tag)
        skip_blanks(p, &p->at);
    enum match match = take(p, text);
    p->call.value_start = p->call.lookahead = p->at;
    return proceed(p, match == NO && !is_tag ? YES : match, read_value_start);
}

static bool read_key(struct reply_parser *p)
{
    struct call *call = &p->call;
    bool forgives = !p->syntax->enforces_calls;
    size_t end = p->at;
    enum match ends = take(p, p->syntax->format->tags->after_key);
    if (ends == NO && p->at < p->input.length && !(forgives && p->input.data[p->at] == '\n')) {
        p->at++;
        return true;
    }
    if (ends != YES)
        return proceed(p, ends, NULL);

    char *key = strndup(p->input.data + call->value_start, end - call->value_start);
    p->lacks_memory |= !key;
    call->types = key ? grammar_schema_types(call->tool->parameters, call->tool->parameters, key) : 0;
    free(key);
    add_text(p, call->arguments.length ? ", \"" : "{\"");
    add_escaped(p, call->value_start, end);
    add_text(p, "\": ");
    open_call(p);
    return proceed(p, YES, read_before_value);
}

bool read_tagged_arguments(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    enum match has_parameter = take(p, p->syntax->format->tags->before_key);
    p->call.value_start = p->at;
    if (has_parameter != NO)
        return proceed(p, has_parameter, read_key);
    if (p->call.pattern)
        return proceed(p, YES, read_pattern);
    enum match ends = take(p, FUNCTION_END);
    if (ends == YES)
        add_text(p, p->call.arguments.length ? "}" : "{}");
    return proceed(p, ends, read_call_end);
}

static bool read_name(struct reply_parser *p)
{
    enum match match = take_name(p);
    p->at += match == YES;
    return proceed(p, match, read_tagged_arguments);
}

/* Models of either format fall into the other at times. */
bool read_qwen_call(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    enum match is_tagged = take(p, FUNCTION_START);
    return is_tagged != MAYBE && proceed(p, YES, is_tagged == YES ? read_name : read_object_call);
}

/* Calls whose arguments are JSON, which is passed on as the model wrote it. */
#include "engine/text/reply/internal.h"

#include <string.h>

static bool is_word_byte(char byte)
{
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

/* Finds the end of the string, array or object at `value_start`, and checks little else. */
static enum match scan_value(struct reply_parser *p)
{
    struct call *call = &p->call;
    while (p->at < p->input.length) {
        char byte = p->input.data[p->at];
        /* These show a missing quote or bracket, which must not swallow the rest of the reply. */
        if (is_marker_byte(byte) || byte == (call->is_in_string ? '\n' : '<'))
            return NO;
        if (byte == '"' && !call->is_escaped)
            call->is_in_string = !call->is_in_string;
        else if (!call->is_in_string && (byte == '{' || byte == '['))
            call->depth++;
        else if (!call->is_in_string && !call->depth)
            return NO;
        else if (!call->is_in_string && (byte == '}' || byte == ']'))
            call->depth--;
        call->is_escaped = call->is_in_string && byte == '\\' && !call->is_escaped;
        add_arguments(p, &byte, call->is_copied);
        p->at++;
        if (!call->is_in_string && !call->depth)
            return YES;
    }
    return p->is_last ? NO : MAYBE;
}

static enum match begin_value(struct reply_parser *p, const char *first)
{
    skip_blanks(p, &p->at);
    p->call.value_start = p->at;
    p->call.is_copied = false;
    return match_at(p, p->at, first);
}

static void stream_arguments(struct reply_parser *p)
{
    p->call.is_copied = true;
    open_call(p);
}

/* ---- {"name": NAME, "arguments": {...}}, with its members in any order ---- */

static step_fn read_member;

static bool read_member_end(struct reply_parser *p)
{
    struct call *call = &p->call;
    skip_blanks(p, &p->at);
    enum match has_next = take(p, ",");
    if (has_next != NO)
        return proceed(p, has_next, read_member);
    /* Where no marker is needed, a name alone may be a plain answer. */
    if (take(p, "}") == NO || !call->tool ||
        (!call->arguments.length && !call->has_marker && !call->is_listed))
        return fail_call(p);
    if (!call->arguments.length)
        add_arguments(p, "{}", 2);
    return proceed(p, YES, read_call_end);
}

/* Arguments that come before the name, or as a string of JSON, could not be passed on as they came. */
static bool use_value(struct reply_parser *p)
{
    struct call *call = &p->call;
    const char *text = p->input.data + call->value_start;
    json_t *string = *text == '"' ? parse_json(p, text, p->at - call->value_start) : NULL;
    if (call->member == MEMBER_NAME)
        call->tool = find_tool(p->syntax, json_string_value(string));
    else if (string)
        add_arguments(p, json_string_value(string), json_string_length(string));
    else
        add_arguments(p, text, p->at - call->value_start);
    json_decref(string);
    return call->member != MEMBER_NAME || call->tool;
}

static bool read_value(struct reply_parser *p)
{
    enum match match = scan_value(p);
    if (match == YES && !p->call.is_copied && p->call.member != MEMBER_IGNORED && !use_value(p))
        match = NO;
    return proceed(p, match, read_member_end);
}

static bool read_value_start(struct reply_parser *p)
{
    enum match is_object = begin_value(p, "{");
    if (is_object == YES && p->call.member == MEMBER_ARGUMENTS && p->call.tool)
        stream_arguments(p);
    return is_object != MAYBE && proceed(p, YES, read_value);
}

static bool read_colon(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    return proceed(p, take(p, ":"), read_value_start);
}

/* Any other member would be lost. */
static bool read_member(struct reply_parser *p)
{
    static const struct {
        const char *key;
        int member;
    } members[] = {{"\"name\"", MEMBER_NAME},
                   {"\"arguments\"", MEMBER_ARGUMENTS},
                   {"\"parameters\"", MEMBER_ARGUMENTS},
                   {"\"id\"", MEMBER_IGNORED},
                   {"\"type\"", MEMBER_IGNORED}};
    struct call *call = &p->call;
    skip_blanks(p, &p->at);
    enum match match = NO;
    for (size_t i = 0; match == NO && i < sizeof members / sizeof *members; i++) {
        call->member = members[i].member;
        if (!(call->member == MEMBER_NAME && call->tool) &&
            !(call->member == MEMBER_ARGUMENTS && call->arguments.length))
            match = take(p, members[i].key);
    }
    return proceed(p, match, read_colon);
}

bool read_object_call(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    return proceed(p, take(p, "{"), read_member);
}

/* ---- Arguments that stand alone ---- */

static bool read_arguments(struct reply_parser *p)
{
    return proceed(p, scan_value(p), p->call.pattern ? read_pattern : read_call_end);
}

bool read_json_arguments(struct reply_parser *p)
{
    enum match match = begin_value(p, "{");
    if (match == YES)
        stream_arguments(p);
    return proceed(p, match, read_arguments);
}

/* ---- Mistral's NAME[CALL_ID]ID[ARGS]{...}, or in its older models an array of objects ---- */

/* The model's own id is dropped, since it may repeat an earlier one. */
static bool read_id(struct reply_parser *p)
{
    enum match ends = take(p, marker_text(p, CALL_ARGUMENTS));
    if (ends != NO)
        return proceed(p, ends, read_json_arguments);
    if (p->at < p->input.length && is_word_byte(p->input.data[p->at])) {
        p->at++;
        return true;
    }
    return proceed(p, take(p, marker_text(p, CALL_ID)), read_id);
}

bool read_mistral_call(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    p->call.is_listed = take(p, "[") == YES;
    if (p->call.is_listed)
        return proceed(p, YES, read_object_call);
    return proceed(p, take_name(p), read_id);
}

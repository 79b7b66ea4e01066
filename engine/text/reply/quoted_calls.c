/* Gemma 4's arguments. They are JSON, but that keys are bare, and a string is raw text between two QUOTEs. */
#include "engine/text/reply/internal.h"

#include <string.h>

static step_fn read_between;

static bool read_string(struct reply_parser *p)
{
    enum match ends = take(p, marker_text(p, QUOTE));
    if (ends == YES)
        add_text(p, "\"");
    if (ends != NO || p->at == p->input.length)
        return proceed(p, ends, read_between);
    p->at++;
    add_escaped(p, p->at - 1, p->at);
    return true;
}

/* Only a colon after it shows that a word is a key. */
static bool use_word(struct reply_parser *p)
{
    size_t start = p->call.value_start, end = p->at;
    while (is_blank(p->input.data[end - 1]))
        end--;
    if (p->input.data[p->at] == ':' && p->input.data[start] != '"') {
        add_text(p, "\"");
        add_escaped(p, start, end);
        add_text(p, "\"");
    } else {
        struct gguf_string word = from_python((struct gguf_string){p->input.data + start, end - start});
        add_arguments(p, word.bytes, word.length);
    }
    return proceed(p, YES, read_between);
}

/* A key, a number or a constant. At times the model also writes a string as JSON does. */
static bool read_word(struct reply_parser *p)
{
    struct call *call = &p->call;
    for (; p->at < p->input.length; p->at++) {
        char byte = p->input.data[p->at];
        if (is_marker_byte(byte) || byte == (call->is_in_string ? '\n' : '<'))
            return fail_call(p);
        if (!call->is_in_string && byte && strchr(",:[]{}", byte))
            return use_word(p);
        call->is_in_string ^= byte == '"' && !call->is_escaped;
        call->is_escaped = call->is_in_string && byte == '\\' && !call->is_escaped;
    }
    return p->is_last && fail_call(p);
}

static bool read_between(struct reply_parser *p)
{
    struct call *call = &p->call;
    skip_blanks(p, &p->at);
    enum match is_string = take(p, marker_text(p, QUOTE));
    if (is_string == YES)
        add_text(p, "\"");
    if (is_string != NO || p->at == p->input.length)
        return proceed(p, is_string, read_string);
    char byte = p->input.data[p->at];
    call->value_start = p->at;
    if (!byte || !strchr(",:[]{}", byte))
        return proceed(p, YES, read_word);
    add_arguments(p, p->input.data + p->at++, 1);
    add_text(p, byte == ',' || byte == ':' ? " " : "");
    call->depth += byte == '{' || byte == '[';
    call->depth -= byte == '}' || byte == ']';
    return proceed(p, YES, call->depth ? read_between : read_pattern);
}

bool read_quoted_arguments(struct reply_parser *p)
{
    enum match match = match_at(p, p->at, "{");
    if (match == YES)
        open_call(p);
    return proceed(p, match, read_between);
}

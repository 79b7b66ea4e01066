/* Replies that are a series of messages, as gpt-oss and Muse Glimmer write them. A message's header says
 * whether its body is reasoning, text or a call. Models vary the order and the words of a header, so it is
 * searched rather than matched. */
#include "engine/text/reply/internal.h"

#include <string.h>

#define ADDRESS "to="

enum { MAX_HEADER_BYTES = 256 }; /* past this it is text, unless a grammar made it */

static bool ends_with(struct gguf_string header, const char *text)
{
    size_t length = strlen(text);
    return header.length >= length && !memcmp(header.bytes + header.length - length, text, length);
}

/* `name` is where the header has the tool's name, or NULL if the body has it. */
static bool begin_message_call(struct reply_parser *p, const char *name, size_t body)
{
    const struct reply_format *format = p->syntax->format;
    begin_call(p, read_pattern);
    p->call.pattern = strchr(format->call, FIRST_MARKER_BYTE + MESSAGE_BODY) + 1;
    if (name) {
        p->at = (size_t)(name - p->input.data);
        take_name(p);
    }
    p->at = body;
    return (format->recipient && !p->call.tool) ? fail_call(p) : true;
}

static bool use_header(struct reply_parser *p, struct gguf_string header)
{
    const struct reply_syntax *syntax = p->syntax;
    const char *recipient = syntax->format->recipient;
    const char *found = recipient ? memmem(header.bytes, header.length, recipient, strlen(recipient)) : NULL;
    bool is_thought = ends_with(header, syntax->thought);
    if (found || (!is_thought && !ends_with(header, syntax->answer) && mentions(header, ADDRESS)))
        return begin_message_call(p, found ? found + strlen(recipient) : NULL, p->at + header.length);
    p->at += header.length;
    (is_thought ? begin_reasoning : pass_markup)(p);
    return proceed(p, YES, read_reply_text);
}

static bool read_header(struct reply_parser *p)
{
    const char *body = marker_text(p, MESSAGE_BODY);
    for (; p->n_header < MAX_HEADER_BYTES || p->syntax->enforces_calls; p->n_header++) {
        enum match ends = match_at(p, p->at + p->n_header, body);
        if (ends == MAYBE)
            return false;
        if (ends == YES)
            return use_header(p, (struct gguf_string){p->input.data + p->at, p->n_header + strlen(body)});
        if (p->at + p->n_header == p->input.length) { /* the reply was cut off here */
            p->at = p->input.length;
            break;
        }
    }
    return proceed(p, YES, read_reply_text);
}

/* The prompt has the first message's joiner. */
bool read_message(struct reply_parser *p)
{
    enum match joins = take(p, p->syntax->joiner);
    pass_markup(p);
    if (joins != NO)
        return joins == YES;
    enum match has_header =
        either(match_at(p, p->at, " " ADDRESS), either(match_at(p, p->at, marker_text(p, REASONING_START)),
                                                       match_at(p, p->at, marker_text(p, MESSAGE_BODY))));
    p->n_header = 0;
    return has_header != MAYBE && proceed(p, YES, has_header == YES ? read_header : read_reply_text);
}

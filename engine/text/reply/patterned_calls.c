/* Reads a call by its format's patterns. Any white space, or none, may stand where those have some. */
#include "engine/text/reply/internal.h"

/* Tags end only where something else follows, so the call's own end is what shows that none was cut off. */
static bool read_end(struct reply_parser *p)
{
    if (p->syntax->format->tags)
        add_text(p, p->call.arguments.length ? "}" : "{}");
    return finish_call(p);
}

/* The lead is followed by the name, and that by the pattern of the call. */
static bool read_name(struct reply_parser *p)
{
    p->call.pattern = p->syntax->format->call;
    return proceed(p, take_name(p), read_pattern);
}

bool read_pattern(struct reply_parser *p)
{
    struct call *call = &p->call;
    char wanted = *call->pattern;
    step_fn *next = read_pattern;
    enum match match = YES;
    if (!wanted)
        return proceed(p, YES, call->tool ? read_end : read_name);
    if (wanted == *JSON_ARGUMENTS) {
        next = read_json_arguments;
    } else if (wanted == *TAGGED_ARGUMENTS) {
        next = read_tagged_arguments;
    } else if (wanted == *QUOTED_ARGUMENTS) {
        next = read_quoted_arguments;
    } else if (wanted == *TOOL_NAME) {
        match = take_name(p);
    } else if (is_blank(wanted)) {
        skip_blanks(p, &p->at);
        match = p->at < p->input.length || p->is_last ? YES : MAYBE;
    } else if (!is_marker_byte(wanted)) {
        match = take(p, (char[2]){wanted});
    } else if (marker_of(wanted) == CALL_END && !p->syntax->format->tags) {
        next = read_call_end;
    } else {
        match = take(p, marker_text(p, marker_of(wanted)));
    }
    call->pattern += match == YES;
    return proceed(p, match, next);
}

/* A list's later calls have had their LIST_ITEM read, with which the lead begins. */
bool read_patterned_call(struct reply_parser *p)
{
    const struct reply_format *format = p->syntax->format;
    p->call.pattern = format->lead + p->call.is_listed;
    p->call.is_listed = format->markers[LIST_ITEM];
    return proceed(p, YES, read_pattern);
}

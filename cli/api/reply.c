#include "cli/api/reply.h"
#include "cli/api/tools.h"

#include <stdlib.h>
#include <string.h>

static const char reasoning_start[] = "<think>", reasoning_end[] = "</think>";
static const char call_start[] = "<tool_call>", call_end[] = "</tool_call>";

static bool ends_with(const char *bytes, size_t n_bytes, const char *tag)
{
    return n_bytes >= strlen(tag) && !memcmp(bytes + n_bytes - strlen(tag), tag, strlen(tag));
}

bool prompt_opens_reasoning(const char *prompt, size_t n_bytes)
{
    while (n_bytes && is_blank(prompt[n_bytes - 1]))
        n_bytes--;
    return ends_with(prompt, n_bytes, reasoning_start);
}

void reply_begin(struct reply *reply, bool is_in_reasoning, const json_t *tools, bool allows_many_calls)
{
    reply->tools = tools;
    reply->allows_many_calls = allows_many_calls;
    reply->place = is_in_reasoning ? REPLY_REASONING : REPLY_START;
    reply->follows_tag = is_in_reasoning;
}

/* ---- What is held back ---- */

static bool held_ends_with(const struct reply *reply, const char *tag)
{
    return ends_with(reply->held.bytes, reply->held.length, tag);
}

/* What was held is text after all. */
static void release_held(struct reply *reply)
{
    size_t n_dropped = reply->follows_tag && !reply->has_text ? reply->n_blanks : 0;
    struct buffer *text = reply->place == REPLY_REASONING ? &reply->reasoning : &reply->content;
    if (reply->held.length)
        buffer_append(text, reply->held.bytes + n_dropped, reply->held.length - n_dropped);
    reply->held.length = reply->n_blanks = 0;
    reply->follows_tag = false;
    reply->has_text = true;
    if (reply->place != REPLY_REASONING)
        reply->place = REPLY_CONTENT;
}

/* What was held is markup. */
static void drop_held(struct reply *reply, enum reply_place next)
{
    if (reply->place == REPLY_REASONING)
        reply->has_text = false;
    reply->held.length = reply->n_blanks = 0;
    reply->follows_tag = true;
    reply->place = next;
}

/* ---- Within a call ---- */

static void finish_call(struct reply *reply)
{
    size_t start = reply->n_blanks + strlen(call_start), end = reply->held.length - strlen(call_end);
    json_t *function;
    reply->lacks_memory |= !read_tool_call(&function, reply->held.bytes + start, end - start, reply->tools);
    if (!function) {
        release_held(reply);
        return;
    }
    reply->functions = appended(reply->functions ? reply->functions : json_array(), function);
    reply->lacks_memory |= !reply->functions;
    reply->n_functions++;
    drop_held(reply, reply->allows_many_calls ? REPLY_CONTENT : REPLY_OVER);
}

static void scan_json(struct call_scan *scan, char byte)
{
    if (byte == '\n') /* no string holds one, so a stray quote does not swallow the calls that follow */
        scan->is_in_value = false;
    else if (byte == '"' && !scan->is_escaped)
        scan->is_in_value = !scan->is_in_value;
    scan->is_escaped = scan->is_in_value && byte == '\\' && !scan->is_escaped;
}

/* Returns false if the byte shows that this is no call, and is left for the text. */
static bool take_call_byte(struct reply *reply, char byte)
{
    struct call_scan *scan = &reply->scan;
    if (!scan->format && !is_blank(byte)) {
        if (byte != '{' && byte != '<') {
            release_held(reply);
            return false;
        }
        scan->format = byte;
    }
    buffer_append(&reply->held, &byte, 1);
    if (scan->format == '{')
        scan_json(scan, byte);
    else if (held_ends_with(reply, scan->is_in_value ? PARAMETER_END : PARAMETER_START))
        scan->is_in_value = !scan->is_in_value;
    if (!scan->is_in_value && held_ends_with(reply, call_end))
        finish_call(reply);
    return true;
}

/* ---- Within text ---- */

/* Whether the byte continues `tag` from what is held. */
static bool continues(const struct reply *reply, const char *tag, char byte)
{
    size_t n_matched = reply->held.length - reply->n_blanks;
    return n_matched < strlen(tag) && tag[n_matched] == byte &&
           (!n_matched || !memcmp(reply->held.bytes + reply->n_blanks, tag, n_matched));
}

static bool continues_any_tag(const struct reply *reply, char byte)
{
    if (reply->place == REPLY_REASONING)
        return continues(reply, reasoning_end, byte);
    return (reply->place == REPLY_START && continues(reply, reasoning_start, byte)) ||
           (reply->tools && continues(reply, call_start, byte));
}

static void take_text_byte(struct reply *reply, char byte)
{
    /* A tag has no second '<', so none can begin within the part that failed to match. */
    if (reply->held.length > reply->n_blanks && !continues_any_tag(reply, byte))
        release_held(reply);
    bool is_of_tag = continues_any_tag(reply, byte);
    buffer_append(&reply->held, &byte, 1);
    if (reply->held.is_incomplete)
        return;

    if (is_blank(byte)) {
        reply->n_blanks++;
    } else if (!is_of_tag) {
        release_held(reply);
    } else if (held_ends_with(reply, reasoning_start)) {
        drop_held(reply, REPLY_REASONING);
    } else if (held_ends_with(reply, reasoning_end)) {
        drop_held(reply, REPLY_CONTENT);
    } else if (held_ends_with(reply, call_start)) {
        reply->place = REPLY_CALL;
        reply->scan = (struct call_scan){0};
    }
}

void reply_push(struct reply *reply, const char *bytes, size_t n_bytes)
{
    for (size_t i = 0; i < n_bytes && reply->place != REPLY_OVER; i++)
        if (reply->place != REPLY_CALL || !take_call_byte(reply, bytes[i]))
            take_text_byte(reply, bytes[i]);
}

void reply_end(struct reply *reply)
{
    if (!reply->follows_tag || reply->held.length > reply->n_blanks)
        release_held(reply);
}

/* ---- Results ---- */

bool reply_is_incomplete(const struct reply *reply)
{
    return reply->lacks_memory || reply->held.is_incomplete || reply->reasoning.is_incomplete ||
           reply->content.is_incomplete;
}

void reply_empty(struct reply *reply)
{
    reply->reasoning.length = reply->content.length = 0;
    json_decref(reply->functions);
    reply->functions = NULL;
}

void reply_free(struct reply *reply)
{
    free(reply->reasoning.bytes);
    free(reply->content.bytes);
    free(reply->held.bytes);
    json_decref(reply->functions);
}

/* Reasoning and text, and the beginning and end of a call. White space beside markup is markup too, except in
 * an answer that a grammar binds. */
#include "engine/text/reply/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* ---- Input ---- */

enum match match_at(const struct reply_parser *p, size_t offset, const char *text)
{
    if (!text || !*text)
        return NO;
    for (; *text; text++, offset++) {
        if (offset == p->input.length)
            return p->is_last ? NO : MAYBE;
        if (p->input.data[offset] != *text)
            return NO;
    }
    return YES;
}

enum match take(struct reply_parser *p, const char *text)
{
    enum match match = match_at(p, p->at, text);
    p->at += match == YES ? strlen(text) : 0;
    return match;
}

enum match either(enum match first, enum match second)
{
    return first != NO ? first : second;
}

void skip_blanks(const struct reply_parser *p, size_t *offset)
{
    while (*offset < p->input.length && is_blank(p->input.data[*offset]))
        ++*offset;
}

const char *marker_text(const struct reply_parser *p, enum marker marker)
{
    return p->syntax->markers[marker].text;
}

json_t *parse_json(struct reply_parser *p, const char *bytes, size_t n_bytes)
{
    errno = 0;
    json_t *value = json_loadb(bytes ? bytes : "", n_bytes,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES |
                                   JSON_DECODE_INT_AS_REAL, /* so that no integer is too long */
                               NULL);
    p->lacks_memory |= !value && errno == ENOMEM;
    return value;
}

/* ---- Output ---- */

static void emit(const struct reply_parser *p, enum part_kind kind, const char *bytes, size_t n_bytes)
{
    p->on_part(p->user, kind, (struct gguf_string){bytes, n_bytes});
}

/* Passes on what is held, up to `end`. Outside markup a marker's byte is nothing, as any control token is. */
static void pass(struct reply_parser *p, enum part_kind kind, size_t end)
{
    for (; p->n_passed < end; p->n_passed++) {
        const char *byte = p->input.data + p->n_passed;
        if (!is_marker_byte(*byte)) {
            emit(p, kind, byte, 1);
        } else if (kind == PART_MARKUP) {
            const char *spelling = p->syntax->markers[marker_of(*byte)].spelling;
            emit(p, kind, spelling, strlen(spelling));
        }
    }
}

void pass_markup(struct reply_parser *p)
{
    pass(p, PART_MARKUP, p->at);
    p->follows_markup = true;
}

static bool is_verbatim(const struct reply_parser *p)
{
    return p->syntax->binds_answer && !p->is_reasoning && !p->has_calls;
}

static void pass_text(struct reply_parser *p)
{
    if (p->follows_markup && !p->has_text && !is_verbatim(p)) {
        size_t end = p->n_passed;
        skip_blanks(p, &end);
        pass(p, PART_MARKUP, end);
    }
    pass(p, p->is_reasoning ? PART_REASONING : PART_TEXT, p->at);
    p->follows_markup = false;
    p->has_text = true;
}

/* ---- Calls ---- */

static enum match begins_call(const struct reply_parser *p)
{
    const struct reply_syntax *syntax = p->syntax;
    const struct reply_format *format = syntax->format;
    if (!syntax->n_tools || p->at < p->first_call)
        return NO;
    if (p->is_reasoning && (syntax->enforces_calls || format->is_whole_answer))
        return match_at(p, p->at, syntax->call_opening);
    if (p->has_text && (is_verbatim(p) || format->is_whole_answer))
        return NO;
    return either(match_at(p, p->at, marker_text(p, CALL_START)),
                  match_at(p, p->at, p->is_reasoning ? NULL : format->bare_start));
}

void begin_call(struct reply_parser *p, step_fn *reader)
{
    p->lacks_memory |= p->call.arguments.lacks_memory;
    free(p->call.arguments.data);
    bool may_be_talk = p->is_reasoning && !p->syntax->enforces_calls;
    p->call = (struct call){.start = p->at, .is_held = p->syntax->holds_calls || may_be_talk};
    p->step = reader;
}

enum match take_name(struct reply_parser *p)
{
    for (const struct reply_tool *tool = p->syntax->tools; tool < p->syntax->tools + p->syntax->n_tools;
         tool++) {
        size_t end = p->at + strlen(tool->name);
        enum match match = match_at(p, p->at, tool->name);
        if (match == YES && end == p->input.length)
            match = p->is_last ? NO : MAYBE;
        else if (match == YES && !is_marker_byte(p->input.data[end]) &&
                 !strchr(p->syntax->format->name_ends, p->input.data[end]))
            match = NO;
        if (match == YES) {
            p->call.tool = tool;
            p->at = end;
        }
        if (match != NO)
            return match;
    }
    return NO;
}

void begin_reasoning(struct reply_parser *p)
{
    pass_markup(p);
    p->is_reasoning = true;
    p->has_text = false;
}

static void end_reasoning(struct reply_parser *p)
{
    p->has_text &= !p->is_reasoning;
    p->is_reasoning = false;
}

void open_call(struct reply_parser *p)
{
    struct call *call = &p->call;
    if (call->is_held || call->is_open)
        return;
    call->is_open = p->has_calls = true;
    p->is_unclosed |= p->is_reasoning;
    end_reasoning(p);
    pass_markup(p);
    emit(p, PART_CALL, call->tool->name, strlen(call->tool->name));
    if (call->arguments.length)
        emit(p, PART_ARGUMENTS, call->arguments.data, call->arguments.length);
}

static bool leave_call(struct reply_parser *p, step_fn *next)
{
    pass_markup(p);
    p->call.is_open = false;
    p->step = p->syntax->allows_one_call ? NULL : next;
    return true;
}

bool fail_call(struct reply_parser *p)
{
    if (p->call.is_open)
        return leave_call(p, read_reply_text);
    p->first_call = p->at > p->call.start ? p->at : p->at + 1;
    p->at = p->call.start;
    p->step = read_reply_text;
    return true;
}

bool proceed(struct reply_parser *p, enum match match, step_fn *next)
{
    if (match == YES)
        p->step = next;
    return match == NO ? fail_call(p) : match == YES;
}

/* After one of a list of calls. */
static bool read_list(struct reply_parser *p)
{
    skip_blanks(p, &p->at);
    enum match has_next = take(p, marker_text(p, LIST_ITEM));
    enum match ends = has_next == NO ? take(p, marker_text(p, LIST_END)) : NO;
    if (either(has_next, ends) == MAYBE)
        return false;
    p->step = read_reply_text;
    if (either(has_next, ends) == YES)
        pass_markup(p);
    if (has_next == YES) {
        begin_call(p, p->call.pattern ? read_patterned_call : read_object_call);
        p->call.is_listed = true;
    }
    return true;
}

bool finish_call(struct reply_parser *p)
{
    struct call *call = &p->call;
    if (!p->syntax->enforces_calls) {
        json_t *arguments = parse_json(p, call->arguments.data, call->arguments.length);
        bool is_object = json_is_object(arguments);
        json_decref(arguments);
        if (!is_object)
            return fail_call(p);
    }
    call->is_held = false;
    open_call(p);
    emit(p, PART_CALL_END, "", 0);
    return leave_call(p, call->is_listed ? read_list : read_reply_text);
}

/* CALL_END may be missing at the reply's end, and where CALL_START was. */
bool read_call_end(struct reply_parser *p)
{
    struct call *call = &p->call;
    const char *marker = marker_text(p, CALL_END);
    if (!*marker)
        return finish_call(p);
    call->lookahead = call->lookahead > p->at ? call->lookahead : p->at;
    skip_blanks(p, &call->lookahead);
    enum match match = match_at(p, call->lookahead, marker);
    if (match == MAYBE)
        return false;
    if (match == YES)
        p->at = call->lookahead + strlen(marker);
    return match == YES || !call->has_marker || call->lookahead == p->input.length ? finish_call(p)
                                                                                   : fail_call(p);
}

/* ---- Reasoning and text ---- */

static bool read_gap(struct reply_parser *p)
{
    enum match match = p->gap < p->syntax->max_gap ? take(p, "\n") : NO;
    p->gap += match == YES;
    pass_markup(p);
    if (match == NO)
        p->step = read_reply_text;
    return match != MAYBE;
}

/* White space waits only if it could turn out to be markup, since it may be a stop string. */
static bool holds_blanks(const struct reply_parser *p)
{
    return !is_verbatim(p) && (p->is_reasoning || p->syntax->n_tools || (p->follows_markup && !p->has_text));
}

/* In a format with a thought of its own, the marker also ends text, or strays into it. A bound answer may
 * spell it, but calls may take that answer's place. */
static bool may_close(const struct reply_parser *p)
{
    const struct reply_syntax *syntax = p->syntax;
    return p->is_reasoning || p->is_unclosed ||
           (syntax->format->thought && (!is_verbatim(p) || (syntax->n_tools && !p->has_text)));
}

/* What begins another thought or message within free text, or NULL. A grammar knows no such message. */
static const char *late_opening(const struct reply_parser *p)
{
    const struct reply_syntax *syntax = p->syntax;
    if (!syntax->format->thought || p->is_reasoning || syntax->binds_answer)
        return NULL;
    return !*syntax->joiner ? syntax->thought : syntax->enforces_calls ? NULL : syntax->joiner;
}

static step_fn read_beginning;

bool read_reply_text(struct reply_parser *p)
{
    if (p->at == p->input.length) {
        if (p->is_last && p->follows_markup)
            pass_markup(p);
        else if (p->is_last)
            pass_text(p);
        return false;
    }
    enum match closes = may_close(p) ? take(p, marker_text(p, REASONING_END)) : NO;
    enum match opens = closes == NO ? match_at(p, p->at, late_opening(p)) : NO;
    enum match calls = either(closes, opens) == NO ? begins_call(p) : NO;
    if (closes == MAYBE || opens == MAYBE || calls == MAYBE)
        return false;
    if (closes == YES) {
        p->is_unclosed = false;
        end_reasoning(p);
        p->step = *p->syntax->joiner ? read_message : read_gap;
    } else if (opens == YES) {
        p->step = *p->syntax->joiner ? read_message : read_beginning;
    } else if (calls == YES) {
        begin_call(p, p->syntax->format->read_call);
        p->call.has_marker = take(p, marker_text(p, CALL_START)) == YES;
    } else if (!is_blank(p->input.data[p->at++]) || !holds_blanks(p)) {
        pass_text(p);
    }
    return true;
}

static bool read_beginning(struct reply_parser *p)
{
    if (!p->syntax->binds_answer)
        skip_blanks(p, &p->at);
    enum match opens = take(p, p->syntax->thought);
    if (opens == MAYBE)
        return false;
    if (opens == YES)
        begin_reasoning(p);
    p->step = read_reply_text;
    return true;
}

/* ---- The parser ---- */

struct reply_parser *reply_parser_open(const struct reply_syntax *syntax, enum reply_phase phase,
                                       part_fn *on_part, void *user)
{
    struct reply_parser *p = malloc(sizeof *p);
    if (p)
        *p = (struct reply_parser){.syntax = syntax,
                                   .on_part = on_part,
                                   .user = user,
                                   .step = phase != BEFORE_REASONING ? read_reply_text
                                           : *syntax->joiner         ? read_message
                                                                     : read_beginning,
                                   .is_reasoning = phase == IN_REASONING,
                                   .follows_markup = phase == IN_REASONING};
    return p;
}

void reply_parser_close(struct reply_parser *p)
{
    if (!p)
        return;
    free(p->input.data);
    free(p->call.arguments.data);
    free(p);
}

enum status reply_parser_push(struct reply_parser *p, struct gguf_string bytes, bool is_last,
                              struct error *err)
{
    bytes_append(&p->input, bytes.bytes, bytes.length);
    p->is_last = is_last;
    while (p->step && p->step(p))
        continue;
    if (p->call.is_open)
        pass_markup(p);
    if (p->lacks_memory || p->input.lacks_memory || p->call.arguments.lacks_memory)
        return fail(err, ERR_MEMORY, "out of memory for the reply");
    return STATUS_OK;
}

bool reply_parser_is_over(const struct reply_parser *p)
{
    return !p->step;
}

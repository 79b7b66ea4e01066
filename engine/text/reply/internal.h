/* What the files of this folder share. The parser is a chain of steps over the input. */
#pragma once

#include "engine/text/reply/bytes.h"
#include "engine/text/reply/parser.h"

#define FUNCTION_START "<function="
#define FUNCTION_END "</function>"
#define PARAMETER_START "<parameter="

static inline enum marker marker_of(char byte)
{
    return (unsigned char)byte - FIRST_MARKER_BYTE;
}

/* Of the plain text that a pattern begins with. */
static inline size_t plain_length(const char *pattern)
{
    size_t length = 0;
    while ((unsigned char)pattern[length] > *ID_CHARACTERS && !is_marker_byte(pattern[length]))
        length++;
    return length;
}

/* Offsets are into the input. */
struct call {
    size_t start;
    bool has_marker, is_listed;
    bool is_held; /* nothing of it is passed on until it is whole */
    bool is_open; /* it has been passed on, and so cannot become text any more */
    const struct reply_tool *tool;
    struct bytes arguments;
    size_t value_start; /* of the key or value that is being read */
    size_t lookahead;   /* how far white space has been searched without being read */

    const char *pattern; /* what is left of the one that is being followed, or NULL */

    /* In JSON, and in Gemma's kind of it. */
    enum { MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_IGNORED } member;
    size_t depth;
    bool is_in_string, is_escaped, is_copied;

    /* In tags. */
    unsigned types; /* of the parameter */
    enum { VALUE_STRING, VALUE_JSON, VALUE_UNDECIDED } value;
};

struct reply_parser {
    const struct reply_syntax *syntax;
    part_fn *on_part;
    void *user;
    step_fn *step; /* NULL once the reply is over */

    struct bytes input;
    size_t n_passed, at; /* what lies between these has been read, and is held back */
    size_t first_call;   /* none begins before this: a failed call is read again only once, as text */
    bool is_last, lacks_memory;

    bool is_reasoning;
    bool is_unclosed;    /* a call ended the reasoning, whose marker may still come */
    bool follows_markup; /* and nothing but white space */
    bool has_text;       /* in the reasoning, or after it in the answer */
    bool has_calls;
    int32_t gap;
    size_t n_header; /* the bytes of a header that have been searched for its end */
    struct call call;
};

/* ---- parser.c ---- */

enum match { NO, YES, MAYBE };

/* An empty or NULL text never matches. */
enum match match_at(const struct reply_parser *p, size_t offset, const char *text);
enum match take(struct reply_parser *p, const char *text);
enum match either(enum match first, enum match second);
void skip_blanks(const struct reply_parser *p, size_t *offset);

const char *marker_text(const struct reply_parser *p, enum marker marker);

/* Reads a tool's name, if a marker or one of the format's name_ends follows it. */
enum match take_name(struct reply_parser *p);

void pass_markup(struct reply_parser *p); /* all that is held */
void begin_reasoning(struct reply_parser *p);
void begin_call(struct reply_parser *p, step_fn *reader);

/* These return what a step does. The first goes on with `next` on a match, and fails the call without one. */
bool proceed(struct reply_parser *p, enum match match, step_fn *next);
bool fail_call(struct reply_parser *p);

void open_call(struct reply_parser *p);

/* NULL if those bytes are not JSON. */
json_t *parse_json(struct reply_parser *p, const char *bytes, size_t n_bytes);

step_fn read_reply_text, finish_call, read_call_end;

/* ---- arguments.c ---- */

void add_arguments(struct reply_parser *p, const char *bytes, size_t n_bytes);
void add_text(struct reply_parser *p, const char *text);
void add_escaped(struct reply_parser *p, size_t start, size_t end); /* that input, within a JSON string */

/* JSON's spelling of a constant that is written as Python does, or else the text itself. */
struct gguf_string from_python(struct gguf_string text);

/* ---- The readers ---- */

step_fn read_message;                                             /* messages.c */
step_fn read_patterned_call, read_pattern;                        /* patterned_calls.c */
step_fn read_object_call, read_mistral_call, read_json_arguments; /* json_calls.c */
step_fn read_qwen_call, read_tagged_arguments;                    /* tagged_calls.c */
step_fn read_quoted_arguments;                                    /* quoted_calls.c */

/* ---- formats.c and syntax.c ---- */

bool mentions(struct gguf_string template, const char *text);
const struct reply_tool *find_tool(const struct reply_syntax *syntax, const char *name);
enum status load_json(json_t **value, const char *text, const char *what, struct error *err);

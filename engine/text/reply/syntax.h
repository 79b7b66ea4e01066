/* How a model writes its reasoning, its answer and its calls to tools. A format is a family's way of doing
 * so. A syntax is a format joined with a vocabulary, the tools, and what a request demands.
 *
 *   formats.c    the table of formats
 *   syntax.c     makes a syntax
 *   grammar.c    the grammar of the replies that it allows
 *   reasoning.c  follows tokens in and out of the reasoning
 *   parser.c     splits a reply into parts, with messages.c for headers and *_calls.c for the calls */
#pragma once

#include "engine/text/grammar/grammar.h"

#include <jansson.h>

enum marker {
    REASONING_START,
    REASONING_END, /* in a reply of messages, the end of any but the last */
    CALL_START,
    CALL_END,
    CALL_ID,
    CALL_ARGUMENTS,
    LIST_ITEM, /* begins a further call, where one CALL_START begins a list of them */
    LIST_END,
    QUOTE,
    MESSAGE_START,
    MESSAGE_BODY, /* ends a message's header */
    N_MARKERS
};

/* A marker that is a control token has no text. It stands in a reply as this byte plus its number, which
 * UTF-8 never uses, so that text which only spells the marker is not taken for it. */
enum { FIRST_MARKER_BYTE = 0x100 - N_MARKERS };
_Static_assert(FIRST_MARKER_BYTE >= 0xF5, "UTF-8 uses the bytes below");

static inline bool is_marker_byte(char byte)
{
    return (unsigned char)byte >= FIRST_MARKER_BYTE;
}

/* These stand in a format's patterns, beside plain text and the bytes of markers. */
#define JSON_ARGUMENTS "\1"
#define TAGGED_ARGUMENTS "\2"
#define QUOTED_ARGUMENTS "\3"
#define TOOL_NAME "\4"
#define ID_CHARACTERS "\5"

struct reply_parser;

/* Reads some of the input, and names the next step. Returns false if it must wait for more. */
typedef bool step_fn(struct reply_parser *p);

struct reply_format {
    const char *name;
    const char *signs[2];           /* a template has this format if it holds these */
    const char *markers[N_MARKERS]; /* those of reasoning may be left to the template */
    const char *thought;            /* the pattern that opens reasoning, if REASONING_START alone does not */
    const char *bare_start;         /* what begins a call without CALL_START; may be NULL */
    bool is_whole_answer;           /* a call is all of the answer, so there is one at most */
    int32_t id_length;              /* of the only ids that the template takes back, or 0 */
    step_fn *read_call;             /* from after any CALL_START */
    const char *name_ends;          /* the characters that may follow a tool's name, beside markers */
    const struct grammar_tags *tags;
    /* Patterns: CALL_START lead NAME call, then any number of separator NAME call, and the
     * closing. With a NULL lead, calls cannot be enforced. */
    const char *lead, *call, *separator, *closing;

    /* These are set where a reply is a series of messages, each with a header. */
    const char *joiner;    /* the pattern before a header, with which a prompt ends too */
    const char *answer;    /* the answer's header */
    const char *recipient; /* what comes before the tool's name in a header; NULL if the body names it */
};

/* The last format fits any template. */
const struct reply_format *detect_format(struct gguf_string template);

struct reply_tool {
    const char *name;
    const json_t *parameters; /* may be NULL */
    bool is_strict;
    bool is_loose; /* the grammar could not enforce its schema, and allows any object */
};

/* What a request asks for. Any string may be NULL. */
struct reply_demands {
    const char *json_schema, *regex, *gbnf;
    bool is_chat;
    struct gguf_string template;
    const char *tools, *required_tool;
    bool requires_call, allows_one_call, holds_calls;
};

enum { MAX_MARKER_BYTES = 32 };

/* Immutable once it is compiled, so threads may share it. */
struct reply_syntax {
    const struct reply_format *format;
    const struct tokenizer *tokenizer;
    struct {
        const char *spelling;
        char text[MAX_MARKER_BYTES]; /* as it stands in a reply; empty if the format has none */
        int32_t token;               /* -1 unless it is a control token */
        bool is_one_token;
    } markers[N_MARKERS];
    /* The format's patterns, as they stand in a reply. */
    char thought[MAX_MARKER_BYTES], joiner[MAX_MARKER_BYTES], answer[MAX_MARKER_BYTES];
    char call_opening[MAX_MARKER_BYTES]; /* CALL_START and the lead's first text: more than a mention of the
                                            marker */

    json_t *tools_json;
    struct reply_tool *tools;
    size_t n_tools;
    bool allows_one_call, holds_calls;

    bool enforces_calls;    /* the grammar does, so the parser need neither check nor forgive */
    bool binds_answer;      /* the answer is no free text, so not a byte of it may be dropped */
    bool expects_reasoning; /* template and vocabulary know it, so it may come before a bound answer too */
    int32_t max_gap;        /* the line feeds that may part the reasoning from a bound answer */
};

/* Borrows the tokenizer. Close the syntax even after a failure. */
enum status reply_syntax_open(struct reply_syntax *syntax, const struct reply_demands *demands,
                              const struct tokenizer *tokenizer, struct error *err);
void reply_syntax_close(struct reply_syntax *syntax);

/* The tokens that cut reasoning short. They are the caller's to free. */
enum status reply_closing_tokens(const struct reply_syntax *syntax, int32_t **tokens, size_t *n_tokens,
                                 struct error *err);

/* What a token adds to a reply: a marker's byte, or else its piece. */
struct gguf_string reply_piece(const struct reply_syntax *syntax, int32_t token);

/* Where a reply stands. Before it begins, it may still open its reasoning. In a reply of messages, a header
 * comes next in that phase, and a body in the others. */
enum reply_phase { BEFORE_REASONING, IN_REASONING, AFTER_REASONING, N_PHASES };

/* ---- grammar.c ---- */

/* One grammar serves every prompt: its first token, which is never generated, selects the phase. */
struct reply_grammar {
    struct grammar *grammar;
    int32_t selectors[N_PHASES];
};

/* For a syntax that enforces calls or binds the answer. Sets its max_gap, and which tools are loose. */
enum status reply_grammar_compile(struct reply_grammar *out, struct reply_syntax *syntax,
                                  const struct reply_demands *demands,
                                  const struct grammar_vocabulary *vocabulary, struct error *err);

/* ---- reasoning.c ---- */

/* A value, so that a copy can go on through drafts. */
struct reasoning {
    enum reply_phase phase;
    int32_t n_tokens;            /* within it */
    size_t n_matched;            /* of what opens it */
    char tail[MAX_MARKER_BYTES]; /* the latest bytes */
};

enum reply_phase phase_after_prompt(const struct reply_syntax *syntax, const int32_t *prompt,
                                    size_t n_prompt);
void reasoning_advance(struct reasoning *reasoning, const struct reply_syntax *syntax, int32_t token);
bool reasoning_is_within_character(const struct reasoning *reasoning);

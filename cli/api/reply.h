/* Splits generated text into reasoning, content and tool calls. It takes a byte at a time, so the result does
 * not depend on how the text arrives. Before its end, only tags and the white space beside them are dropped.
 */
#pragma once

#include "cli/api/text.h"

enum reply_place { REPLY_START, REPLY_REASONING, REPLY_CONTENT, REPLY_CALL, REPLY_OVER };

/* How far a tool call has come. A closing tag within a string or a value does not end it. */
struct call_scan {
    char format; /* its first byte: '{' or '<' */
    bool is_in_value, is_escaped;
};

struct reply {
    /* What is certain, since the last reply_empty. */
    struct buffer reasoning, content;
    json_t *functions;  /* an array of {"name", "arguments"}; NULL for none */
    size_t n_functions; /* since the start */

    const json_t *tools;
    bool allows_many_calls;
    enum reply_place place;
    struct buffer held; /* n_blanks of white space, then what may become a tag or a call */
    size_t n_blanks;
    bool follows_tag; /* nothing but white space has come since one */
    bool has_text;    /* in this place, so that white space parts it from what follows */
    struct call_scan scan;
    bool lacks_memory;
};

bool prompt_opens_reasoning(const char *prompt, size_t n_bytes);

/* For a zeroed reply. Without `tools`, OpenAI's array, there are no calls. Unless many are allowed, the first
 * ends the reply. */
void reply_begin(struct reply *reply, bool is_in_reasoning, const json_t *tools, bool allows_many_calls);
void reply_push(struct reply *reply, const char *bytes, size_t n_bytes);
void reply_end(struct reply *reply);

/* Memory ran out at some point. */
bool reply_is_incomplete(const struct reply *reply);
void reply_empty(struct reply *reply);
void reply_free(struct reply *reply);

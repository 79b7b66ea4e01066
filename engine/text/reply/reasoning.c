/* Follows tokens in and out of the reasoning, for its budget and for the grammar. Unlike the parser, it
 * decides at once and allocates nothing. */
#include "engine/text/reply/bytes.h"
#include "engine/text/reply/syntax.h"
#include "engine/text/tokenizer/utf8.h"

#include <string.h>

static void remember(struct reasoning *reasoning, char byte)
{
    memmove(reasoning->tail, reasoning->tail + 1, MAX_MARKER_BYTES - 1);
    reasoning->tail[MAX_MARKER_BYTES - 1] = byte;
}

static bool ends_with(const struct reasoning *reasoning, const char *text)
{
    size_t length = strlen(text);
    return length && !memcmp(reasoning->tail + MAX_MARKER_BYTES - length, text, length);
}

enum reply_phase phase_after_prompt(const struct reply_syntax *syntax, const int32_t *prompt, size_t n_prompt)
{
    struct reasoning seen = {0};
    for (size_t i = n_prompt > MAX_MARKER_BYTES ? n_prompt - MAX_MARKER_BYTES : 0; i < n_prompt; i++) {
        struct gguf_string piece = reply_piece(syntax, prompt[i]);
        if (!piece.length) /* a control token, after which the marker would belong to an earlier turn */
            remember(&seen, '\0');
        for (size_t j = 0; j < piece.length; j++)
            if (!is_blank(piece.bytes[j]))
                remember(&seen, piece.bytes[j]);
    }
    if (ends_with(&seen, syntax->thought + is_blank(*syntax->thought)))
        return IN_REASONING;
    if (*syntax->joiner && !ends_with(&seen, syntax->joiner))
        return AFTER_REASONING;
    bool may_reason = !syntax->binds_answer ||
                      (syntax->expects_reasoning && !ends_with(&seen, syntax->markers[REASONING_END].text));
    return may_reason ? BEFORE_REASONING : AFTER_REASONING;
}

static void take_byte(struct reasoning *reasoning, const struct reply_syntax *syntax, char byte)
{
    const char *start = syntax->thought;
    if (reasoning->phase == IN_REASONING) {
        remember(reasoning, byte);
        if (ends_with(reasoning, syntax->markers[REASONING_END].text) ||
            (syntax->n_tools && ends_with(reasoning, syntax->call_opening)))
            reasoning->phase = AFTER_REASONING;
    } else if (reasoning->phase == AFTER_REASONING) {
        remember(reasoning, byte);
        if (!syntax->binds_answer && !syntax->enforces_calls && ends_with(reasoning, syntax->joiner))
            *reasoning =
                (struct reasoning){.n_tokens = reasoning->n_tokens}; /* the next message may think too */
    } else if (byte == start[reasoning->n_matched]) {
        if (!start[++reasoning->n_matched])
            reasoning->phase = IN_REASONING;
    } else if (reasoning->n_matched || syntax->binds_answer || !is_blank(byte)) {
        reasoning->phase = AFTER_REASONING;
    }
}

void reasoning_advance(struct reasoning *reasoning, const struct reply_syntax *syntax, int32_t token)
{
    struct gguf_string piece = reply_piece(syntax, token);
    reasoning->n_tokens += reasoning->phase == IN_REASONING;
    for (size_t i = 0; i < piece.length; i++)
        take_byte(reasoning, syntax, piece.bytes[i]);
}

bool reasoning_is_within_character(const struct reasoning *reasoning)
{
    for (size_t n_bytes = 1; n_bytes < 4; n_bytes++)
        if (utf8_next(reasoning->tail + MAX_MARKER_BYTES - n_bytes, n_bytes).state == UTF8_UNFINISHED)
            return true;
    return false;
}

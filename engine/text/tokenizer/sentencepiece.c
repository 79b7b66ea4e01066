/* SentencePiece. A fragment starts as one symbol a character, and neighbours join if together they spell a
 * token, the highest score first. A character that is left without a token becomes byte tokens.
 *
 * Gemma 4 is spelt the same, but joins by rules. Those keep line feeds apart from all else, and make one
 * token of any run of them that has one, so its text need not be cut into lines first. */
#include "engine/text/tokenizer/internal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* U+2581, which spellings have in place of a space. */
static const char space_mark[] = {'\xe2', '\x96', '\x81'};

enum status sentencepiece_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    const struct gguf_value *scores;
    if (find_array(&scores, file, TOKENIZER_KEY("scores"), err))
        return err->status;
    if (scores->count != (size_t)t->facts.n_tokens)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("scores") " has %zu entries for %d tokens", scores->count,
                    t->facts.n_tokens);
    for (size_t id = 0; id < scores->count; id++) {
        double score;
        if (!gguf_real_at(scores, id, &score) || isnan(score))
            return fail(err, ERR_FORMAT, TOKENIZER_KEY("scores") ": entry %zu is not a number", id);
        t->tokens[id].score = (float)score;
    }
    return STATUS_OK;
}

size_t sentencepiece_decode(char *piece, struct gguf_string spelling)
{
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        if (spelling.length - at >= sizeof space_mark &&
            memcmp(spelling.bytes + at, space_mark, sizeof space_mark) == 0) {
            piece[length++] = ' ';
            at += sizeof space_mark;
        } else {
            piece[length++] = spelling.bytes[at++];
        }
    }
    return length;
}

static struct gguf_string spell(char *out, struct gguf_string text, bool with_space_prefix)
{
    char *end = with_space_prefix ? mempcpy(out, space_mark, sizeof space_mark) : out;
    for (size_t i = 0; i < text.length; i++) {
        if (text.bytes[i] == ' ')
            end = mempcpy(end, space_mark, sizeof space_mark);
        else
            *end++ = text.bytes[i];
    }
    return (struct gguf_string){out, (size_t)(end - out)};
}

/* Plain text must not become a control token, a filler or a byte token by spelling one. */
static int32_t find_text_token(const struct tokenizer *t, struct gguf_string spelling)
{
    int32_t id = vocabulary_find(t, spelling);
    if (id == NO_TOKEN)
        return NO_TOKEN;
    return t->tokens[id].type == TOKEN_NORMAL || t->tokens[id].type == TOKEN_USER_DEFINED ? id : NO_TOKEN;
}

static struct join join_by_score(const struct tokenizer *t, int32_t left, int32_t right,
                                 struct gguf_string joined)
{
    (void)left;
    (void)right;
    int32_t id = find_text_token(t, joined);
    return (struct join){id, id == NO_TOKEN ? 0 : -t->tokens[id].score};
}

static enum status emit_bytes(struct encoder *e, struct gguf_string character, struct gguf_string fragment)
{
    for (size_t i = 0; i < character.length; i++) {
        uint8_t byte = (uint8_t)character.bytes[i];
        if (e->tokenizer->byte_tokens[byte] == NO_TOKEN) {
            const char *found = memmem(fragment.bytes, fragment.length, character.bytes, character.length);
            return refuse_byte(e, byte, found ? found + i : fragment.bytes);
        }
        if (emit_token(e, e->tokenizer->byte_tokens[byte]))
            return e->err->status;
    }
    return STATUS_OK;
}

static enum status encode_spelled(struct encoder *e, struct gguf_string spelled, struct gguf_string fragment)
{
    if (merge_reserve(e, spelled.length))
        return e->err->status;
    for (size_t at = 0; at < spelled.length;) {
        struct gguf_string character = {spelled.bytes + at,
                                        utf8_next(spelled.bytes + at, spelled.length - at).length};
        e->symbols[at].token = find_text_token(e->tokenizer, character);
        e->symbols[at].next = (int32_t)(at + character.length);
        at += character.length;
    }
    merge_symbols(e, spelled, e->tokenizer->rule_slots ? join_by_rule : join_by_score);
    for (int32_t at = 0; at < (int32_t)spelled.length; at = e->symbols[at].next) {
        struct symbol symbol = e->symbols[at];
        struct gguf_string text = {spelled.bytes + at, (size_t)(symbol.next - at)};
        if (symbol.token == NO_TOKEN ? emit_bytes(e, text, fragment) : emit_token(e, symbol.token))
            return e->err->status;
    }
    return STATUS_OK;
}

enum status sentencepiece_encode(struct encoder *e, struct gguf_string fragment)
{
    char *buffer = malloc((fragment.length + 1) * sizeof space_mark);
    if (!buffer)
        return fail(e->err, ERR_MEMORY, "out of memory for tokenizing %zu bytes", fragment.length);
    enum status status =
        encode_spelled(e, spell(buffer, fragment, e->tokenizer->adds_space_prefix), fragment);
    free(buffer);
    return status;
}

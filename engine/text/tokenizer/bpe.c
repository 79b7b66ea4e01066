/* Byte-level BPE. A word starts as one symbol a byte, and a ranked list of rules joins neighbours. */
#include "engine/text/tokenizer/internal.h"

/* Spellings give each byte a visible character. Those visible in Latin-1 stand for themselves; the other
 * 68 (0 to 32, 127 to 160, and 173) take the code points from 256 on, in that order. */
static int byte_to_code_point(int byte)
{
    if (byte <= 32)
        return 256 + byte;
    if (byte >= 127 && byte <= 160)
        return 289 + byte - 127;
    return byte == 173 ? 323 : byte;
}

/* -1 for a character that spells no byte. */
static int code_point_to_byte(int code_point)
{
    if (code_point < 256)
        return code_point;
    if (code_point < 289)
        return code_point - 256;
    if (code_point < 323)
        return code_point - 289 + 127;
    return code_point == 323 ? 173 : -1;
}

/* Writes at most two bytes for each of the text's. */
static struct gguf_string spell(char *out, struct gguf_string text)
{
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++) {
        int code_point = byte_to_code_point((uint8_t)text.bytes[i]);
        if (code_point >= 0x80)
            out[length++] = (char)(0xc0 | code_point >> 6);
        out[length++] = (char)(code_point >= 0x80 ? 0x80 | (code_point & 63) : code_point);
    }
    return (struct gguf_string){out, length};
}

size_t bpe_decode(char *piece, struct gguf_string spelling)
{
    size_t length = 0;
    for (size_t at = 0; at < spelling.length; at++) {
        const char *character = spelling.bytes + at;
        struct utf8_step step = utf8_next(character, spelling.length - at);
        int byte = -1;
        if (step.state == UTF8_WHOLE && step.length == 2)
            byte = code_point_to_byte((character[0] & 31) << 6 | (character[1] & 63));
        piece[length++] = (char)(byte < 0 ? character[0] : byte);
        at += byte >= 0;
    }
    return length;
}

/* Only normal tokens come from plain text: the others would decode to something else, or to nothing. */
static int32_t find_normal_token(const struct tokenizer *t, struct gguf_string text)
{
    char spelling[2 * MAX_SPELLING_BYTES];
    if (text.length > MAX_SPELLING_BYTES)
        return NO_TOKEN;
    int32_t id = vocabulary_find(t, spell(spelling, text));
    return id != NO_TOKEN && t->tokens[id].type == TOKEN_NORMAL ? id : NO_TOKEN;
}

enum status bpe_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    for (int byte = 0; byte < 256; byte++)
        t->byte_tokens[byte] = find_normal_token(t, (struct gguf_string){&(char){(char)byte}, 1});
    return rules_load(t, file, err);
}

static enum status encode_word(struct encoder *e, struct gguf_string word)
{
    const struct tokenizer *t = e->tokenizer;
    int32_t whole = t->pre->takes_whole_words ? find_normal_token(t, word) : NO_TOKEN;
    if (whole != NO_TOKEN)
        return emit_token(e, whole);

    if (merge_reserve(e, word.length))
        return e->err->status;
    int32_t end = (int32_t)word.length;
    for (int32_t at = 0; at < end; at++) {
        uint8_t byte = (uint8_t)word.bytes[at];
        if (t->byte_tokens[byte] == NO_TOKEN)
            return refuse_byte(e, byte, word.bytes + at);
        e->symbols[at] = (struct symbol){.token = t->byte_tokens[byte], .next = at + 1};
    }
    merge_symbols(e, word, join_by_rule);
    for (int32_t at = 0; at < end; at = e->symbols[at].next)
        if (emit_token(e, e->symbols[at].token))
            return e->err->status;
    return STATUS_OK;
}

enum status bpe_encode(struct encoder *e, struct gguf_string fragment)
{
    return words_cut(e, fragment, encode_word);
}

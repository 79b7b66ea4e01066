/* Byte-level BPE. A word starts as one symbol a byte, and a ranked list of rules joins neighbours. */
#include "engine/text/tokenizer/internal.h"

#include <stdlib.h>
#include <string.h>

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

/* The slot that holds the pair's rule, or the empty one where it belongs. */
static struct merge_rule *find_rule(const struct tokenizer *t, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)(uint32_t)left * MAX_TOKENS + (uint32_t)right;
    for (uint64_t hash = pair * 0x9e3779b97f4a7c15 >> 32;; hash++) {
        struct merge_rule *rule = &t->rule_slots[hash & (t->n_rule_slots - 1)];
        if (!rule->rank || (rule->left == left && rule->right == right))
            return rule;
    }
}

/* Reads "left right". False unless both, and the two together, are tokens. */
static bool parse_rule(struct merge_rule *rule, const struct tokenizer *t, struct gguf_string entry)
{
    char joined[MAX_SPELLING_BYTES];
    const char *space = memchr(entry.bytes, ' ', entry.length);
    if (!space || entry.length - 1 > sizeof joined)
        return false;
    struct gguf_string left = {entry.bytes, (size_t)(space - entry.bytes)};
    struct gguf_string right = {space + 1, entry.length - left.length - 1};
    memcpy(joined, left.bytes, left.length);
    memcpy(joined + left.length, right.bytes, right.length);
    rule->left = vocabulary_find(t, left);
    rule->right = vocabulary_find(t, right);
    rule->joined = vocabulary_find(t, (struct gguf_string){joined, entry.length - 1});
    return rule->left != NO_TOKEN && rule->right != NO_TOKEN && rule->joined != NO_TOKEN;
}

enum status bpe_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    for (int byte = 0; byte < 256; byte++)
        t->byte_tokens[byte] = find_normal_token(t, (struct gguf_string){&(char){(char)byte}, 1});

    const struct gguf_value *merges;
    if (find_array(&merges, file, TOKENIZER_KEY("merges"), err))
        return err->status;
    if (merges->kind != GGUF_STRING)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("merges") " holds no strings");
    if (merges->count > MAX_MERGES)
        return fail(err, ERR_LIMIT, TOKENIZER_KEY("merges") " has %zu entries, over the limit of %d",
                    merges->count, MAX_MERGES);
    t->n_rule_slots = hash_table_slots(merges->count);
    t->rule_slots = calloc(t->n_rule_slots, sizeof *t->rule_slots);
    if (!t->rule_slots)
        return fail(err, ERR_MEMORY, "out of memory for %zu merges", merges->count);

    const uint8_t *cursor = merges->data;
    for (size_t i = 0; i < merges->count; i++) {
        struct gguf_string entry = gguf_next_string(&cursor);
        struct merge_rule rule = {.rank = (int32_t)i + 1};
        if (!parse_rule(&rule, t, entry))
            return fail(
                err, ERR_FORMAT,
                TOKENIZER_KEY("merges") ": entry %zu, \"%.*s\", does not join two tokens into a third", i,
                GGUF_PRINT(entry));
        struct merge_rule *slot = find_rule(t, rule.left, rule.right);
        if (!slot->rank && t->tokens[rule.joined].type == TOKEN_NORMAL)
            *slot = rule;
    }
    return STATUS_OK;
}

static struct join join_by_rule(const struct tokenizer *t, int32_t left, int32_t right,
                                struct gguf_string joined)
{
    (void)joined;
    const struct merge_rule *rule = find_rule(t, left, right);
    return (struct join){rule->rank ? rule->joined : NO_TOKEN, (float)rule->rank};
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
    while (fragment.length) {
        struct gguf_string word;
        if (words_next(e, &word, fragment) || encode_word(e, word))
            return e->err->status;
        fragment.bytes += word.length;
        fragment.length -= word.length;
    }
    return STATUS_OK;
}

/* The table of tokens: their spellings, types and pieces, and the look-up from spelling to id. */
#include "engine/text/tokenizer/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct gguf_string whole_string(const char *text)
{
    return (struct gguf_string){text, strlen(text)};
}

struct gguf_string next_name(const char **rest)
{
    struct gguf_string name = {*rest, strcspn(*rest, " ")};
    *rest += name.length + (name.bytes[name.length] == ' ');
    return name;
}

enum status find_array(const struct gguf_value **out, const struct gguf *file, const char *key,
                       struct error *err)
{
    *out = gguf_find_value(file, key);
    if (!*out)
        return fail(err, ERR_FORMAT, "the tokenizer lacks %s", key);
    if (!(*out)->is_array)
        return fail(err, ERR_FORMAT, "%s is not an array", key);
    return STATUS_OK;
}

size_t hash_table_slots(size_t n_entries)
{
    size_t n_slots = 2;
    while (n_slots < 2 * n_entries)
        n_slots *= 2;
    return n_slots;
}

/* The slot that holds the spelling, or the empty one where it belongs. The hash is FNV-1a. */
static int32_t *find_slot(const struct tokenizer *t, struct gguf_string spelling)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < spelling.length; i++)
        hash = (hash ^ (uint8_t)spelling.bytes[i]) * 0x100000001b3;
    for (hash ^= hash >> 32;; hash++) {
        int32_t *slot = &t->token_slots[hash & (t->n_token_slots - 1)];
        if (*slot == NO_TOKEN)
            return slot;
        struct gguf_string held = t->tokens[*slot].spelling;
        if (held.length == spelling.length && memcmp(held.bytes, spelling.bytes, held.length) == 0)
            return slot;
    }
}

int32_t vocabulary_find(const struct tokenizer *t, struct gguf_string spelling)
{
    return *find_slot(t, spelling);
}

/* Files write an id outside the vocabulary to mean "none". */
enum status vocabulary_read_id(int32_t *id, const struct tokenizer *t, const struct gguf *file,
                               const char *key, struct error *err)
{
    int64_t value = *id;
    if (gguf_get_integer(file, key, &value, err))
        return err->status;
    *id = value >= 0 && value < t->facts.n_tokens ? (int32_t)value : NO_TOKEN;
    return STATUS_OK;
}

static enum status add_token(struct tokenizer *t, int32_t id, struct gguf_string spelling,
                             const struct gguf_value *types, struct error *err)
{
    int64_t type;
    if (!gguf_integer_at(types, (size_t)id, &type) || type < TOKEN_NORMAL || type > TOKEN_BYTE)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("token_type") ": entry %d is not an integer from 1 to 6",
                    id);
    if (spelling.length > MAX_SPELLING_BYTES)
        return fail(err, ERR_LIMIT, TOKENIZER_KEY("tokens") ": entry %d has %zu bytes, over the limit of %d",
                    id, spelling.length, MAX_SPELLING_BYTES);
    t->tokens[id] = (struct token){.spelling = spelling, .type = (enum token_type)type};

    /* Where a spelling repeats, the first normal token has it: those are what text is made of. */
    int32_t *slot = find_slot(t, spelling);
    if (*slot == NO_TOKEN || (type == TOKEN_NORMAL && t->tokens[*slot].type != TOKEN_NORMAL))
        *slot = id;
    return STATUS_OK;
}

enum status vocabulary_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    const struct gguf_value *spellings, *types;
    if (find_array(&spellings, file, TOKENIZER_KEY("tokens"), err) ||
        find_array(&types, file, TOKENIZER_KEY("token_type"), err))
        return err->status;
    size_t count = spellings->count;
    if (spellings->kind != GGUF_STRING || count == 0)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("tokens") " holds no strings");
    if (count > MAX_TOKENS)
        return fail(err, ERR_LIMIT, TOKENIZER_KEY("tokens") " has %zu entries, over the limit of %d", count,
                    MAX_TOKENS);
    if (types->count != count)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("token_type") " has %zu entries for %zu tokens",
                    types->count, count);

    t->facts.n_tokens = (int32_t)count;
    t->n_token_slots = hash_table_slots(count);
    t->tokens = calloc(count, sizeof *t->tokens);
    t->token_slots = malloc(t->n_token_slots * sizeof *t->token_slots);
    if (!t->tokens || !t->token_slots)
        return fail(err, ERR_MEMORY, "out of memory for a vocabulary of %zu tokens", count);
    for (size_t i = 0; i < t->n_token_slots; i++)
        t->token_slots[i] = NO_TOKEN;
    for (int byte = 0; byte < 256; byte++)
        t->byte_tokens[byte] = NO_TOKEN;

    const uint8_t *cursor = spellings->data;
    for (int32_t id = 0; id < t->facts.n_tokens; id++)
        if (add_token(t, id, gguf_next_string(&cursor), types, err))
            return err->status;
    return STATUS_OK;
}

/* The byte that "<0xHH>" stands for, or -1. */
static int spelled_byte(struct gguf_string spelling)
{
    char text[sizeof "<0xHH>"] = "";
    snprintf(text, sizeof text, "%.*s", GGUF_PRINT(spelling));
    uint8_t byte = (uint8_t)strtol(text + 1, NULL, 16);
    snprintf(text, sizeof text, "<0x%02X>", byte); /* strtol also takes other spellings */
    return gguf_string_is(spelling, text) ? byte : -1;
}

enum status vocabulary_decode_pieces(struct tokenizer *t, struct error *err)
{
    size_t n_bytes = 1;
    for (int32_t id = 0; id < t->facts.n_tokens; id++)
        n_bytes += t->tokens[id].spelling.length;
    char *out = t->piece_bytes = malloc(n_bytes);
    if (!out)
        return fail(err, ERR_MEMORY, "out of memory for the vocabulary's text");

    for (int32_t id = 0; id < t->facts.n_tokens; id++) {
        struct token *token = &t->tokens[id];
        size_t length = 0;
        if (token->type == TOKEN_NORMAL) {
            length = t->pre ? bpe_decode(out, token->spelling) : sentencepiece_decode(out, token->spelling);
        } else if (token->type == TOKEN_USER_DEFINED) {
            length = token->spelling.length;
            memcpy(out, token->spelling.bytes, length);
        } else if (token->type == TOKEN_BYTE) {
            int byte = spelled_byte(token->spelling);
            if (byte < 0)
                return fail(err, ERR_FORMAT,
                            TOKENIZER_KEY("tokens") ": byte token %d is \"%.*s\", not <0xHH>", id,
                            GGUF_PRINT(token->spelling));
            if (t->byte_tokens[byte] == NO_TOKEN)
                t->byte_tokens[byte] = id;
            out[length++] = (char)byte;
        }
        token->piece = (struct gguf_string){out, length};
        out += length;
    }
    return STATUS_OK;
}

struct gguf_string tokenizer_piece(const struct tokenizer *tokenizer, int32_t token)
{
    if (token < 0 || token >= tokenizer->facts.n_tokens)
        return (struct gguf_string){"", 0};
    return tokenizer->tokens[token].piece;
}

struct gguf_string tokenizer_spelled_piece(const struct tokenizer *tokenizer, int32_t token)
{
    struct gguf_string piece = tokenizer_piece(tokenizer, token);
    return piece.length || token < 0 || token >= tokenizer->facts.n_tokens
               ? piece
               : tokenizer->tokens[token].spelling;
}

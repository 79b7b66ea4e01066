/* One call of the encoder: checks the text, collects its tokens, and adds BOS and EOS. */
#include "engine/text/tokenizer/internal.h"

#include <stdlib.h>
#include <string.h>

static enum status grow_tokens(struct encoder *e)
{
    size_t capacity = e->token_capacity ? 2 * e->token_capacity : 64;
    int32_t *tokens = realloc(e->tokens, capacity * sizeof *tokens);
    if (!tokens)
        return fail(e->err, ERR_MEMORY, "out of memory for %zu tokens", capacity);
    e->tokens = tokens;
    e->token_capacity = capacity;
    return STATUS_OK;
}

enum status emit_token(struct encoder *e, int32_t token)
{
    if (e->n_tokens == e->token_capacity && grow_tokens(e))
        return e->err->status;
    e->tokens[e->n_tokens++] = token;
    return STATUS_OK;
}

/* Some vocabularies, such as SmolLM2's, lack bytes that their training text never held. */
enum status refuse_byte(struct encoder *e, uint8_t byte, const char *where)
{
    return fail(
        e->err, ERR_TEXT,
        "the model's vocabulary has no token for the byte 0x%02X at offset %td; remove that character", byte,
        where - e->text);
}

/* The text may have spelled them itself, as chat templates do. */
static enum status add_bos_and_eos(struct encoder *e)
{
    const struct tokenizer *t = e->tokenizer;
    size_t count = e->n_tokens;
    bool lacks_bos = e->adds_bos && (count == 0 || e->tokens[0] != t->facts.bos);
    bool lacks_eos = e->adds_eos && (count == 0 || e->tokens[count - 1] != t->facts.eos);
    if (lacks_bos) {
        if (emit_token(e, t->facts.bos))
            return e->err->status;
        memmove(e->tokens + 1, e->tokens, count * sizeof *e->tokens);
        e->tokens[0] = t->facts.bos;
    }
    return lacks_eos ? emit_token(e, t->facts.eos) : STATUS_OK;
}

static enum status encode(struct encoder *e, int32_t **tokens, size_t *n_tokens, size_t n_bytes)
{
    *tokens = NULL;
    *n_tokens = 0;
    if (n_bytes > MAX_TEXT_BYTES)
        return fail(e->err, ERR_LIMIT, "the text has %zu bytes, over the limit of %d", n_bytes,
                    MAX_TEXT_BYTES);
    size_t valid = utf8_valid_length(e->text, n_bytes);
    if (valid < n_bytes)
        return fail(e->err, ERR_TEXT, "the text is not valid UTF-8 at offset %zu (byte 0x%02X)", valid,
                    (uint8_t)e->text[valid]);

    bool failed =
        grow_tokens(e) || special_encode(e, (struct gguf_string){e->text, n_bytes}) || add_bos_and_eos(e);
    pcre2_match_data_free(e->match);
    free(e->symbols);
    free(e->candidates);
    if (failed) {
        free(e->tokens);
        return e->err->status;
    }
    *tokens = e->tokens;
    *n_tokens = e->n_tokens;
    return STATUS_OK;
}

enum status tokenizer_encode(const struct tokenizer *tokenizer, int32_t **tokens, size_t *n_tokens,
                             const char *text, size_t n_bytes, struct encode_options options,
                             struct error *err)
{
    struct encoder e = {.tokenizer = tokenizer,
                        .text = text,
                        .parse_special = options.parse_special,
                        .adds_bos = options.add_special && tokenizer->adds_bos,
                        .adds_eos = options.add_special && tokenizer->adds_eos,
                        .err = err};
    return encode(&e, tokens, n_tokens, n_bytes);
}

enum status tokenizer_encode_chat(const struct tokenizer *tokenizer, int32_t **tokens, size_t *n_tokens,
                                  const char *text, const bool *is_data, size_t n_bytes, struct error *err)
{
    struct encoder e = {.tokenizer = tokenizer,
                        .text = text,
                        .is_data = is_data,
                        .parse_special = true,
                        .adds_bos = tokenizer->adds_bos,
                        .err = err};
    return encode(&e, tokens, n_tokens, n_bytes);
}

/* Text to token ids and back. A tokenizer is immutable once open, so threads may share it. */
#pragma once

#include "gguf/gguf.h"

struct tokenizer;

/* Borrows from `file`, which must outlive it. Succeeds with *out NULL if the file has no tokenizer. */
enum status tokenizer_open(struct tokenizer **out, const struct gguf *file, struct error *err);
void tokenizer_close(struct tokenizer *tokenizer); /* accepts NULL */

struct tokenizer_facts {
    const char *name; /* "sentencepiece", "gemma4", or "bpe/" and the pre-tokenizer */
    int32_t n_tokens;
    int32_t bos, eos;           /* -1 if there is none */
    const int32_t *stop_tokens; /* every id that ends generation */
    int32_t n_stop_tokens;
    int32_t message_end;       /* gpt-oss's, which ends a turn but not generation; or -1 */
    const int32_t *suppressed; /* the ids that must never be sampled */
    int32_t n_suppressed;
};
const struct tokenizer_facts *tokenizer_facts(const struct tokenizer *tokenizer);

struct encode_options {
    bool add_special;   /* BOS and EOS where the model adds them, but never a second one */
    bool parse_special; /* the spellings of control tokens become those tokens */
};

/* *tokens is the caller's to free. NUL is text; invalid UTF-8 is ERR_TEXT, with the offset. */
enum status tokenizer_encode(const struct tokenizer *tokenizer, int32_t **tokens, size_t *n_tokens,
                             const char *text, size_t n_bytes, struct encode_options options,
                             struct error *err);

/* For a rendered chat. A spelling becomes a control token only if none of its bytes is marked in `is_data`.
 * Adds BOS as add_special does, but no EOS. */
enum status tokenizer_encode_chat(const struct tokenizer *tokenizer, int32_t **tokens, size_t *n_tokens,
                                  const char *text, const bool *is_data, size_t n_bytes, struct error *err);

/* The bytes that a token adds to generated text, which may be part of a character. Control tokens, fillers
 * and ids past the vocabulary add none. They live as long as the tokenizer. */
struct gguf_string tokenizer_piece(const struct tokenizer *tokenizer, int32_t token);
/* The same, but a token that adds no bytes gives its spelling. */
struct gguf_string tokenizer_spelled_piece(const struct tokenizer *tokenizer, int32_t token);

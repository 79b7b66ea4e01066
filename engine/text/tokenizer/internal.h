/* What the tokenizer's files share. Encoding passes through them in this order:
 *
 *   encode.c   checks the text, and adds BOS and EOS
 *   special.c  cuts it into special tokens and the fragments between them
 *   bpe.c      cuts a fragment into words (words.c), and a word into bytes;
 *              or sentencepiece.c cuts it into characters
 *   merge.c    joins those symbols into tokens, by scores or by the rules of rules.c
 *
 * A token's *spelling* is its string in the file; its *piece* is the text that it stands for. */
#pragma once

#include "engine/text/tokenizer/tokenizer.h"
#include "engine/text/tokenizer/utf8.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define TOKENIZER_KEY(name) "tokenizer.ggml." name

/* docs/limits.md repeats these. */
enum {
    MAX_TOKENS = 1 << 22,
    MAX_MERGES = 1 << 24, /* so that every rank is exact as a float */
    MAX_SPELLING_BYTES = 1 << 12,
    MAX_SUPPRESSED = 256,     /* each takes the place of one of a request's biases */
    MAX_TEXT_BYTES = 1 << 28, /* so that offsets fit an int32_t after spaces have tripled in size */
};

enum { NO_TOKEN = -1, MAX_STOP_TOKENS = 256, MAX_PATTERNS = 6 };

enum token_type {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE
};

struct token {
    struct gguf_string spelling, piece;
    enum token_type type;
    float score; /* SentencePiece only */
};

struct special_token {
    struct gguf_string spelling;
    int32_t id;
    int32_t group_end;    /* the index of the first shorter one */
    bool swallows_spaces; /* those that follow it */
};

struct pre_tokenizer {
    const char *names;                  /* separated by spaces */
    const char *patterns[MAX_PATTERNS]; /* each cuts what the one before it gave, around its matches */
    bool adds_bos;                      /* unless the file says otherwise */
    bool takes_whole_words;             /* a word that is a token skips the merges */
};

struct merge_rule {
    int32_t left, right, joined;
    int32_t rank; /* from 1; 0 marks an empty slot */
};

/* A token that two neighbouring symbols could become. The lowest cost goes first. */
struct join {
    int32_t token; /* or NO_TOKEN */
    float cost;
};

/* `joined` is the text of both symbols. */
typedef struct join find_join_fn(const struct tokenizer *t, int32_t left, int32_t right,
                                 struct gguf_string joined);

struct tokenizer {
    struct tokenizer_facts facts;
    char name[32];
    int32_t stop_tokens[MAX_STOP_TOKENS], suppressed[MAX_SUPPRESSED];
    bool adds_bos, adds_eos;

    struct token *tokens;
    char *piece_bytes;
    int32_t *token_slots; /* a hash table of ids, by spelling */
    size_t n_token_slots;
    int32_t byte_tokens[256];

    struct special_token *specials; /* longest first, then in byte order */
    int32_t n_specials;
    bool begins_special[256];

    struct merge_rule *rule_slots; /* a hash table, by pair of ids; NULL where scores decide */
    size_t n_rule_slots;

    /* Byte-level BPE */
    const struct pre_tokenizer *pre; /* NULL for SentencePiece and Gemma 4 */
    pcre2_code *patterns[MAX_PATTERNS];
    pcre2_match_context *match_limits;

    /* SentencePiece */
    bool adds_space_prefix;
};

/* A run of bytes on its way to being a token. It sits in the array at the offset of its first byte. */
struct symbol {
    int32_t token;
    int32_t previous, next; /* the offsets of its neighbours; `next` is also its end */
};

/* The state of one call of tokenizer_encode. */
struct encoder {
    const struct tokenizer *tokenizer;
    const char *text;    /* the start, for offsets in messages */
    const bool *is_data; /* NULL, or for each byte of the text whether it is barred from control tokens */
    bool parse_special, adds_bos, adds_eos;
    struct error *err;

    int32_t *tokens;
    size_t n_tokens, token_capacity;

    pcre2_match_data *match;
    struct symbol *symbols;
    struct candidate *candidates;
    size_t n_candidates, symbol_capacity;
};

/* vocabulary.c */
struct gguf_string whole_string(const char *text);
struct gguf_string next_name(const char **rest); /* of those that spaces separate */
enum status find_array(const struct gguf_value **out, const struct gguf *file, const char *key,
                       struct error *err);
enum status vocabulary_load(struct tokenizer *t, const struct gguf *file, struct error *err);
enum status vocabulary_decode_pieces(struct tokenizer *t, struct error *err);
int32_t vocabulary_find(const struct tokenizer *t, struct gguf_string spelling);
/* An absent key leaves *id as it is. */
enum status vocabulary_read_id(int32_t *id, const struct tokenizer *t, const struct gguf *file,
                               const char *key, struct error *err);
size_t hash_table_slots(size_t n_entries); /* a power of two that leaves at least half empty */

/* stop.c */
enum status stop_load(struct tokenizer *t, const struct gguf *file, struct error *err);

/* special.c */
enum status special_load(struct tokenizer *t, const struct gguf *file, struct error *err);
enum status special_encode(struct encoder *e, struct gguf_string text);

/* words.c */
enum status words_load(struct tokenizer *t, const struct gguf *file, struct error *err);
typedef enum status word_fn(struct encoder *e, struct gguf_string word);
enum status words_cut(struct encoder *e, struct gguf_string fragment, word_fn *take_word);

/* rules.c */
enum status rules_load(struct tokenizer *t, const struct gguf *file, struct error *err);
find_join_fn join_by_rule;

/* bpe.c and sentencepiece.c. A decoder writes at most spelling.length bytes, and returns their count. */
enum status bpe_load(struct tokenizer *t, const struct gguf *file, struct error *err);
enum status bpe_encode(struct encoder *e, struct gguf_string fragment);
size_t bpe_decode(char *piece, struct gguf_string spelling);
enum status sentencepiece_load(struct tokenizer *t, const struct gguf *file, struct error *err);
enum status sentencepiece_encode(struct encoder *e, struct gguf_string fragment);
size_t sentencepiece_decode(char *piece, struct gguf_string spelling);

/* merge.c. Reserve, set `token` and `next` in the symbols that cover the text, then merge. */
enum status merge_reserve(struct encoder *e, size_t n_bytes);
void merge_symbols(struct encoder *e, struct gguf_string text, find_join_fn *find_join);

/* encode.c */
enum status emit_token(struct encoder *e, int32_t token);
enum status refuse_byte(struct encoder *e, uint8_t byte, const char *where);

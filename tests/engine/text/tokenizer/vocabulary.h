/* Two small vocabularies for the tests. In both, ids 0 to 255 are the bytes. */
#pragma once

#include "engine/text/tokenizer/tokenizer.h"
#include "tests/gguf/support.h"

/* Byte-level BPE. Its merges are, in order: b c, a b, a a, aa aa, two spaces, and < s and <s >. */
enum {
    BPE_BC = 256,
    BPE_AB,
    BPE_AA,
    BPE_AAAA,
    BPE_TWO_SPACES,
    BPE_ABC,      /* no merge makes it */
    BPE_HALF_BOS, /* "<s" */
    BPE_BOS,      /* "<s>", control */
    BPE_EOS,      /* "</s>", control */
    BPE_IM_END,   /* "<|im_end|>", mistyped as user-defined */
    BPE_XY,       /* user-defined */
    BPE_YZ_E,     /* "yz é", user-defined */
    BPE_FILLER,
    BPE_COUNT,
};
void build_bpe(struct builder *b, const char *pre); /* NULL leaves the key out */

/* SentencePiece. Scores fall as ids rise. */
enum {
    SPM_UNKNOWN = 256,
    SPM_BOS,
    SPM_EOS,
    SPM_BC,
    SPM_AB,
    SPM_AA,
    SPM_HI,
    SPM_SPACE_HI,
    SPM_HALF_BOS, /* "<s" */
    SPM_SPACE,
    SPM_A,
    SPM_C,
    SPM_COUNT,
};
void build_sentencepiece(struct builder *b);

enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE };
void set_token_type(struct builder *b, int32_t token, uint32_t type);

struct opened {
    struct gguf file;
    struct tokenizer *tokenizer;
};
struct opened open_bytes(const void *bytes, size_t n_bytes); /* fails the test if it cannot */
void close_opened(struct opened *opened);

/* Joins the tokens' pieces. The caller frees the bytes. */
struct gguf_string decode_tokens(const struct tokenizer *tokenizer, const int32_t *tokens, size_t n_tokens);

/* Builds a tokenizer from a file's metadata, and settles which tokens begin and end a text. */
#include "engine/tokenizer/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The ids in the metadata often miss the token that a chat model really ends its turn with. "</s>" is not
 * here: in Qwen's vocabulary it is ordinary text. */
static const char *const stop_spellings[] = {
    "<|im_end|>",    "<|endoftext|>", "<|eot_id|>",  "<|eom_id|>",    "<|end_of_text|>",
    "<end_of_turn>", "<eos>",         "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
};
enum { N_STOP_SPELLINGS = sizeof stop_spellings / sizeof *stop_spellings };
_Static_assert(N_STOP_SPELLINGS + 3 <= MAX_STOP_TOKENS, "room for these and for EOS, EOT and EOM");

static int32_t find_spelled(const struct tokenizer *t, const char *spelling)
{
    return vocabulary_find(t, (struct gguf_string){spelling, strlen(spelling)});
}

static void add_stop_token(struct tokenizer *t, int32_t id)
{
    for (int32_t i = 0; i < t->facts.n_stop_tokens; i++)
        if (t->stop_tokens[i] == id)
            return;
    if (id != NO_TOKEN)
        t->stop_tokens[t->facts.n_stop_tokens++] = id;
}

/* Files write an id outside the vocabulary to mean "none". */
static enum status read_id(int32_t *id, const struct tokenizer *t, const struct gguf *file, const char *key,
                           struct error *err)
{
    int64_t value = *id;
    if (gguf_get_integer(file, key, &value, err))
        return err->status;
    *id = value >= 0 && value < t->facts.n_tokens ? (int32_t)value : NO_TOKEN;
    return STATUS_OK;
}

static enum status read_flag(bool *flag, const struct gguf *file, const char *key, struct error *err)
{
    int64_t value = *flag;
    if (gguf_get_integer(file, key, &value, err))
        return err->status;
    *flag = value != 0;
    return STATUS_OK;
}

static enum status load_markers(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    /* Defaults, for files that lack the keys. */
    int32_t eot = NO_TOKEN, eom = NO_TOKEN;
    t->facts.bos = t->pre ? NO_TOKEN : find_spelled(t, "<s>");
    t->facts.eos = t->pre ? NO_TOKEN : find_spelled(t, "</s>");
    t->adds_bos = !t->pre || t->pre->adds_bos;
    /* Gemma has no space prefix, and Ollama's files do not say so. */
    t->adds_space_prefix = !t->pre && !gguf_key_is(file, "general.architecture", "gemma3");

    if (read_id(&t->facts.bos, t, file, TOKENIZER_KEY("bos_token_id"), err) ||
        read_id(&t->facts.eos, t, file, TOKENIZER_KEY("eos_token_id"), err) ||
        read_id(&eot, t, file, TOKENIZER_KEY("eot_token_id"), err) ||
        read_id(&eom, t, file, TOKENIZER_KEY("eom_token_id"), err) ||
        read_flag(&t->adds_bos, file, TOKENIZER_KEY("add_bos_token"), err) ||
        read_flag(&t->adds_eos, file, TOKENIZER_KEY("add_eos_token"), err) ||
        read_flag(&t->adds_space_prefix, file, TOKENIZER_KEY("add_space_prefix"), err))
        return err->status;
    t->adds_bos &= t->facts.bos != NO_TOKEN;
    t->adds_eos &= t->facts.eos != NO_TOKEN;

    t->facts.stop_tokens = t->stop_tokens;
    add_stop_token(t, t->facts.eos);
    add_stop_token(t, eot);
    add_stop_token(t, eom);
    for (int i = 0; i < N_STOP_SPELLINGS; i++) {
        int32_t id = find_spelled(t, stop_spellings[i]);
        add_stop_token(t, id);
        /* Some converters mistype these, which would let plain text end a turn. */
        if (id != NO_TOKEN)
            t->tokens[id].type = TOKEN_CONTROL;
    }
    return STATUS_OK;
}

enum status tokenizer_open(struct tokenizer **out, const struct gguf *file, struct error *err)
{
    *out = NULL;
    struct gguf_string model = {"none", strlen("none")};
    if (gguf_get_string(file, TOKENIZER_KEY("model"), &model, err))
        return err->status;
    if (gguf_string_is(model, "none"))
        return STATUS_OK;
    bool is_bpe = gguf_string_is(model, "gpt2");
    if (!is_bpe && !gguf_string_is(model, "llama"))
        return fail(err, ERR_UNSUPPORTED,
                    "the tokenizer model \"%.*s\" is not supported; supported: gpt2 (byte-level BPE), llama "
                    "(SentencePiece)",
                    GGUF_PRINT(model));

    struct tokenizer *t = calloc(1, sizeof *t);
    if (!t)
        return fail(err, ERR_MEMORY, "out of memory for the tokenizer");
    if ((is_bpe && words_load(t, file, err)) || vocabulary_load(t, file, err) || load_markers(t, file, err) ||
        (is_bpe ? bpe_load(t, file, err) : sentencepiece_load(t, file, err)) ||
        vocabulary_decode_pieces(t, err) || special_load(t, err)) {
        tokenizer_close(t);
        return err->status;
    }
    if (t->pre)
        snprintf(t->name, sizeof t->name, "bpe/%s", t->pre->name);
    t->facts.name = t->pre ? t->name : "sentencepiece";
    *out = t;
    return STATUS_OK;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    pcre2_code_free(tokenizer->word_pattern);
    pcre2_match_context_free(tokenizer->match_limits);
    free(tokenizer->rule_slots);
    free(tokenizer->specials);
    free(tokenizer->token_slots);
    free(tokenizer->piece_bytes);
    free(tokenizer->tokens);
    free(tokenizer);
}

const struct tokenizer_facts *tokenizer_facts(const struct tokenizer *tokenizer)
{
    return &tokenizer->facts;
}

/* Builds a tokenizer from a file's metadata, and settles which tokens are added around a text. */
#include "engine/text/tokenizer/internal.h"

#include <stdlib.h>

static enum status read_flag(bool *flag, const struct gguf *file, const char *key, struct error *err)
{
    int64_t value = *flag;
    if (gguf_get_integer(file, key, &value, err))
        return err->status;
    *flag = value != 0;
    return STATUS_OK;
}

/* Keys that ask for other tokens than ours. docs/models.md also lists those that are passed over. */
static enum status refuse_unsupported_keys(const struct gguf *file, bool is_bpe, struct error *err)
{
    static const char *const rewrites[] = {TOKENIZER_KEY("normalizer.lowercase"),
                                           TOKENIZER_KEY("normalizer.strip_accents"),
                                           TOKENIZER_KEY("remove_extra_whitespaces")};
    for (size_t i = 0; i < sizeof rewrites / sizeof *rewrites; i++) {
        bool is_set = false;
        if (read_flag(&is_set, file, rewrites[i], err))
            return err->status;
        if (is_set)
            return fail(err, ERR_UNSUPPORTED, "%s is not supported: text is tokenized as it is", rewrites[i]);
    }
    const char *key = TOKENIZER_KEY("metaspace.prepend_scheme");
    if (is_bpe && gguf_find_value(file, key) && !gguf_key_is(file, key, "never"))
        return fail(err, ERR_UNSUPPORTED, "%s is not supported with byte-level BPE, unless it is \"never\"",
                    key);
    return STATUS_OK;
}

static enum status load_suppressed(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    const char *key = TOKENIZER_KEY("suppress_tokens");
    const struct gguf_value *ids = gguf_find_value(file, key);
    t->facts.suppressed = t->suppressed;
    if (ids && ids->count > MAX_SUPPRESSED)
        return fail(err, ERR_LIMIT, "%s has %zu entries, over the limit of %d", key, ids->count,
                    MAX_SUPPRESSED);
    for (size_t i = 0; ids && i < ids->count; i++) {
        int64_t id;
        if (!gguf_integer_at(ids, i, &id))
            return fail(err, ERR_FORMAT, "%s: entry %zu is not an integer", key, i);
        if (id >= 0 && id < t->facts.n_tokens)
            t->suppressed[t->facts.n_suppressed++] = (int32_t)id;
    }
    return STATUS_OK;
}

static enum status load_markers(struct tokenizer *t, const struct gguf *file, bool is_gemma4,
                                struct error *err)
{
    /* Defaults, for files that lack the keys. */
    t->facts.bos = t->pre ? NO_TOKEN : vocabulary_find(t, whole_string(is_gemma4 ? "<bos>" : "<s>"));
    t->facts.eos = t->pre ? NO_TOKEN : vocabulary_find(t, whole_string(is_gemma4 ? "<eos>" : "</s>"));
    t->adds_bos = !t->pre || t->pre->adds_bos;
    /* Gemma has no space prefix, and Ollama's files do not say so. */
    t->adds_space_prefix = !t->pre && !is_gemma4 && !gguf_key_is(file, "general.architecture", "gemma3");

    if (vocabulary_read_id(&t->facts.bos, t, file, TOKENIZER_KEY("bos_token_id"), err) ||
        vocabulary_read_id(&t->facts.eos, t, file, TOKENIZER_KEY("eos_token_id"), err) ||
        read_flag(&t->adds_bos, file, TOKENIZER_KEY("add_bos_token"), err) ||
        read_flag(&t->adds_eos, file, TOKENIZER_KEY("add_eos_token"), err) ||
        read_flag(&t->adds_space_prefix, file, TOKENIZER_KEY("add_space_prefix"), err))
        return err->status;
    t->adds_bos |= is_gemma4; /* which needs it, though early files say no */
    t->adds_bos &= t->facts.bos != NO_TOKEN;
    t->adds_eos &= t->facts.eos != NO_TOKEN;
    return STATUS_OK;
}

enum status tokenizer_open(struct tokenizer **out, const struct gguf *file, struct error *err)
{
    *out = NULL;
    struct gguf_string model = whole_string("none");
    if (gguf_get_string(file, TOKENIZER_KEY("model"), &model, err))
        return err->status;
    if (gguf_string_is(model, "none") || gguf_string_is(model, "no_vocab"))
        return STATUS_OK;
    bool is_bpe = gguf_string_is(model, "gpt2"), is_gemma4 = gguf_string_is(model, "gemma4");
    if (!is_bpe && !is_gemma4 && !gguf_string_is(model, "llama"))
        return fail(err, ERR_UNSUPPORTED,
                    "the tokenizer model \"%.*s\" is not supported; supported: gpt2 (byte-level BPE), llama "
                    "(SentencePiece), gemma4",
                    GGUF_PRINT(model));
    if (refuse_unsupported_keys(file, is_bpe, err))
        return err->status;

    struct tokenizer *t = calloc(1, sizeof *t);
    if (!t)
        return fail(err, ERR_MEMORY, "out of memory for the tokenizer");
    if (vocabulary_load(t, file, err) || (is_bpe && words_load(t, file, err)) ||
        load_markers(t, file, is_gemma4, err) || stop_load(t, file, err) || load_suppressed(t, file, err) ||
        (is_bpe      ? bpe_load
         : is_gemma4 ? rules_load
                     : sentencepiece_load)(t, file, err) ||
        vocabulary_decode_pieces(t, err) || special_load(t, file, err)) {
        tokenizer_close(t);
        return err->status;
    }
    t->facts.name = t->pre ? t->name : is_gemma4 ? "gemma4" : "sentencepiece";
    *out = t;
    return STATUS_OK;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    for (int i = 0; i < MAX_PATTERNS; i++)
        pcre2_code_free(tokenizer->patterns[i]);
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

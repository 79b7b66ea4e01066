/* The pre-tokenizers of byte-level BPE: patterns that cut text into words, which no token crosses. */
#include "engine/tokenizer/internal.h"

#include <stdio.h>
#include <string.h>

/* Unicode's White_Space, which the models were trained with. PCRE2's \s also takes U+180E. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"
#define SPACE "[" SPACES "]"
#define SUFFIX "'s|'t|'re|'ve|'m|'ll|'d"
#define LEADER "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS " ?[^" SPACES "\\p{L}\\p{N}]+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
/* A run of spaces leaves its last for the word that follows. */
#define SPACE_RUN SPACE "+(?![^" SPACES "])|" SPACE "+"
#define LINES_OR_SPACE_RUN SPACE "*[\\r\\n]+|" SPACE_RUN

/* Each pattern matches at every position. Wherever one backtracks over a run, that match or the next few
 * consume the run, so the time is linear. */
#define QWEN2 "(?i:" SUFFIX ")|" LEADER "\\p{L}+|\\p{N}|" SIGNS "[\\r\\n]*|" LINES_OR_SPACE_RUN
#define QWEN35                                                                                               \
    "(?i:" SUFFIX ")|" LEADER "[\\p{L}\\p{M}]+|\\p{N}| ?[^" SPACES                                           \
    "\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" LINES_OR_SPACE_RUN
#define LLAMA3 "(?i:" SUFFIX ")|" LEADER "\\p{L}+|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|" LINES_OR_SPACE_RUN
#define TEKKEN                                                                                               \
    LEADER UPPER "*" LOWER "+|" LEADER UPPER "+" LOWER "*|\\p{N}|" SIGNS "[\\r\\n/]*|" LINES_OR_SPACE_RUN
#define GPT2 SUFFIX "| ?\\p{L}+| ?\\p{N}+|" SIGNS "|" SPACE_RUN
/* The original cuts out each digit and gives the rest to GPT2, so a digit acts as the end of the text. */
#define SMOLLM SUFFIX "| ?\\p{L}+|\\p{N}|" SIGNS "|" SPACE "+(?![^" SPACES "\\p{N}])|" SPACE "+"

static const struct pre_tokenizer pre_tokenizers[] = {
    {.name = "qwen35", .pattern = QWEN35},
    {.name = "qwen2", .pattern = QWEN2},
    {.name = "deepseek-r1-qwen", .pattern = QWEN2},
    {.name = "llama-bpe", .pattern = LLAMA3, .adds_bos = true, .takes_whole_words = true},
    {.name = "llama3", .pattern = LLAMA3, .adds_bos = true, .takes_whole_words = true},
    {.name = "llama-v3", .pattern = LLAMA3, .adds_bos = true, .takes_whole_words = true},
    {.name = "tekken", .pattern = TEKKEN, .adds_bos = true, .takes_whole_words = true},
    {.name = "gpt-2", .pattern = GPT2},
    {.name = "smollm", .pattern = SMOLLM},
    {.name = "starcoder", .pattern = SMOLLM},
};
enum { N_PRE_TOKENIZERS = sizeof pre_tokenizers / sizeof *pre_tokenizers };

/* A wrong guess would still give tokens, and quietly worse text. */
static enum status refuse_pre_tokenizer(struct gguf_string name, struct error *err)
{
    char supported[256];
    size_t at = 0;
    for (int i = 0; i < N_PRE_TOKENIZERS && at < sizeof supported; i++)
        at += (size_t)snprintf(supported + at, sizeof supported - at, "%s%s", i ? ", " : "",
                               pre_tokenizers[i].name);
    if (name.length == 0)
        return fail(err, ERR_UNSUPPORTED,
                    "the file names no pre-tokenizer in " TOKENIZER_KEY(
                        "pre") "; get a newer conversion of the model; supported: %s",
                    supported);
    return fail(err, ERR_UNSUPPORTED, "the pre-tokenizer \"%.*s\" is not supported; supported: %s",
                GGUF_PRINT(name), supported);
}

static enum status pcre2_failure(int code, struct error *err)
{
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return fail(err, ERR_MEMORY, "out of memory for the pre-tokenizer");
    PCRE2_UCHAR message[128] = "";
    pcre2_get_error_message(code, message, sizeof message);
    return fail(err, ERR_UNSUPPORTED, "PCRE2 cannot run the pre-tokenizer: %s", (const char *)message);
}

enum status words_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    struct gguf_string name = {"", 0};
    if (gguf_get_string(file, TOKENIZER_KEY("pre"), &name, err))
        return err->status;
    /* Ollama's files of that architecture name none, and all its models use this one. */
    if ((!name.length || gguf_string_is(name, "default")) &&
        gguf_key_is(file, "general.architecture", "mistral3"))
        name = (struct gguf_string){"tekken", strlen("tekken")};
    for (int i = 0; i < N_PRE_TOKENIZERS; i++)
        if (gguf_string_is(name, pre_tokenizers[i].name))
            t->pre = &pre_tokenizers[i];
    if (!t->pre)
        return refuse_pre_tokenizer(name, err);

    int code;
    PCRE2_SIZE offset;
    t->word_pattern = pcre2_compile((PCRE2_SPTR)t->pre->pattern, PCRE2_ZERO_TERMINATED,
                                    PCRE2_UTF | PCRE2_ANCHORED, &code, &offset, NULL);
    if (!t->word_pattern)
        return pcre2_failure(code, err);
    t->match_limits = pcre2_match_context_create(NULL);
    if (!t->match_limits)
        return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    /* The default gives up after backtracking over ten million spaces. */
    pcre2_set_match_limit(t->match_limits, UINT32_MAX);
    return STATUS_OK;
}

enum status words_next(struct encoder *e, struct gguf_string *word, struct gguf_string rest)
{
    const struct tokenizer *t = e->tokenizer;
    if (!e->match)
        e->match = pcre2_match_data_create(1, NULL);
    if (!e->match)
        return pcre2_failure(PCRE2_ERROR_NOMEMORY, e->err);
    /* The text was validated once. PCRE2 would check all the rest of it for each word. */
    int code = pcre2_match(t->word_pattern, (PCRE2_SPTR)rest.bytes, rest.length, 0, PCRE2_NO_UTF_CHECK,
                           e->match, t->match_limits);
    if (code < 0)
        return pcre2_failure(code, e->err);
    *word = (struct gguf_string){rest.bytes, pcre2_get_ovector_pointer(e->match)[1]};
    return STATUS_OK;
}

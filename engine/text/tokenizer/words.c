/* The pre-tokenizers of byte-level BPE: patterns that cut text into words, which no token crosses. */
#include "engine/text/tokenizer/internal.h"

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

/* Each of these matches at every position. Wherever one backtracks over a run, that match or the next few
 * consume the run, so the time is linear. */
#define QWEN2 "(?i:" SUFFIX ")|" LEADER "\\p{L}+|\\p{N}|" SIGNS "[\\r\\n]*|" LINES_OR_SPACE_RUN
#define QWEN35                                                                                               \
    "(?i:" SUFFIX ")|" LEADER "[\\p{L}\\p{M}]+|\\p{N}| ?[^" SPACES                                           \
    "\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" LINES_OR_SPACE_RUN
#define LLAMA3 "(?i:" SUFFIX ")|" LEADER "\\p{L}+|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|" LINES_OR_SPACE_RUN
#define CASED(ending, number)                                                                                \
    LEADER UPPER "*" LOWER "+" ending "|" LEADER UPPER "+" LOWER "*" ending "|" number "|" SIGNS             \
                 "[\\r\\n/]*|" LINES_OR_SPACE_RUN
#define TEKKEN CASED("", "\\p{N}")
#define GPT4O CASED("(?i:" SUFFIX ")?", "\\p{N}{1,3}")
#define GPT2 SUFFIX "| ?\\p{L}+| ?\\p{N}+|" SIGNS "|" SPACE_RUN
/* The original cuts out each digit and gives the rest to GPT2, so a digit acts as the end of the text. */
#define SMOLLM SUFFIX "| ?\\p{L}+|\\p{N}|" SIGNS "|" SPACE "+(?![^" SPACES "\\p{N}])|" SPACE "+"

/* DeepSeek's are chains. Its first models list the cased letters one by one, and leave out these. */
#define LISTED_LETTER                                                                                        \
    "[^\\P{L&}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C8F}\\x{2D00}-\\x{2D2D}\\x{A790}-\\x{AB68}" \
    "\\x{10500}-\\x{10C7F}\\x{10D00}-\\x{1189F}\\x{11900}-\\x{1E8FF}]"
#define LISTED_SIGN "[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]"
#define ASIAN_RUN "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
#define LAST_SPACES SPACE "++(*SKIP)\\z" /* without the skip, the search would be quadratic */
#define DEEPSEEK_LLM                                                                                         \
    "[\\r\\n]", SPACE "?" LISTED_LETTER "+", SPACE "?" LISTED_SIGN "+", LAST_SPACES, ASIAN_RUN, "\\p{N}+"
#define DEEPSEEK_CODER "[\\r\\n]", SPACE "?\\p{L}+", SPACE "?\\p{P}+", ASIAN_RUN, "\\p{N}"
#define DEEPSEEK_V3                                                                                          \
    "\\p{N}{1,3}", "[\\x{3040}-\\x{30FF}\\x{4E00}-\\x{9FA5}]+",                                              \
        "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| "                            \
        "?[\\p{P}\\p{S}]+[\\r\\n]*|" LINES_OR_SPACE_RUN

/* docs/models.md repeats the names. */
static const struct pre_tokenizer pre_tokenizers[] = {
    {.names = "qwen35", .patterns = {QWEN35}},
    {.names = "qwen2 bailingmoe bailingmoe2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo "
              "llada-moe megrez solar-open stablelm2",
     .patterns = {QWEN2}},
    {.names = "llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0",
     .patterns = {LLAMA3},
     .adds_bos = true,
     .takes_whole_words = true},
    {.names = "glm4 glm5", .patterns = {LLAMA3}, .takes_whole_words = true},
    {.names = "smaug-bpe chatglm-bpe dbrx", .patterns = {LLAMA3}},
    {.names = "tekken pixtral", .patterns = {TEKKEN}, .adds_bos = true, .takes_whole_words = true},
    {.names = "gpt-4o kanana2 llama4 minimax-m2 talkie", .patterns = {GPT4O}},
    {.names = "inkling2 granite-embed-multi-97m", .patterns = {GPT4O}, .takes_whole_words = true},
    {.names = "deepseek-llm", .patterns = {DEEPSEEK_LLM}},
    {.names = "deepseek-coder", .patterns = {DEEPSEEK_CODER}},
    {.names = "deepseek-v3 hunyuan-dense hy_v4 joyai-llm", .patterns = {DEEPSEEK_V3}},
    {.names = "gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en jina-v2-code "
              "jina-v2-de jina-v2-es mellum modern-bert mpt olmo phi-2 roberta-bpe trillion",
     .patterns = {GPT2}},
    {.names = "smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder", .patterns = {SMOLLM}},
};
enum { N_PRE_TOKENIZERS = sizeof pre_tokenizers / sizeof *pre_tokenizers };

static const struct pre_tokenizer *find_pre_tokenizer(struct gguf_string name)
{
    for (int i = 0; i < N_PRE_TOKENIZERS; i++)
        for (const char *rest = pre_tokenizers[i].names; *rest;) {
            struct gguf_string known = next_name(&rest);
            if (known.length == name.length && memcmp(known.bytes, name.bytes, name.length) == 0)
                return &pre_tokenizers[i];
        }
    return NULL;
}

/* For a file that names none: Ollama's of Mistral 3, and the first ones of Llama 3. NULL for any other. */
static const char *implied_name(const struct tokenizer *t, const struct gguf *file)
{
    enum { LLAMA3_EOT = 128009 };
    if (gguf_key_is(file, "general.architecture", "mistral3"))
        return "tekken";
    return vocabulary_find(t, whole_string("<|eot_id|>")) == LLAMA3_EOT ? "llama-bpe" : NULL;
}

/* A wrong guess would still give tokens, and quietly worse text. */
static enum status refuse_pre_tokenizer(struct gguf_string name, struct error *err)
{
    char supported[256];
    size_t at = 0;
    for (int i = 0; i < N_PRE_TOKENIZERS && at < sizeof supported; i++) {
        struct gguf_string first = next_name(&(const char *){pre_tokenizers[i].names});
        at += (size_t)snprintf(supported + at, sizeof supported - at, "%.*s, ", GGUF_PRINT(first));
    }
    return fail(err, ERR_UNSUPPORTED,
                "the pre-tokenizer \"%.*s\" is not supported; supported: %sand their other names",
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
    if (!name.length || gguf_string_is(name, "default")) {
        const char *implied = implied_name(t, file);
        if (!implied)
            return fail(err, ERR_UNSUPPORTED, "%s in %s; get a newer conversion of the model",
                        name.length ? "the pre-tokenizer \"default\" is not supported"
                                    : "the file names no pre-tokenizer",
                        TOKENIZER_KEY("pre"));
        name = whole_string(implied);
    }
    t->pre = find_pre_tokenizer(name);
    if (!t->pre)
        return refuse_pre_tokenizer(name, err);
    snprintf(t->name, sizeof t->name, "bpe/%.*s", GGUF_PRINT(name));

    for (int i = 0; i < MAX_PATTERNS && t->pre->patterns[i]; i++) {
        int code;
        PCRE2_SIZE offset;
        t->patterns[i] = pcre2_compile((PCRE2_SPTR)t->pre->patterns[i], PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                       &code, &offset, NULL);
        if (!t->patterns[i])
            return pcre2_failure(code, err);
    }
    t->match_limits = pcre2_match_context_create(NULL);
    if (!t->match_limits)
        return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    /* The default gives up after backtracking over ten million spaces. */
    pcre2_set_match_limit(t->match_limits, UINT32_MAX);
    return STATUS_OK;
}

static enum status cut(struct encoder *e, int link, struct gguf_string text, word_fn *take_word)
{
    const struct tokenizer *t = e->tokenizer;
    if (link == MAX_PATTERNS || !t->patterns[link])
        return text.length ? take_word(e, text) : STATUS_OK;
    while (text.length) {
        /* The text was validated once. PCRE2 would check all the rest of it for each word. */
        int code = pcre2_match(t->patterns[link], (PCRE2_SPTR)text.bytes, text.length, 0, PCRE2_NO_UTF_CHECK,
                               e->match, t->match_limits);
        if (code == PCRE2_ERROR_NOMATCH)
            return cut(e, link + 1, text, take_word);
        if (code < 0)
            return pcre2_failure(code, e->err);
        size_t start = pcre2_get_ovector_pointer(e->match)[0], end = pcre2_get_ovector_pointer(e->match)[1];
        if (cut(e, link + 1, (struct gguf_string){text.bytes, start}, take_word) ||
            cut(e, link + 1, (struct gguf_string){text.bytes + start, end - start}, take_word))
            return e->err->status;
        text = (struct gguf_string){text.bytes + end, text.length - end};
    }
    return STATUS_OK;
}

enum status words_cut(struct encoder *e, struct gguf_string fragment, word_fn *take_word)
{
    if (!e->match)
        e->match = pcre2_match_data_create(1, NULL);
    return e->match ? cut(e, 0, fragment, take_word) : pcre2_failure(PCRE2_ERROR_NOMEMORY, e->err);
}

#include "tests/engine/text/grammar/support.h"

const struct grammar_tags TAGS = {"<parameter=", ">", "\n", "\n</parameter>", "\n"};

static const char WORDS[] =
    "</s>|[CONTROL]|[CALLS]|<think>|</"
    "think>|a|b|ab|abc|name|true|false|null|type|id|x_|the|Name|AB|Z|T|▁|▁a|▁the|▁The|▁▁|"
    "▁▁▁▁|é|éé|aé|▁é|日本|▁日本語|😀|a😀|٣|\u00a0|a\u2028|\u3000a|\ufeff|\x7f|0|1|9|00|01|10|12|25|99|2024|-02-"
    "|29|30|.|.5|-|-1|e5|"
    "E+|,|,▁|:|:▁|\"|\"\"|\",|\":|\":▁|\":▁\"|\",▁\"|\"}|\"]|\"},|{|}|{}|{\"|[|]|[]|[\"|[{|}]|}}|▁\"|▁{|▁[|"
    "a\"|.\"|\n|\n\n|\n▁▁|,\n|"
    "{\n|\t|\r\n|\\|\\\\|\\\"|\\n|\\u|\\u00|\\ud83d|\\ude00|\\u0061|d8|/|//|://"
    "|@|.com|%2|a-b|a_b|a.b|(|)|=|+|*|<|>|</|>\n|\n<|\n</|"
    "parameter|</parameter>|parameter>|<parameter=|think>|<tool|_call>|aaaaaaaa|abcdefghijklmnopqrstuvwx|"
    "abcdefghijklmnopqrstuvwxy|ééééééééééééééééééééééé.|------------------------------\"";

int open_lexicon(void **state)
{
    static struct builder file;
    static struct lexicon l = {.n_vocab = N_VOCAB};
    int32_t n_tokens = 256 + 1;
    for (const char *at = WORDS; *at; at++)
        n_tokens += *at == '|';
    assert_true(n_tokens < N_VOCAB);
    start_file(&file);
    put_string_key(&file, "tokenizer.ggml.model", "llama");
    put_array_key(&file, "tokenizer.ggml.tokens", GGUF_STRING, n_tokens);
    char spelling[64];
    for (int byte = 0; byte < 256; byte++) {
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        put_string(&file, spelling);
    }
    for (const char *at = WORDS; at < WORDS + sizeof WORDS; at += strlen(spelling) + 1) {
        snprintf(spelling, sizeof spelling, "%.*s", (int)strcspn(at, "|"), at);
        put_string(&file, spelling);
    }
    put_array_key(&file, "tokenizer.ggml.token_type", GGUF_I32, n_tokens);
    for (int32_t id = 0; id < n_tokens; id++)
        put_integer(&file,
                    id < 256              ? BYTE
                    : id < TOKEN_THINK    ? CONTROL
                    : id <= TOKEN_THOUGHT ? USER_DEFINED
                                          : NORMAL,
                    4);
    put_array_key(&file, "tokenizer.ggml.scores", GGUF_F32, n_tokens);
    for (int32_t id = 0; id < n_tokens; id++)
        put_integer(&file, 0, 4);
    l.opened = open_bytes(file.bytes, file.n_bytes);
    struct error err;
    *state = &l;
    return grammar_vocabulary_open(&l.vocabulary, l.opened.tokenizer, l.n_vocab, &err);
}

int close_lexicon(void **state)
{
    struct lexicon *l = *state;
    grammar_vocabulary_close(l->vocabulary);
    close_opened(&l->opened);
    return 0;
}

enum status compile(struct grammar **out, const struct lexicon *l, const char *kind,
                    struct gguf_string source, struct error *err)
{
    json_t *schema = NULL;
    bool is_regex = !strcmp(kind, "regex"), is_gbnf = !strcmp(kind, "gbnf");
    if (!is_regex && !is_gbnf &&
        !(schema = json_loadb(source.bytes, source.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL))) {
        *out = NULL;
        error_set(err, ERR_FORMAT, "Jansson cannot read the schema");
        return ERR_FORMAT;
    }
    struct grammar_builder *b = grammar_begin(l->vocabulary, err);
    grammar_fragment whole = is_regex                 ? grammar_regex(b, source.bytes, source.length)
                             : is_gbnf                ? grammar_gbnf(b, source.bytes, source.length)
                             : strcmp(kind, "tagged") ? grammar_schema(b, schema, schema)
                                                      : grammar_tagged_members(b, schema, schema, &TAGS);
    json_decref(schema);
    return grammar_finish(out, b, whole);
}

struct grammar *must_compile(const struct lexicon *l, const char *kind, const char *source)
{
    struct grammar *grammar;
    struct error err;
    if (compile(&grammar, l, kind, (struct gguf_string){source, strlen(source)}, &err))
        fail_msg("%.200s: %s", source, err.message);
    return grammar;
}

void expect_refused(const struct lexicon *l, const char *kind, const char *source, enum status status,
                    const char *phrase)
{
    struct grammar *grammar;
    struct error err;
    enum status got = compile(&grammar, l, kind, (struct gguf_string){source, strlen(source)}, &err);
    if (got != status)
        fail_msg("%.200s: status %d, %s", source, got, got ? err.message : "compiled");
    expect_error(got, &err, status, phrase);
    assert_null(grammar);
}

bool accepts(const struct grammar *grammar, struct gguf_string text)
{
    struct grammar_matcher *m;
    grammar_state state;
    struct error err;
    assert_int_equal(grammar_matcher_open(&m, &state, grammar, &err), STATUS_OK);
    for (size_t i = 0; i < text.length; i++) {
        assert_int_equal(grammar_advance(m, &state, (uint8_t)text.bytes[i], &err), STATUS_OK);
        grammar_commit(m, &state);
    }
    bool is_final = grammar_is_final(m, state);
    grammar_matcher_close(m);
    return is_final;
}

void expect_language(const struct grammar *grammar, const char *accepted, const char *rejected)
{
    for (int is_accepted = 0; is_accepted < 2; is_accepted++) {
        for (const char *at = is_accepted ? accepted : rejected; at;
             at = strchr(at, '|') ? strchr(at, '|') + 1 : NULL) {
            struct gguf_string text = {at, strcspn(at, "|")};
            if (accepts(grammar, text) != is_accepted)
                fail_msg("\"%.*s\" is %s", GGUF_PRINT(text), is_accepted ? "rejected" : "accepted");
        }
    }
}

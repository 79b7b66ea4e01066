/* What opening a tokenizer finds, and what it refuses. */
#include "tests/engine/text/tokenizer/vocabulary.h"

#include <math.h>

static void expect_refusal(const struct builder *b, enum status status, const char *phrase)
{
    struct gguf file;
    struct tokenizer *tokenizer;
    struct error err;
    assert_int_equal(gguf_parse(&file, b->bytes, b->n_bytes, &err), STATUS_OK);
    expect_error(tokenizer_open(&tokenizer, &file, &err), &err, status, phrase);
    assert_null(tokenizer);
    gguf_close(&file);
}

/* Misspells the first occurrence, which removes it if it is a key. */
static void misspell(struct builder *b, const char *text)
{
    b->bytes[offset_after(b, text) - 1] = '?';
}

static void a_model_may_have_no_tokenizer(void **state)
{
    (void)state;
    struct builder b;
    start_file(&b);
    for (int round = 0; round < 2; round++) {
        struct opened opened = open_bytes(b.bytes, b.n_bytes);
        assert_null(opened.tokenizer);
        close_opened(&opened);
        put_string_key(&b, "tokenizer.ggml.model", "none");
    }
}

static void unknown_kinds_are_named_and_never_guessed(void **state)
{
    (void)state;
    struct builder b;
    start_file(&b);
    put_string_key(&b, "tokenizer.ggml.model", "bert");
    expect_refusal(&b, ERR_UNSUPPORTED, "\"bert\" is not supported; supported: gpt2");
    build_bpe(&b, "qwen");
    expect_refusal(&b, ERR_UNSUPPORTED, "\"qwen\" is not supported; supported: qwen35, qwen2,");
    build_bpe(&b, NULL);
    expect_refusal(&b, ERR_UNSUPPORTED, "no pre-tokenizer in tokenizer.ggml.pre");
    expect_refusal(&b, ERR_UNSUPPORTED, "get a newer conversion");
    build_bpe(&b, "default");
    expect_refusal(&b, ERR_UNSUPPORTED, "\"default\" is not supported");
    build_bpe(&b, "glm4 glm5");
    expect_refusal(&b, ERR_UNSUPPORTED, "gpt-2, smollm, and their other names");
}

static void keys_that_ask_for_other_tokens_are_named(void **state)
{
    (void)state;
    static const char *const flags[] = {"tokenizer.ggml.normalizer.lowercase",
                                        "tokenizer.ggml.normalizer.strip_accents",
                                        "tokenizer.ggml.remove_extra_whitespaces"};
    const char *scheme = "tokenizer.ggml.metaspace.prepend_scheme";
    struct builder b, harmless;
    build_bpe(&harmless, "qwen2");
    for (size_t i = 0; i < COUNT(flags); i++) {
        build_sentencepiece(&b);
        put_u32_key(&b, flags[i], 1);
        expect_refusal(&b, ERR_UNSUPPORTED, flags[i]);
        put_u32_key(&harmless, flags[i], 0);
    }
    build_bpe(&b, "qwen2");
    put_string_key(&b, scheme, "first");
    expect_refusal(&b, ERR_UNSUPPORTED, scheme);

    put_string_key(&harmless, scheme, "never");
    put_u32_key(&harmless, "tokenizer.ggml.normalizer.nfc", 1);
    struct opened opened = open_bytes(harmless.bytes, harmless.n_bytes);
    assert_non_null(opened.tokenizer);
    close_opened(&opened);
}

static void suppressed_tokens_are_a_short_list_of_ids(void **state)
{
    (void)state;
    const char *key = "tokenizer.ggml.suppress_tokens";
    struct builder b;
    build_bpe(&b, "qwen2");
    put_string_key(&b, key, "7");
    expect_refusal(&b, ERR_FORMAT, "suppress_tokens: entry 0 is not an integer");
    build_bpe(&b, "qwen2");
    put_array_key(&b, key, GGUF_U8, 257);
    put_bytes(&b, (char[257]){0}, 257);
    expect_refusal(&b, ERR_LIMIT, "suppress_tokens has 257 entries");
}

/* A vocabulary of `n_fillers` empty tokens and then the spellings, all normal, in a block that the caller
 * frees. */
static uint8_t *build_after_fillers(size_t *n_bytes, const struct builder *keys, size_t n_fillers,
                                    const char *const *spellings)
{
    size_t count = 0;
    while (spellings[count])
        count++;
    struct builder head = *keys, tail = {0};
    put_string_key(&head, "tokenizer.ggml.model", "gpt2");
    put_array_key(&head, "tokenizer.ggml.merges", GGUF_STRING, 0);
    put_array_key(&head, "tokenizer.ggml.tokens", GGUF_STRING, n_fillers + count);
    for (size_t i = 0; i < count; i++)
        put_string(&tail, spellings[i]);
    size_t types_at = head.n_bytes;
    put_array_key(&head, "tokenizer.ggml.token_type", GGUF_U8, n_fillers + count);
    put_bytes(&tail, head.bytes + types_at, head.n_bytes - types_at);

    *n_bytes = types_at + 8 * n_fillers + tail.n_bytes + n_fillers + count;
    uint8_t *bytes = calloc(*n_bytes, 1);
    if (!bytes)
        abort();
    memcpy(bytes, head.bytes, types_at);
    memset(mempcpy(bytes + types_at + 8 * n_fillers, tail.bytes, tail.n_bytes), NORMAL, n_fillers + count);
    return bytes;
}

static void an_early_llama3_is_known_by_its_end_of_turn(void **state)
{
    (void)state;
    static const struct {
        const char *pre;
        size_t eot;
        const char *want;
    } cases[] = {{NULL, 128009, "bpe/llama-bpe"},
                 {"default", 128009, "bpe/llama-bpe"},
                 {"smaug-bpe", 128009, "bpe/smaug-bpe"},
                 {NULL, 128008, "no pre-tokenizer"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct builder keys;
        start_file(&keys);
        if (cases[i].pre)
            put_string_key(&keys, "tokenizer.ggml.pre", cases[i].pre);
        size_t n_bytes;
        uint8_t *bytes =
            build_after_fillers(&n_bytes, &keys, cases[i].eot, (const char *[]){"<|eot_id|>", "a", NULL});
        struct opened opened;
        struct error err;
        assert_int_equal(gguf_parse(&opened.file, bytes, n_bytes, &err), STATUS_OK);
        const char *got = tokenizer_open(&opened.tokenizer, &opened.file, &err)
                              ? err.message
                              : tokenizer_facts(opened.tokenizer)->name;
        if (!strstr(got, cases[i].want))
            fail_msg("case %zu gave %s", i, got);
        close_opened(&opened);
        free(bytes);
    }
}

static void each_vocabulary_has_its_own_stop_tokens(void **state)
{
    (void)state;
    static const struct {
        const char *stops; /* an x for each token that ends generation, and an m where only a message ends */
        const char *key;   /* names token 0 */
        const char *spellings[8];
    } cases[] = {
        {"-xx-", NULL, {"<|user|>", "<|end|>", "</s>", "<|observation|>"}},
        {"-xx-", NULL, {"[gMASK]", "<|user|>", "<|observation|>", "<|assistant|>"}},
        {"xx", NULL, {"<|end|>", "<|call|>"}},
        {"mxx", "tokenizer.ggml.eot_token_id", {"<|end|>", "<|call|>", "<|return|>"}},
        {"mxx", NULL, {"<|end|>", "<|calls|>", "<|flush|>"}},
        {"-xxx", NULL, {"</s>", "<|tool_response>", "<turn|>", "<eos>"}},
        {"x-", "tokenizer.ggml.eos_token_id", {"<|plamo:eos|>", "</s>"}},
        {"--", NULL, {"</s>", "<rfl:parameter name=\""}},
        {"xxxxx-", NULL, {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|eot|>", "<|eom|>"}},
        {"xxxx", NULL, {"<｜end▁of▁sentence｜>", "<end_of_utterance>", "[e~[", "<|ifm|im_end|>"}},
        {"-xxx", NULL, {"<fim_prefix>", "<fim_pad>", "<reponame>", "<|file_sep|>"}},
        {"-x", NULL, {"[PAD]", "<|fim_pad|>"}},
        {"x-", "tokenizer.ggml.fim_pad_token_id", {"a", "<PAD>"}},
        {"x-", "tokenizer.ggml.fim_rep_token_id", {"a", "<REPO>"}},
        {"x-", "tokenizer.ggml.fim_sep_token_id", {"a", "<|file_sep|>"}},
        {"-", "tokenizer.ggml.padding_token_id", {"a"}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct builder keys;
        start_file(&keys);
        put_string_key(&keys, "tokenizer.ggml.pre", "gpt-2");
        if (cases[i].key)
            put_u32_key(&keys, cases[i].key, 0);
        size_t n_bytes;
        uint8_t *bytes = build_after_fillers(&n_bytes, &keys, 0, cases[i].spellings);
        struct opened opened = open_bytes(bytes, n_bytes);
        const struct tokenizer_facts *facts = tokenizer_facts(opened.tokenizer);
        char got[8] = "";
        memset(got, '-', facts->n_tokens);
        for (int32_t k = 0; k < facts->n_stop_tokens; k++)
            got[facts->stop_tokens[k]] = 'x';
        if (facts->message_end >= 0 && got[facts->message_end] == '-')
            got[facts->message_end] = 'm';
        if (strcmp(got, cases[i].stops) != 0)
            fail_msg("case %zu stops at %s, expected %s", i, got, cases[i].stops);
        close_opened(&opened);
        free(bytes);
    }
}

static void stop_tokens_come_from_ids_and_spellings(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "qwen2");
    put_u32_key(&b, "tokenizer.ggml.eot_token_id", 7);
    put_u32_key(&b, "tokenizer.ggml.eom_token_id", BPE_EOS);
    struct opened opened = open_bytes(b.bytes, b.n_bytes);
    const struct tokenizer_facts *facts = tokenizer_facts(opened.tokenizer);
    assert_string_equal(facts->name, "bpe/qwen2");
    assert_true(facts->n_tokens == BPE_COUNT && facts->bos == BPE_BOS && facts->eos == BPE_EOS);
    assert_int_equal(facts->n_stop_tokens, 3);
    assert_memory_equal(facts->stop_tokens, ((int32_t[]){BPE_EOS, 7, BPE_IM_END}), 3 * sizeof(int32_t));
    close_opened(&opened);

    build_bpe(&b, "qwen2");
    misspell(&b, "</s>");
    overwrite(&b, offset_after(&b, "eos_token_id") + 4, UINT32_MAX, 4);
    opened = open_bytes(b.bytes, b.n_bytes);
    facts = tokenizer_facts(opened.tokenizer);
    assert_true(facts->eos == -1 && facts->n_stop_tokens == 1 && facts->stop_tokens[0] == BPE_IM_END);
    close_opened(&opened);
}

static void pieces_are_the_text_that_tokens_add(void **state)
{
    (void)state;
    struct builder bpe_file, spm_file;
    build_bpe(&bpe_file, "gpt-2");
    build_sentencepiece(&spm_file);
    struct opened bpe = open_bytes(bpe_file.bytes, bpe_file.n_bytes);
    struct opened spm = open_bytes(spm_file.bytes, spm_file.n_bytes);
    for (int32_t byte = 0; byte < 256; byte++) {
        struct gguf_string want = {&(char){(char)byte}, 1};
        expect_text(tokenizer_piece(bpe.tokenizer, byte), want);
        expect_text(tokenizer_piece(spm.tokenizer, byte), want);
    }
    expect_text(tokenizer_piece(bpe.tokenizer, BPE_YZ_E), TEXT("yz é"));
    expect_text(tokenizer_piece(spm.tokenizer, SPM_SPACE_HI), TEXT(" Hi"));
    static const int32_t silent[] = {BPE_BOS, BPE_IM_END, BPE_FILLER, BPE_COUNT, -1};
    for (size_t i = 0; i < COUNT(silent); i++)
        expect_text(tokenizer_piece(bpe.tokenizer, silent[i]), TEXT(""));
    close_opened(&bpe);
    close_opened(&spm);
}

static void build_for_key(struct builder *b, const char *key)
{
    if (strstr(key, "scores"))
        build_sentencepiece(b);
    else
        build_bpe(b, "qwen2");
    misspell(b, key);
}

static void arrays_of_the_wrong_form_are_named(void **state)
{
    (void)state;
    static const char *const keys[] = {"tokenizer.ggml.tokens", "tokenizer.ggml.token_type",
                                       "tokenizer.ggml.merges", "tokenizer.ggml.scores"};
    for (size_t i = 0; i < COUNT(keys); i++) {
        struct builder b;
        build_for_key(&b, keys[i]);
        expect_refusal(&b, ERR_FORMAT, keys[i]);
        put_string_key(&b, keys[i], "a b");
        expect_refusal(&b, ERR_FORMAT, "is not an array");

        build_for_key(&b, keys[i]); /* the wrong kind for strings, and the wrong length for numbers */
        put_array_key(&b, keys[i], GGUF_U8, 1);
        put_integer(&b, 1, 1);
        expect_refusal(&b, ERR_FORMAT, keys[i]);
    }
}

static void bad_entries_are_named(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "qwen2");
    set_token_type(&b, 9, 7);
    expect_refusal(&b, ERR_FORMAT, "token_type: entry 9 ");
    build_bpe(&b, "qwen2");
    overwrite(&b, offset_after(&b, "token_type") + 4, GGUF_F32, 4);
    expect_refusal(&b, ERR_FORMAT, "token_type: entry 0 ");
    build_bpe(&b, "qwen2");
    misspell(&b, "aa aa");
    expect_refusal(&b, ERR_FORMAT, "merges: entry 3, \"aa a?\"");
    build_bpe(&b, "qwen2");
    misspell(&b, "aa ");
    expect_refusal(&b, ERR_FORMAT, "merges: entry 3, \"aa?aa\"");

    build_sentencepiece(&b);
    misspell(&b, "<0x41");
    expect_refusal(&b, ERR_FORMAT, "byte token 65 ");
    build_sentencepiece(&b);
    b.n_bytes -= 4;
    put_bytes(&b, &(float){NAN}, 4);
    expect_refusal(&b, ERR_FORMAT, "scores: entry 267 ");
    build_sentencepiece(&b);
    put_string_key(&b, "tokenizer.ggml.bos_token_id", "<s>");
    expect_refusal(&b, ERR_FORMAT, "bos_token_id");

    char spelling[4098] = "";
    memset(spelling, 'a', sizeof spelling - 1);
    start_file(&b);
    put_string_key(&b, "tokenizer.ggml.model", "llama");
    put_array_key(&b, "tokenizer.ggml.tokens", GGUF_STRING, 1);
    put_string(&b, spelling);
    put_array_key(&b, "tokenizer.ggml.token_type", GGUF_I32, 1);
    put_integer(&b, NORMAL, 4);
    expect_refusal(&b, ERR_LIMIT, "4097 bytes, over the limit of 4096");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_may_have_no_tokenizer),
        cmocka_unit_test(unknown_kinds_are_named_and_never_guessed),
        cmocka_unit_test(keys_that_ask_for_other_tokens_are_named),
        cmocka_unit_test(suppressed_tokens_are_a_short_list_of_ids),
        cmocka_unit_test(an_early_llama3_is_known_by_its_end_of_turn),
        cmocka_unit_test(each_vocabulary_has_its_own_stop_tokens),
        cmocka_unit_test(stop_tokens_come_from_ids_and_spellings),
        cmocka_unit_test(pieces_are_the_text_that_tokens_add),
        cmocka_unit_test(arrays_of_the_wrong_form_are_named),
        cmocka_unit_test(bad_entries_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

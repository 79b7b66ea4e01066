/* Real vocabularies against llama.cpp's published cases. All of these need outside data. */
#include "tests/engine/text/tokenizer/vocabulary.h"

struct suite {
    const char *folder, *cases, *vocabulary;
    size_t n_cases;
};

static void check_case(const struct tokenizer *tokenizer, struct gguf_string text, const char *want)
{
    int32_t *tokens;
    size_t n_tokens;
    struct error err;
    if (tokenizer_encode(tokenizer, &tokens, &n_tokens, text.bytes, text.length, (struct encode_options){0},
                         &err))
        fail_msg("%s", err.message);
    for (size_t i = 0; i < n_tokens; i++) {
        char *end;
        if (strtol(want, &end, 10) != tokens[i] || end == want)
            fail_msg("\"%.*s\": token %zu is %d, expected%.20s", GGUF_PRINT(text), i, tokens[i], want);
        want = end;
    }
    assert_string_equal(want, "");

    struct gguf_string decoded = decode_tokens(tokenizer, tokens, n_tokens);
    size_t prefix = text.length && strcmp(tokenizer_facts(tokenizer)->name, "sentencepiece") == 0;
    expect_text((struct gguf_string){decoded.bytes + prefix, decoded.length - prefix}, text);
    free((void *)decoded.bytes);
    free(tokens);
}

/* llama.cpp made its qwen35 cases with that pre-tokenizer and Qwen2's vocabulary. */
static void switch_to_qwen35(struct opened *opened)
{
    struct error err;
    struct gguf_value *pre = (struct gguf_value *)gguf_find_value(&opened->file, "tokenizer.ggml.pre");
    pre->data = (const uint8_t *)"\6\0\0\0\0\0\0\0qwen35";
    tokenizer_close(opened->tokenizer);
    assert_int_equal(tokenizer_open(&opened->tokenizer, &opened->file, &err), STATUS_OK);
}

static void cases_match(void **state)
{
    static const char separator[] = "\n__ggml_vocab_test__\n";
    const struct suite *suite = *state;
    size_t n_bytes, n_cases = 0;
    char *inputs = read_test_data(&n_bytes, suite->folder, suite->cases, ".inp");
    char *outputs = read_test_data(&n_bytes, suite->folder, suite->cases, ".out");
    char *vocabulary = read_test_data(&n_bytes, suite->folder, suite->vocabulary, ".gguf.xz");
    struct opened opened = open_bytes(vocabulary, n_bytes);
    if (strcmp(suite->cases, "qwen35") == 0)
        switch_to_qwen35(&opened);

    char *lines = outputs;
    for (const char *text = inputs, *end; (end = strstr(text, separator));
         text = end + strlen(separator), n_cases++)
        check_case(opened.tokenizer, (struct gguf_string){text, (size_t)(end - text)}, strsep(&lines, "\n"));
    assert_int_equal(n_cases, suite->n_cases);
    close_opened(&opened);
    free(vocabulary);
    free(outputs);
    free(inputs);
}

#define SUITE(folder, cases, vocabulary, n_cases)                                                            \
    {                                                                                                        \
        (cases), cases_match, NULL, NULL, &(struct suite)                                                    \
        {                                                                                                    \
            folder "tokenizer", (cases), (vocabulary), (n_cases)                                             \
        }                                                                                                    \
    }

static void gemma4_begins_with_bos_whatever_its_file_says(void **state)
{
    (void)state;
    size_t n_bytes, n_tokens;
    char *vocabulary = read_test_data(&n_bytes, "next/tokenizer", "gemma-4", ".gguf.xz");
    char *key = memmem(vocabulary, n_bytes, "add_bos_token", strlen("add_bos_token"));
    key[strlen("add_bos_token") + sizeof(uint32_t)] = false;
    struct opened opened = open_bytes(vocabulary, n_bytes);
    const struct tokenizer_facts *facts = tokenizer_facts(opened.tokenizer);
    assert_int_equal(facts->n_stop_tokens, 3);
    assert_memory_equal(facts->stop_tokens, ((int32_t[]){1, 106, 50}), 3 * sizeof(int32_t));
    for (size_t n_lines = 1; n_lines <= 31; n_lines++) { /* each of these runs is a token */
        char text[31];
        int32_t *tokens;
        assert_int_equal(tokenizer_encode(opened.tokenizer, &tokens, &n_tokens, memset(text, '\n', n_lines),
                                          n_lines, (struct encode_options){.add_special = true},
                                          &(struct error){0}),
                         STATUS_OK);
        assert_int_equal(n_tokens, 2);
        assert_int_equal(tokens[0], 2);
        free(tokens);
    }
    close_opened(&opened);
    free(vocabulary);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SUITE("", "gpt-2", "gpt-2", 46),
        SUITE("", "llama-bpe", "llama-bpe", 46),
        SUITE("", "llama-spm", "llama-spm", 46),
        SUITE("", "qwen2", "qwen2", 46),
        SUITE("", "qwen35", "qwen2", 50),
        SUITE("next/", "gemma-4", "gemma-4", 45),
        cmocka_unit_test(gemma4_begins_with_bos_whatever_its_file_says),
    };
    enum { SKIPPED = 77 }; /* as Meson reads it */
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    return getenv("VOLTAIC_TEST_DATA") ? n_failed : SKIPPED;
}

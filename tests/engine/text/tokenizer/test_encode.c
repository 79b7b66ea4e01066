/* Encoding with vocabularies small enough to check by eye. */
#include "tests/engine/text/tokenizer/vocabulary.h"

static const struct encode_options plain = {0}, framed = {.add_special = true},
                                   parsed = {.parse_special = true},
                                   prompt = {.add_special = true, .parse_special = true};

enum { END = -1 };

static void check_tokens(const struct builder *b, struct gguf_string text, struct encode_options options,
                         const int32_t *want)
{
    struct opened opened = open_bytes(b->bytes, b->n_bytes);
    int32_t *tokens;
    size_t n_tokens;
    struct error err;
    if (tokenizer_encode(opened.tokenizer, &tokens, &n_tokens, text.bytes, text.length, options, &err))
        fail_msg("%s", err.message);
    size_t i = 0;
    for (; i < n_tokens && want[i] != END; i++)
        if (tokens[i] != want[i])
            fail_msg("\"%.*s\": token %zu is %d, expected %d", GGUF_PRINT(text), i, tokens[i], want[i]);
    assert_int_equal(i, n_tokens);
    assert_int_equal(want[i], END);
    free(tokens);
    close_opened(&opened);
}
#define expect_tokens(b, text, options, ...)                                                                 \
    check_tokens((b), TEXT(text), (options), (int32_t[]){__VA_ARGS__, END})

static void expect_refusal(const struct builder *b, struct gguf_string text, enum status status,
                           const char *phrase)
{
    struct opened opened = open_bytes(b->bytes, b->n_bytes);
    int32_t *tokens;
    size_t n_tokens;
    struct error err;
    expect_error(tokenizer_encode(opened.tokenizer, &tokens, &n_tokens, text.bytes, text.length, plain, &err),
                 &err, status, phrase);
    assert_null(tokens);
    close_opened(&opened);
}

static void bpe_merges_by_rank_then_leftmost(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "qwen2");
    expect_tokens(&b, "abc", plain, 'a', BPE_BC);
    expect_tokens(&b, "aaaaaaa", plain, BPE_AAAA, BPE_AA, 'a');
    expect_tokens(&b, "aab    é", plain, 'a', BPE_AB, BPE_TWO_SPACES, ' ', ' ', 0xc3, 0xa9);
}

static void the_name_decides_on_bos_and_whole_words(void **state)
{
    (void)state;
    static const char *const names[] = {"llama-bpe", "llama3", "llama-v3", "falcon3",
                                        "lfm2",      "tekken", "pixtral"};
    struct builder b;
    for (size_t i = 0; i < COUNT(names); i++) {
        build_bpe(&b, names[i]);
        expect_tokens(&b, "abc abc", framed, BPE_BOS, BPE_ABC, ' ', 'a', BPE_BC);
    }
    build_bpe(&b, "glm4");
    expect_tokens(&b, "abc", framed, BPE_ABC);
    build_bpe(&b, "smaug-bpe");
    expect_tokens(&b, "abc", framed, 'a', BPE_BC);
}

static void phi3s_special_tokens_swallow_white_space(void **state)
{
    (void)state;
    struct builder b;
    build_sentencepiece(&b);
    expect_tokens(&b, "</s>\n", parsed, SPM_EOS, SPM_SPACE, '\n');
    put_string_key(&b, "general.name", "Tuned Phi-3 mini");
    expect_tokens(&b, "</s>\n Hi</s>\n<s>\n", parsed, SPM_EOS, SPM_SPACE_HI, SPM_EOS, SPM_BOS, SPM_SPACE,
                  '\n');
}

static void sentencepiece_merges_by_score_and_falls_back_to_bytes(void **state)
{
    (void)state;
    struct builder b;
    build_sentencepiece(&b);
    expect_tokens(&b, "abc aaa", plain, SPM_SPACE, SPM_A, SPM_BC, SPM_SPACE, SPM_AA, SPM_A);
    expect_tokens(&b, "Hi🦙", plain, SPM_SPACE_HI, 0xf0, 0x9f, 0xa6, 0x99);
    expect_tokens(&b, "Hi</s>Hi", parsed, SPM_SPACE_HI, SPM_EOS, SPM_SPACE_HI);
    put_u32_key(&b, "tokenizer.ggml.add_space_prefix", 0);
    expect_tokens(&b, "Hi Hi", plain, SPM_HI, SPM_SPACE_HI);

    build_sentencepiece(&b);
    put_string_key(&b, "general.architecture", "gemma3");
    expect_tokens(&b, "Hi Hi</s>Hi", parsed, SPM_HI, SPM_SPACE_HI, SPM_EOS, SPM_HI);
    put_u32_key(&b, "tokenizer.ggml.add_space_prefix", 1);
    expect_tokens(&b, "Hi", plain, SPM_SPACE_HI);
}

static void bos_and_eos_are_never_doubled(void **state)
{
    (void)state;
    struct builder b;
    build_sentencepiece(&b);
    expect_tokens(&b, "Hi", prompt, SPM_BOS, SPM_SPACE_HI);
    expect_tokens(&b, "<s>Hi", prompt, SPM_BOS, SPM_SPACE_HI);
    expect_tokens(&b, "", prompt, SPM_BOS);
    put_u32_key(&b, "tokenizer.ggml.add_eos_token", 1);
    expect_tokens(&b, "Hi", prompt, SPM_BOS, SPM_SPACE_HI, SPM_EOS);
    expect_tokens(&b, "<s>Hi</s>", prompt, SPM_BOS, SPM_SPACE_HI, SPM_EOS);

    build_bpe(&b, "llama-bpe");
    expect_tokens(&b, "<s>Hi", prompt, BPE_BOS, 'H', 'i');
    put_u32_key(&b, "tokenizer.ggml.add_bos_token", 0);
    expect_tokens(&b, "Hi", prompt, 'H', 'i');
    build_bpe(&b, "qwen35");
    expect_tokens(&b, "Hi", prompt, 'H', 'i');
}

static void control_tokens_stay_text_unless_asked_for(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "qwen2");
    expect_tokens(&b, "a<|im_end|>b", parsed, 'a', BPE_IM_END, 'b');
    expect_tokens(&b, "<|im_end|>", plain, '<', '|', 'i', 'm', '_', 'e', 'n', 'd', '|', '>');
    expect_tokens(&b, "[PAD268]", parsed, '[', 'P', 'A', 'D', '2', '6', '8', ']');
    set_token_type(&b, BPE_AA, CONTROL); /* a merge would make it */
    expect_tokens(&b, "aa", plain, 'a', 'a');

    build_sentencepiece(&b);
    expect_tokens(&b, "<s>", framed, SPM_BOS, SPM_SPACE, SPM_HALF_BOS, '>');
    expect_tokens(&b, "<unk>", parsed, SPM_UNKNOWN);
}

static void user_defined_tokens_always_match_longest_first(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "qwen2");
    expect_tokens(&b, "axyxya", plain, 'a', BPE_XY, BPE_XY, 'a');
    expect_tokens(&b, "xyz éxy", plain, 'x', BPE_YZ_E, BPE_XY);
}

static void nul_is_text_and_invalid_utf8_is_not(void **state)
{
    (void)state;
    struct builder b;
    build_sentencepiece(&b);
    expect_tokens(&b, "a\0c", plain, SPM_SPACE, SPM_A, 0, SPM_C);
    build_bpe(&b, "qwen2");
    expect_tokens(&b, "a\0b\xf4\x8f\xbf\xbf", plain, 'a', 0, 'b', 0xf4, 0x8f, 0xbf, 0xbf);
    expect_refusal(&b, TEXT("\x61\xf4\x90\x80\x80\x62"), ERR_TEXT, "offset 1 ");
    expect_refusal(&b, TEXT("é\xed\xa0\x80"), ERR_TEXT, "offset 2 ");
    expect_refusal(&b, TEXT("\xc0\x80"), ERR_TEXT, "offset 0 ");
    expect_refusal(&b, TEXT("\xe0\x9f\xbf"), ERR_TEXT, "offset 0 ");
    expect_refusal(&b, TEXT("\xf0\x8f\xbf\xbf"), ERR_TEXT, "offset 0 ");
    expect_refusal(&b, TEXT("abc\xe2\x96"), ERR_TEXT, "offset 3 ");
    expect_refusal(&b, (struct gguf_string){"", (1 << 28) + 1}, ERR_LIMIT, "268435457 bytes");
}

static void a_byte_without_a_token_is_an_error(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "smollm");
    set_token_type(&b, 4, UNUSED);
    expect_tokens(&b, "a\3", plain, 'a', 3);
    expect_refusal(&b, TEXT("xy ab\4"), ERR_TEXT, "byte 0x04 at offset 5");
    build_sentencepiece(&b);
    set_token_type(&b, 0xa9, UNUSED);
    expect_refusal(&b, TEXT("a a é"), ERR_TEXT, "byte 0xA9 at offset 5");
}

/* Quadratic time would take hours here, and a regex limit would show as an error. */
static void check_long_runs(const struct builder *b, size_t prefix_length, size_t letters_per_token)
{
    enum { MIB = 1 << 20 };
    static char text[MIB];
    struct opened opened = open_bytes(b->bytes, b->n_bytes);
    for (const char *fill = "aA \n"; *fill; fill++) {
        int32_t *tokens;
        size_t n_tokens;
        struct error err;
        memset(text, *fill, MIB);
        if (tokenizer_encode(opened.tokenizer, &tokens, &n_tokens, text, MIB, prompt, &err))
            fail_msg("%s", err.message);
        if (*fill == 'a')
            assert_in_range(n_tokens, MIB / letters_per_token, MIB / letters_per_token + 2);
        struct gguf_string decoded = decode_tokens(opened.tokenizer, tokens, n_tokens);
        expect_text((struct gguf_string){decoded.bytes + prefix_length, decoded.length - prefix_length},
                    (struct gguf_string){text, MIB});
        free((void *)decoded.bytes);
        free(tokens);
    }
    close_opened(&opened);
}

static void a_mebibyte_of_one_character_round_trips(void **state)
{
    (void)state;
    static const char *const names[] = {"qwen35", "tekken", "smollm"};
    struct builder b;
    for (size_t i = 0; i < COUNT(names); i++) {
        build_bpe(&b, names[i]);
        check_long_runs(&b, 0, 4);
    }
    build_sentencepiece(&b);
    check_long_runs(&b, 1, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bpe_merges_by_rank_then_leftmost),
        cmocka_unit_test(the_name_decides_on_bos_and_whole_words),
        cmocka_unit_test(phi3s_special_tokens_swallow_white_space),
        cmocka_unit_test(sentencepiece_merges_by_score_and_falls_back_to_bytes),
        cmocka_unit_test(bos_and_eos_are_never_doubled),
        cmocka_unit_test(control_tokens_stay_text_unless_asked_for),
        cmocka_unit_test(user_defined_tokens_always_match_longest_first),
        cmocka_unit_test(nul_is_text_and_invalid_utf8_is_not),
        cmocka_unit_test(a_byte_without_a_token_is_an_error),
        cmocka_unit_test(a_mebibyte_of_one_character_round_trips),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

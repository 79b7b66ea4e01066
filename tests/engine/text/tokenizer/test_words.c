/* Where each pre-tokenizer cuts. A bar marks each cut, and is not part of the text. */
#include "engine/text/tokenizer/internal.h"
#include "tests/engine/text/tokenizer/vocabulary.h"

#define ACUTE "\xcc\x81"           /* U+0301, a combining mark */
#define WIDE_SPACE "\xe3\x80\x80"  /* U+3000 */
#define NOT_A_SPACE "\xe1\xa0\x8e" /* U+180E, which PCRE2's \s takes */

static const struct {
    const char *pre, *words;
} cases[] = {
    {"qwen2", "I|'M|s| we|'ll|,| |1|2|½| | a|\tb| ?!\r\n|  \n \n| | c|  "},
    {"qwen2", "cafe|" ACUTE "s| " ACUTE "!"},
    {"qwen2", "a|" WIDE_SPACE "|" WIDE_SPACE "b|" NOT_A_SPACE NOT_A_SPACE "|c"},
    {"deepseek-r1-qwen", "a| |1|2|" ACUTE "!"},
    {"qwen35", "I|'M|s| we|'ll|,| |1|2|½| | a|\tb| ?!\r\n|  \n \n| | c|  "},
    {"qwen35", "cafe" ACUTE "s| " ACUTE "|!!|" ACUTE "a| नमस्ते"},
    {"llama-bpe", "x|123|456|7| |89|.|0|'S|a"},
    {"llama3", "123|4"},
    {"llama-v3", "123|4"},
    {"smaug-bpe", "123|4|'S"},
    {"glm4", "123|4|'S"},
    {"stablelm2", "1|2|'S"},
    {"olmo", "1234|'|S"},
    {"command-r", "1|2|'|S"},
    {"pixtral", "a|B|1|2"},
    {"gpt-2", "I|'|M| we|'ll| 12345|x| ?!|\n|\n|a|  | 7|  "},
    {"smollm", "I|'|M| we|'ll| |1|2|x| ?!|\n|\n|a|   |7|  | b"},
    {"starcoder", "a|  |1|2"},
    {"tekken", "parse|HTTPServer|Now| I|'ll| USA|1|2| ;\n/\n|a|/b"},
    {"tekken", "Cafe" ACUTE "s漢字|ABC| | ǅa|Éé|\n\n| x"},
    {"gpt-4o", "parse|HTTPServer| I'll| USA'S|'x|123|4| ;\n/\n|a"},
    {"llama4", "it's|123|4"},
    {"deepseek-llm", "I|'|m| Éé|a| ա|1234|漢字| ?!|  |\n|\n|a| | b| |7|  "},
    {"deepseek-coder", "I|'|m| Éaա|1|2|漢字| ?!| +|\r|\n|a| | b"},
    {"deepseek-v3", "I|'m| a|漢かカ|한| |123|4|.x| ?+\n\n| | b|\1\2"},
};

static FILE *barred;

static enum status write_word(struct encoder *e, struct gguf_string word)
{
    if (word.bytes != e->text)
        fputc('|', barred);
    fwrite(word.bytes, 1, word.length, barred);
    return STATUS_OK;
}

static void expect_words(const char *pre, const char *words)
{
    char *text = strdup(words), *got = NULL;
    size_t length = 0, n_got;
    barred = open_memstream(&got, &n_got);
    if (!text || !barred)
        abort();
    for (const char *c = words; *c; c++)
        if (*c != '|')
            text[length++] = *c;

    struct builder b;
    struct error err;
    build_bpe(&b, pre);
    struct opened opened = open_bytes(b.bytes, b.n_bytes);
    struct encoder encoder = {.tokenizer = opened.tokenizer, .text = text, .err = &err};
    assert_int_equal(words_cut(&encoder, (struct gguf_string){text, length}, write_word), STATUS_OK);
    assert_int_equal(fclose(barred), 0);
    assert_string_equal(got, words);
    pcre2_match_data_free(encoder.match);
    close_opened(&opened);
    free(got);
    free(text);
}

static void words_end_at_the_bars(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_words(cases[i].pre, cases[i].words);
}

/* Looking for a line break backtracks over the whole run, which passes PCRE2's default limit. DeepSeek looks
 * for the text's end from each of the spaces. */
static void a_vast_run_of_spaces_is_one_word(void **state)
{
    (void)state;
    static char spaces[12 << 20];
    char *end = (char *)memset(spaces, ' ', sizeof spaces - 3) + sizeof spaces - 3;
    expect_words("qwen2", spaces);
    memcpy(end, "|7", 3);
    expect_words("deepseek-llm", spaces);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(words_end_at_the_bars),
        cmocka_unit_test(a_vast_run_of_spaces_is_one_word),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

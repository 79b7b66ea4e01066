/* Seeded damage to valid files. Each mutant must be refused with a message, or keep every promise that the
 * parser and the tokenizer make. Under the sanitizers this also finds any stray read. */
#include "tests/engine/text/tokenizer/vocabulary.h"

enum { N_MUTANTS = 20000 };
enum outcome { PARSER_REFUSED, TOKENIZER_REFUSED, ENCODED, OTHER, N_OUTCOMES };

static void mutate(struct builder *b, uint64_t *seed)
{
    static const uint64_t edges[] = {0,  1,   2,   3,         4,          6,         8,         9,
                                     32, 255, 256, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX};
    if (b->n_bytes < 512)
        return;
    /* The ends hold most of the structure; the middle is long arrays. */
    size_t near_edge = random_below(seed, 256), where = random_below(seed, 4);
    size_t at = where == 0   ? near_edge
                : where == 1 ? b->n_bytes - 8 - near_edge
                             : random_below(seed, b->n_bytes - 8);
    switch (random_below(seed, 8)) {
    case 0:
        b->n_bytes = at;
        break;
    case 1:
    case 2:
    case 3:
        overwrite(b, at, edges[random_below(seed, COUNT(edges))], (size_t)1 << random_below(seed, 4));
        break;
    default:
        b->bytes[at] ^= 1 << random_below(seed, 8);
    }
}

static void expect_inside(const struct gguf *file, size_t offset, size_t n_bytes)
{
    assert_true(offset <= file->n_bytes && n_bytes <= file->n_bytes - offset);
}

static void check_tables(const struct gguf *file, const char *bytes)
{
    for (size_t i = 0; i < file->n_values; i++) {
        const struct gguf_value *value = &file->values[i];
        const uint8_t *cursor = value->data;
        double real;
        for (size_t k = 0; k < value->count; k++) {
            if (gguf_real_at(value, k, &real))
                continue;
            struct gguf_string string = gguf_next_string(&cursor);
            expect_inside(file, string.bytes - bytes, string.length);
        }
    }
    for (size_t i = 0; i < file->n_tensors; i++)
        if (type_info(file->tensors[i].type))
            expect_inside(file, file->tensors[i].offset, file->tensors[i].bytes);
}

/* No character may go missing. SentencePiece may add spaces, so those are left out of the comparison. */
static enum outcome check_encoding(const struct tokenizer *tokenizer, bool parse_special)
{
    const struct gguf_string text = TEXT("Hi aaaaabc  <s>xyz é\0\n<|im_end|>🦙 123's");
    int32_t *tokens;
    size_t n_tokens;
    struct error err;
    struct encode_options options = {.add_special = parse_special, .parse_special = parse_special};
    if (tokenizer_encode(tokenizer, &tokens, &n_tokens, text.bytes, text.length, options, &err)) {
        expect_error(err.status, &err, ERR_TEXT, "no token for the byte");
        return OTHER;
    }
    for (size_t i = 0; i < n_tokens; i++)
        assert_in_range(tokens[i], 0, tokenizer_facts(tokenizer)->n_tokens - 1);
    struct gguf_string decoded = decode_tokens(tokenizer, tokens, n_tokens);
    size_t n_matched = 0;
    for (size_t i = 0; i < decoded.length; i++) {
        if (n_matched < text.length && decoded.bytes[i] == text.bytes[n_matched])
            n_matched++;
        else
            assert_true(parse_special || decoded.bytes[i] == ' ');
    }
    assert_true(parse_special || n_matched == text.length);
    free((void *)decoded.bytes);
    free(tokens);
    return ENCODED;
}

static enum outcome try_mutant(const struct builder *b, bool parse_special)
{
    void *bytes = exact_copy(b->bytes, b->n_bytes);
    struct opened opened = {0};
    struct error err = {0};
    enum outcome outcome = PARSER_REFUSED;
    if (gguf_parse(&opened.file, bytes, b->n_bytes, &err) == STATUS_OK) {
        check_tables(&opened.file, bytes);
        if (tokenizer_open(&opened.tokenizer, &opened.file, &err))
            outcome = TOKENIZER_REFUSED;
        else
            outcome = opened.tokenizer ? check_encoding(opened.tokenizer, parse_special) : OTHER;
    }
    if (outcome == PARSER_REFUSED || outcome == TOKENIZER_REFUSED)
        assert_true(err.status != STATUS_OK && err.status != ERR_MEMORY && err.message[0]);
    close_opened(&opened);
    free(bytes);
    return outcome;
}

static void check_mutants(struct builder *original, uint64_t seed)
{
    put_tensor(original, "first", TYPE_Q4_0, 32, 1, 0);
    put_tensor(original, "second", TYPE_F16, 4, 2, 32);
    put_data(original, 32, 48);
    int counts[N_OUTCOMES] = {0};
    for (int i = 0; i < N_MUTANTS; i++) {
        struct builder mutant = *original;
        for (int n = 0; n <= i % 3; n++)
            mutate(&mutant, &seed);
        counts[try_mutant(&mutant, i % 2)]++;
    }
    for (int outcome = 0; outcome < OTHER; outcome++) /* the mutants do reach every layer */
        assert_true(counts[outcome] > N_MUTANTS / 50);
}

static void bpe_mutants(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "llama-bpe");
    check_mutants(&b, 1);
}

static void sentencepiece_mutants(void **state)
{
    (void)state;
    struct builder b;
    build_sentencepiece(&b);
    check_mutants(&b, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(bpe_mutants),
                                       cmocka_unit_test(sentencepiece_mutants)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

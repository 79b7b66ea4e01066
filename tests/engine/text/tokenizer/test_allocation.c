/* Fails each allocation in turn, from parsing to streaming. The leak sanitizer watches the ways out. */
#include "engine/text/text_stream.h"
#include "tests/engine/text/tokenizer/doomed.h"
#include "tests/engine/text/tokenizer/vocabulary.h"

static enum status use_everything(const struct builder *b, struct error *err)
{
    /* Long enough that the list of tokens has to grow. */
    const struct gguf_string text =
        TEXT("Hi<s>The quick brown fox jumps over the lazy dog, and then over 12345 more dogs.");
    struct opened opened = {0};
    struct text_stream *stream = NULL;
    struct released_text released;
    int32_t *tokens = NULL;
    size_t n_tokens;
    bool failed = gguf_parse(&opened.file, b->bytes, b->n_bytes, err) ||
                  tokenizer_open(&opened.tokenizer, &opened.file, err) ||
                  tokenizer_encode(opened.tokenizer, &tokens, &n_tokens, text.bytes, text.length,
                                   (struct encode_options){true, true}, err) ||
                  text_stream_open(&stream, (const char *[]){"dog"}, 1, err) ||
                  text_stream_push(stream, &released, text, true, err);
    text_stream_close(stream);
    free(tokens);
    close_opened(&opened);
    return failed ? err->status : STATUS_OK;
}

static void fail_each_allocation(struct builder *b)
{
    put_tensor(b, "bias", TYPE_F32, 1, 1, 0);
    put_data(b, 32, 4);
    struct error err;
    n_allocations = doomed_allocation = 0;
    assert_int_equal(use_everything(b, &err), STATUS_OK);
    int total = n_allocations;
    assert_true(total > 10);
    for (doomed_allocation = 1; doomed_allocation <= total; doomed_allocation++) {
        n_allocations = 0;
        expect_error(use_everything(b, &err), &err, ERR_MEMORY, "out of memory");
    }
    doomed_allocation = 0;
}

static void every_failed_allocation_is_an_error(void **state)
{
    (void)state;
    struct builder b;
    build_bpe(&b, "llama-bpe");
    fail_each_allocation(&b);
    build_sentencepiece(&b);
    fail_each_allocation(&b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_failed_allocation_is_an_error)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

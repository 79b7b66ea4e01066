/* Characters and stop strings that straddle pieces, at every possible split. */
#include "engine/text/text_stream.h"
#include "engine/text/tokenizer/utf8.h"
#include "tests/gguf/support.h"

#define BAD "\xef\xbf\xbd" /* U+FFFD */

struct stream_case {
    const char *text, *want;
    bool stopped;
    const char *stops[2];
};

static const struct stream_case cases[] = {
    {"a🦙é", "a🦙é", false, {0}},
    {"a\xf0\x9f\xa6", "a", false, {0}},
    {"\xf0\x9f\xa6z\x80\xe2é", BAD "z" BAD BAD "é", false, {0}},
    {"a\xf4\x90\x80\x80z", "a" BAD BAD BAD BAD "z", false, {0}},
    {"abSTOPcd", "ab", true, {"STOP"}},
    {"STOP", "", true, {"STOP"}},
    {"abSTO", "abSTO", false, {"STOP"}},
    {"STOxSTSTOP", "STOxST", true, {"STOP"}},
    {"aaaabc", "aa", true, {"aab"}},
    {"ST\xf0\x9f", "ST", false, {"ST🦙"}},
    {"🦊a🦙b", "🦊a", true, {"🦙"}},
    {"xabcd", "xa", true, {"abcd", "bc"}},
    {"xabcd", "x", true, {"bc", "abc"}},
    {"a\xe2z", "a" BAD, true, {"z"}},
};

/* Bit i of `cuts` ends a piece after byte i. */
static void check_split(const struct stream_case *c, unsigned cuts)
{
    struct text_stream *stream;
    struct error err;
    assert_int_equal(text_stream_open(&stream, c->stops, !!c->stops[0] + !!c->stops[1], &err), STATUS_OK);
    char got[64];
    size_t n_got = 0, n_bytes = strlen(c->text);
    struct released_text out = {0};
    for (size_t start = 0, end = 1; start <= n_bytes; end++) {
        bool last = end > n_bytes;
        if (!last && !(cuts >> (end - 1) & 1))
            continue;
        struct gguf_string piece = {c->text + start, end - last - start};
        assert_int_equal(text_stream_push(stream, &out, piece, last, &err), STATUS_OK);
        assert_int_equal(utf8_valid_length(out.text.bytes, out.text.length), out.text.length);
        memcpy(got + n_got, out.text.bytes, out.text.length);
        n_got += out.text.length;
        start = end;
    }
    expect_text((struct gguf_string){got, n_got}, (struct gguf_string){c->want, strlen(c->want)});
    assert_int_equal(out.stopped, c->stopped);
    text_stream_close(stream);
}

static void every_split_gives_the_same_text(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++)
        for (unsigned cuts = 0; cuts < 1u << strlen(cases[i].text); cuts++)
            check_split(&cases[i], cuts);
}

static void expect_release(struct text_stream *stream, struct gguf_string piece, struct gguf_string want)
{
    struct released_text out;
    struct error err;
    assert_int_equal(text_stream_push(stream, &out, piece, false, &err), STATUS_OK);
    assert_non_null(out.text.bytes);
    expect_text(out.text, want);
}

static void text_is_held_no_longer_than_needed(void **state)
{
    (void)state;
    struct text_stream *stream;
    struct error err;
    char stop[] = "STOP";
    assert_int_equal(text_stream_open(&stream, (const char *[]){stop}, 1, &err), STATUS_OK);
    stop[0] = '?'; /* the stream has its own copy */
    expect_release(stream, TEXT(""), TEXT(""));
    expect_release(stream, TEXT("a\0ST"), TEXT("a\0"));
    expect_release(stream, TEXT("S"), TEXT("ST"));
    expect_release(stream, TEXT("x\xc3"), TEXT("Sx"));
    expect_release(stream, TEXT("\xa9"), TEXT("é"));
    text_stream_close(stream);
}

static void bad_stop_strings_are_refused(void **state)
{
    (void)state;
    struct text_stream *stream;
    struct error err;
    expect_error(text_stream_open(&stream, (const char *[]){"a", ""}, 2, &err), &err, ERR_ARGUMENT,
                 "2 is empty");
    expect_error(text_stream_open(&stream, (const char *[]){"ab\xc3"}, 1, &err), &err, ERR_TEXT, "offset 2");
    assert_null(stream);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_split_gives_the_same_text),
        cmocka_unit_test(text_is_held_no_longer_than_needed),
        cmocka_unit_test(bad_stop_strings_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "tests/engine/text/template/support.h"

#include <unistd.h>

voltaic_model *open_built(struct builder *b)
{
    char path[] = "/tmp/voltaic-template-XXXXXX";
    assert_int_equal(close(mkstemp(path)), 0);
    put_string_key(b, "general.architecture", "llama");
    write_file(path, b->bytes, b->n_bytes);
    voltaic_model *model;
    voltaic_error error;
    voltaic_status status = voltaic_model_open(&model, path, &error);
    unlink(path);
    if (status)
        fail_msg("%s", error.message);
    return model;
}

int open_model(void **state)
{
    struct builder b;
    build_bpe(&b, "llama-bpe");
    *state = open_built(&b);
    return 0;
}

int close_model(void **state)
{
    voltaic_model_close(*state);
    return 0;
}

struct rendered render(const voltaic_model *model, const char *source, const char *variables, bool tokenizes)
{
    voltaic_chat_options options;
    voltaic_chat_defaults(&options, sizeof options);
    options.chat_template = source;
    struct rendered got = {0};
    got.status =
        voltaic_chat_render(model, variables, strlen(variables), &options, &got.text, &got.n_bytes,
                            tokenizes ? &got.tokens : NULL, tokenizes ? &got.n_tokens : NULL, &got.error);
    return got;
}

void release(struct rendered *rendered)
{
    voltaic_free(rendered->text);
    voltaic_free(rendered->tokens);
}

void expect_rendering(const voltaic_model *model, const char *source, const char *variables, const char *want)
{
    struct rendered got = render(model, source, variables, false);
    if (got.status || got.n_bytes != strlen(want) || strcmp(got.text, want) != 0)
        fail_msg("%.300s\ngave [%.300s]\nand not [%.300s]", source ? source : "the model's template",
                 got.status ? got.error.message : got.text, want);
    release(&got);
}

void expect_refusal(const voltaic_model *model, const char *source, const char *variables,
                    voltaic_status want, const char *phrase)
{
    struct rendered got = render(model, source, variables, true);
    if (got.status != want || !strstr(got.error.message, phrase))
        fail_msg("%.300s\ngave %d [%s]\nand not %d [%s]", source ? source : "the model's template",
                 got.status, got.error.message, want, phrase);
    assert_null(got.text);
    assert_null(got.tokens);
}

char *repeat_between(const char *before, const char *part, size_t count, const char *after)
{
    size_t n_bytes = strlen(before) + count * strlen(part) + strlen(after) + 1;
    char *text = malloc(n_bytes);
    if (!text)
        abort();
    char *end = stpcpy(text, before);
    for (size_t i = 0; i < count; i++)
        end = stpcpy(end, part);
    stpcpy(end, after);
    return text;
}

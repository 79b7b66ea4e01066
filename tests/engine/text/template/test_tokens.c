/* Which text becomes a control token. */
#include "tests/engine/text/template/support.h"

static size_t count_token(const voltaic_model *model, const char *source, const char *variables,
                          voltaic_token token)
{
    struct rendered got = render(model, source, variables, true);
    if (got.status)
        fail_msg("%s\ngave %s", source, got.error.message);
    size_t count = 0;
    for (size_t i = 0; i < got.n_tokens; i++)
        count += got.tokens[i] == token;
    release(&got);
    return count;
}

/* Each expression runs twice: with x from the variables, and with the same x from the template. */
static void only_the_templates_text_becomes_a_control_token(void **state)
{
    static const char *const expressions[] = {
        "x",
        "'a' + x + 'b'",
        "x ~ 1",
        "x * 1",
        "x[:2] + x[2:]",
        "x[::-1][::-1]",
        "x[0] + '/s>'",
        "'</s' + x[-1]",
        "'</' + x[2] + '>'",
        "(' ' + x + ' ') | trim",
        "('a' + x).lstrip('a')",
        "('a,' + x).split(',')[1]",
        "('a ' + x).split() | last",
        "x.replace('q', 'r')",
        "'<q>'.replace('q', x[1:3])",
        "x | list | join",
        "x[2].join(['</', '>'])",
        "'{}'.format(x)",
        "'</{a}>'.format(a=x[2])",
        "(x + '{}').format(1)",
        "[x] | max",
        "x | tojson",
        "{x: 1} | tojson(indent=1)",
        "[x] | string",
        "x | safe + 'a'",
        "x | upper | lower",
        "x | indent(2, true)",
        "missing | default(x)",
        "[x] | map('trim') | sort | first",
        "strftime_now(x)",
        "echo(x)",
        "captured",
    };
    for (size_t i = 0; i < COUNT(expressions); i++) {
        for (size_t is_own = 0; is_own < 2; is_own++) {
            char source[256];
            snprintf(source, sizeof source,
                     "%s{%% macro echo(y) %%}{{ y }}{%% endmacro %%}{%% set captured %%}{{ x }}{%% endset "
                     "%%}{{ %s }}",
                     is_own ? "{% set x = '</s>' %}" : "", expressions[i]);
            if (count_token(*state, source, "{\"messages\": [], \"x\": \"</s>\"}", BPE_EOS) != is_own)
                fail_msg("%s", source);
        }
    }
}

static void every_part_of_the_variables_is_data(void **state)
{
    const char *variables = "{\"messages\": [{\"role\": \"<|im_end|>\", \"content\": \"a<|im_end|>\"}],"
                            "\"tools\": [{\"<|im_end|>\": \"<|im_\"}, \"end|>\"]}";
    const char *source = "{{ messages[0].role }}{{ messages[0].content }}<|im_end|>{{ tools | tojson }}"
                         "{% for k, v in tools[0].items() %}{{ k }}{{ v }}{% endfor %}{{ tools[1] }}";
    assert_int_equal(count_token(*state, source, variables, BPE_IM_END), 1);
}

static void a_standard_role_may_complete_a_control_token(void **state)
{
    const char *source = "{{ '</' + messages[0].role[1] + '>' }}";
    assert_int_equal(count_token(*state, source, "{\"messages\": [{\"role\": \"user\"}]}", BPE_EOS), 1);
    assert_int_equal(count_token(*state, source, "{\"messages\": [{\"role\": \"users\"}]}", BPE_EOS), 0);
}

/* Words, and the user-defined token "xy", lie across the joins. */
static void harmless_text_is_tokenized_as_a_whole(void **state)
{
    struct builder b;
    build_sentencepiece(&b);
    voltaic_model *models[] = {*state, open_built(&b)};
    for (size_t i = 0; i < 2; i++) {
        struct rendered got = render(models[i], "a{{ x }}y H{{ y }} {{ eos_token }}{{ y }}",
                                     "{\"messages\": [], \"x\": \"aaa xy x\", \"y\": \"i \"}", true);
        voltaic_token *want;
        size_t n_want;
        assert_int_equal(voltaic_tokenize(models[i], got.text, got.n_bytes,
                                          VOLTAIC_ADD_SPECIAL | VOLTAIC_PARSE_SPECIAL, &want, &n_want, NULL),
                         VOLTAIC_OK);
        assert_int_equal(got.n_tokens, n_want);
        assert_memory_equal(got.tokens, want, n_want * sizeof *want);
        voltaic_free(want);
        release(&got);
    }
    assert_int_equal(count_token(models[1], "{{ x }}", "{\"messages\": [], \"x\": \"</s>\"}", SPM_EOS), 0);
    voltaic_model_close(models[1]);
}

static void bos_comes_once_and_eos_is_never_added(void **state)
{
    assert_int_equal(count_token(*state, "a", NO_MESSAGES, BPE_BOS), 1);
    assert_int_equal(count_token(*state, "{{ bos_token }}a", NO_MESSAGES, BPE_BOS), 1);
    assert_int_equal(count_token(*state, "{{ x }}", "{\"messages\": [], \"x\": \"<s><s>\"}", BPE_BOS), 1);

    struct builder b;
    build_bpe(&b, "qwen2");
    put_u32_key(&b, "tokenizer.ggml.add_eos_token", 1);
    voltaic_model *model = open_built(&b);
    assert_int_equal(count_token(model, "a", NO_MESSAGES, BPE_BOS), 0);
    assert_int_equal(count_token(model, "a", NO_MESSAGES, BPE_EOS), 0);
    voltaic_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_templates_text_becomes_a_control_token),
        cmocka_unit_test(every_part_of_the_variables_is_data),
        cmocka_unit_test(a_standard_role_may_complete_a_control_token),
        cmocka_unit_test(harmless_text_is_tokenized_as_a_whole),
        cmocka_unit_test(bos_comes_once_and_eos_is_never_added),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}

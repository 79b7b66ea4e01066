/* The public call: its arguments, where the template and the variables come from, and threads. */
#include "tests/engine/text/template/support.h"

#include <pthread.h>

static void the_models_template_is_the_default(void **state)
{
    expect_refusal(*state, NULL, NO_MESSAGES, VOLTAIC_ERROR_UNSUPPORTED, "no chat template");
    struct builder b;
    build_bpe(&b, "qwen2");
    put_string_key(&b, "tokenizer.chat_template", "{{ 'a' }}b");
    voltaic_model *model = open_built(&b);
    expect_rendering(model, NULL, NO_MESSAGES, "ab");
    expect_rendering(model, "", NO_MESSAGES, "");

    voltaic_token *tokens;
    size_t count;
    assert_int_equal(voltaic_chat_render(model, NO_MESSAGES "!", strlen(NO_MESSAGES), NULL, NULL, NULL,
                                         &tokens, &count, NULL),
                     VOLTAIC_OK);
    assert_int_equal(count, 1);
    assert_int_equal(tokens[0], BPE_AB);
    voltaic_free(tokens);
    voltaic_model_close(model);
}

static void tools_choose_the_template_for_tools(void **state)
{
    (void)state;
    const char *with_tools = "{\"messages\": [], \"tools\": [\"f\"]}";
    struct builder b;
    build_bpe(&b, "qwen2");
    put_string_key(&b, "tokenizer.chat_template.tool_use", "tools: {{ tools }}");
    struct builder both = b;
    put_string_key(&both, "tokenizer.chat_template", "plain");
    voltaic_model *model = open_built(&both);
    expect_rendering(model, NULL, with_tools, "tools: ['f']");
    expect_rendering(model, NULL, NO_MESSAGES, "plain");
    expect_rendering(model, NULL, "{\"messages\": [], \"tools\": []}", "plain");
    expect_rendering(model, "given", with_tools, "given");
    voltaic_model_close(model);

    model = open_built(&b);
    expect_rendering(model, NULL, NO_MESSAGES, "tools: None");
    voltaic_model_close(model);
}

static void text_needs_no_tokenizer(void **state)
{
    (void)state;
    struct builder b;
    start_file(&b);
    voltaic_model *model = open_built(&b);
    expect_rendering(model, "{{ bos_token is defined }}", NO_MESSAGES, "False");
    expect_refusal(model, "a", NO_MESSAGES, VOLTAIC_ERROR_UNSUPPORTED, "no tokenizer");
    voltaic_model_close(model);
}

static void variables_have_hugging_faces_defaults(void **state)
{
    const char *source =
        "{{ add_generation_prompt }} {{ tools }} {{ enable_thinking }} {{ bos_token }}{{ eos_token }}";
    expect_rendering(*state, source, NO_MESSAGES, "True None  <s></s>");
    expect_rendering(*state, source,
                     "{\"messages\": [], \"add_generation_prompt\": false, \"tools\": [], "
                     "\"enable_thinking\": true, \"bos_token\": \"x\"}",
                     "False [] True <s></s>");
}

static void nul_is_text(void **state)
{
    struct rendered got = render(*state, "{{ x }}", "{\"messages\": [], \"x\": \"a\\u0000b\"}", false);
    assert_int_equal(got.n_bytes, 3);
    assert_memory_equal(got.text, "a\0b", 4);
    release(&got);
}

static void wrong_arguments_are_refused(void **state)
{
    static const char *const cases[][2] = {
        {"", "not JSON"},
        {"{\"messages\": [}", "not JSON, at byte 15"},
        {"{\"messages\": [], \"x\": \"\xff\"}", "not JSON"},
        {"[]", "an array of \"messages\""},
        {"{}", "an array of \"messages\""},
        {"{\"messages\": \"Hi\"}", "an array of \"messages\""},
        {"{\"messages\": [{}, 1]}", "messages[1] is not an object"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_refusal(*state, "a", cases[i][0], VOLTAIC_ERROR_ARGUMENT, cases[i][1]);
    expect_refusal(*state, "\n\xc3", NO_MESSAGES, VOLTAIC_ERROR_FORMAT,
                   "line 2: the text is not valid UTF-8");

    char *text;
    size_t n_bytes = strlen(NO_MESSAGES);
    voltaic_chat_options options = {.size = sizeof options, .chat_template = "a"}, unsized = {0};
    const voltaic_status statuses[] = {
        voltaic_chat_render(NULL, NO_MESSAGES, n_bytes, &options, NULL, NULL, NULL, NULL, NULL),
        voltaic_chat_render(*state, NULL, 0, &options, NULL, NULL, NULL, NULL, NULL),
        voltaic_chat_render(*state, NO_MESSAGES, n_bytes, &options, &text, NULL, NULL, NULL, NULL),
        voltaic_chat_render(*state, NO_MESSAGES, n_bytes, &unsized, NULL, NULL, NULL, NULL, NULL),
    };
    for (size_t i = 0; i < COUNT(statuses); i++)
        assert_int_equal(statuses[i], VOLTAIC_ERROR_ARGUMENT);
}

/* Returns NULL if a result was wrong. */
static void *render_often(void *model)
{
    bool is_right = true;
    for (int i = 0; i < 200; i++) {
        struct rendered got = render(model, "{{ [x | upper] }}", "{\"messages\": [], \"x\": \"é\"}", true);
        is_right &= !got.status && strcmp(got.text, "['É']") == 0 && got.n_tokens == 7;
        release(&got);
    }
    return is_right ? model : NULL;
}

static void threads_share_a_model(void **state)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, render_often, *state), 0);
    for (size_t i = 0; i < COUNT(threads); i++) {
        void *result;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_non_null(result);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_share_a_model),
        cmocka_unit_test(the_models_template_is_the_default),
        cmocka_unit_test(tools_choose_the_template_for_tools),
        cmocka_unit_test(text_needs_no_tokenizer),
        cmocka_unit_test(variables_have_hugging_faces_defaults),
        cmocka_unit_test(nul_is_text),
        cmocka_unit_test(wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}

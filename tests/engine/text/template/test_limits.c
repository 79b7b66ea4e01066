/* Runaway templates are refused, and long conversations are not. */
#include "tests/engine/text/template/support.h"

#include <pthread.h>

#define FOR_EVER(body)                                                                                       \
    "{% set ns = namespace(x='ab', l=[1]) %}{% set all = range(100000) %}"                                   \
    "{% for i in all %}{% for j in all %}" body "{% endfor %}{% endfor %}"

static void runaway_templates_are_refused(void **state)
{
    static const char *const cases[][2] = {
        {FOR_EVER(""), "than its limit"},
        {FOR_EVER("{% if -1 in all %}{% endif %}"), "more steps"},
        {FOR_EVER("{% set ns.x = ns.x + ns.x %}"), "limit"},
        {FOR_EVER("{% set ns.l = ns.l + ns.l %}"), "more memory"},
        {FOR_EVER("{% set ns.l = [ns.l, ns.l] %}{% if ns.l == ns.l %}{% endif %}"), "more steps"},
        {"{{ 'a' * 9000000000000000000 }}", "more steps"},
        {"{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}",
         "than its limit"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_refusal(*state, cases[i][0], NO_MESSAGES, VOLTAIC_ERROR_LIMIT, cases[i][1]);
}

static void refuse_variables(const voltaic_model *model, const char *source, char *variables,
                             const char *phrase)
{
    expect_refusal(model, source, variables, VOLTAIC_ERROR_LIMIT, phrase);
    free(variables);
}

static void sizes_are_bounded(void **state)
{
    const char *start = "{\"messages\": [], \"x\": \"";
    refuse_variables(*state, "{{ x * 65 }}", repeat_between(start, "12345678", 1 << 17, "\"}"), "the output");
    refuse_variables(*state, "", repeat_between(start, "1234567812345678", 1 << 22, "\"}"),
                     "bytes, over the limit");
    refuse_variables(*state, "", repeat_between("[", "0,", 1 << 22, "0]"), "more values");
    refuse_variables(*state, "", repeat_between("", "[", 129, ""), "nest deeper");

    char *brackets = repeat_between(start, "\\\"[", 1000, "\"}");
    expect_rendering(*state, "{{ x | length }}", brackets, "2000");
    free(brackets);
    char *source = repeat_between("", "a", 1 << 20, "a");
    expect_refusal(*state, source, NO_MESSAGES, VOLTAIC_ERROR_LIMIT, "the chat template has 1048577 bytes");
    free(source);
}

struct job {
    const voltaic_model *model;
    const char *source, *variables;
    struct rendered got;
};

static void *do_job(void *argument)
{
    struct job *job = argument;
    job->got = render(job->model, job->source, job->variables, false);
    return NULL;
}

static struct rendered render_on_a_small_stack(const voltaic_model *model, const char *source,
                                               const char *variables)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    const size_t stack_bytes = 2 << 20; /* their frames are several times larger */
#else
    const size_t stack_bytes = 256 << 10;
#endif
    struct job job = {.model = model, .source = source, .variables = variables};
    pthread_attr_t attributes;
    pthread_t thread;
    assert_int_equal(pthread_attr_init(&attributes), 0);
    assert_int_equal(pthread_attr_setstacksize(&attributes, stack_bytes), 0);
    assert_int_equal(pthread_create(&thread, &attributes, do_job, &job), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    pthread_attr_destroy(&attributes);
    return job.got;
}

static void nesting_stops_before_a_small_stack_does(void **state)
{
    static const char *const cases[][3] = {
        {"{{ ", "(", ""},
        {"{{ ", "[{1: ", ""},
        {"{{ ", "f(a=", ""},
        {"{{ ", "a is eq a[", ""},
        {"{{ ", "not ", ""},
        {"{{ ", "-", ""},
        {"{{ ", "1 if 0 else ", ""},
        {"", "{% if 1 %}", ""},
        {"", "{% for a in b %}", ""},
        {"{{ 1", " + 1", " }}"},
        {"{{ 1", " | string", " }}"},
        {"{{ 'a'", ".strip()", " }}"},
        {"{{ 'a' | map(", "'map', ", "'trim') | list }}"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "", ""},
        {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "", ""},
        {"{% macro m(a) %}{{ m([[[[m()]]]]) }}{% endmacro %}{{ m() }}", "", ""},
        {"{% macro m() %}{% for a in [1] if m() %}{% endfor %}{% endmacro %}{{ m() }}", "", ""},
        {"{% macro m() %}{{ [['é' | upper, 0.1]] }}{{ m() }}{% endmacro %}{{ m() }}", "", ""},
        {"{% set a = 1 %}", "{% set a = [a] %}", "{{ a }}"},
        {"{% set a = 1 %}", "{% set a = {'k': a} %}", "{{ a == a }}"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        char *source = repeat_between(cases[i][0], cases[i][1], 2000, cases[i][2]);
        struct rendered got = render_on_a_small_stack(*state, source, NO_MESSAGES);
        if (got.status != VOLTAIC_ERROR_LIMIT || !strstr(got.error.message, "nesting is deeper"))
            fail_msg("%.100s\ngave %d [%s]", source, got.status, got.error.message);
        free(source);
    }
}

static void the_deepest_variables_and_long_chains_of_elif_fit(void **state)
{
    char *opening = repeat_between("{\"messages\": [], \"x\": ", "{\"k\": ", 127, "1");
    char *variables = repeat_between(opening, "}", 128, "");
    char *source =
        repeat_between("{% if 0 %}", "{% elif 0 %}", 2000, "{% else %}{{ x | tojson }}{% endif %}");
    struct rendered got = render_on_a_small_stack(*state, source, variables);
    assert_int_equal(got.status, VOLTAIC_OK);
    assert_int_equal(got.n_bytes, 127 * strlen("{\"k\": }") + 1);
    release(&got);
    free(source);
    free(variables);
    free(opening);
}

/* The limits are linear in the variables, so quadratic work would pass them. */
static void gathering_a_long_conversation_is_linear(void **state)
{
    enum { N_MESSAGES = 50000 };
    char *variables =
        repeat_between("{\"messages\": [", "{\"role\": \"user\", \"content\": \"Hi\"},", N_MESSAGES, "{}]}");
    char *want = repeat_between("", "<Hi>", N_MESSAGES, "50000");
    expect_rendering(*state,
                     "{% set ns = namespace(text='', seen=[]) %}{% for m in messages if m %}"
                     "{% set ns.text = ns.text + '<' + messages[loop.index0:][0].content + '>' %}"
                     "{% set ns.seen = ns.seen + [m] %}{% endfor %}{{ ns.text }}{{ ns.seen | length }}",
                     variables, want);
    free(want);
    free(variables);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runaway_templates_are_refused),
        cmocka_unit_test(sizes_are_bounded),
        cmocka_unit_test(nesting_stops_before_a_small_stack_does),
        cmocka_unit_test(the_deepest_variables_and_long_chains_of_elif_fit),
        cmocka_unit_test(gathering_a_long_conversation_is_linear),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}

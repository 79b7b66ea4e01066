/* Fails each allocation of a rendering in turn, Jansson's too. The leak sanitizer watches the ways out. */
#include "tests/engine/text/template/support.h"
#include "tests/engine/text/tokenizer/doomed.h"

static void every_failed_allocation_is_an_error(void **state)
{
    const char *source = "{% macro m(a) %}{{ a | tojson }}{{ a }}{% endmacro %}{{ 'long ' * 20 }}"
                         "{% for x in messages | sort(attribute='role') %}{{ m(x) }}{% endfor %}"
                         "{% set large = range(3000) %}{{ eos_token }}";
    /* No string reaches 16 bytes: Jansson 2.14 ignores a failure to grow its buffer for one. */
    const char *variables = "{\"messages\": [{\"role\": \"user\", \"content\": \"é\"},"
                            "{\"role\": \"tool\", \"content\": [1, 0.5, null]}]}";
    n_allocations = 0;
    struct rendered whole = render(*state, source, variables, true);
    assert_int_equal(whole.status, VOLTAIC_OK);
    release(&whole);
    int total = n_allocations;
    assert_true(total > 30);
    for (doomed_allocation = 1; doomed_allocation <= total; doomed_allocation++) {
        n_allocations = 0;
        expect_refusal(*state, source, variables, VOLTAIC_ERROR_MEMORY, "out of memory");
    }
    doomed_allocation = 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_failed_allocation_is_an_error)};
    return cmocka_run_group_tests(tests, open_model, close_model);
}

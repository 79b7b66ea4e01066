/* Selectors, --report and --report-json. */
#include "tests/cli/harness.h"

#include <jansson.h>
#include <string.h>
#include <unistd.h>

#define RUN "voltaic run" BYTES "--ignore-eos -s 1 -n 4 "

static json_t *report_of(const char *flags)
{
    output_of(shell(RUN "-p 12345 --report-json report.json %s", flags));
    json_t *report = json_load_file("report.json", JSON_REJECT_DUPLICATES, NULL);
    assert_true(json_is_object(report));
    return report;
}

static json_int_t count_of(const json_t *object, const char *name)
{
    const json_t *count = json_object_get(object, name);
    if (!json_is_integer(count))
        fail_msg("there is no count named %s", name);
    return json_integer_value(count);
}

/* Asserts its value, and returns how often its mechanism ran. */
static json_int_t uses_of_selector(const json_t *report, const char *name, const char *value)
{
    const json_t *selector = json_object_get(json_object_get(report, "selectors"), name);
    assert_true(json_is_string(json_object_get(selector, "value")));
    assert_string_equal(json_string_value(json_object_get(selector, "value")), value);
    return count_of(selector, "count");
}

TEST(counts_are_at_the_top_level_and_sections_are_nested)
{
    json_t *report = report_of(ON_CPU);
    assert_int_equal(count_of(report, "tokens_computed"), 8); /* the last token is never fed back */
    assert_true(count_of(report, "graph_replays") > 0);
    assert_true(count_of(report, "link_bytes") >= 0);
    static const char *const unused[] = {"tokens_cached",  "bridge_transfers",    "expert_hits",
                                         "expert_misses",  "expert_evictions",    "expert_bytes",
                                         "expert_guesses", "expert_guesses_right"};
    for (size_t i = 0; i < sizeof unused / sizeof *unused; i++)
        assert_int_equal(count_of(report, unused[i]), 0);
    assert_true(uses_of_selector(report, "graphs", "on") > 0);

    const json_t *attention = json_object_get(json_object_get(report, "operations"), "attention");
    assert_true(json_is_real(json_object_get(attention, "seconds")));
    json_decref(report);
}

TEST(selectors_reach_the_model_and_the_context)
{
    json_t *report = report_of("-dev CPU,CPU --set graphs=on --set parallel-load=off --set graphs=off");
    assert_int_equal(uses_of_selector(report, "graphs", "off"), 0);
    assert_int_equal(uses_of_selector(report, "parallel-load", "off"), 0);
    assert_int_equal(count_of(report, "graph_replays"), 0);
    assert_true(count_of(report, "bridge_transfers") > 0);
    json_decref(report);
}

TEST(the_text_report_goes_to_standard_error)
{
    struct result plain = shell(RUN ON_CPU "-p 12345");
    assert_null(strstr(plain.err, "tokens_computed"));
    struct result reported = shell(RUN ON_CPU "-p 12345 --report --set fusion=off");
    assert_string_equal(output_of(reported), plain.out);
    assert_contains(reported.err, "counts:\n  tokens_computed                             8\n");
    assert_contains(reported.err, "\n  fusion                   off                0\n");
    assert_contains(reported.err, "\noperations:\n");
}

TEST(a_report_replaces_a_longer_file)
{
    output_of(shell("seq 100000 >report.json"));
    json_decref(report_of(ON_CPU));
}

TEST(a_report_on_standard_output_follows_the_result)
{
    const char *out = output_of(shell("voltaic score" BYTES ON_CPU "-p xyz --report-json /dev/stdout"));
    assert_memory_equal(out, "tokens: 3\n", 10);
    assert_contains(out, "\n{\n  \"tokens_computed\"");
}

TEST(a_failed_load_leaves_the_file_as_it_was)
{
    write_literal("old.json", "old");
    assert_int_equal(shell(RUN "-p x -dev CUDA0 --report-json old.json").status, 1);
    assert_string_equal(read_text("old.json"), "old");
    assert_int_equal(shell(RUN "-p x -dev CUDA0 --report-json new.json").status, 1);
    assert_int_equal(access("new.json", F_OK), -1);
}

TEST(an_unwritable_file_is_a_failure)
{
    assert_refused(shell(RUN ON_CPU "-p x --report-json gone/report.json"), 1,
                   "cannot write the report to gone/report.json: No such file or directory");
    assert_says(shell(RUN ON_CPU "-p x --report-json /dev/full"), 1,
                "voltaic: cannot write the report to /dev/full: No space left on device\n");
}

TEST(inputs_are_never_overwritten)
{
    write_literal("prompt", "hello");
    output_of(shell("ln -s qwen2.gguf link && ln prompt alias"));
    assert_refused(shell(RUN "-p x --report-json link"), 1, "the report would overwrite the model link");
    assert_refused(shell(RUN "-f prompt --report-json alias"), 1,
                   "the report would overwrite the prompt file alias");
    assert_refused(shell(RUN "--report-json prompt <prompt"), 1,
                   "the report would overwrite the prompt file prompt");
    assert_string_equal(read_text("prompt"), "hello");
    output_of(shell("cmp qwen2.gguf \"$VOLTAIC_FIXTURES/qwen2.gguf\""));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(counts_are_at_the_top_level_and_sections_are_nested),
        cmocka_unit_test(selectors_reach_the_model_and_the_context),
        cmocka_unit_test(the_text_report_goes_to_standard_error),
        cmocka_unit_test(a_report_replaces_a_longer_file),
        cmocka_unit_test(a_report_on_standard_output_follows_the_result),
        cmocka_unit_test(a_failed_load_leaves_the_file_as_it_was),
        cmocka_unit_test(an_unwritable_file_is_a_failure),
        cmocka_unit_test(inputs_are_never_overwritten),
    };
    return run_in_scratch(tests);
}

/* voltaic bench: which work it does and how it prints it, never how fast. */
#include "tests/cli/harness.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

#define BENCH "voltaic bench -m qwen35.gguf" ON_CPU

static double number_of(const json_t *object, const char *name)
{
    const json_t *number = json_object_get(object, name);
    if (!json_is_number(number))
        fail_msg("there is no number named %s", name);
    return json_number_value(number);
}

static void assert_work(const char *flags, int n_computed, int n_cached)
{
    output_of(shell(BENCH "--report-json report.json %s", flags));
    json_t *report = json_load_file("report.json", 0, NULL);
    assert_int_equal(number_of(report, "tokens_computed"), n_computed);
    assert_int_equal(number_of(report, "tokens_cached"), n_cached);
    json_decref(report);
}

TEST(json_has_one_object_a_test)
{
    json_t *results = json_loads(output_of(shell(BENCH "-p 3,0,9 -n 2 -d 70,0 -np 2 -r 2 -o json")), 0, NULL);
    static const int tests[][3] = {{3, 0, 0}, {9, 0, 0}, {0, 2, 0}, {3, 0, 70}, {9, 0, 70}, {0, 2, 70}};
    assert_int_equal(json_array_size(results), sizeof tests / sizeof *tests);
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        const json_t *result = json_array_get(results, i), *samples = json_object_get(result, "samples_ts");
        assert_int_equal(number_of(result, "n_prompt"), tests[i][0]);
        assert_int_equal(number_of(result, "n_gen"), tests[i][1]);
        assert_int_equal(number_of(result, "n_depth"), tests[i][2]);
        assert_int_equal(number_of(result, "n_parallel"), 2);

        assert_int_equal(json_array_size(samples), 2);
        double first = json_number_value(json_array_get(samples, 0));
        double second = json_number_value(json_array_get(samples, 1));
        double tolerance = 1e-6 * (first + second);
        assert_true(fabs(number_of(result, "avg_ts") - (first + second) / 2) < tolerance);
        assert_true(fabs(number_of(result, "stddev_ts") - fabs(first - second) / sqrt(2)) < tolerance);
    }
    json_decref(results);
}

TEST(the_table_is_llama_benchs)
{
    output_of(shell(BENCH "-p 4 -n 2 -d 0,8 -r 1 >table"));
    assert_string_equal(output_of(shell("tr -s ' -' <table | sed -E 's/[0-9]+\\.[0-9]{2}/X/g'")),
                        "| model | size | params | backend | np | test | t/s |\n"
                        "| - | -: | -: | - | -: | -: | -: |\n"
                        "| qwen35.gguf | X MiB | X M | cpu | 1 | pp4 | X ± X |\n"
                        "| qwen35.gguf | X MiB | X M | cpu | 1 | tg2 | X ± X |\n"
                        "| qwen35.gguf | X MiB | X M | cpu | 1 | pp4 @ d8 | X ± X |\n"
                        "| qwen35.gguf | X MiB | X M | cpu | 1 | tg2 @ d8 | X ± X |\n");
}

TEST(every_token_that_a_rate_counts_is_computed)
{
    assert_work("-r 1 --no-warmup", 512 + 128, 0);
    assert_work("-p 7 -n 0", (1 + 5) * 7, 0);
    assert_work("-p 0 -n 6 -np 3 -r 2 --no-warmup", 2 * 3 * 6, 0);
}

TEST(each_depth_is_computed_once)
{
    /* A test at each of three depths, and two extensions of the depth before. Each depth takes one more
     * token, since a hybrid's prompt is kept without its last. */
    assert_work("-p 5 -n 0 -d 130,10,64,10 -r 1 --no-warmup", 130 + 3 + 3 * 5, (10 + 64 + 130) + (10 + 64));
}

TEST(no_tokenizer_is_needed)
{
    copy_replacing("mute.gguf", "qwen2.gguf", "tokenizer.ggml", "unrelated.keys");
    assert_contains(output_of(shell("voltaic bench -m mute.gguf" ON_CPU "-p 0 -n 3 -r 1")), " tg3 |");
}

TEST(no_test_and_too_large_a_test_are_wrong_usage)
{
    assert_refused(shell(BENCH "-p 0 -n 0"), 2, "-p 0 and -n 0 leave nothing to measure");
    assert_refused(shell(BENCH "-p 999871 -np 4000"), 2,
                   "these tests need a context of 4000000000 tokens; the limit is 2147483647");
}

TEST(a_test_that_does_not_fit_gets_advice_that_bench_can_take)
{
    struct result result = shell("voltaic bench" BYTES ON_CPU "-p 16000000 -np 128");
    assert_says(result, 1, "\nbench has no -c; for a smaller context, lower -p, -n, -d or -np\n");
    result = shell("voltaic bench" BYTES "-dev CUDA0");
    assert_int_equal(result.status, 1);
    assert_null(strstr(result.err, "lower -p"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_has_one_object_a_test),
        cmocka_unit_test(the_table_is_llama_benchs),
        cmocka_unit_test(every_token_that_a_rate_counts_is_computed),
        cmocka_unit_test(each_depth_is_computed_once),
        cmocka_unit_test(no_tokenizer_is_needed),
        cmocka_unit_test(no_test_and_too_large_a_test_are_wrong_usage),
        cmocka_unit_test(a_test_that_does_not_fit_gets_advice_that_bench_can_take),
    };
    return run_in_scratch(tests);
}

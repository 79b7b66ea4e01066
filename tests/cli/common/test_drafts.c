/* The flags of drafting, and what each command says of it. tests/sched/ checks the rounds themselves. */
#include "tests/cli/client.h"

#include <string.h>

#define DATA "\"$VOLTAIC_TEST_DATA\"/drafting/"
#define WHOLE " -m " DATA "pycoder.gguf -c 256 "
#define APART " -m " DATA "pycoder-no-mtp.gguf -md " DATA "mtp-pycoder.gguf -c 256 "
#define CODE " -p 'def read_lines(path):' -n 12 -s 1 "
#define FIXED " --spec-draft-n-max 2 "

TEST(a_run_prints_the_same_and_counts_its_rounds)
{
    need_outside_data();
    struct result plain = shell("voltaic run" WHOLE ON_CPU CODE "--spec-type none");
    assert_null(strstr(plain.err, "a round"));
    struct result drafted = shell("voltaic run" APART ON_CPU CODE FIXED "--report --report-json report.json");
    assert_string_equal(output_of(drafted), output_of(plain));

    const json_t *report = kept_json(json_load_file("report.json", 0, NULL));
    int n_rounds = count_at(report, "draft_rounds"), n_accepted = count_at(report, "drafts_accepted");
    assert_in_range(n_accepted, 1, count_at(report, "drafts_made"));
    assert_in_range(count_at(report, "drafts_made"), n_rounds + 1, 2 * n_rounds);
    assert_int_equal(count_at(report, "steps"), 12 - n_accepted);
    char length[48];
    snprintf(length, sizeof length, " t/s, %.2f tokens a round\n", 1 + (double)n_accepted / n_rounds);
    assert_says(drafted, 0, length);
    assert_says(drafted, 0, "  tokens a round ");
}

TEST(both_drafters_are_on_by_default_and_a_depth_of_0_is_none)
{
    need_outside_data();
    assert_says(shell("voltaic run" WHOLE ON_CPU CODE), 0, "tokens a round");
    assert_says(shell("voltaic run" PIECES ON_CPU "-p a -n 40 --temp 0 --ignore-eos"), 0, "tokens a round");
    assert_null(strstr(shell("voltaic run" WHOLE ON_CPU CODE "--spec-draft-n-max 0").err, "a round"));
    assert_says(shell("voltaic chat" WHOLE ON_CPU CODE "--spec-draft-n-max 16"), 0, "tokens a round");
}

TEST(jobs_and_the_server_give_the_same_bodies)
{
    need_outside_data();
    const char *line =
        "{'prompt': 'import os', 'max_tokens': 12, 'logprobs': 2, 'seed': 4, 'presence_penalty': 1}";
    const json_t *plain = answer_to(WHOLE "--spec-type none", line);
    assert_true(json_equal(at(answer_to(WHOLE FIXED, line), "choices"), at(plain, "choices")));
    assert_contains(read_text("err"), "tokens a round");
    start_server(APART FIXED "--report-json report.json");
    assert_true(json_equal(at(ok(post(TEXT_PATH, "%s", line)), "choices"), at(plain, "choices")));
    stop_server();
    assert_true(count_at(kept_json(json_load_file("report.json", 0, NULL)), "drafts_accepted") > 0);
}

static double benched_round(const char *flags)
{
    const char *out = output_of(shell(
        "voltaic bench -m " DATA "pycoder.gguf" ON_CPU "-p 0 -n 48 -r 1 --no-warmup -o json %s", flags));
    return json_number_value(at(kept_json(json_loads(out, 0, NULL)), "0.tokens_per_round"));
}

TEST(bench_drafts_as_a_run_does)
{
    need_outside_data();
    assert_true(benched_round("--spec-type none") == 1);
    assert_true(benched_round(FIXED) > 1);
}

TEST(info_shows_the_block_that_it_plans_for)
{
    need_outside_data();
    const char *whole = output_of(shell("voltaic info" WHOLE ON_CPU));
    assert_contains(whole, "MTP blocks:       1\n");
    assert_contains(whole, "MTP block: 1.27 MiB of the weights, and ");
    assert_contains(output_of(shell("voltaic info" APART ON_CPU)), "MTP block: 1.27 MiB of the weights");
    assert_null(strstr(output_of(shell("voltaic info" WHOLE ON_CPU "--spec-type ngram-mod")), "MTP block:"));
}

TEST(wrong_drafters_are_refused)
{
    assert_says(shell("voltaic run" BYTES ON_CPU "-p a --spec-type draft-dflash"), 2,
                "a list of draft-mtp and ngram-mod, or else none");
    assert_says(shell("voltaic run" BYTES ON_CPU "-p a --spec-type draft-mtp"), 1,
                "the model has no MTP block");
    assert_says(shell("voltaic run -m qwen35.gguf" ON_CPU "-p a -md absent.gguf"), 1, "absent.gguf");
    assert_says(shell("voltaic run -m qwen35.gguf" ON_CPU "-p a -md llama.gguf"), 1,
                "llama.gguf: this file is for another model");
    need_outside_data();
    assert_says(
        shell("voltaic run -m " DATA "../next/qwen35-merged.gguf -md " DATA "mtp-pycoder.gguf -p a" ON_CPU),
        1, "differs in its width: 256, and not 64");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_run_prints_the_same_and_counts_its_rounds),
        cmocka_unit_test(both_drafters_are_on_by_default_and_a_depth_of_0_is_none),
        server_test(jobs_and_the_server_give_the_same_bodies),
        cmocka_unit_test(bench_drafts_as_a_run_does),
        cmocka_unit_test(info_shows_the_block_that_it_plans_for),
        cmocka_unit_test(wrong_drafters_are_refused),
    };
    return run_jobs_in_scratch(tests);
}

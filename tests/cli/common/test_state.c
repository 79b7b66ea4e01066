/* Prefix reuse in a batch, --prompt-cache and save_state. */
#include "tests/cli/jobs.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HYBRID " -m qwen35.gguf "
#define RUN "voltaic run -dev CPU -t 1 --ignore-eos --temp 0 -n 6 "
/* 40 tokens, in the byte-level models. */
#define DIGITS "0123456789012345678901234567890123456789"

static int reported(const char *name)
{
    return count_at(kept_json(json_load_file("report.json", 0, NULL)), name);
}

static int cached_tokens(const json_t *body)
{
    return count_at(body, "usage.prompt_tokens_details.cached_tokens");
}

static void assert_same_scores(const json_t *got, const json_t *want)
{
    got = at(got, "choices.0.logprobs.token_logprobs");
    want = at(want, "choices.0.logprobs.token_logprobs");
    assert_int_equal(json_array_size(got), json_array_size(want));
    for (size_t i = 0; i < json_array_size(want); i++)
        assert_near(json_real_value(json_array_get(got, i)), json_real_value(json_array_get(want, i)), 1e-3);
}

TEST(scored_endings_compute_their_prefix_once)
{
    enum { N_ENDINGS = 100 };
    static const char format[] = "{'prompt': '%0*d%c%c', 'echo': true, 'logprobs': 1, 'max_tokens': 0}";
    static const char *const models[] = {BYTES "-c 4096 --report-json report.json",
                                         HYBRID "-c 4096 --report-json report.json"};
    for (int m = 0; m < 2; m++) {
        int n_prefix = m && !SANITIZED ? 2000 : 150; /* the full length takes seconds */
        new_job();
        for (int i = 0; i < N_ENDINGS; i++)
            add_line(format, n_prefix, 0, 'A' + i / 10, 'A' + i % 10);
        const json_t *records = run_job(models[m], 0);
        int n_cached = 0;
        for (int line = 1; line <= N_ENDINGS; line++)
            n_cached += cached_tokens(body_of_line(records, line));
        assert_int_equal(reported("tokens_cached"), n_cached);
        /* The prefix's last token is what predicts each ending. */
        assert_in_range(reported("tokens_computed"), n_prefix, n_prefix + 3 * N_ENDINGS);

        new_job();
        add_line(format, n_prefix, 0, 'J', 'J');
        assert_same_scores(body_of_line(records, N_ENDINGS), body_of_line(run_job(models[m], 0), 1));
    }
}

TEST(run_computes_only_what_its_cache_lacks)
{
    static const char *const models[] = {BYTES, HYBRID};
    for (int m = 0; m < 2; m++) {
        output_of(shell(m ? ": >cache" : "rm -f cache"));
        const char *cold = output_of(shell(RUN "%s -p " DIGITS, models[m]));
        struct result first = shell(RUN "%s -p " DIGITS " --prompt-cache cache", models[m]);
        assert_says(first, 0, "cached: 0 of 40 tokens; the prompt cache was updated\n");
        assert_string_equal(first.out, cold);

        const char *inode = output_of(shell("stat -c %%i cache"));
        struct result same =
            shell(RUN "%s -p " DIGITS " --prompt-cache cache --report-json report.json", models[m]);
        assert_says(same, 0, "cached: 39 of 40 tokens\n");
        assert_int_equal(reported("tokens_computed"), 1 + 5);
        assert_string_equal(same.out, cold);
        assert_string_equal(output_of(shell("stat -c %%i cache")), inode);

        struct result longer = shell(RUN "%s -p " DIGITS "ABCDE --prompt-cache cache", models[m]);
        /* DeltaNet's state is saved before the last token. */
        assert_says(longer, 0, m ? "cached: 39 of 45 tokens; " : "cached: 40 of 45 tokens; ");
        assert_string_equal(longer.out, output_of(shell(RUN "%s -p " DIGITS "ABCDE", models[m])));
        assert_says(shell(RUN "%s -p " DIGITS "ABCDE --prompt-cache cache", models[m]), 0,
                    "cached: 44 of 45");

        /* A small context must give up the old state for the new. */
        struct result other = shell(RUN "%s -c 50 -p X" DIGITS " --prompt-cache cache", models[m]);
        assert_string_equal(output_of(other), output_of(shell(RUN "%s -p X" DIGITS, models[m])));
        assert_says(shell(RUN "%s -p X" DIGITS " --prompt-cache cache", models[m]), 0, "cached: 40 of 41");
    }
}

TEST(a_prompt_of_one_token_can_be_cached)
{
    const char *cold = output_of(shell(RUN HYBRID "-p A"));
    for (int i = 0; i < 2; i++)
        assert_string_equal(output_of(shell(RUN HYBRID "-p A --prompt-cache tiny")), cold);
}

TEST(a_read_only_cache_is_used_and_never_written)
{
    output_of(shell(RUN HYBRID "-p " DIGITS " --prompt-cache fixed && cp fixed before"));
    assert_says(shell(RUN HYBRID "-p " DIGITS "ABC --prompt-cache fixed --prompt-cache-ro"), 0,
                "cached: 39 of 43");

    /* With one place for prefixes, the state must outlast the prompts that come between. */
    new_plain_job(6);
    add_line("{'prompt': '" DIGITS "ABC'}");
    assert_int_equal(
        cached_tokens(body_of_line(run_job(HYBRID "--prompt-cache fixed -np 1 --prefixes 1", 0), 7)), 39);
    assert_refused(shell(BATCH HYBRID "--prompt-cache fixed -i in.jsonl -o fixed"), 1,
                   "the output would overwrite the prompt cache fixed");
    output_of(shell("cmp fixed before"));
    assert_says(shell(RUN HYBRID "-p x --prompt-cache absent --prompt-cache-ro"), 1, "absent");
    assert_int_equal(access("absent", F_OK), -1);
}

TEST(a_cache_that_does_not_fit_is_refused_before_the_load_and_left_as_it_is)
{
    output_of(shell(RUN HYBRID "-p " DIGITS " --prompt-cache good"));
    static const char *const cases[][3] = {
        {"head -c -1 good", HYBRID, "bad"},
        {"echo notes", HYBRID, "bad"},
        {"cat good", BYTES, "bad"},
        {"cat good", HYBRID "-ctv q8_0", "bad was saved with -ctk f16 -ctv f16"},
        {"cat good", HYBRID "-c 20", "bad holds 39 tokens, more than a context of 20"},
    };
    new_plain_job(1);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (int is_batch = 0; is_batch < 2; is_batch++) {
            struct result result = shell("%s >bad; %s %s --prompt-cache bad", cases[i][0],
                                         is_batch ? BATCH FILES : RUN "-p x", cases[i][1]);
            assert_says(result, 1, cases[i][2]);
            assert_null(strstr(result.err, "loaded in"));
            output_of(shell("%s | cmp - bad", cases[i][0]));
        }
    assert_refused(shell(RUN HYBRID "-p x --prompt-cache ''"), 2, "--prompt-cache needs the name of a file");
    assert_refused(shell(RUN HYBRID "-p x --prompt-cache gone/cache"), 1,
                   "cannot write the prompt cache gone/cache: No such file or directory");
    assert_refused(shell(RUN HYBRID "-p x --prompt-cache both --report-json both"), 1,
                   "the report would overwrite the prompt cache both");
}

TEST(a_cache_that_cannot_be_saved_costs_neither_the_text_nor_the_old_file)
{
    output_of(shell(RUN HYBRID "-p ABC --prompt-cache old && cp old before"));
    struct result result = shell("ulimit -f 4; " RUN HYBRID "-p ABCDEF --prompt-cache old");
    assert_says(result, 1, "File too large");
    assert_string_equal(result.out, output_of(shell(RUN HYBRID "-p ABCDEF")));
    output_of(shell("cmp old before"));
}

TEST(save_state_leaves_files_that_run_opens)
{
    new_job();
    for (int i = 0; i < 6; i++) /* more than there are places to keep them in */
        add_line("{'prompt': '%d" DIGITS "', 'max_tokens': %d, 'n': 2, 'save_state': 'state%d'}", i, i, i);
    run_job(HYBRID "--prefixes 2", 0);
    for (int i = 0; i < 6; i += 5) {
        struct result warm = shell(RUN HYBRID "-p %d" DIGITS "AB --prompt-cache state%d", i, i);
        assert_says(warm, 0, "cached: 40 of 43 tokens");
        assert_string_equal(warm.out, output_of(shell(RUN HYBRID "-p %d" DIGITS "AB", i)));
    }
}

TEST(save_state_overwrites_no_file_of_the_job)
{
    output_of(shell(RUN HYBRID "-p ABC --prompt-cache loaded && cp loaded before && echo notes >notes"));
    static const char *const cases[][3] = {
        {"./out.jsonl", "invalid_value", "would overwrite the output"},
        {"in.jsonl", "invalid_value", "would overwrite the input"},
        {"qwen35.gguf", "invalid_value", "would overwrite the model"},
        {"loaded", "invalid_value", "would overwrite the prompt cache"},
        {"new.json", "invalid_value", "would overwrite the report"},
        {"notes", "internal_error", "notes"},
        {"gone/state", "internal_error", "No such file or directory"},
    };
    const int n_cases = sizeof cases / sizeof *cases;
    new_job();
    for (int i = 0; i < n_cases; i++)
        add_line("{'prompt': '" DIGITS "', 'n': 2, 'save_state': '%s'}", cases[i][0]);
    add_line("{'prompt': ['a', 'b'], 'save_state': 'two'}");
    const json_t *records = run_job(HYBRID "--prompt-cache loaded --report-json new.json", 1);
    for (int i = 0; i < n_cases; i++)
        assert_error(records, i + 1, cases[i][1], cases[i][2]);
    assert_error(records, n_cases + 1, "invalid_value", "a single prompt");
    assert_string_equal(output_of(shell("cmp loaded before && cat notes")), "notes\n");
}

TEST(save_state_writes_only_below_the_working_folder)
{
    output_of(shell("mkdir -p job/sub job2 && : >job2/empty && cd job && ln -s ../job2 away && "
                    "ln -s ../job2/empty link && ln -s ../job2/new dangling && ln -s sub near"));
    static const char *const outside[] = {"../job2/a", "sub/../../b", "away/c", "away/../d", "link", ".."};
    const char *scratch = output_of(shell("printf %%s \"$PWD\""));
    new_job();
    for (int i = 0; i < 6; i++)
        add_line("{'prompt': 'AB', 'save_state': '%s'}", outside[i]);
    add_line("{'prompt': 'AB', 'save_state': '%s/job2/e'}", scratch);
    add_line("{'prompt': 'AB', 'save_state': 'dangling'}");
    add_line("{'prompt': 'AB', 'save_state': '%s/job/f'}", scratch);
    add_line("{'prompt': 'AB', 'save_state': 'near/g'}");
    add_line("{'prompt': 'AB', 'save_state': 'sub/../h'}");
    assert_says(shell("cd job; " BATCH "-m ../qwen2.gguf -i ../in.jsonl -o ../out.jsonl"), 1,
                "8 lines failed");
    const json_t *records = read_records("out.jsonl");
    for (int line = 1; line <= 7; line++)
        assert_error(records, line, "invalid_value", "is not below the working folder; give a --state-dir");
    assert_error(records, 8, "internal_error", "No such file or directory");
    assert_string_equal(output_of(shell("find job job2 -type f -size +0 | sort; test ! -e b -a ! -e d")),
                        "job/f\njob/h\njob/sub/g\n");
}

TEST(a_state_dir_takes_the_working_folders_place)
{
    output_of(shell("mkdir states && ln -s states alias"));
    new_job();
    add_line("{'prompt': 'AB', 'save_state': 'inside'}");
    add_line("{'prompt': 'AB', 'save_state': '../beside'}");
    assert_refused(shell(BATCH BYTES FILES "--state-dir in.jsonl"), 1,
                   "cannot use --state-dir in.jsonl: Not a directory");
    assert_error(run_job(BYTES "--state-dir alias/", 1), 2, "invalid_value", "is not below alias/");
    output_of(shell("test -s states/inside -a ! -e inside -a ! -e beside"));
}

TEST(a_state_that_fills_the_disk_ends_the_job_and_leaves_its_line)
{
    new_plain_job(1);
    run_job(HYBRID, 0);
    const char *before = read_text("out.jsonl");
    add_line("{'prompt': '" DIGITS "', 'save_state': 'large'}");
    assert_says(shell("ulimit -f 8; " BATCH HYBRID FILES), 1, "File too large");
    assert_string_equal(read_text("out.jsonl"), before);
    body_of_line(run_job(HYBRID, 0), 2);
    assert_int_equal(access("large", F_OK), 0);
}

TEST(only_prefixes_that_are_asked_for_take_memory)
{
    static const char info[] = "voltaic info" HYBRID "--assume-cards 16";
    const char *plain = output_of(shell("%s", info));
    assert_string_equal(output_of(shell("%s --prefixes 0", info)), plain);
    assert_string_not_equal(output_of(shell("%s --prefixes 8", info)), plain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scored_endings_compute_their_prefix_once),
        cmocka_unit_test(run_computes_only_what_its_cache_lacks),
        cmocka_unit_test(a_prompt_of_one_token_can_be_cached),
        cmocka_unit_test(a_read_only_cache_is_used_and_never_written),
        cmocka_unit_test(a_cache_that_does_not_fit_is_refused_before_the_load_and_left_as_it_is),
        cmocka_unit_test(a_cache_that_cannot_be_saved_costs_neither_the_text_nor_the_old_file),
        cmocka_unit_test(save_state_leaves_files_that_run_opens),
        cmocka_unit_test(save_state_overwrites_no_file_of_the_job),
        cmocka_unit_test(save_state_writes_only_below_the_working_folder),
        cmocka_unit_test(a_state_dir_takes_the_working_folders_place),
        cmocka_unit_test(a_state_that_fills_the_disk_ends_the_job_and_leaves_its_line),
        cmocka_unit_test(only_prefixes_that_are_asked_for_take_memory),
    };
    return run_jobs_in_scratch(tests);
}

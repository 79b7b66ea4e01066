/* --lora and --lora-scaled. tests/engine/model/ checks what adapters compute. */
#include "tests/cli/client.h"

#define BASE " -m \"$VOLTAIC_TEST_DATA\"/synthetic/qwen3.gguf "

static void copy_adapters(void)
{
    need_outside_data();
    output_of(shell("cat \"$VOLTAIC_TEST_DATA\"/next/qwen3.lora.gguf | tee a.gguf b:c.gguf >moved.gguf"));
    copy_poking("tuned.gguf", "a.gguf", "adapter.lora.alpha", 6, 0);
}

TEST(both_flags_take_lists_and_may_repeat)
{
    copy_adapters();
    assert_contains(output_of(shell("voltaic info" BASE ON_CPU
                                    "--lora a.gguf,b:c.gguf --lora-scaled b:c.gguf:-0.5,a.gguf:2")),
                    "adapter:          a.gguf, at strength 1\n"
                    "adapter:          b:c.gguf, at strength 1\n"
                    "adapter:          b:c.gguf, at strength -0.5\n"
                    "adapter:          a.gguf, at strength 2\n");
    assert_says(shell("voltaic run -m a.gguf"), 1, "add this one with --lora");
    assert_says(shell("voltaic run" BYTES "--lora a.gguf"), 1,
                "a.gguf: the adapter is for the architecture \"qwen3\"");
}

TEST(an_adapter_changes_the_scores_by_its_strength)
{
    copy_adapters();
#define SCORE "voltaic score" BASE ON_CPU "-p 'Once upon a time' --per-token "
    const char *plain = output_of(shell(SCORE));
    assert_string_not_equal(output_of(shell(SCORE "--lora a.gguf")), plain);
    assert_string_equal(output_of(shell(SCORE "--lora-scaled a.gguf:0")), plain);
    assert_says(shell("voltaic info -m qwen3.gguf --lora a.gguf" ON_CPU), 1, ".weight.lora_");
}

TEST(bad_values_and_files_are_refused_by_every_command_that_loads)
{
    static const char *const values[] = {"a.gguf",    "a.gguf:",   ":1",   "a.gguf:nan",
                                         "a.gguf:1x", "a.gguf:1,", "a,b:1"};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        assert_says(shell("voltaic run" BYTES "--lora-scaled %s", values[i]), 2,
                    "--lora-scaled takes files with strengths");
    assert_refused(shell("voltaic run" BYTES "--lora a,,b"), 2, "--lora takes files' names, not 'a,,b'");
    assert_refused(shell("voltaic run" BYTES "--lora $(seq -s, 65)"), 2, "--lora takes at most 64 values");

    static const char *const commands[] = {"run",  "chat",           "score",          "bench",
                                           "info", "serve --port 0", "batch -i - -o -"};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        assert_says(shell("voltaic %s" BYTES "--lora llama.gguf", commands[i]), 1,
                    "llama.gguf: this is no adapter");
}

TEST(a_batch_resumes_and_a_state_loads_only_with_the_same_adapters)
{
    copy_adapters();
    new_job();
    add_line("{'prompt': 'Once upon a time', 'max_tokens': 1, 'save_state': 'state'}");
    run_job(BASE "--lora a.gguf", 0);
    static const char *const others[] = {"", "--lora tuned.gguf", "--lora-scaled a.gguf:0.5",
                                         "--lora a.gguf,a.gguf"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        assert_says(shell(BATCH BASE FILES "%s", others[i]), 1, "or with other adapters");
        assert_says(shell("voltaic run" BASE ON_CPU "-p a --prompt-cache state %s", others[i]), 1,
                    "or had other adapters");
    }
    assert_int_equal(json_array_size(run_job(BASE "--lora-scaled moved.gguf:1", 0)), 1);
    assert_says(shell("voltaic run" BASE ON_CPU "-p a -n 1 --prompt-cache state --lora moved.gguf"), 0,
                "prompt cache: loaded");
}

TEST(a_body_cannot_choose_adapters)
{
    start_server(BYTES "-c 64");
    static const char *const requests[][2] = {{TEXT_PATH, "'prompt': 'a', 'max_tokens': 1"},
                                              {"/v1/embeddings", "'input': 'a'"}};
    for (size_t i = 0; i < sizeof requests / sizeof *requests; i++) {
        ok(post(requests[i][0], "{%s, 'lora': []}", requests[i][1]));
        assert_refusal(post(requests[i][0], "{%s, 'lora': [{'id': 0, 'scale': 0.5}]}", requests[i][1]), 400,
                       "unsupported_parameter", "lora is not supported");
    }
    stop_server();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_flags_take_lists_and_may_repeat),
        cmocka_unit_test(an_adapter_changes_the_scores_by_its_strength),
        cmocka_unit_test(bad_values_and_files_are_refused_by_every_command_that_loads),
        cmocka_unit_test(a_batch_resumes_and_a_state_loads_only_with_the_same_adapters),
        server_test(a_body_cannot_choose_adapters),
    };
    return run_jobs_in_scratch(tests);
}

/* voltaic info, files that are not models, and a machine with no card. */
#include "tests/cli/harness.h"

#include <string.h>

TEST(info_prints_facts_types_and_plan)
{
    const char *info = output_of(shell("voltaic info -m qwen35.gguf -dev CPU -c 100 -ub 32"));
    assert_contains(info, "name:             qwen35 fixture\narchitecture:     qwen35\n");
    assert_contains(info, "layers:           4\nrecurrent layers: 3\n");
    assert_contains(info, "vocabulary:       301\n");
    assert_contains(info, "\nplan: context 100, steps of up to 32 tokens\n");
    assert_contains(info, "\nCPU                 0       4 ");

    assert_contains(output_of(shell("voltaic info -m qwen3moe.gguf" ON_CPU)),
                    "experts:          4\nexperts used:     2\n");
    assert_contains(output_of(shell("voltaic info -m gemma3.gguf" ON_CPU)),
                    "local layers:     2\nwindow:           40\n");

    /* Two norms in each of three layers, one at the end, and 32 RoPE factors. */
    assert_contains(output_of(shell("voltaic info" PIECES ON_CPU)),
                    "\nF32               8            5504     5.38 KiB\n");
}

TEST(info_describes_each_family)
{
    static const char *const facts[][2] = {
        {"gemma4-moe",
         "window:           40\nembedding:        96\nfeed-forward:     32\nexperts:          6\n"},
        {"gemma4-e", "layers:           6\nlocal layers:     3\n"},
        {"gpt-oss", "heads:            8\nKV heads:         1\nhead size:        64\n"},
        {"deepseek2", "heads:            2\nKV heads:         1\nhead size:        256\n"},
        {"qwen3next", "layers:           3\nrecurrent layers: 2\n"},
        {"muse-glimmer", "local layers:     2\nwindow:           40\n"},
    };
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++)
        assert_contains(output_of(shell("voltaic info -m %s.gguf" ON_CPU, facts[i][0])), facts[i][1]);
}

TEST(dense_layers_count_among_the_offloaded_but_hold_no_experts)
{
#define LATENT "voltaic info -m deepseek2.gguf" ON_CPU
    assert_says(shell(LATENT " --n-cpu-moe 1"), 0, "those layers have no experts");
    assert_contains(output_of(shell(LATENT " --n-cpu-moe 2")), "experts of 1 layer");
    assert_contains(output_of(shell(LATENT " --cpu-moe")), "experts of 2 layers: ");
}

TEST(info_follows_the_split)
{
    const char *info = output_of(shell("voltaic info -m qwen35.gguf -dev CPU,CPU -ts 3,1"));
    assert_contains(info, "\nCPU                 0       3 ");
    assert_contains(info, "\nCPU                 3       1 ");
}

TEST(a_share_of_0_keeps_a_card_out)
{
    assert_null(
        strstr(output_of(shell("voltaic info -m qwen35.gguf --assume-cards 16,16 -ts 1,0")), "CUDA1"));
    const char *info =
        output_of(shell("voltaic info -m qwen35.gguf --assume-cards 16,16 -dev CUDA0,CUDA1 -ts 0,1"));
    assert_contains(info, "\nCUDA1               0       4 ");
    assert_null(strstr(info, "CUDA0"));
}

TEST(a_memory_budget_limits_the_plan_and_leaves_the_text_alone)
{
    assert_says(shell("voltaic info -m qwen35.gguf --assume-cards 16 --mem-budget-mb 800"), 1,
                "whose budget (--mem-budget-mb) is 800 MiB");
    assert_says(shell("voltaic info -m qwen35.gguf --mem-budget-mb -1"), 2, "--mem-budget-mb");
    assert_string_equal(
        output_of(shell("voltaic run -m qwen35.gguf -dev CPU -p Once -n 8 --temp 0 --mem-budget-mb 300")),
        output_of(shell("voltaic run -m qwen35.gguf -dev CPU -p Once -n 8 --temp 0")));
}

TEST(offloaded_experts_show_in_the_plan_and_leave_the_text_alone)
{
#define MIXTURE " -m qwen35moe.gguf -dev CPU "
    assert_contains(output_of(shell("voltaic info" MIXTURE "--cpu-moe")), "experts of 2 layers: ");
    assert_contains(output_of(shell("voltaic info" MIXTURE "--n-cpu-moe 1")),
                    " of host memory, and 8 slots in ");
    assert_says(shell("voltaic info" MIXTURE "--moe-cache-mib 1"), 0, "there is no pool");
    assert_string_equal(
        output_of(shell("voltaic run" MIXTURE "-p Once -n 8 --temp 0 -ub 1 --cpu-moe --moe-cache-mib 1")),
        output_of(shell("voltaic run" MIXTURE "-p Once -n 8 --temp 0 -ub 1")));
}

TEST(info_plans_for_assumed_cards)
{
    const char *info = output_of(shell("voltaic info -m qwen35.gguf --assume-cards 12,16"));
    assert_contains(info, "\nCUDA1               0       4 ");
    assert_contains(info, " 15.41 GiB  assumed\n");
    assert_null(strstr(info, "CUDA0"));

    info = output_of(shell("voltaic info -m qwen35.gguf --assume-cards 16,16,11.5 -dev CUDA2,CUDA0 -ts 1,3"));
    assert_contains(info, "\nCUDA2               0       1 ");
    assert_contains(info, "\nCUDA0               1       3 ");
    assert_says(shell("voltaic info -m qwen35.gguf --assume-cards 1,1 -c 9999999"), 1,
                "the largest that fits is -c");
    assert_says(shell("voltaic info -m qwen35.gguf --assume-cards 16 -dev CUDA1"), 2, "there is no CUDA1");
    assert_says(shell("voltaic info -m qwen35.gguf --assume-cards 16GB"), 2, "such as 16,16,12");
    assert_says(shell("voltaic run -m qwen35.gguf --assume-cards 16"), 2, "run does not take --assume-cards");
}

TEST(batch_and_serve_let_the_planner_change_only_what_no_flag_has_set)
{
#define INFO "voltaic info -m qwen35.gguf --assume-cards 16 "
    assert_contains(output_of(shell(INFO)), "room for -np 1 --prefixes 0\n");
    assert_contains(output_of(shell(INFO "--for serve")), "room for -np 8 --prefixes 32\n");
    assert_contains(output_of(shell(INFO "--for batch --prefixes 3")), "room for -np 32 --prefixes 3\n");

#define TIGHT                                                                                                \
    "echo '{\"prompt\": \"A\"}' | voltaic batch -m qwen35.gguf -i - -o - -n 1 -c 4096 --mem-budget-mb "      \
    "275" ON_CPU
    assert_says(shell(TIGHT), 0, "memory is short, so a context of 4096 tokens comes with -np ");
    assert_says(shell(TIGHT " -np 32"), 1, "(--mem-budget-mb)");
}

TEST(info_prints_the_facts_of_a_model_that_it_cannot_plan)
{
    copy_replacing("other.gguf", "qwen3.gguf", "qwen3", "mamba");
    struct result info = shell("voltaic info -m other.gguf" ON_CPU);
    assert_says(info, 1, "mamba");
    assert_contains(info.out, "architecture:     mamba\n");
    assert_contains(info.out, "\nQ6_K ");
    assert_null(strstr(info.out, "plan:"));
}

TEST(what_is_not_a_model_is_named)
{
    write_literal("1", "");
    write_literal("2", "<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>\n");
    write_literal("3", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n");
    write_literal("4", "\x13\0\0\0\0\0\0\0{\"__metadata__\":{}}");
    output_of(shell("mkdir 5 && head -c -1 qwen2.gguf >6"));
    static const char *const causes[] = {"empty",  "HTML",       "Git LFS",     "safetensors",
                                         "folder", "incomplete", "No such file"};
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++) {
        assert_says(shell("voltaic info -m %zu", i + 1), 1, causes[i]);
        assert_says(shell("voltaic run -p x -m %zu", i + 1), 1, causes[i]);
    }
}

TEST(a_damaged_model_is_a_failure_and_never_wrong_usage)
{
    enum { ROWS_AT = 4 + 8 }; /* after a tensor's name come its rank and its row length */
    copy_poking("shape.gguf", "qwen2.gguf", "blk.1.attn_k.weight", ROWS_AT, 127);
    assert_says(shell("voltaic run -m shape.gguf -p x" ON_CPU), 1, "blk.1.attn_k.weight has the shape");
    copy_poking("few.gguf", "llama.gguf", "token_embd.weight", ROWS_AT + 1, 0); /* 72 rows for 328 tokens */
    assert_says(shell("voltaic run -m few.gguf -p x" ON_CPU), 1, "voltaic: ");
}

TEST(a_vast_count_is_refused_under_a_memory_cap)
{
    if (SANITIZED) /* those reserve terabytes of addresses */
        skip();
    copy_poking("tensors.gguf", "qwen2.gguf", "GGUF", 4 + 3, 0x7f);
    copy_poking("tokens.gguf", "qwen2.gguf", "tokenizer.ggml.tokens", 4 + 4 + 3, 3);
    copy_poking("layers.gguf", "qwen2.gguf", "qwen2.block_count", 4 + 3, 0x7f);
    static const char *const cases[][2] = {
        {"tensors", "tensor count"}, {"tokens", "tokenizer.ggml.tokens"}, {"layers", "qwen2.block_count"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_says(shell("ulimit -v 131072; voltaic run -m %s.gguf -p x" ON_CPU, cases[i][0]), 1,
                    cases[i][1]);
}

TEST(text_needs_a_tokenizer)
{
    copy_replacing("mute.gguf", "qwen2.gguf", "tokenizer.ggml", "unrelated.keys");
    assert_says(shell("voltaic run -m mute.gguf -p x"), 1, "no tokenizer");
    assert_contains(output_of(shell("voltaic info -m mute.gguf")), "tokenizer:        none\n");
}

TEST(with_no_card_the_cpu_runs_and_a_notice_says_so)
{
    assert_contains(output_of(shell("voltaic info" BYTES)), "\nCPU ");
    struct result run = shell("voltaic run" BYTES "-p x -n 1");
    assert_says(run, 0, "warning: ");
    assert_says(run, 0, "route cpu,");
}

TEST(with_no_card_asking_for_one_says_which_driver_to_get)
{
    assert_says(shell("voltaic run" BYTES "-p x -dev CUDA0"), 1, "580");
    struct result list = shell("voltaic --list-devices");
    assert_says(list, 0, "580");
    assert_string_equal(list.out, "CPU\n");
}

TEST(with_a_driver_that_offers_no_card_the_rest_works)
{
#define OLD_DRIVER "LD_LIBRARY_PATH=. voltaic "
    if (!HAS_CUDA)
        skip();
    output_of(shell("cp \"${VOLTAIC_OLD_DRIVER:?}\" libcuda.so.1"));
    struct result run = shell(OLD_DRIVER "run" BYTES "-p x -dev CUDA0");
    assert_says(run, 1, "(for CUDA 11.4) offers no card");
    assert_says(run, 1, "branch 525 to 580");
    assert_contains(output_of(shell(OLD_DRIVER "--help")), "Usage");
    assert_contains(output_of(shell(OLD_DRIVER "info" BYTES)), "\nCPU ");
    assert_string_equal(output_of(shell(OLD_DRIVER "tokenize" BYTES "-p x")),
                        output_of(shell("voltaic tokenize" BYTES "-p x")));
}

TEST(control_characters_of_a_file_never_reach_the_terminal)
{
    copy_replacing("odd.gguf", "qwen3.gguf", "qwen3", "\033\n\xC2\x9B\x7F");
    struct result info = shell("voltaic info -m odd.gguf" ON_CPU);
    assert_contains(info.out, "name:             ????? fixture\narchitecture:     ?????\n");
    assert_says(info, 1, "?????");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(info_prints_facts_types_and_plan),
        cmocka_unit_test(info_describes_each_family),
        cmocka_unit_test(dense_layers_count_among_the_offloaded_but_hold_no_experts),
        cmocka_unit_test(info_follows_the_split),
        cmocka_unit_test(a_share_of_0_keeps_a_card_out),
        cmocka_unit_test(a_memory_budget_limits_the_plan_and_leaves_the_text_alone),
        cmocka_unit_test(offloaded_experts_show_in_the_plan_and_leave_the_text_alone),
        cmocka_unit_test(info_plans_for_assumed_cards),
        cmocka_unit_test(batch_and_serve_let_the_planner_change_only_what_no_flag_has_set),
        cmocka_unit_test(info_prints_the_facts_of_a_model_that_it_cannot_plan),
        cmocka_unit_test(what_is_not_a_model_is_named),
        cmocka_unit_test(a_damaged_model_is_a_failure_and_never_wrong_usage),
        cmocka_unit_test(a_vast_count_is_refused_under_a_memory_cap),
        cmocka_unit_test(text_needs_a_tokenizer),
        cmocka_unit_test(with_no_card_the_cpu_runs_and_a_notice_says_so),
        cmocka_unit_test(with_no_card_asking_for_one_says_which_driver_to_get),
        cmocka_unit_test(with_a_driver_that_offers_no_card_the_rest_works),
        cmocka_unit_test(control_characters_of_a_file_never_reach_the_terminal),
    };
    return run_in_scratch(tests);
}

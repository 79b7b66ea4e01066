/* The command line itself. */
#include "tests/cli/harness.h"
#include "voltaic.h"

#include <stdio.h>
#include <string.h>

TEST(help_lists_the_commands)
{
    struct result help = shell("voltaic --help");
    static const char *const lines[] = {"\n  run ",  "\n  score ", "\n  tokenize ",
                                        "\n  info ", "\n  bench ", "\n  --list-devices "};
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        assert_contains(output_of(help), lines[i]);
    assert_string_equal(help.err, "");
    assert_string_equal(output_of(shell("voltaic -h")), help.out);
}

TEST(a_commands_help_has_its_own_flags_defaults_and_selectors)
{
    const char *run = output_of(shell("voltaic run --help"));
    assert_contains(run, "-r, --reverse-prompt TEXT");
    assert_contains(run, "most likely token (default: the model's, or 0.8)\n");
    assert_contains(run, "each occurrence (default 0)\n");
    assert_contains(run, "\n  graphs=on|off ");

    const char *bench = output_of(shell("voltaic bench --help"));
    assert_contains(bench, "-r, --repetitions N");
    assert_null(strstr(bench, "--temp"));
    assert_null(strstr(output_of(shell("voltaic tokenize --help")), "Selectors"));
}

TEST(version_is_one_line)
{
    char version[100];
    snprintf(version, sizeof version, "voltaic %s\n", voltaic_version());
    assert_string_equal(output_of(shell("voltaic --version")), version);
}

TEST(wrong_usage_is_status_2_and_precedes_opening_the_model)
{
    static const char *const cases[][2] = {
        {"", "name a command; see 'voltaic --help'"},
        {"walk", "unknown command 'walk'; see 'voltaic --help'"},
        {"-m absent run", "name a command before -m; see 'voltaic --help'"},
        {"run -p x", "run needs a model: -m FILE or -hf USER/REPO"},
        {"run -hff m.gguf -m m.gguf", "-hff needs -hf USER/REPO"},
        {"run -m", "-m needs a value"},
        {"run --ignore-eos=1", "--ignore-eos takes no value"},
        {"run -m absent --nonsense", "unknown flag '--nonsense'; see 'voltaic run --help'"},
        {"run -m absent -i", "run does not take -i"},
        {"run -m absent --ignore", "unknown flag '--ignore'; see 'voltaic run --help'"},
        {"run -m absent --", "unknown flag '--'; see 'voltaic run --help'"},
        {"run -m absent -p two words", "unexpected argument 'words'; quote a value that holds spaces"},
        {"run -m absent -p x -f y", "give the text with -p or with -f, not both"},
        {"score -m absent --temp 0", "score does not take --temp"},
        {"bench -m absent -c 512", "bench does not take -c"},
        {"run -n 12x", "-n takes a whole number from -2 to 2147483647, not '12x'"},
        {"run -n ''", "-n takes a whole number from -2 to 2147483647, not ''"},
        {"run -c -1", "-c takes a whole number from 0 to 2147483647, not '-1'"},
        {"run -c 2147483648", "-c takes a whole number from 0 to 2147483647, not '2147483648'"},
        {"run -s 99999999999999999999",
         "-s takes a whole number from -1 to 9223372036854775807, not '99999999999999999999'"},
        {"run --top-p 1.5", "--top-p takes a number from 0 to 1, not '1.5'"},
        {"run --temp nan", "--temp takes a number from -1000 to 1000, not 'nan'"},
        {"run --temp 0,8", "--temp takes a number from -1000 to 1000, not '0,8'"},
        {"run -r ''", "-r takes at least one character, not ''"},
        {"run -m absent -r 'a\\x00' -e", "a stop string cannot hold a NUL"},
        {"run -ts 1,,2", "-ts takes a list of shares such as 3,1, not '1,,2'"},
        {"run -m absent -sm none -mg 2 -dev CUDA1,CUDA0", "-mg 2 is past the end of -dev's list"},
        {"run -m absent --fit", "--fit needs a value"},
        {"run -ctk q5_0", "-ctk takes f16|q8_0|q4_0, not 'q5_0'"},
        {"run --set graphs", "--set takes NAME=VALUE, not 'graphs'"},
        {"run --set graph=on", "unknown selector 'graph'; 'voltaic run --help' lists them"},
        {"run --set graphs=o", "graphs takes on|off, not 'o'"},
        {"run --route scenic", "route takes auto|dp4a|tensor, not 'scenic'"},
        {"bench -p 8,", "-p takes a comma-separated list of whole numbers from 0 to 16777216, not '8,'"},
        {"bench -p $(seq -s, 65)", "-p takes at most 64 values"},
        {"bench -r 0", "-r takes a whole number from 1 to 100000, not '0'"},
        {"bench -o csv", "-o takes md|json, not 'csv'"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(shell("voltaic %s", cases[i][0]), 2, cases[i][1]);
}

TEST(a_misspelt_device_is_wrong_usage)
{
    assert_says(shell("voltaic run" BYTES "-p x -dev GPU"), 2, "GPU");
}

TEST(flags_that_ask_for_what_we_lack_give_the_reason)
{
    static const char *const cases[][2] = {
        {"-ngl 1", "-ngl 1 is not supported: all 2 layers run on cards"},
        {"-ngl 0", "-ngl 0 is not supported: all 2 layers run on cards, or all on the CPU with -dev CPU"},
        {"-sm row", "-sm row is not supported: models are split between layers"},
        {"-fa off", "-fa off is not supported: flash attention"},
        {"-ot exps=CPU", "-ot is not supported: whole layers"},
        {"--mmproj p.gguf", "--mmproj is not supported: voltaic reads text only"},
        {"--lora-init-without-apply", "--lora-init-without-apply is not supported: adapters"},
        {"--mirostat 2", "--mirostat is not supported: the samplers are"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_says(shell("voltaic run" BYTES "-p x %s", cases[i][0]), 2, cases[i][1]);
}

TEST(all_bad_flags_are_reported_at_once)
{
    assert_refused(
        shell("voltaic serve -m absent --nonsense -3 --context-shift --top-p 2 --rpc a:1 --metrics"), 2,
        "unknown flag '--nonsense'; see 'voltaic serve --help'\n"
        "voltaic: --context-shift is not supported: a full context ends a reply, and nothing is dropped from "
        "it\n"
        "voltaic: --top-p takes a number from 0 to 1, not '2'\n"
        "voltaic: --rpc is not supported: all cards must be in one machine");
}

TEST(flags_with_a_counterpart_are_mapped)
{
    const char *plan = output_of(shell("voltaic info" BYTES "--assume-cards 16,12 --for serve -dev CUDA1"));
    static const char *const alike[] = {"-sm none -mg 1 -np -1",
                                        "--split_mode=none -dev CUDA1,CUDA0 -ts 1,1 -fa"};
    for (size_t i = 0; i < sizeof alike / sizeof *alike; i++)
        assert_string_equal(
            output_of(shell("voltaic info" BYTES "--assume-cards 16,12 --for serve %s", alike[i])), plan);
    assert_string_equal(
        output_of(shell("voltaic chat" BYTES "-p x --print-prompt -rea off --reasoning-effort low "
                        "--chat-template '{{ enable_thinking }} {{ reasoning_effort }}'")),
        "False low");
    assert_says(shell("voltaic chat" BYTES "--chat-template chatml"), 2, "no templates are built in");
}

TEST(long_spellings_and_accepted_flags_change_nothing)
{
    const char *plain = output_of(shell("voltaic run" BYTES ON_CPU "-p hello -n 20 -s 1 -c 64"));
    assert_true(*plain);
    assert_string_equal(
        output_of(shell("voltaic run --model qwen2.gguf --device none --threads -1 --prompt=hello "
                        "--n-predict 20 --seed 1 --ctx-size 64 -ngl 99 -ngl all -ngl 2 -fa on -sm layer "
                        "--jinja -b 2048 -no-cnv --no-display-prompt --no-mmap --mlock --no-warmup -fa "
                        "--kv_unified --cache-ram -1 --fit=on --mirostat 0 --dry-base 2 -mg 3")),
        plain);
    assert_string_equal(output_of(shell("voltaic run" BYTES "-dev cpu -ngl 0 -p hello -n 20 -s 1")), plain);
}

TEST(the_executable_needs_glibc_alone)
{
    if (SANITIZED)
        skip();
    const char *needed = output_of(shell("readelf -d voltaic | sed -n 's/.*NEEDED.*\\[\\(.*\\)\\]/\\1/p' | "
                                         "grep -Ev '^(lib(m|pthread|dl|rt)\\.so|ld-linux)'"));
    assert_string_equal(needed, "libc.so.6\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(help_lists_the_commands),
        cmocka_unit_test(a_commands_help_has_its_own_flags_defaults_and_selectors),
        cmocka_unit_test(version_is_one_line),
        cmocka_unit_test(wrong_usage_is_status_2_and_precedes_opening_the_model),
        cmocka_unit_test(a_misspelt_device_is_wrong_usage),
        cmocka_unit_test(flags_that_ask_for_what_we_lack_give_the_reason),
        cmocka_unit_test(all_bad_flags_are_reported_at_once),
        cmocka_unit_test(flags_with_a_counterpart_are_mapped),
        cmocka_unit_test(long_spellings_and_accepted_flags_change_nothing),
        cmocka_unit_test(the_executable_needs_glibc_alone),
    };
    return run_in_scratch(tests);
}

/* How a reply goes back into a conversation. */
#include "cli/chat/reasoning.h"
#include "harness.h"

#include <string.h>

TEST(reasoning_is_set_apart)
{
    static const struct {
        const char *prompt, *reply, *content, *reasoning;
    } cases[] = {
        {"assistant\n", "Yes.\n", "Yes.\n", NULL},
        {"", "The tag is </think>.", "The tag is </think>.", NULL},
        {"assistant\n", "<think>\nHm.\n</think>\n\nYes.", "Yes.", "Hm."},
        {"assistant\n", "<think>\n\n</think>\n\nYes.", "Yes.", ""},
        {"assistant\n<think>\n", "Hm.\nSo.\n</think>\n\nNo </think>.", "No </think>.", "Hm.\nSo."},
        {"<think>", "Cut sho", "", "Cut sho"},
        {"<think>\n", "", "", ""},
        {"<think>\n\n</think>\n\n", "Yes.", "Yes.", NULL},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        bool is_reasoning = opens_reasoning(cases[i].prompt, strlen(cases[i].prompt));
        json_t *got = message_of_reply(cases[i].reply, strlen(cases[i].reply), is_reasoning);
        json_t *expected = json_pack("{s:s, s:s, s:s*}", "role", "assistant", "content", cases[i].content,
                                     "reasoning_content", cases[i].reasoning);
        if (!json_equal(got, expected))
            fail_msg("case %zu gave %s", i + 1, json_dumps(got, 0));
        json_decref(got);
        json_decref(expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(reasoning_is_set_apart)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

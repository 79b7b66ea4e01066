/* voltaic score */
#include "tests/cli/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SCORE "voltaic score" BYTES ON_CPU

TEST(perplexity_is_that_of_the_per_token_lines)
{
    char *line = (char *)output_of(shell(SCORE "-p ABCDE --per-token"));
    double sum = 0;
    for (int id = 'B'; id <= 'E'; id++) {
        assert_int_equal(strtol(line, &line, 10), id);
        assert_int_equal(*line, '\t');
        double logprob = strtod(line, &line);
        assert_true(logprob < 0);
        assert_int_equal(line[-7], '.');
        assert_int_equal(*line++, '\n');
        sum += logprob;
    }
    assert_string_equal(line, "");

    static const char head[] = "tokens: 5\nperplexity: ";
    const char *summary = output_of(shell(SCORE "-p ABCDE"));
    assert_memory_equal(summary, head, strlen(head));
    assert_true(fabs(log(strtod(summary + strlen(head), &line)) + sum / 4) < 1e-4);
    assert_string_equal(line, "\n");
}

TEST(the_context_is_sized_to_the_text)
{
    assert_says(shell(SCORE "-p ABCDE"), 0, "context 5,");
    assert_contains(output_of(shell("printf %%0600d 0 | " SCORE)), "tokens: 600\n");
}

TEST(a_text_is_never_truncated)
{
    assert_contains(output_of(shell(SCORE "-p ABCDE -c 6")), "tokens: 5\n");
    assert_contains(output_of(shell(SCORE "-p ABCDE -c 5")), "tokens: 5\n");
    assert_refused(shell(SCORE "-p ABCDE -c 4"), 1,
                   "a text of 5 tokens does not fit a context of 4; shorten it or raise -c");
}

TEST(one_token_has_no_score)
{
    assert_refused(shell(SCORE "-p A"), 1, "scoring needs at least 2 tokens, and the text has 1");
    assert_refused(shell(SCORE), 1, "scoring needs at least 2 tokens, and the text has 0");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(perplexity_is_that_of_the_per_token_lines),
        cmocka_unit_test(the_context_is_sized_to_the_text),
        cmocka_unit_test(a_text_is_never_truncated),
        cmocka_unit_test(one_token_has_no_score),
    };
    return run_in_scratch(tests);
}

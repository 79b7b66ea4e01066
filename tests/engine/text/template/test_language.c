/* cases.txt has the variables on its first line. Each other line is "TEMPLATE ==> [TEXT]" or
 * "TEMPLATE ==> !STATUS PHRASE", with ⏎ for a line feed. test_jinja2.py holds Jinja2 to the same table. */
#include "engine/text/tokenizer/utf8.h"
#include "tests/engine/text/template/support.h"

enum { MAX_CASES = 256, MAX_LINE = 1024 };

static char variables[MAX_LINE];
static struct {
    char source[MAX_LINE];
    char *want;
} cases[MAX_CASES];
static size_t n_cases;

static int read_cases(void **state)
{
    const char *path = getenv("VOLTAIC_TEMPLATE_CASES");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file || !fgets(variables, MAX_LINE, file))
        abort();
    for (char *line; n_cases < MAX_CASES && (line = fgets(cases[n_cases].source, MAX_LINE, file));
         n_cases++) {
        line[strcspn(line, "\n")] = 0;
        for (char *sign; (sign = strstr(line, "⏎")); *sign = '\n')
            memmove(sign + 1, sign + strlen("⏎"), strlen(sign + strlen("⏎")) + 1);
        char *arrow = strstr(line, " ==> ");
        if (!arrow)
            abort();
        *arrow = 0;
        cases[n_cases].want = arrow + strlen(" ==> ");
    }
    assert_int_equal(fclose(file), 0);
    assert_in_range(n_cases, 100, MAX_CASES - 1);
    return open_model(state);
}

static void each_case_gives_its_text_or_its_error(void **state)
{
    static const char *const statuses[] = {[VOLTAIC_ERROR_ARGUMENT] = "!ARGUMENT ",
                                           [VOLTAIC_ERROR_FORMAT] = "!FORMAT ",
                                           [VOLTAIC_ERROR_UNSUPPORTED] = "!UNSUPPORTED ",
                                           [VOLTAIC_ERROR_LIMIT] = "!LIMIT "};
    for (size_t i = 0; i < n_cases; i++) {
        char *want = cases[i].want;
        voltaic_status status = COUNT(statuses) - 1;
        while (status && !(statuses[status] && strstr(want, statuses[status]) == want))
            status--;
        if (status) {
            expect_refusal(*state, cases[i].source, variables, status, want + strlen(statuses[status]));
        } else {
            want[strlen(want) - 1] = 0;
            expect_rendering(*state, cases[i].source, variables, want + 1);
        }
    }
}

/* Replaces a few bytes with a random one, or with a piece of another case. */
static void mutate(char *source, size_t room, uint64_t *seed)
{
    const char *other = cases[random_below(seed, n_cases)].source,
               byte[] = {(char)random_below(seed, 256), 0};
    const char *piece = random_below(seed, 4) ? other + random_below(seed, strlen(other)) : byte;
    size_t at = random_below(seed, strlen(source) + 1), n_cut = strnlen(source + at, random_below(seed, 6));
    char tail[2 * MAX_LINE];
    snprintf(tail, sizeof tail, "%s", source + at + n_cut);
    snprintf(source + at, room - at, "%.*s%s", (int)random_below(seed, 12), piece, tail);
}

static void a_mutated_template_gives_text_or_a_message(void **state)
{
    uint64_t seed = 8;
    int counts[VOLTAIC_ERROR_CANCELLED + 1] = {0};
    for (int round = 0; round < 30000; round++) {
        char source[2 * MAX_LINE];
        memcpy(source, cases[random_below(&seed, n_cases)].source, MAX_LINE);
        for (uint32_t n = 1 + random_below(&seed, 2); n; n--)
            mutate(source, sizeof source, &seed);
        struct rendered got = render(*state, source, variables, true);
        const char *said = got.status ? got.error.message : got.text;
        size_t length = got.status ? strlen(said) : got.n_bytes;
        if (utf8_valid_length(said, length) < length || (got.status && !strstr(said, "chat template")))
            fail_msg("round %d: %s\ngave %d [%s]", round, source, got.status, said);
        counts[got.status]++;
        release(&got);
    }
    assert_true(counts[VOLTAIC_OK] > 1000 && counts[VOLTAIC_ERROR_FORMAT] > 1000);
    assert_true(counts[VOLTAIC_ERROR_ARGUMENT] > 100 && counts[VOLTAIC_ERROR_UNSUPPORTED] > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_case_gives_its_text_or_its_error),
        cmocka_unit_test(a_mutated_template_gives_text_or_a_message),
    };
    return cmocka_run_group_tests(tests, read_cases, close_model);
}

#include "tests/cli/jobs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static json_t *kept;

json_t *kept_json(json_t *value)
{
    if (!kept)
        kept = json_array();
    assert_int_equal(json_array_append_new(kept, value), 0);
    return value;
}

int leave_jobs(void **state)
{
    json_decref(kept);
    return leave_scratch(state);
}

static char *with_double_quotes(char *text)
{
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    return text;
}

void new_job(void)
{
    write_literal("in.jsonl", "");
    unlink("out.jsonl");
}

void add_line(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *line;
    if (vasprintf(&line, format, values) < 0)
        abort();
    va_end(values);
    FILE *file = fopen("in.jsonl", "a");
    fprintf(file, "%s\n", with_double_quotes(line));
    assert_int_equal(fclose(file), 0);
    free(line);
}

void new_plain_job(int n_lines)
{
    new_job();
    for (int i = 1; i <= n_lines; i++)
        add_line("{'custom_id': 'r%d', 'method': 'POST', 'url': '/v1/completions', "
                 "'body': {'model': 'any', 'prompt': '%d', 'max_tokens': 3}}",
                 i, i);
}

json_t *read_records(const char *path)
{
    json_t *records = kept_json(json_array());
    for (const char *line = read_text(path); *line;) {
        size_t length = strcspn(line, "\n");
        json_t *record = json_loadb(line, length, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
        if (!line[length] || json_array_append_new(records, record))
            fail_msg("%s has a broken line: %s", path, line);
        line += length + (line[length] != 0);
    }
    return records;
}

json_t *run_job(const char *flags, int status)
{
    struct result result = shell(BATCH FILES "%s", flags);
    assert_says(result, status, "lines: ");
    assert_string_equal(result.out, "");
    return read_records("out.jsonl");
}

json_t *answer_to(const char *flags, const char *line)
{
    new_job();
    add_line("%s", line);
    return body_of_line(run_job(flags, 0), 1);
}

json_t *record_of_line(const json_t *records, int line)
{
    json_t *found = NULL;
    int n_found = 0;
    for (size_t i = 0; i < json_array_size(records); i++)
        if (count_at(json_array_get(records, i), "line") == line) {
            found = json_array_get(records, i);
            n_found++;
        }
    if (n_found != 1)
        fail_msg("line %d has %d records", line, n_found);
    return found;
}

json_t *body_of_line(const json_t *records, int line)
{
    const json_t *record = record_of_line(records, line);
    assert_json(at(record, "error"), "null");
    assert_int_equal(count_at(record, "response.status_code"), 200);
    return at(record, "response.body");
}

json_t *at(const json_t *value, const char *path)
{
    char key[64];
    size_t length = strcspn(path, ".");
    snprintf(key, sizeof key, "%.*s", (int)length, path);
    json_t *inner =
        json_is_array(value) ? json_array_get(value, strtoul(key, NULL, 10)) : json_object_get(value, key);
    if (!inner)
        fail_msg("there is no %s in %s", key, json_dumps(value, JSON_ENCODE_ANY));
    return path[length] ? at(inner, path + length + 1) : inner;
}

const char *text_at(const json_t *value, const char *path)
{
    assert_true(json_is_string(at(value, path)));
    return json_string_value(at(value, path));
}

int count_at(const json_t *value, const char *path)
{
    assert_true(json_is_integer(at(value, path)));
    return (int)json_integer_value(at(value, path));
}

void assert_json(const json_t *value, const char *expected)
{
    char *text = with_double_quotes(strdup(expected));
    const json_t *want = kept_json(json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL));
    free(text);
    if (!json_equal(value, want))
        fail_msg("%s should be %s", json_dumps(value, JSON_ENCODE_ANY), expected);
}

void assert_error(const json_t *records, int line, const char *code, const char *part_of_message)
{
    const json_t *record = record_of_line(records, line);
    assert_json(at(record, "response"), "null");
    assert_contains(text_at(record, "error.message"), part_of_message);
    assert_string_equal(text_at(record, "error.code"), code);
    assert_int_equal(count_at(record, "error.line"), line);
}

void assert_near(double got, double want, double bound)
{
    if (!(fabs(got - want) <= bound))
        fail_msg("%.9g should be within %g of %.9g", got, bound, want);
}

void assert_same_results(const json_t *got, const json_t *want)
{
    assert_true(json_array_size(want));
    assert_int_equal(json_array_size(got), json_array_size(want));
    for (size_t i = 0; i < json_array_size(want); i++) {
        const json_t *wanted = json_array_get(want, i),
                     *found = record_of_line(got, count_at(wanted, "line"));
        assert_true(json_equal(at(found, "custom_id"), at(wanted, "custom_id")));
        const char *path = json_is_null(at(wanted, "error")) ? "response.body.choices" : "error";
        assert_true(json_equal(at(found, path), at(wanted, path)));
    }
}

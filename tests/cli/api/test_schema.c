/* The schemas of tools. JSON is spelt with ' for ". */
#include "cli/api/tools.h"
#include "tests/cli/jobs.h"

#include <stdio.h>
#include <string.h>

static const json_t *parsed(const char *spelling)
{
    char text[512];
    snprintf(text, sizeof text, "%s", spelling);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    return kept_json(json_loads(text, JSON_DECODE_ANY, NULL));
}

TEST(each_keyword_parts_two_values)
{
    static const char *const cases[][3] = {
        {"{'type': 'integer', 'title': 'a', 'default': {'not': 1}}", "2.0", "2.5"},
        {"{'type': ['string', 'null']}", "null", "1"},
        {"{'type': 'string', 'enum': ['a', 1]}", "'a'", "1"},
        {"{'enum': [[1], 2]}", "[1]", "1"},
        {"{'const': null}", "null", "0"},
        {"{'anyOf': [{'type': 'boolean'}, {'const': 1}]}", "1", "2"},
        {"{'properties': {'pattern': {'type': 'number'}}}", "{'pattern': 1, 'b': 'c'}", "{'pattern': 'c'}"},
        {"{'required': ['a', 'b']}", "{'a': null, 'b': 1}", "{'a': 1}"},
        {"{'properties': {'a': true}, 'additionalProperties': false}", "{'a': 1}", "{'a': 1, 'b': 1}"},
        {"{'additionalProperties': {'type': 'null'}}", "{'a': null}", "{'a': 1}"},
        {"{'items': {'type': 'string'}}", "['a', 'b']", "['a', 1]"},
        {"{'minItems': 1}", "[1]", "[]"},
        {"{'maxItems': 1}", "[1]", "[1, 1]"},
        {"{'minLength': 2}", "'ab'", "'é'"},
        {"{'maxLength': 1}", "'é'", "'ab'"},
        {"{'minimum': 1}", "1", "0.5"},
        {"{'maximum': 1}", "1", "1.5"},
        {"{'exclusiveMinimum': 1}", "1.5", "1"},
        {"{'exclusiveMaximum': 1}", "0.5", "1"},
        {"{'type': 'array', 'items': {'$ref': '#'}}", "[[], [[]]]", "[[], [[1]]]"},
        {"{'$ref': '#/$defs/a', '$defs': {'a': {'const': 1}}}", "1", "2"},
        {"{'$ref': '#/definitions/a', 'definitions': {'a': {'const': 1}}}", "1", "2"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const json_t *schema = parsed(cases[i][0]);
        if (schema_unchecked_keyword(schema) || !schema_is_met(schema, parsed(cases[i][1])) ||
            schema_is_met(schema, parsed(cases[i][2])))
            fail_msg("%s should allow %s, and not %s", cases[i][0], cases[i][1], cases[i][2]);
    }
}

TEST(a_type_is_allowed_whatever_its_bounds)
{
    const json_t *schema =
        parsed("{'oneOf': [{'type': 'integer', 'maximum': 1}, {'required': ['a'], 'type': 'object'}]}");
    assert_true(schema_allows_type(schema, schema, parsed("2")));
    assert_true(schema_allows_type(schema, schema, parsed("{}")));
    assert_false(schema_allows_type(schema, schema, parsed("[]")));
}

TEST(what_cannot_be_checked_is_named_wherever_it_stands)
{
    static const char *const cases[][2] = {
        {"{'properties': {'a': {}, 'b': {'items': {'format': 'date'}}}}", "format"},
        {"{'$defs': {'a': {'anyOf': [{}, {'oneOf': []}]}}}", "oneOf"},
        {"{'additionalProperties': {'$ref': '#/$defs/absent'}}", "$ref"},
        {"{'items': [{}]}", "items"},
        {"{'exclusiveMinimum': true}", "exclusiveMinimum"},
        {"[]", "parameters"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_string_equal(schema_unchecked_keyword(parsed(cases[i][0])), cases[i][1]);
}

TEST(references_that_go_round_and_branch_end)
{
    assert_false(schema_is_met(parsed("{'anyOf': [{'$ref': '#'}, {'$ref': '#'}]}"), json_null()));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_keyword_parts_two_values),
        cmocka_unit_test(a_type_is_allowed_whatever_its_bounds),
        cmocka_unit_test(what_cannot_be_checked_is_named_wherever_it_stands),
        cmocka_unit_test(references_that_go_round_and_branch_end),
    };
    return run_jobs_in_scratch(tests);
}

/* Reasoning and tool calls. The test models write neither, so the events here are made up. */
#include "cli/api/reply.h"
#include "tests/cli/client.h"
#include "tests/cli/service.h"

#include <stdlib.h>
#include <string.h>

static const char tools_text[] =
    "[{\"function\": {\"name\": \"h\", \"strict\": true, \"parameters\": {\"required\": [\"r\"], "
    "\"properties\": {\"r\": {\"$ref\": \"#/$defs/R\"}}, \"$defs\": {\"R\": {\"enum\": [\"1\"]}}}}}, "
    "{\"function\": {\"name\": \"g\"}}, {\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"i\": {\"type\": \"integer\"}, \"x\": {\"type\": \"number\"}, "
    "\"b\": {\"type\": \"boolean\"}, \"o\": {\"type\": \"object\"}, \"e\": {\"enum\": [\"1\", 2]}, "
    "\"n\": {\"type\": [\"string\", \"null\"]}, "
    "\"a\": {\"anyOf\": [{\"type\": \"array\"}, {\"type\": \"string\"}]}}}}}]";
static json_t *tools;

#define CALL(body) "<tool_call>\n" body "\n</tool_call>"
#define TAGGED(parameters) CALL("<function=f>\n" parameters "</function>")
#define VALUE(key, text) "<parameter=" key ">\n" text "\n</parameter>\n"
#define PLAIN CALL("{\"name\": \"g\", \"arguments\": {}}")

struct example {
    const char *text, *reasoning, *content;
    const char *calls; /* each one's name, and then its arguments */
    bool is_in_reasoning, has_no_tools, has_one_call;
};

/* ---- The parser ---- */

static void take(char *sum, const char *bytes, size_t n_bytes)
{
    assert_int_equal(valid_length(bytes, n_bytes), n_bytes);
    if (n_bytes)
        strncat(sum, bytes, n_bytes);
}

struct sums {
    char reasoning[512], content[512], calls[512];
};

static void take_parts(struct sums *sums, struct reply *reply)
{
    take(sums->reasoning, reply->reasoning.bytes, reply->reasoning.length);
    take(sums->content, reply->content.bytes, reply->content.length);
    for (size_t i = 0; i < json_array_size(reply->functions); i++) {
        const json_t *function = json_array_get(reply->functions, i);
        sprintf(strchr(sums->calls, 0), "%s%s", text_at(function, "name"), text_at(function, "arguments"));
    }
    assert_false(reply_is_incomplete(reply));
    reply_empty(reply);
}

/* The first piece has n_first bytes, and the others n_each. Like the library's, they end with a character. */
static void check_pieces(const struct example *example, size_t n_first, size_t n_each)
{
    struct reply reply = {0};
    struct sums sums = {0};
    reply_begin(&reply, example->is_in_reasoning, example->has_no_tools ? NULL : tools,
                !example->has_one_call);
    size_t n_bytes = n_first;
    for (const char *rest = example->text; *rest; rest += n_bytes, n_bytes = n_each) {
        n_bytes = strnlen(rest, n_bytes);
        while ((rest[n_bytes] & 0xC0) == 0x80)
            n_bytes++;
        reply_push(&reply, rest, n_bytes);
        take_parts(&sums, &reply);
    }
    reply_end(&reply);
    take_parts(&sums, &reply);
    reply_free(&reply);
    assert_string_equal(sums.reasoning, example->reasoning ? example->reasoning : "");
    assert_string_equal(sums.content, example->content ? example->content : "");
    assert_string_equal(sums.calls, example->calls ? example->calls : "");
}

static void check_every_split(const struct example *examples)
{
    for (const struct example *example = examples; example->text; example++)
        for (size_t n_bytes = 1; n_bytes <= strlen(example->text); n_bytes++) {
            check_pieces(example, n_bytes, SIZE_MAX / 2);
            check_pieces(example, n_bytes, n_bytes);
        }
}

TEST(reasoning_is_what_a_reply_begins_with)
{
    check_every_split((const struct example[]){
        {.text = "\n<think>\n é < b\n\nc\n</think>\n\nd \n", .reasoning = "é < b\n\nc", .content = "d \n"},
        {.text = "a</thin</think>b</think>",
         .reasoning = "a</thin",
         .content = "b</think>",
         .is_in_reasoning = true},
        {.text = "<think>\n\n</think>\n\nb", .content = "b"},
        {.text = "<think>cut off</thi", .reasoning = "cut off</thi"},
        {.text = " a <think>b</think>", .content = " a <think>b</think>"},
        {.text = " <thin", .content = " <thin"},
        {.text = " \n", .content = " \n"},
        {.text = "<think>" PLAIN "</think>" PLAIN, .reasoning = PLAIN, .calls = "g{}"},
        {0}});
}

TEST(calls_in_json_are_found)
{
    check_every_split((const struct example[]){
        {.text = "Now 😀.\n\n" CALL("{\"name\": \"f\", \"arguments\": {\"s\": \"é\", \"x\": 0.1}}") "\n" PLAIN
                                                                                                   "\n",
         .content = "Now 😀.",
         .calls = "f{\"s\": \"é\", \"x\": 0.1}g{}"},
        {.text = CALL("{\"arguments\": {\"s\": \"\\\"</tool_call>\\\\\"}, \"name\": \"f\"}"),
         .calls = "f{\"s\": \"\\\"</tool_call>\\\\\"}"},
        {.text = CALL("{\"name\": \"f\", \"arguments\": \"{\\\"x\\\": 0.30000000000000004}\"}"),
         .calls = "f{\"x\": 0.30000000000000004}"},
        {.text = "a\n" CALL("{\"name\": \"g\"}") "\nb", .content = "a\nb", .calls = "g{}"},
        {.text = "<" PLAIN, .content = "<", .calls = "g{}"},
        {.text = "a <tool_call> is " PLAIN, .content = "a <tool_call> is", .calls = "g{}"},
        {.text = CALL("{\"name\": \"f}") PLAIN, .content = CALL("{\"name\": \"f}"), .calls = "g{}"},
        {.text = PLAIN, .content = PLAIN, .has_no_tools = true},
        {0}});
}

TEST(calls_in_tags_are_typed_by_the_schema)
{
    check_every_split((const struct example[]){
        {.text = TAGGED(VALUE("s", "12") VALUE("i", "12") VALUE("x", "-0.5") VALUE("b", "True")
                            VALUE("o", "{\"k\": [1]}")),
         .calls = "f{\"s\": \"12\", \"i\": 12, \"x\": -0.5, \"b\": true, \"o\": {\"k\": [1]}}"},
        {.text = TAGGED(VALUE("n", "None") VALUE("a", "[1]") VALUE("e", "2") VALUE("other", "false")),
         .calls = "f{\"n\": null, \"a\": [1], \"e\": 2, \"other\": false}"},
        {.text = TAGGED(VALUE("n", "7") VALUE("a", "{}") VALUE("e", "1") VALUE("i", "many") VALUE("s", "")),
         .calls = "f{\"n\": \"7\", \"a\": \"{}\", \"e\": \"1\", \"i\": \"many\", \"s\": \"\"}"},
        {.text = TAGGED(VALUE("s", "  \"é\n</function></tool_call>\n")),
         .calls = "f{\"s\": \"  \\\"é\\n</function></tool_call>\\n\"}"},
        {.text = "a\n</think>\n\nb\n\n" TAGGED("") "\n" PLAIN,
         .reasoning = "a",
         .content = "b",
         .calls = "f{}g{}",
         .is_in_reasoning = true},
        {0}});
}

static void check_stays_content(const char *text)
{
    check_every_split((const struct example[]){{.text = text, .content = text}, {0}});
}

TEST(a_malformed_call_stays_content)
{
    static const char *const texts[] = {
        "a\n" CALL("{\"name\": \"f\", \"arguments\": {\"i\": }}") "\nb",
        CALL("{\"name\": \"unknown\", \"arguments\": {}}"),
        CALL("{\"name\": \"f\", \"arguments\": [1]}"),
        CALL("{\"name\": \"f\", \"arguments\": \"{\"}"),
        CALL("{\"name\": \"f\", \"parameters\": {\"i\": 1}}"),
        CALL("{\"name\": \"g\"} and more"),
        CALL(""),
        CALL("<function=unknown>\n</function>"),
        CALL("<function=f>\n" VALUE("i", "1")),
        TAGGED("stray\n"),
        TAGGED(VALUE("i", "1") VALUE("i", "2")),
        TAGGED("<parameter=i>\n1\n" VALUE("s", "a")),
    };
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        check_stays_content(texts[i]);
}

TEST(a_strict_tool_gets_only_calls_that_meet_its_schema)
{
    check_every_split((const struct example[]){
        {.text = CALL("{\"name\": \"h\", \"arguments\": {\"r\": \"1\"}}"), .calls = "h{\"r\": \"1\"}"},
        {.text = CALL("<function=h>\n" VALUE("r", "1") "</function>"), .calls = "h{\"r\": \"1\"}"},
        {0}});
    check_stays_content(CALL("{\"name\": \"h\", \"arguments\": {\"r\": 1}}"));
    check_stays_content(CALL("<function=h>\n</function>"));
}

TEST(a_reply_may_end_with_its_first_call)
{
    check_every_split((const struct example[]){{.text = "a\n" CALL("") PLAIN "\nb" TAGGED("") "<tool",
                                                .content = "a\n" CALL(""),
                                                .calls = "g{}",
                                                .has_one_call = true},
                                               {0}});
}

TEST(a_call_that_is_cut_off_anywhere_stays_content)
{
    char texts[][128] = {"a\n" PLAIN, "a\n" TAGGED(VALUE("i", "1"))};
    for (int i = 0; i < 2; i++)
        for (size_t length = strlen(texts[i]); length--;) {
            texts[i][length] = '\0';
            check_stays_content(texts[i]);
        }
}

/* ---- Responses ---- */

static bool keep_chunk(void *chunks, const json_t *chunk)
{
    return !json_array_append_new(chunks, json_deep_copy(chunk));
}

/* The response or, for a stream, the chunks of a reply whose two events part `text` at `split`. */
static json_t *respond_with(const char *text, size_t split, int32_t finish, bool streams, const char *fields)
{
    json_t *body = kept_json(json_pack("{s:[{s:s, s:s}], s:O, s:b}", "messages", "role", "user", "content",
                                       "A", "tools", tools, "stream", streams));
    assert_int_equal(json_object_update_new(body, json_loads(fields, 0, NULL)), 0);
    json_t *chunks = kept_json(json_array()), *response;
    struct job *job;
    struct api_error error;
    assert_int_equal(openai_open_job(&job, &service, CHAT_PATH, body, 1, &error), VOLTAIC_OK);
    assert_true(job_submit(job, chunks));
    voltaic_cancel(service.context, 0); /* all that the context need supply is the request's id */
    voltaic_event real = {.size = sizeof real};
    assert_int_equal(voltaic_poll(service.context, &real, NULL), VOLTAIC_OK);
    assert_int_equal(real.kind, VOLTAIC_EVENT_DONE);
    voltaic_event first = {
        .request = real.request, .kind = VOLTAIC_EVENT_TOKEN, .text = text, .n_text_bytes = split};
    voltaic_event last = {.request = real.request,
                          .kind = VOLTAIC_EVENT_DONE,
                          .text = text + split,
                          .n_text_bytes = strlen(text + split),
                          .finish = finish};
    assert_null(job_collect(&service, &first));
    assert_ptr_equal(job_collect(&service, &last), chunks);
    assert_int_equal(job_respond(&response, job, &error), VOLTAIC_OK);
    job_close(job);
    return streams ? chunks : kept_json(response);
}

TEST(a_response_holds_the_calls_and_a_stream_adds_up_to_it)
{
    static const char text[] = "a\n</think>\n\n" PLAIN "\n" TAGGED("");
    const json_t *whole = respond_with(text, 0, VOLTAIC_FINISH_STOP, false, "{}");
    const json_t *message = at(whole, "choices.0.message"), *calls = at(message, "tool_calls");
    assert_json(at(whole, "choices.0.finish_reason"), "'tool_calls'");
    assert_json(at(message, "reasoning_content"), "'a'");
    assert_json(at(message, "content"), "null");
    assert_json(at(calls, "0.type"), "'function'");
    assert_json(at(calls, "0.function"), "{'name': 'g', 'arguments': '{}'}");
    assert_json(at(calls, "1.function"), "{'name': 'f', 'arguments': '{}'}");
    assert_string_not_equal(text_at(calls, "0.id"), text_at(calls, "1.id"));
    for (size_t split = 0; split < sizeof text; split++)
        assert_adds_up(respond_with(text, split, VOLTAIC_FINISH_STOP, true, "{}"), whole);

    assert_json(at(respond_with(text, 0, VOLTAIC_FINISH_LENGTH, false, "{}"), "choices.0.finish_reason"),
                "'length'");
    whole = respond_with(text, 0, VOLTAIC_FINISH_STOP, false, "{\"tool_choice\": \"none\"}");
    assert_json(at(whole, "choices.0.finish_reason"), "'stop'");
    assert_string_equal(text_at(whole, "choices.0.message.content"), strstr(text, "<tool_call>"));

    static const char one_call[] = "{\"parallel_tool_calls\": false}";
    whole = respond_with(text, 0, VOLTAIC_FINISH_LENGTH, false, one_call);
    assert_json(at(whole, "choices.0.finish_reason"), "'tool_calls'");
    assert_int_equal(json_array_size(at(whole, "choices.0.message.tool_calls")), 1);
    for (size_t split = 0; split < sizeof text; split++)
        assert_adds_up(respond_with(text, split, VOLTAIC_FINISH_LENGTH, true, one_call), whole);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_is_what_a_reply_begins_with),
        cmocka_unit_test(calls_in_json_are_found),
        cmocka_unit_test(calls_in_tags_are_typed_by_the_schema),
        cmocka_unit_test(a_malformed_call_stays_content),
        cmocka_unit_test(a_strict_tool_gets_only_calls_that_meet_its_schema),
        cmocka_unit_test(a_reply_may_end_with_its_first_call),
        cmocka_unit_test(a_call_that_is_cut_off_anywhere_stays_content),
        cmocka_unit_test(a_response_holds_the_calls_and_a_stream_adds_up_to_it),
    };
    tools = kept_json(json_loads(tools_text, 0, NULL));
    service.template =
        (struct chat_template){"{{ tools[0].function.name if tools }}<think>\n", kept_json(json_object())};
    service.on_chunk = keep_chunk;
    return cmocka_run_group_tests(tests, open_service, close_service);
}

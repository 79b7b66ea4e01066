/* Gemma 4, gpt-oss, GLM and Muse Glimmer with their real templates: what a client gets of a reply, and what
 * the model sees of it in the next turn. All of these need outside data. */
#include "tests/cli/agent.h"

#include <string.h>

#define ASK "{'role': 'user', 'content': 'When?'}"
#define TOOLS(is_strict)                                                                                     \
    "'tools': [{'type': 'function', 'function': {'name': 'tide', 'strict': " is_strict                       \
    ", 'parameters': " PORT_SCHEMA "}}]"
#define GPT_OSS_THOUGHT                                                                                      \
    "<|channel|>", "analysis", "<|message|>", "Hm", "m.", "<|end|>", "<|start|>", "assistant"
#define MUSE_THOUGHT " to=self", "<|message|>", "Hm", "m.", "<|eom|>", "<|start|>", "assistant"
#define GEMMA_THOUGHT "<|channel>", "thought\n", "Hm", "m.", "<channel|>"

static const struct family {
    const char *template, *const *answer, *const *call;
    const char *history; /* how the prompt ends after reasoning, text, a call and its result */
} families[] = {
    {"google-gemma-4-31B-it", PIECES_OF(GEMMA_THOUGHT, "[12]"),
     PIECES_OF(GEMMA_THOUGHT, "<|tool_call>", "call:tide{port:", "<|\"|>", "Rye", "<|\"|>", "}<tool_call|>"),
     "<|turn>model\n<|channel>thought\nHmm.\n\nWait.\n<channel|><|tool_call>call:tide{}<tool_call|>"
     "<|tool_response>response:tide{value:<|\"|>Noon<|\"|>}<tool_response|>$"},
    {"openai-gpt-oss-120b",
     PIECES_OF(GPT_OSS_THOUGHT, "<|channel|>", "final", "<|message|>", "[12]", "<|return|>"),
     PIECES_OF(GPT_OSS_THOUGHT, "<|channel|>", "commentary to=functions.tide ", "<|constrain|>", "json",
               "<|message|>", "{\"port\": \"Rye\"}", "<|call|>"),
     "analysis<|message|>Hmm.\n\nWait.<|end|><|start|>assistant to=functions.tide<|channel|>commentary "
     "json<|message|>{}<|call|>"
     "<|start|>functions.tide "
     "to=assistant<|channel|>commentary<|message|>\"Noon\"<|end|><|start|>assistant$"},
    {"GLM-4.7-Flash", PIECES_OF("Hm", "m.", "</think>", "[12]"),
     PIECES_OF("Hm", "m.", "</think>", "<tool_call>", "tide<arg_key>port</arg_key>",
               "<arg_value>Rye</arg_value>", "</tool_call>"),
     "<think>Hmm.</think>Wait.<tool_call>tide</tool_call><|observation|><tool_response>Noon</"
     "tool_response><|assistant|><think>$"},
    {"muse-glimmer", PIECES_OF(MUSE_THOUGHT, " to=user", "<|message|>", "[12]"),
     PIECES_OF(
         MUSE_THOUGHT, " to=tide", "<|message|>", "<atem:function_calls>\n<atem:invoke name=\"tide\">\n",
         "<atem:parameter name=\"port\">Rye</atem:parameter>\n", "</atem:invoke>\n</atem:function_calls>"),
     "to=self<|message|>Hmm.\n\nWait.<|eom|><|start|>assistant "
     "to=tide<|message|><atem:function_calls>\n<atem:invoke name=\"tide\">\n"
     "</atem:invoke>\n</atem:function_calls><|eot|><|start|>tool tide<|message|><tool_output "
     "name=\"tide\">\nNoon\n</tool_output><|eot|><|start|>assistant$"},
};
enum { GPT_OSS_FAMILY = 1, MUSE_FAMILY = 3, N_FAMILIES };

/* With NULL for `pieces`, the template refuses every chat, with the prompt's end and a $ as the message. */
static void serve_family(const struct family *family, const char *const *pieces)
{
    need_outside_data();
    const char *template = output_of(
        shell("printf %%s '%s'; cat \"$VOLTAIC_TEST_DATA/next/templates/%s.jinja\"; printf %%s '%s'",
              pieces ? "" : "{% set shown %}", family->template,
              pieces ? "" : "{% endset %}{{ raise_exception(shown[-330:] ~ \"$\") }}"));
    write_reciter("reciter.gguf", template, pieces);
    write_bytes("family.jinja", template, strlen(template));
    start_server(
        "-m reciter.gguf --chat-template-file family.jinja --temp 0 --frequency-penalty 1 --reasoning on");
}

static const json_t *message_for(const char *fields)
{
    json_t *whole = ok(post(CHAT_PATH, "{'messages': [" ASK "], %s}", fields));
    assert_adds_up(ok(post(CHAT_PATH, "{'messages': [" ASK "], %s, 'stream': true}", fields)), whole);
    return at(whole, "choices.0.message");
}

/* ---- Replies ---- */

TEST(an_answer_follows_its_reasoning_whether_or_not_it_is_bound)
{
    static const char *const fields[] = {"'n': 1", (TOOLS("true")), "'json_schema': {'type': 'array'}",
                                         (TOOLS("false") ", 'json_schema': {'type': 'array'}")};
    for (int i = 0; i < N_FAMILIES; i++) {
        serve_family(&families[i], families[i].answer);
        for (size_t k = 0; k < sizeof fields / sizeof *fields; k++)
            assert_json(message_for(fields[k]),
                        "{'role': 'assistant', 'content': '[12]', 'reasoning_content': 'Hmm.'}");
        assert_json(at(message_for("'thinking_budget_tokens': 1, 'max_tokens': 30"), "reasoning_content"),
                    "'Hm'");
        stop_server();
    }
}

TEST(a_call_is_the_same_whether_or_not_it_is_enforced)
{
    static const char *const fields[] = {
        (TOOLS("false")), (TOOLS("true")), (TOOLS("true") ", 'tool_choice': 'required'"),
        (TOOLS("false") ", 'tool_choice': {'type': 'function', 'function': {'name': 'tide'}}")};
    for (int i = 0; i < N_FAMILIES; i++) {
        serve_family(&families[i], families[i].call);
        for (size_t k = 0; k < sizeof fields / sizeof *fields; k++) {
            const json_t *message = message_for(fields[k]);
            assert_json(at(message, "content"), "null");
            assert_json(at(message, "reasoning_content"), "'Hmm.'");
            assert_int_equal(json_array_size(at(message, "tool_calls")), 1);
            assert_json(at(message, "tool_calls.0.function"),
                        "{'name': 'tide', 'arguments': '{\\'port\\': \\'Rye\\'}'}");
        }
        const json_t *reply =
            ok(post(MESSAGES_PATH,
                    "{'messages': [" ASK
                    "], 'thinking': {'type': 'adaptive'}, 'tools': [{'name': 'tide', 'input_schema': {}}]}"));
        assert_json(at(reply, "content.1.input"), "{'port': 'Rye'}");
        reply =
            ok(post(RESPONSES_PATH, "{'input': 'When?', 'tools': [{'type': 'function', 'name': 'tide'}]}"));
        assert_string_equal(text_at(reply, "output.1.arguments"), "{\"port\": \"Rye\"}");
        stop_server();
    }
}

/* ---- Prompts ---- */

#define CALL(id, name)                                                                                       \
    "{'id': '" id "', 'type': 'function', 'function': {'name': '" name "', 'arguments': '{}'}}"
#define RESULT(id, text) "{'role': 'tool', 'tool_call_id': '" id "', 'content': '" text "'}"

TEST(every_protocol_brings_back_reasoning_text_and_a_call)
{
    static const char *const bodies[][2] = {
        {CHAT_PATH,
         "'messages': [" ASK
         ", {'role': 'assistant', 'reasoning_content': 'Hmm.', 'content': 'Wait.', 'tool_calls': [" CALL(
             "a", "tide") "]}, " RESULT("a", "Noon") "]"},
        {MESSAGES_PATH, "'thinking': {'type': 'adaptive'}, 'messages': [" ASK
                        ", {'role': 'assistant', 'content': [{'type': 'thinking', 'thinking': 'Hmm.'}, "
                        "{'type': 'text', 'text': 'Wait.'}, "
                        "{'type': 'tool_use', 'id': 'a', 'name': 'tide', 'input': {}}]}, {'role': 'user', "
                        "'content': [{'type': 'tool_result', 'tool_use_id': 'a', 'content': 'Noon'}]}]"},
        {RESPONSES_PATH, "'input': [" ASK ", {'type': 'reasoning', 'content': [{'type': 'reasoning_text', "
                         "'text': 'Hmm.'}]}, {'role': 'assistant', 'content': 'Wait.'}, "
                         "{'type': 'function_call', 'call_id': 'a', 'name': 'tide', 'arguments': '{}'}, "
                         "{'type': 'function_call_output', 'call_id': 'a', 'output': 'Noon'}]"}};
    for (int i = 0; i < N_FAMILIES; i++) {
        serve_family(&families[i], NULL);
        for (int k = 0; k < 3; k++)
            assert_mirrored(post(bodies[k][0], "{%s}", bodies[k][1]), families[i].history);
        stop_server();
    }
}

TEST(gpt_oss_loses_no_call_and_no_system_message)
{
    serve_family(&families[GPT_OSS_FAMILY], NULL);
    struct response response =
        post(CHAT_PATH, "{'messages': [" ASK ", {'role': 'assistant', 'tool_calls': [" CALL(
                            "a", "f") ", " CALL("b", "g") "]}, " RESULT("b", "B") ", " RESULT("a", "A") "]}");
    assert_mirrored(
        response, "{}<|call|><|start|>functions.g "
                  "to=assistant<|channel|>commentary<|message|>'B'<|end|><|start|>assistant to=functions.f<");
    assert_mirrored(response, "<|start|>functions.f to=assistant<|channel|>commentary<|message|>'A'");
    assert_mirrored(post(CHAT_PATH, "{'messages': [" ASK ", {'role': 'system', 'content': 'Be brief.'}]}"),
                    "When?\n\nBe brief.<|end|>");
    stop_server();
}

TEST(a_model_that_must_think_is_told_how_hard)
{
    static const char *const efforts[][3] = {
        {"'n': 1", "Reasoning: medium", "strength: high"},
        {"'reasoning_effort': 'high'", "Reasoning: high", "strength: high"},
        {"'reasoning_effort': 'none'", "Reasoning: low", "strength: low"},
        {"'reasoning_effort': 'medium', 'enable_thinking': false", "Reasoning: medium", "strength: medium"}};
    for (int is_muse = 0; is_muse < 2; is_muse++) {
        serve_family(&families[is_muse ? MUSE_FAMILY : GPT_OSS_FAMILY], NULL);
        for (size_t i = 0; i < sizeof efforts / sizeof *efforts; i++)
            assert_mirrored(post(CHAT_PATH, "{'messages': [" ASK "], %s}", efforts[i][0]),
                            efforts[i][1 + is_muse]);
        stop_server();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        server_test(an_answer_follows_its_reasoning_whether_or_not_it_is_bound),
        server_test(a_call_is_the_same_whether_or_not_it_is_enforced),
        server_test(every_protocol_brings_back_reasoning_text_and_a_call),
        server_test(gpt_oss_loses_no_call_and_no_system_message),
        server_test(a_model_that_must_think_is_told_how_hard),
    };
    return run_jobs_in_scratch(tests);
}

/* The parser of replies. In these texts ' stands for ", and a marker's spelling for its control token. */
#include "engine/runtime/guide.h"
#include "engine/text/reply/parser.h"
#include "tests/support/edit.h"
#include "tests/support/fixtures.h"
#include "tests/support/reciter.h"

static const char tools[] =
    "[{'function': {'name': 'g'}}, {'function': {'name': 'go'}}, {'function': {'name': 'f', 'parameters': {"
    "'$defs': {'S': {'type': 'string'}}, 'properties': {'r': {'allOf': [{'$ref': '#/$defs/S'}]}, "
    "'s': {'type': 'string'}, 'i': {'type': 'integer'}, 'x': {'type': 'number'}, 'b': {'type': 'boolean'}, "
    "'o': {'type': 'object'}, 'e': {'enum': ['1', 2]}, 'n': {'type': ['string', 'null']}, "
    "'a': {'anyOf': [{'type': 'array'}, {'type': 'string'}]}}}}}]";

#define CALL(body) "<tool_call>\n" body "\n</tool_call>"
#define FUNCTION(parameters) "<function=f>\n" parameters "</function>"
#define TAGGED(parameters) CALL(FUNCTION(parameters))
#define VALUE(key, text) "<parameter=" key ">\n" text "\n</parameter>\n"
#define PLAIN CALL("{'name': 'g', 'arguments': {}}")

enum { IN_THOUGHT = 1, NO_TOOLS = 2, ONE_CALL = 4, STREAMED = 8, STRICT = 16 };

struct example {
    const char *text;
    const char *parts; /* as «reasoning», text, and ⟨name arguments⟩, where only a whole call is closed */
    int flags;
};

static char *with_quotes(const char *text)
{
    char *copy = (char *)text_of("%s", text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

static voltaic_guide *guide_for(const voltaic_model *model, const char *template, int flags)
{
    voltaic_guide_options options;
    voltaic_guide_defaults(&options, sizeof options);
    options.is_chat = 1;
    options.chat_template = template;
    options.tools = flags & NO_TOOLS ? NULL : with_quotes(tools);
    options.single_call = flags & ONE_CALL;
    options.whole_calls = !(flags & STREAMED);
    options.requires_call = flags & STRICT;
    voltaic_guide *guide;
    OK(voltaic_guide_compile(&guide, model, &options, &error));
    return guide;
}

/* ---- Parsing ---- */

struct record {
    char parts[2048], written[2048]; /* the second has all but a call's own parts */
    enum part_kind last;
};

static void note_part(void *user, enum part_kind kind, struct gguf_string bytes)
{
    struct record *record = user;
    assert_true(strlen(record->parts) + strlen(record->written) + bytes.length + 16 < sizeof record->parts);
    if (kind == PART_REASONING || kind == PART_TEXT || kind == PART_MARKUP)
        strncat(record->written, bytes.bytes, bytes.length);
    if (kind == PART_MARKUP)
        return;
    const char *before = kind == PART_CALL ? "⟨" : kind == PART_CALL_END ? "⟩" : "";
    if (kind == PART_REASONING && record->last != PART_REASONING)
        before = "«";
    sprintf(strchr(record->parts, 0), "%s%s%.*s",
            record->last == PART_REASONING && kind != PART_REASONING ? "»" : "", before, (int)bytes.length,
            bytes.bytes);
    record->last = kind;
}

static const char *as_generated(const struct reply_syntax *syntax, const char *text)
{
    char *bytes = with_quotes(text);
    for (int i = 0; i < N_MARKERS; i++)
        for (char *at; syntax->markers[i].token >= 0 && (at = strstr(bytes, syntax->markers[i].spelling));) {
            const char *rest = at + strlen(syntax->markers[i].spelling);
            *at = *syntax->markers[i].text;
            memmove(at + 1, rest, strlen(rest) + 1);
        }
    return bytes;
}

/* The pieces have up to `most` bytes, drawn from `random` unless that is NULL. */
static struct record parse(const voltaic_guide *guide, const char *bytes, int flags, size_t most,
                           unsigned short *random)
{
    struct record record = {.last = PART_TEXT};
    struct error err;
    struct reply_parser *parser = reply_parser_open(
        &guide->syntax, flags & IN_THOUGHT ? IN_REASONING : BEFORE_REASONING, note_part, &record);
    for (size_t length; *bytes; bytes += length) {
        length = strnlen(bytes, random ? nrand48(random) % (most + 1) : most);
        assert_int_equal(reply_parser_push(parser, (struct gguf_string){bytes, length}, false, &err),
                         STATUS_OK);
    }
    assert_int_equal(reply_parser_push(parser, (struct gguf_string){"", 0}, true, &err), STATUS_OK);
    reply_parser_close(parser);
    note_part(&record, PART_TEXT, (struct gguf_string){"", 0});
    return record;
}

/* A NULL for `parts` means that all of the reply is text. Closes the model. */
static void check(voltaic_model *model, const char *template, const struct example *examples)
{
    for (const struct example *example = examples; example->text; example++) {
        voltaic_guide *guide = guide_for(model, template, example->flags);
        const char *bytes = as_generated(&guide->syntax, example->text);
        const char *want = with_quotes(example->parts ? example->parts : example->text);
        for (size_t most = 1; most <= strlen(bytes); most++) {
            struct record record = parse(guide, bytes, example->flags, most, NULL);
            assert_string_equal(record.parts, want);
        }
        voltaic_guide_close(guide);
    }
    voltaic_model_close(model);
}

#define CHECK(template, ...) check(open_uniform(), template, (const struct example[]){__VA_ARGS__, {0}})
/* Converters differ on which markers are control tokens. The fixture has none of them. */
#define CHECK_TWICE(template, ...)                                                                           \
    for (int i = 0; i < 2; i++)                                                                              \
    check(i ? open_fixture(QWEN2) : open_uniform(), template, (const struct example[]){__VA_ARGS__, {0}})

/* ---- Qwen ---- */

CASE(ON_HOST, reasoning_is_what_a_reply_begins_with)
{
    CHECK(QWEN_JSON, {"\n<think>\n é < b\n\nc\n</think>\n\nd \n", "«é < b\n\nc»d \n", 0},
          {"a</thin</think>b</think>", "«a</thin»b</think>", IN_THOUGHT},
          {"<think>\n\n</think>\n\nb", "b", 0}, {"<think>cut off</thi", "«cut off</thi»", 0},
          {.text = " a <think>b</think>"}, {.text = " <thin"}, {.text = " \n"});
}

CASE(ON_HOST, a_whole_call_ends_the_reasoning_and_a_mention_does_not)
{
    CHECK(QWEN_TAGS, {"Look.\n" TAGGED(VALUE("i", "1")), "«Look.»⟨f{'i': 1}⟩", IN_THOUGHT | STREAMED},
          {"<think>a" PLAIN "</think>\nb</think>", "«a»⟨g{}⟩b</think>", 0},
          {"Use <tool_call> or <tool_call></think>b", "«Use <tool_call> or <tool_call>»b",
           IN_THOUGHT | STREAMED},
          {"<tool_call><function=f><parameter=s>no</think>b", "«<tool_call><function=f><parameter=s>no»b",
           IN_THOUGHT | STREAMED},
          {FUNCTION("") "</think>", "«" FUNCTION("") "»", IN_THOUGHT});
}

CASE(ON_HOST, calls_in_json_are_found)
{
    CHECK(QWEN_JSON,
          {"Now 😀.\n\n" CALL("{'name': 'f', 'arguments': {'s': 'é', 'x':0.10}}") "\n" PLAIN "\n",
           "Now 😀.⟨f{'s': 'é', 'x':0.10}⟩⟨g{}⟩", STREAMED},
          {CALL("{'arguments': {'s': '\\'</tool_call>\\\\'}, 'name': 'f'}"),
           "⟨f{'s': '\\'</tool_call>\\\\'}⟩", 0},
          {CALL("{'name': 'f', 'arguments': '{\\'i\\': 100000000000000000000}'}"),
           "⟨f{'i': 100000000000000000000}⟩", STREAMED},
          {"a\n" CALL("{'name': 'go'}") "\nb", "a⟨go{}⟩\nb", 0}, {"<" PLAIN, "<⟨g{}⟩", 0},
          {"a <tool_call> is " PLAIN, "a <tool_call> is⟨g{}⟩", 0},
          {"<tool_call>" PLAIN, "<tool_call>⟨g{}⟩", 0},
          {CALL("{'name': 'f}") PLAIN, CALL("{'name': 'f}") "⟨g{}⟩", 0}, {.text = PLAIN, .flags = NO_TOOLS},
          {"a\n" CALL("") PLAIN "\nb" TAGGED(""), "a\n" CALL("") "⟨g{}⟩", ONE_CALL});
}

CASE(ON_HOST, calls_in_tags_are_typed_by_the_schema)
{
    for (int flags = 0; flags <= STREAMED; flags += STREAMED)
        CHECK(QWEN_TAGS,
              {TAGGED(VALUE("s", "12") VALUE("i", "12") VALUE("x", "-0.5") VALUE("b", "True")
                          VALUE("o", "{'k': [1]}") VALUE("r", "123")),
               "⟨f{'s': '12', 'i': 12, 'x': -0.5, 'b': true, 'o': {'k': [1]}, 'r': '123'}⟩", flags},
              {TAGGED(VALUE("n", "None") VALUE("a", "[1]") VALUE("e", "2") VALUE("other", "false")),
               "⟨f{'n': null, 'a': [1], 'e': 2, 'other': false}⟩", flags},
              {TAGGED(VALUE("n", "7") VALUE("a", "[x") VALUE("i", "1.5") VALUE("b", "fine") VALUE("s", "")),
               "⟨f{'n': '7', 'a': '[x', 'i': '1.5', 'b': 'fine', 's': ''}⟩", flags},
              {TAGGED(VALUE("s", "  'é\1\n</function></tool_call>\n")),
               "⟨f{'s': '  \\'é\\u0001\\n</function></tool_call>\\n'}⟩", flags},
              {TAGGED("<parameter=s>a</parameter>"), "⟨f{'s': 'a'}⟩", flags},
              {"a\n</think>\n\nb\n\n" TAGGED("") "\n" PLAIN, "«a»b⟨f{}⟩⟨g{}⟩", flags | IN_THOUGHT});
}

CASE(ON_HOST, a_call_in_tags_may_lack_its_opening_marker)
{
    CHECK(QWEN_TAGS, {"a\n" FUNCTION(VALUE("i", "1")) "\n</tool_call>", "a⟨f{'i': 1}⟩", STREAMED},
          {"a " FUNCTION("") "\nb", "a⟨f{}⟩\nb", 0},
          {.text = "Write <function=f> first.", .flags = STREAMED});
}

CASE(ON_HOST, an_enforced_value_is_read_as_its_grammar_meant_it)
{
    CHECK(QWEN_TAGS,
          {TAGGED(VALUE("s", "a</parameter>\n<parameter=b>") VALUE("n", "None") VALUE("x", "1e999")),
           "⟨f{'s': 'a</parameter>\\n<parameter=b>', 'n': 'None', 'x': 1e999}⟩", STRICT});
}

CASE(ON_HOST, a_malformed_call_that_is_held_stays_text)
{
    CHECK(QWEN_TAGS, {.text = "a\n" CALL("{'name': 'f', 'arguments': {'i': }}") "\nb"},
          {.text = CALL("{'name': 'unknown', 'arguments': {}}")},
          {.text = CALL("{'name': 'f', 'arguments': [1]}")},
          {.text = CALL("{'name': 'f', 'arguments': '{'}")},
          {.text = CALL("{'name': 'f', 'other': {'i': 1}}")}, {.text = CALL("{'name': 'g'} and more")},
          {.text = CALL("")}, {.text = CALL("<function=unknown>\n</function>")},
          {.text = CALL("<function=f>\n" VALUE("i", "1"))}, {.text = TAGGED("stray\n")},
          {.text = TAGGED(VALUE("i", "1") VALUE("i", "2"))},
          {.text = TAGGED("<parameter=i>\n1\n" VALUE("s", "a"))},
          {.text = "a\n<tool_call>\n<function=f>\n<parameter=s>\ncut"});
}

CASE(ON_HOST, a_streamed_call_that_goes_wrong_has_no_end)
{
    CHECK(QWEN_TAGS, {"<tool_call>\n<function=f>\n<parameter=s>\ncut", "⟨f{'s': 'cut", STREAMED},
          {"<tool_call>\n<function=f>\n<parameter=o>\n{'k': [1,", "⟨f{'o': {'k': [1,", STREAMED},
          {CALL("{'name': 'f', 'arguments': {'i': }}") PLAIN, "⟨f{'i': }⟨g{}⟩", STREAMED},
          {.text = CALL("{'name': 'unknown', 'arguments': {}}"), .flags = STREAMED});
}

/* ---- Mistral and Llama ---- */

CASE(ON_HOST, mistral_writes_its_markers_as_control_tokens)
{
    CHECK(MISTRAL, {"[THINK]Two and two[/THINK]Four.", "«Two and two»Four.", NO_TOOLS},
          {"So.[TOOL_CALLS]go[ARGS]{'a': '}'}[TOOL_CALLS]g[ARGS]{}", "So.⟨go{'a': '}'}⟩⟨g{}⟩", STREAMED},
          {"[THINK]a[TOOL_CALLS]g[CALL_ID]a1B2c3D4e[ARGS]{}", "«a»⟨g{}⟩", 0},
          {"[TOOL_CALLS] [{'name': 'g', 'arguments': {}, 'id': 'x'}, {'name': 'go', 'arguments': {'a': 1}}]b",
           "⟨g{}⟩⟨go{'a': 1}⟩b", STREAMED},
          {"[TOOL_CALLS]unknown[ARGS]{}", "unknown{}", STREAMED});

    voltaic_model *model = open_uniform();
    voltaic_guide *guide = guide_for(model, MISTRAL, 0);
    static const char spelt[] = "[THINK]a[/THINK][TOOL_CALLS]g[ARGS]{}";
    struct record record = parse(guide, spelt, 0, 1, NULL);
    assert_string_equal(record.parts, spelt);
    voltaic_guide_close(guide);
    voltaic_model_close(model);
}

CASE(ON_HOST, llama_writes_a_call_as_its_whole_answer)
{
    CHECK(LLAMA_3, {"\n{'name': 'f', 'parameters': {'i': 1}}", "⟨f{'i': 1}⟩", STREAMED},
          {"<|python_tag|>{'type': 'function', 'name': 'g', 'parameters': {}}; {", "⟨g{}⟩", 0},
          {"<|python_tag|>print(1)", "print(1)", 0}, {.text = "{'name': 'g'}"},
          {.text = "{'name': 'Bob', 'parameters': {}}", .flags = STREAMED},
          {.text = "Say {'name': 'g', 'parameters': {}}"});
}

/* ---- GLM, DeepSeek and Gemma ---- */

#define PAIR(key, text) "<arg_key>" key "</arg_key><arg_value>" text "</arg_value>"

CASE(ON_HOST, glm_writes_a_pair_of_tags_for_each_argument)
{
    for (int flags = 0; flags <= STREAMED; flags += STREAMED)
        CHECK(GLM,
              {"a</think>b<tool_call>f" PAIR("s", "\n12 ") PAIR("i", "12") PAIR("o", "{'k': [1]}")
                   PAIR("r", "") "</tool_call><tool_call>g</tool_call>",
               "«a»b⟨f{'s': '\\n12 ', 'i': 12, 'o': {'k': [1]}, 'r': ''}⟩⟨g{}⟩", flags | IN_THOUGHT},
              {"<tool_call>go\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
               "⟨go{'a': 'x'}⟩", flags},
              {.text = "<tool_call>gone</tool_call>", .flags = flags});
    CHECK(GLM, {.text = "<tool_call>f" PAIR("i", "1")},
          {"<tool_call>f" PAIR("i", "1"), "⟨f{'i': 1", STREAMED});
}

#define LISTED(calls) "<｜tool▁calls▁begin｜>" calls "<｜tool▁calls▁end｜>"
#define ITEM(first, second) "<｜tool▁call▁begin｜>" first "<｜tool▁sep｜>" second "<｜tool▁call▁end｜>"
#define FENCED(name, arguments) ITEM("function", name "\n```json\n" arguments "\n```")

CASE(ON_HOST, deepseek_writes_a_list_of_calls)
{
    CHECK(DEEPSEEK,
          {"a\n</think>\n\nb" LISTED(FENCED("go", "{'a': '```'}") "\n" FENCED("g", "{}")),
           "«a»b⟨go{'a': '```'}⟩⟨g{}⟩", IN_THOUGHT | STREAMED},
          {.text = LISTED(FENCED("unknown", "{}"))}, {.text = LISTED(FENCED("g", "{"))});
    CHECK(DEEPSEEK_V3_1, {LISTED(ITEM("g", "{}") ITEM("go", "{'a': 1}")) "b", "⟨g{}⟩⟨go{'a': 1}⟩b", 0});
}

#define QUOTED(text) "<|'|>" text "<|'|>"
#define GEMMA_CALL(text) "<|tool_call>call:" text "<tool_call|>"
#define THOUGHT(text) "<|channel>thought\n" text "<channel|>"

CASE(ON_HOST, gemma_writes_bare_keys_and_raw_strings)
{
    for (int flags = 0; flags <= STREAMED; flags += STREAMED)
        CHECK_TWICE(GEMMA_4,
                    {THOUGHT("a\n") "b" GEMMA_CALL("f{s:" QUOTED("'\\,}\n<tool_call|>") ",i:-3,a:[" QUOTED(
                         "") ",{k:None},true]}") GEMMA_CALL("g{}"),
                     "«a»b⟨f{'s': '\\'\\\\,}\\n<tool_call|>', 'i': -3, 'a': ['', {'k': null}, true]}⟩⟨g{}⟩",
                     flags},
                    {GEMMA_CALL("go{" QUOTED("a:b") ": 1, 'c': 'd,\\'', two words : 2 }"),
                     "⟨go{'a:b': 1, 'c': 'd,\\'', 'two words': 2}⟩", flags},
                    {"<|channel>thought\na" GEMMA_CALL("g{}"), "«a»⟨g{}⟩", flags},
                    {"<|tool_call>call:g{}", "⟨g{}⟩", flags});
    CHECK_TWICE(GEMMA_4, {THOUGHT("") "a" THOUGHT(""), "a", NO_TOOLS}, {"a<channel|>", "a", NO_TOOLS},
                {"a" THOUGHT("b") "c", "a«b»c", 0}, {.text = GEMMA_CALL("g{a:b}")},
                {.text = GEMMA_CALL("g{a:[1}")}, {.text = GEMMA_CALL("unknown{}")},
                {"<|tool_call>call:f{s:<|'|>cut", "⟨f{'s': 'cut", STREAMED});
}

/* ---- Replies of messages ---- */

#define ON(channel) "<|channel|>" channel "<|message|>"
#define THEN "<|end|><|start|>assistant"

CASE(ON_HOST, the_header_of_gpt_oss_says_what_follows)
{
    CHECK_TWICE(
        GPT_OSS, {ON("analysis") "a" THEN ON("analysis") "b" THEN ON("final") "c", "«ab»c", NO_TOOLS},
        {"a" THEN ON("commentary") "b" THEN ON("commentary to=functions.go <|constrain|>json") "{'a':1}",
         "«a»b⟨go{'a':1}⟩", IN_THOUGHT | STREAMED},
        {" to=functions.g" ON("commentary json") "{}", "⟨g{}⟩", 0},
        {" to=functions.go" ON("analysis") "{}", "⟨go{}⟩", STREAMED},
        {ON("analysis to=functions.g") " {}", "⟨g{}⟩", 0},
        {"<|channel|>commentary to=assistant" ON("analysis") "a" THEN ON(
             "final <|constrain|>json") "{}<|end|>",
         "«a»{}", 0},
        {ON("analysis") "a" THEN "<|channel|>fin", "«a»", 0},
        {"a<|start|>assistant" ON("analysis") "b", "a«b»", 0},
        {ON("commentary to=functions.f") "{'s': 'cut", "⟨f{'s': 'cut", STREAMED});
    CHECK(GPT_OSS, {ON("commentary to=functions.gone") "{}", "commentary to=functions.gone{}", STREAMED},
          {ON("analysis to=python") "1", "analysis to=python1", 0},
          {ON("commentary to=functions.g") "{", "commentary to=functions.g{", 0});
}

#define TO(recipient) " to=" recipient "<|message|>"
#define NEXT "<|eom|><|start|>assistant"
#define ATEM(key, text) "<atem:parameter name='" key "'>" text "</atem:parameter>\n"
#define INVOKE(name, parameters)                                                                             \
    TO(name)                                                                                                 \
    "<atem:function_calls>\n<atem:invoke name='" name "'>\n" parameters                                      \
    "</atem:invoke>\n</atem:function_calls>"

CASE(ON_HOST, muse_addresses_itself_the_user_or_a_tool)
{
    for (int flags = 0; flags <= STREAMED; flags += STREAMED)
        CHECK_TWICE(MUSE, {TO("self") "a" NEXT TO("user") "b", "«a»b", flags}, {"<|message|>a", "a", flags},
                    {TO("user") "a" NEXT INVOKE("f", ATEM("s", " 1\n") ATEM("b", "true"))
                         NEXT INVOKE("g", ""),
                     "a⟨f{'s': ' 1\\n', 'b': true}⟩⟨g{}⟩", flags},
                    {INVOKE("g", "") NEXT INVOKE("go", ""), "⟨g{}⟩", flags | ONE_CALL});
    CHECK(MUSE, {TO("g") "Hello", "to=gHello", STREAMED});
}

/* ---- Every format ---- */

/* Whole replies with seeded damage reach deeper into a call than random words would. */
static const char *damaged_reply(unsigned short *random)
{
    static const char *const scraps[] = {"<think>",
                                         "</think>",
                                         "[THINK]",
                                         "[/THINK]",
                                         "<|python_tag|>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "\n",
                                         " ",
                                         "é",
                                         "'",
                                         "\\",
                                         "{",
                                         "}",
                                         "[",
                                         "]",
                                         ",",
                                         "<",
                                         "</parameter>",
                                         (THEN),
                                         (NEXT),
                                         "<channel|>",
                                         "<|'|>"};
    static const char *const calls[] = {(PLAIN),
                                        (CALL("{'arguments': '{}', 'name': 'go'}")),
                                        (FUNCTION(VALUE("o", "{'k': [1]}"))),
                                        (TAGGED(VALUE("s", "a\nb") VALUE("n", "None") VALUE("a", " [1]"))),
                                        "{'name': 'f', 'parameters': {'s': '\\''}}",
                                        "[TOOL_CALLS]go[CALL_ID]a1[ARGS]{'a': [{}]}",
                                        "[TOOL_CALLS][{'name': 'g', 'arguments': {}}, {'name': 'f'}]",
                                        "<tool_call>f" PAIR("s", "a") PAIR("o", "{}") "</tool_call>",
                                        LISTED(FENCED("g", "{}") "\n" FENCED("go", "{}")),
                                        LISTED(ITEM("g", "{}")),
                                        (THOUGHT("a") GEMMA_CALL("f{s:" QUOTED("a") ",'b':[1]}")),
                                        (ON("analysis") "a" THEN ON("commentary to=functions.g") "{}"),
                                        (TO("self") "a" NEXT INVOKE("f", ATEM("i", "1")))};
    const char *text = "";
    for (long n_words = 1 + nrand48(random) % 6; n_words--;) {
        size_t place = nrand48(random) % 3 ? strlen(text) : nrand48(random) % (strlen(text) + 1);
        const char *word = nrand48(random) % 2 ? scraps[nrand48(random) % COUNT(scraps)]
                                               : calls[nrand48(random) % COUNT(calls)];
        text = text_of("%.*s%s%s", (int)place, text, word, text + place);
    }
    return text;
}

CASE(ON_HOST, a_reply_cut_at_any_bytes_parses_as_the_whole_does)
{
    static const char *const templates[] = {QWEN_TAGS, QWEN_JSON, MISTRAL_IDS, MISTRAL,       MISTRAL_LIST,
                                            LLAMA_3,   GLM,       DEEPSEEK,    DEEPSEEK_V3_1, GEMMA_4,
                                            GPT_OSS,   MUSE,      ""};
    static const int modes[] = {0, STREAMED, STREAMED | ONE_CALL, STREAMED | STRICT};
    unsigned short random[3] = {1, 2, 3};
    voltaic_model *model = open_uniform();
    for (size_t t = 0; t < COUNT(templates); t++) {
        int n_with_calls = 0;
        for (size_t m = 0; m < COUNT(modes) - !*templates[t]; m++) {
            voltaic_guide *guide = guide_for(model, templates[t], modes[m]);
            for (int trial = 0; trial < 300; trial++) {
                const char *bytes = as_generated(&guide->syntax, damaged_reply(random));
                int flags = trial % 4 ? 0 : IN_THOUGHT;
                struct record whole = parse(guide, bytes, flags, SIZE_MAX, NULL);
                struct record single = parse(guide, bytes, flags, 1, NULL),
                              cut = parse(guide, bytes, flags, 9, random);
                assert_string_equal(single.parts, whole.parts);
                assert_string_equal(cut.parts, whole.parts);
                assert_string_equal(cut.written, whole.written);
                n_with_calls += strstr(whole.parts, "⟩") != NULL;
            }
            voltaic_guide_close(guide);
        }
        assert_true(n_with_calls > 10);
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, the_format_of_each_real_template_is_detected)
{
    static const char *const cases[][3] = {
        {"templates/Qwen-Qwen2.5-7B-Instruct", "qwen-json", NULL},
        {"templates/Qwen-Qwen3-0.6B", "qwen-json", "</think>"},
        {"templates/qwen3_instruct_2507", "qwen-json", NULL},
        {"templates/Qwen3-Coder", "qwen-tags", NULL},
        {"templates/Qwen3.5-4B", "qwen-tags", "</think>"},
        {"templates/qwen3_5_nothink", "qwen-tags", "</think>"},
        {"templates/qwen3_6", "qwen-tags", "</think>"},
        {"templates/qwen38_chat_template", "qwen-tags", "</think>"},
        {"templates/Mistral-Small-3.2-24B-Instruct-2506", "mistral-ids", NULL},
        {"templates/mistralai-Mistral-Nemo-Instruct-2407", "mistral-list", NULL},
        {"next/templates/mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "[/THINK]"},
        {"templates/meta-llama-Llama-3.1-8B-Instruct", "llama3", NULL},
        {"templates/meta-llama-Llama-3.2-3B-Instruct", "llama3", NULL},
        {"templates/llama3", "unknown", NULL},
        {"templates/gemma3", "unknown", NULL},
        {"next/templates/GLM-4.7-Flash", "glm", "</think>"},
        {"next/templates/google-gemma-4-31B-it", "gemma4", "<channel|>"},
        {"next/templates/muse-glimmer", "muse", "<|eom|>"},
        {"next/templates/openai-gpt-oss-120b", "gpt-oss", "<|end|>"},
        {"next/templates/thinkingmachines-Inkling-2-Small", "unknown", NULL},
    };
    outside_path("", "");
    voltaic_model *model = open_uniform();
    for (size_t i = 0; i < COUNT(cases); i++) {
        voltaic_guide *guide = guide_for(model, read_file(outside_path(cases[i][0], ".jinja")), 0);
        voltaic_guide_info info = {.size = sizeof info};
        OK(voltaic_guide_describe(guide, &info, &error));
        const struct reply_syntax *syntax = &guide->syntax;
        assert_string_equal(text_of("%s %s %s", cases[i][0], info.format,
                                    syntax->expects_reasoning ? syntax->markers[REASONING_END].spelling : ""),
                            text_of("%s %s %s", cases[i][0], cases[i][1], cases[i][2] ? cases[i][2] : ""));
        assert_int_equal(info.call_id_length, strstr(info.format, "mistral") ? 9 : 0);
        voltaic_guide_close(guide);
    }
    voltaic_model_close(model);
}

/* The table of reply formats. A new family needs a row, and a reader if its calls look like no other's. */
#include "engine/text/reply/internal.h"

#include <assert.h>
#include <string.h>

#define CHANNEL "\xF5"
#define CLOSE "\xF6"
#define START "\xF7"
#define END "\xF8"
#define ID "\xF9"
#define ARGUMENTS "\xFA"
#define ITEM "\xFB"
#define LAST "\xFC"
#define MESSAGE "\xFE"
#define BODY "\xFF"
static_assert(FIRST_MARKER_BYTE + CALL_START == 0xF7 && FIRST_MARKER_BYTE + LIST_ITEM == 0xFB &&
                  FIRST_MARKER_BYTE + MESSAGE_BODY == 0xFF,
              "the patterns spell the markers' bytes");

static const struct grammar_tags qwen_tags = {PARAMETER_START, ">", "\n", "\n</parameter>", "\n"},
                                 glm_tags = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", ""},
                                 muse_tags = {"<atem:parameter name=\"", "\">", "", "</atem:parameter>",
                                              "\n"};

#define NAME_KEY "{\"name\": \""
#define TOOL_CALL_TAGS .markers = {[CALL_START] = "<tool_call>", [CALL_END] = "</tool_call>"}
#define QWEN TOOL_CALL_TAGS, .read_call = read_qwen_call, .name_ends = ">", .tags = &qwen_tags
#define MISTRAL                                                                                              \
    .markers = {[CALL_START] = "[TOOL_CALLS]",                                                               \
                [CALL_ID] = "[CALL_ID]",                                                                     \
                [CALL_ARGUMENTS] = "[ARGS]",                                                                 \
                [LIST_ITEM] = ",",                                                                           \
                [LIST_END] = "]"},                                                                           \
    .id_length = 9, .read_call = read_mistral_call, .name_ends = "["
#define DEEPSEEK_CALLS "<｜tool▁calls▁begin｜>"
#define DEEPSEEK                                                                                             \
    .markers = {[CALL_START] = DEEPSEEK_CALLS,                                                               \
                [CALL_END] = "<｜tool▁call▁end｜>",                                                          \
                [CALL_ARGUMENTS] = "<｜tool▁sep｜>",                                                         \
                [LIST_ITEM] = "<｜tool▁call▁begin｜>",                                                       \
                [LIST_END] = "<｜tool▁calls▁end｜>"},                                                        \
    .read_call = read_patterned_call, .name_ends = "\n<", .closing = LAST
#define JOINER MESSAGE "assistant"

/* The first that fits is taken. */
static const struct reply_format formats[] = {
    {.name = "qwen-tags",
     .signs = {"<tool_call>", PARAMETER_START},
     QWEN,
     .bare_start = FUNCTION_START, /* Qwen3-Coder often leaves the marker out */
     .lead = "\n" FUNCTION_START,
     .call = ">\n" TAGGED_ARGUMENTS FUNCTION_END "\n" END,
     .separator = "\n" START "\n" FUNCTION_START},
    {.name = "glm",
     .signs = {"<tool_call>", "<arg_key>"},
     TOOL_CALL_TAGS,
     .read_call = read_patterned_call,
     .name_ends = "\n<",
     .tags = &glm_tags,
     .lead = "",
     .call = TAGGED_ARGUMENTS END,
     .separator = START},
    {.name = "qwen-json",
     .signs = {"<tool_call>", "arguments"},
     QWEN,
     .lead = "\n" NAME_KEY,
     .call = "\", \"arguments\": " JSON_ARGUMENTS "}\n" END,
     .separator = "\n" START "\n" NAME_KEY},
    {.name = "mistral-ids",
     .signs = {"[TOOL_CALLS]", "[CALL_ID]"},
     MISTRAL,
     .lead = "",
     .call = ID ID_CHARACTERS ARGUMENTS JSON_ARGUMENTS,
     .separator = START},
    {.name = "mistral",
     .signs = {"[TOOL_CALLS]", "[ARGS]"},
     MISTRAL,
     .lead = "",
     .call = ARGUMENTS JSON_ARGUMENTS,
     .separator = START},
    {.name = "mistral-list",
     .signs = {"[TOOL_CALLS]"},
     MISTRAL,
     .lead = "[" NAME_KEY,
     .call = "\", \"arguments\": " JSON_ARGUMENTS "}",
     .separator = ", " NAME_KEY,
     .closing = "]"},
    {.name = "llama3",
     .signs = {"<|start_header_id|>", "\"parameters\": "},
     .markers = {[CALL_START] = "<|python_tag|>"},
     .bare_start = "{",
     .is_whole_answer = true,
     .read_call = read_object_call,
     .name_ends = "",
     .lead = NAME_KEY,
     .call = "\", \"parameters\": " JSON_ARGUMENTS "}"},
    {.name = "deepseek",
     .signs = {DEEPSEEK_CALLS, "```json"},
     DEEPSEEK,
     .lead = ITEM "function" ARGUMENTS,
     .call = "\n```json\n" JSON_ARGUMENTS "\n```" END,
     .separator = "\n" ITEM "function" ARGUMENTS},
    {.name = "deepseek-v3.1",
     .signs = {DEEPSEEK_CALLS},
     DEEPSEEK,
     .lead = ITEM,
     .call = ARGUMENTS JSON_ARGUMENTS END,
     .separator = ITEM},
    {.name = "gemma4",
     .signs = {"<|tool_call>call:"},
     .markers = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", [QUOTE] = "<|\"|>"},
     .thought = CHANNEL "thought",
     .read_call = read_patterned_call,
     .name_ends = "{",
     .lead = "call:",
     .call = QUOTED_ARGUMENTS END,
     .separator = START "call:"},
    {.name = "gpt-oss",
     .signs = {"<|start|>assistant", "<|channel|>"},
     .markers = {"<|channel|>", "<|end|>", [CALL_ARGUMENTS] = "<|constrain|>", [MESSAGE_START] = "<|start|>",
                 "<|message|>"},
     .thought = CHANNEL "analysis" BODY,
     .name_ends = " <",
     .lead = CHANNEL "commentary to=functions.",
     .call = " " ARGUMENTS "json" BODY JSON_ARGUMENTS,
     .joiner = JOINER,
     .answer = CHANNEL "final" BODY,
     .recipient = "to=functions."},
    {.name = "muse",
     .signs = {"<|start|>assistant", "<atem:invoke"},
     .markers = {[REASONING_END] = "<|eom|>", [MESSAGE_START] = "<|start|>", "<|message|>"},
     .thought = " to=self" BODY,
     .name_ends = "\"",
     .tags = &muse_tags,
     .lead = " to=",
     .call = BODY "<atem:function_calls>\n<atem:invoke name=\"" TOOL_NAME "\">\n" TAGGED_ARGUMENTS
                  "</atem:invoke>\n</atem:function_calls>",
     .separator = CLOSE JOINER " to=",
     .joiner = JOINER,
     .answer = " to=user" BODY},
    /* Many fine-tunes write Qwen's calls because their system prompt asks them to. */
    {.name = "unknown", QWEN},
};

bool mentions(struct gguf_string template, const char *text)
{
    return template.length && memmem(template.bytes, template.length, text, strlen(text));
}

static bool fits(const struct reply_format *format, struct gguf_string template)
{
    for (int i = 0; i < 2 && format->signs[i]; i++)
        if (!mentions(template, format->signs[i]))
            return false;
    return true;
}

const struct reply_format *detect_format(struct gguf_string template)
{
    const struct reply_format *format = formats;
    while (!fits(format, template))
        format++;
    return format;
}

#include "cli/api/habits.h"
#include "cli/api/fields.h"
#include "cli/api/transcript.h"

#include <stdlib.h>
#include <string.h>

/* None of these has a place for text beside calls, which therefore joins the reasoning. docs/templates.md
 * repeats the table. */
static const struct habits {
    const char *sign;      /* in the template's source */
    const char *reasoning; /* the field of a message */
    const char *effort;    /* the variable, where thinking cannot be turned off */
    bool takes_one_call;   /* in a message, and drops the others */
    bool takes_one_system; /* message, and drops the others */
} table[] = {
    {"<|tool_call>call:", "reasoning_content", NULL, false, false},            /* Gemma 4 */
    {"<|channel|>analysis", "thinking", "reasoning_effort", true, true},       /* gpt-oss */
    {"<atem:invoke", "reasoning_content", "reasoning_strength", false, false}, /* Muse Glimmer */
};

/* ---- Messages ---- */

static json_t *with_reasoning_moved(json_t *original, const struct habits *habits)
{
    json_t *message = copy_of(original), *reasoning = field_of(original, habits->reasoning);
    reasoning = reasoning ? reasoning : field_of(original, "reasoning_content");
    const json_t *aside = field_of(original, "tool_calls") ? field_of(original, "content") : NULL;
    struct buffer text = {0};
    buffer_append(&text, json_string_value(reasoning), json_string_length(reasoning));
    if (json_string_length(aside)) {
        append_text(&text, text.length ? "\n\n" : "");
        buffer_append(&text, json_string_value(aside), json_string_length(aside));
        message = with_field(message, "content", json_string(""));
    }
    if (text.length || text.is_incomplete)
        message = with_field(message, habits->reasoning, buffer_string(&text));
    free(text.bytes);
    return message;
}

/* The call that a result names, or else the one at its own place among the results. */
static json_t *call_of(const json_t *result, const json_t *calls, size_t place)
{
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (json_equal(field_of(json_array_get(calls, i), "id"), field_of(result, "tool_call_id")))
            return json_array_get(calls, i);
    return json_array_get(calls, place < json_array_size(calls) ? place : 0);
}

/* Where a message takes one call, each result gets its own call before it. */
static json_t *suited_messages(const json_t *messages, const struct habits *habits)
{
    json_t *suited = json_array(), *calls = NULL;
    for (size_t i = 0, n_results = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (!is_word(field_of(message, "role"), "tool")) {
            calls = habits->takes_one_call ? field_of(message, "tool_calls") : NULL;
            n_results = 0;
        } else if (json_array_size(calls) > 1) {
            json_t *own = json_pack("[O]", call_of(message, calls, n_results));
            if (n_results++)
                suited = appended(suited, json_pack("{s:s, s:s}", "role", "assistant", "content", ""));
            if (json_object_set_new(json_array_get(suited, json_array_size(suited) - 1), "tool_calls", own)) {
                json_decref(suited);
                return NULL;
            }
        }
        suited = appended(suited, with_reasoning_moved(message, habits));
    }
    return suited;
}

/* ---- The other variables ---- */

/* The APIs let a tool go without a description and without parameters, and these templates do not. */
static json_t *completed_tools(const json_t *tools)
{
    json_t *completed = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i), *function = copy_of(field_of(tool, "function"));
        if (!field_of(function, "description"))
            function = with_field(function, "description", json_string(""));
        if (!field_of(function, "parameters"))
            function = with_field(function, "parameters", json_object());
        completed = appended(completed, with_field(copy_of(tool), "function", function));
    }
    return completed;
}

static bool set_effort(json_t *variables, const char *name)
{
    json_t *effort = field_of(variables, "reasoning_effort");
    if (!name || field_of(variables, name) ||
        (!effort && !json_is_false(field_of(variables, "enable_thinking"))))
        return true;
    return !json_object_set_new(variables, name, effort ? json_incref(effort) : json_string("low"));
}

bool suit_template(json_t *variables, struct slice source)
{
    const struct habits *habits = table, *end = table + sizeof table / sizeof *table;
    while (habits < end && !memmem(source.bytes, source.length, habits->sign, strlen(habits->sign)))
        habits++;
    if (habits == end)
        return true;
    const json_t *tools = field_of(variables, "tools");
    return !(habits->takes_one_system &&
             json_object_set_new(variables, "messages", with_plain_turns(field_of(variables, "messages")))) &&
           !json_object_set_new(variables, "messages",
                                suited_messages(field_of(variables, "messages"), habits)) &&
           !(json_array_size(tools) && json_object_set_new(variables, "tools", completed_tools(tools))) &&
           set_effort(variables, habits->effort);
}

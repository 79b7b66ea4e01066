/* OpenAI's messages and tools, as the variables that templates expect, and then as a prompt. */
#include "cli/api/openai/openai.h"
#include "cli/api/tools.h"

#include <stdlib.h>
#include <string.h>

/* ---- Messages ---- */

static voltaic_status refuse_message(struct api_error *error, size_t index, const char *fault)
{
    return api_refuse(error, "invalid_value", "messages", "messages[%zu] %s", index, fault);
}

static voltaic_status set_field(json_t *object, const char *name, json_t *value, struct api_error *error)
{
    return json_object_set_new(object, name, value) ? api_out_of_memory(error) : VOLTAIC_OK;
}

/* Most templates take only a string. */
static voltaic_status join_content(json_t *message, size_t index, struct api_error *error)
{
    const json_t *parts = json_object_get(message, "content");
    if (json_is_string(parts))
        return VOLTAIC_OK;
    if (parts ? !json_is_array(parts) : !is_word(json_object_get(message, "role"), "assistant"))
        return refuse_message(error, index, "needs a content that is a string or an array of parts");

    struct buffer joined = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i), *text = json_object_get(part, "text");
        if (!is_word(json_object_get(part, "type"), "text") || !json_is_string(text)) {
            free(joined.bytes);
            return api_refuse(error, "unsupported_parameter", "messages",
                              "messages[%zu].content[%zu] is not text, and voltaic reads text only", index,
                              i);
        }
        buffer_append(&joined, "\n", i > 0);
        buffer_append(&joined, json_string_value(text), json_string_length(text));
    }
    json_t *content = buffer_string(&joined);
    free(joined.bytes);
    return set_field(message, "content", content, error);
}

/* The API has them as a string of JSON, and templates as an object. */
static voltaic_status open_arguments(json_t *function, size_t index, struct api_error *error)
{
    if (!json_is_string(json_object_get(function, "name")))
        return refuse_message(error, index, "has a tool call without a function's name");
    const json_t *given = field_of(function, "arguments");
    if (json_is_object(given))
        return VOLTAIC_OK;
    if (!given || is_word(given, ""))
        return set_field(function, "arguments", json_object(), error);
    json_t *arguments;
    if (json_is_string(given)) {
        voltaic_status status =
            api_read_json(&arguments, json_string_value(given), json_string_length(given), error);
        if (!status)
            return set_field(function, "arguments", arguments, error);
        if (status == VOLTAIC_ERROR_MEMORY)
            return status;
    }
    return refuse_message(error, index, "has a tool call whose arguments are not a JSON object");
}

static voltaic_status adapt_message(json_t *message, size_t index, struct api_error *error)
{
    const json_t *role = json_object_get(message, "role");
    if (!json_is_string(role))
        return refuse_message(error, index, "must be an object with a role");
    if (is_word(role, "developer") && set_field(message, "role", json_string("system"), error))
        return error->status;

    /* Clients send back every field of a reply, and templates ask only whether one is there. */
    const char *name;
    json_t *value;
    void *next;
    json_object_foreach_safe(message, next, name, value)
    {
        if (json_is_null(value) ||
            (!strcmp(name, "tool_calls") && json_is_array(value) && !json_array_size(value)))
            json_object_del(message, name);
    }

    const json_t *calls = json_object_get(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return refuse_message(error, index, "has tool_calls that are not an array");
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (open_arguments(json_object_get(json_array_get(calls, i), "function"), index, error))
            return error->status;
    return join_content(message, index, error);
}

voltaic_status openai_adapt_messages(const json_t *messages, struct api_error *error)
{
    if (!messages)
        return api_refuse(error, "missing_parameter", "messages", "messages is missing");
    if (!json_array_size(messages))
        return api_refuse(error, "invalid_value", "messages", "messages must be an array, and not empty");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (adapt_message(json_array_get(messages, i), i, error))
            return error->status;
    return VOLTAIC_OK;
}

/* ---- Tools ---- */

static voltaic_status read_tools(struct job *job, struct api_error *error)
{
    const json_t *tools = field_of(job->body, "tools"), *choice = field_of(job->body, "tool_choice");
    if (choice && !is_word(choice, "auto") && !is_word(choice, "none"))
        return api_refuse(error, "unsupported_parameter", "tool_choice",
                          "tool_choice cannot force a call; make it \"auto\" or \"none\"");
    if (tools && !json_is_array(tools))
        return api_refuse(error, "invalid_value", "tools", "tools must be an array");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (!c_string_of(json_object_get(function, "name")))
            return api_refuse(error, "invalid_value", "tools", "tools[%zu] must be a function with a name",
                              i);
        const char *keyword = json_is_true(field_of(function, "strict"))
                                  ? schema_unchecked_keyword(field_of(function, "parameters"))
                                  : NULL;
        if (keyword)
            return api_refuse(
                error, "unsupported_parameter", "tools",
                "tools[%zu] is strict, and voltaic cannot check its \"%.100s\"; leave out one or the other",
                i, keyword);
    }
    job->tools = json_array_size(tools) && !is_word(choice, "none") ? tools : NULL;
    job->allows_many_calls = true;
    return read_boolean_field(&job->allows_many_calls, job->body, "parallel_tool_calls", error);
}

/* ---- The prompt ---- */

/* A template that knows no tools passes over them, and the model would never hear of them. */
static bool shows_tools(const json_t *tools, const char *text, size_t n_bytes)
{
    const char *name = c_string_of(field_of(field_of(json_array_get(tools, 0), "function"), "name"));
    return !name || memmem(text, n_bytes, name, strlen(name));
}

static voltaic_status render(struct job *job, const json_t *variables, struct api_error *error)
{
    const struct service *service = job->service;
    struct job_prompt *prompt = job->prompts;
    char *text;
    size_t n_bytes;
    voltaic_error cause;
    if (chat_template_render(&service->template, service->model, variables, &text, &n_bytes, &prompt->tokens,
                             &prompt->n_tokens, &cause)) {
        api_library_error(error, "messages", &cause);
        if (cause.status == VOLTAIC_ERROR_LIMIT) /* the template's, and not the context's */
            error->code = "limit_exceeded";
        return error->status;
    }
    job->begins_in_reasoning = prompt_opens_reasoning(text, n_bytes);
    bool has_lost_tools = !shows_tools(job->tools, text, n_bytes);
    voltaic_free(text);
    if (has_lost_tools)
        return api_refuse(
            error, "unsupported_parameter", "tools",
            "the chat template does not show tools to the model; leave them out, or use another template");
    if (prompt->n_tokens * (size_t)job->n_samples > MAX_JOB_TOKENS)
        return api_refuse(error, "limit_exceeded", "messages",
                          "the tokens of messages, times n, pass the limit of %d in one request",
                          MAX_JOB_TOKENS);
    return VOLTAIC_OK;
}

voltaic_status read_chat_prompt(struct job *job, struct api_error *error)
{
    json_t *messages = field_of(job->body, "messages"), *extra = field_of(job->body, "chat_template_kwargs");
    if (openai_adapt_messages(messages, error) || read_tools(job, error))
        return error->status;
    if (extra &&
        (!json_is_object(extra) || json_object_get(extra, "messages") || json_object_get(extra, "tools")))
        return api_refuse(error, "invalid_value", "chat_template_kwargs",
                          "chat_template_kwargs must be an object, without messages or tools");
    job->prompts = calloc(1, sizeof *job->prompts);
    if (!job->prompts)
        return api_out_of_memory(error);
    job->n_prompts = 1;
    job->prompts->text = messages;

    json_t *variables = json_pack("{s:O, s:O*}", "messages", messages, "tools", job->tools);
    bool is_whole = variables && !(extra && json_object_update(variables, extra));
    voltaic_status status = is_whole ? render(job, variables, error) : api_out_of_memory(error);
    json_decref(variables);
    return status;
}

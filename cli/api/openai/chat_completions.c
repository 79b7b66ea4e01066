/* /v1/chat/completions */
#include "cli/api/openai/openai.h"

#include <inttypes.h>

/* clang-format off */
static const struct known_field own_fields[] = {
    {.name = "messages"}, {.name = "tools"}, {.name = "tool_choice"}, {.name = "chat_template_kwargs"},
    {.name = "max_completion_tokens"}, {.name = "top_logprobs"}, {.name = "parallel_tool_calls"},
    /* These change no result. */
    {.name = "store"}, {.name = "service_tier"}, {.name = "prompt_cache_key"}, {.name = "safety_identifier"},
    /* What we lack. */
    {"modalities", "[\"text\"]"}, {"echo", "false"},
    {"add_generation_prompt", "true"}, {"continue_final_message", "false"},
    {0},
};
/* clang-format on */

static voltaic_status parse(struct job *job, struct api_error *error)
{
    const json_t *body = job->body;
    voltaic_request_options *options = &job->options;
    if (!job->service->limits_chats)
        options->max_tokens = -1;
    if (read_parameters(job, own_fields, error) ||
        read_integer_field(&options->max_tokens, body, "max_completion_tokens", -1, INT32_MAX, error) ||
        read_boolean_field(&job->lists_logprobs, body, "logprobs", error) ||
        read_integer_field(&options->n_alternatives, body, "top_logprobs", 0, VOLTAIC_MAX_ALTERNATIVES,
                           error))
        return error->status;
    if (options->n_alternatives && !job->lists_logprobs)
        return api_refuse(error, "invalid_value", "top_logprobs", "top_logprobs needs logprobs to be true");
    return read_chat_prompt(job, error);
}

/* ---- Answering ---- */

static void parse_text(struct reply *reply, const struct choice *choice)
{
    const struct job *job = choice->job;
    if (!choice->has_sent)
        reply_begin(reply, job->begins_in_reasoning, job->tools, job->allows_many_calls);
    reply_push(reply, choice->text.bytes, choice->text.length);
    if (choice->finish)
        reply_end(reply);
}

static json_t *tool_calls(const struct reply *reply, const struct choice *choice)
{
    json_t *calls = json_array();
    uint64_t choice_id = derive_seed(choice->job->identity, choice_index(choice));
    for (size_t i = 0, n_new = json_array_size(reply->functions); i < n_new; i++) {
        size_t index = reply->n_functions - n_new + i;
        json_t *tool_call = json_pack("{s:o, s:s, s:O}", "id",
                                      json_sprintf("call_%016" PRIx64, derive_seed(choice_id, index)), "type",
                                      "function", "function", json_array_get(reply->functions, i));
        if (choice->job->streams)
            tool_call = with_field(tool_call, "index", json_integer((json_int_t)index));
        calls = appended(calls, tool_call);
    }
    return calls;
}

/* A whole message, or what a chunk adds to it. */
static json_t *message_of(const struct reply *reply, const struct choice *choice)
{
    json_t *message = reply_is_incomplete(reply) || choice->text.is_incomplete ? NULL : json_object();
    if (!choice->has_sent)
        message = with_field(message, "role", json_string("assistant"));
    if (reply->content.length || !choice->has_sent)
        message = with_field(message, "content",
                             reply->content.length || !reply->functions ? buffer_string(&reply->content)
                                                                        : json_null());
    if (reply->reasoning.length)
        message = with_field(message, "reasoning_content", buffer_string(&reply->reasoning));
    if (reply->functions)
        message = with_field(message, "tool_calls", tool_calls(reply, choice));
    return message;
}

static json_t *describe_reply(const struct reply *reply, const struct choice *choice)
{
    const struct job *job = choice->job;
    bool awaits_tools = reply->place == REPLY_OVER
                            ? choice->finish != VOLTAIC_FINISH_NONE
                            : reply->n_functions && choice->finish == VOLTAIC_FINISH_STOP;
    return json_pack("{s:I, s:o, s:o, s:s?}", "index", (json_int_t)choice_index(choice),
                     job->streams ? "delta" : "message", message_of(reply, choice), "logprobs",
                     job->lists_logprobs ? choice_chat_logprobs(choice) : json_null(), "finish_reason",
                     awaits_tools ? "tool_calls" : finish_reason(choice));
}

static json_t *describe(const struct choice *choice)
{
    struct reply reply = {0};
    parse_text(&reply, choice);
    json_t *description = describe_reply(&reply, choice);
    reply_free(&reply);
    return description;
}

static json_t *describe_delta(struct choice *choice)
{
    struct reply *reply = &choice->reply;
    parse_text(reply, choice);
    choice->text.length = 0;
    if (choice->has_sent && !choice->finish && !reply->reasoning.length && !reply->content.length &&
        !reply->functions)
        return json_null();
    json_t *delta = describe_reply(reply, choice);
    reply_empty(reply);
    return delta;
}

static const struct choice_format format = {"chatcmpl", "chat.completion", "chat.completion.chunk", describe,
                                            describe_delta};

const struct endpoint chat_endpoint = {.url = "/v1/chat/completions",
                                       .parse = parse,
                                       .respond = respond_with_choices,
                                       .next_chunk = chunk_of_choice,
                                       .format = &format,
                                       .keep = VOLTAIC_KEEP_TURNS};

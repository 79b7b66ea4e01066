/* /v1/completions */
#include "cli/api/openai/openai.h"

static const struct known_field own_fields[] = {
    {.name = "prompt"},
    {.name = "best_of"},
    {.name = "echo"},
    {"suffix", "\"\""},
    {"add_special_tokens", "true"},
    {0},
};

static voltaic_status read_shape(struct api_call *call, struct api_error *error)
{
    const json_t *body = call->body;
    int32_t best_of = 1, n_alternatives = -1;
    if (read_integer_field(&best_of, body, "best_of", 1, INT32_MAX, error) ||
        read_boolean_field(&call->echoes, body, "echo", error) ||
        (!json_is_false(field_of(body, "logprobs")) &&
         read_integer_field(&n_alternatives, body, "logprobs", 0, VOLTAIC_MAX_ALTERNATIVES, error)))
        return error->status;
    if (best_of > call->n_samples)
        return api_refuse(error, "unsupported_parameter", "best_of",
                          "best_of is not supported; leave it out, or make it equal n");
    call->lists_logprobs = n_alternatives >= 0;
    call->options.n_alternatives = call->lists_logprobs ? n_alternatives : 0;
    call->options.score_prompt = call->lists_logprobs && call->echoes;
    return VOLTAIC_OK;
}

static voltaic_status parse(struct api_call *call, struct api_error *error)
{
    if (read_generation(call, own_fields, error) || read_shape(call, error) ||
        read_prompts(call, "prompt", call->service->completion_flags, error))
        return error->status;
    if (call->state_path && call->n_prompts > 1)
        return api_refuse(error, "invalid_value", "save_state", "save_state needs a single prompt, not %zu",
                          call->n_prompts);
    return VOLTAIC_OK;
}

static json_t *describe(const struct choice *choice)
{
    return json_pack("{s:I, s:o, s:o, s:s?}", "index", (json_int_t)choice_index(choice), "text",
                     choice_text(choice), "logprobs",
                     choice->call->lists_logprobs ? choice_logprobs(choice) : json_null(), "finish_reason",
                     finish_reason(choice));
}

static json_t *describe_news(struct choice *choice)
{
    if (!choice->finish &&
        (!choice->text.length || (choice->call->lists_logprobs && !choice_is_settled(choice))))
        return json_null();
    json_t *news = describe(choice);
    const json_t *text = json_object_get(news, "text");
    choice->n_characters_sent += count_characters(json_string_value(text), json_string_length(text));
    return news;
}

static json_t *respond(const struct api_call *call)
{
    return respond_with_choices(call, describe);
}

const struct endpoint completions_endpoint = {.url = "/v1/completions",
                                              .parse = parse,
                                              .respond = respond,
                                              .id_prefix = "cmpl",
                                              .response_type = "text_completion",
                                              .chunk_type = "text_completion",
                                              .describe_news = describe_news};

#include "cli/commands/batch/digest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* ---- JSON, by its meaning ---- */

static uint64_t mix(uint64_t hash, uint64_t word)
{
    return XXH3_64bits_withSeed(&word, sizeof word, hash);
}

static uint64_t hash_value(json_t *value, bool is_printed);

/* A template may print these members as JSON, so there the order of keys counts, and 1.0 is not 1. */
static uint64_t hash_member(const char *name, json_t *value, bool is_printed)
{
    is_printed |= is_among(name, "tools|tool_calls|chat_template_kwargs|--chat-template-kwargs");
    return XXH3_64bits_withSeed(name, strlen(name), hash_value(value, is_printed));
}

uint64_t hash_json(json_t *value)
{
    return hash_value(value, false);
}

static uint64_t hash_value(json_t *value, bool is_printed)
{
    int64_t whole;
    if (!(is_printed && json_is_real(value)) && is_whole_number(value, &whole))
        return mix('i', (uint64_t)whole);
    if (json_is_real(value))
        return XXH3_64bits_withSeed(&(double){json_real_value(value)}, sizeof(double), 'r');
    if (json_is_string(value))
        return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), 's');
    if (json_is_boolean(value))
        return mix('b', json_is_true(value));

    uint64_t hash = 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = mix(hash, hash_value(json_array_get(value, i), is_printed));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        uint64_t member = hash_member(json_object_iter_key(at), json_object_iter_value(at), is_printed);
        hash = is_printed ? mix(hash, member) : hash + member;
    }
    return mix(json_is_array(value) ? 'a' : json_is_object(value) ? 'o' : 'n', hash);
}

/* ---- Flags ---- */

/* A flag's text may be any bytes, which a JSON string cannot. */
static json_int_t hash_text(const char *text)
{
    return text ? (json_int_t)XXH3_64bits(text, strlen(text)) : 0;
}

/* These count only where they are given, so that records from before they existed still match. */
static json_t *with_constraints(json_t *flags, const struct settings *settings)
{
    const voltaic_guide_options *guide = &settings->guide;
    const voltaic_request_options *request = &settings->request;
    if (constrains_answer(guide))
        flags = with_field(flags, "--constraint",
                           json_pack("[I, I, I]", hash_text(guide->json_schema), hash_text(guide->regex),
                                     hash_text(guide->grammar)));
    if (request->n_biases)
        flags = with_field(flags, "logit_bias",
                           json_integer((json_int_t)XXH3_64bits(
                               request->biases, request->n_biases * sizeof *request->biases)));
    if (guide->reasoning_budget >= 0)
        flags = with_field(flags, "thinking_budget_tokens", json_integer(guide->reasoning_budget));
    return flags;
}

static json_t *generation_flags(const struct settings *settings)
{
    const voltaic_request_options *request = &settings->request;
    uint64_t stops = 0;
    for (size_t i = 0; i < request->n_stops; i++)
        stops += (uint64_t)hash_text(request->stops[i]);
    /* The seed is the flag's, so that a batch with -s -1 resumes. */
    json_t *flags =
        json_pack("{s:i, s:f, s:i, s:f, s:f, s:f, s:f, s:f, s:i, s:i, s:I, s:I}", "max_tokens",
                  request->max_tokens, "temperature", request->temperature, "top_k", request->top_k, "top_p",
                  request->top_p, "min_p", request->min_p, "presence_penalty", request->presence_penalty,
                  "frequency_penalty", request->frequency_penalty, "repeat_penalty", request->repeat_penalty,
                  "repeat_last_n", request->repeat_last_n, "ignore_eos", request->ignore_eos, "stop",
                  (json_int_t)stops, "seed", (json_int_t)settings->seed);
    return with_constraints(flags, settings);
}

/* Without -c, the context is what the other flags leave for it. */
static uint64_t hash_room(const struct settings *settings)
{
    const voltaic_context_options *context = &settings->context;
    uint64_t hash = mix(mix(0, context->n_context), context->n_prefixes);
    hash = mix(hash, hash_text(settings->prompt_cache_path));
    if (context->n_context)
        return hash;
    int32_t n_parallel = settings->has_parallel ? context->n_parallel : 0; /* the default yields */
    const int64_t others[] = {n_parallel,
                              context->chunk_rows,
                              settings->budget_mib,
                              settings->expert_cache_mib,
                              settings->n_offloaded_layers,
                              hash_text(settings->load.devices)};
    return XXH3_64bits_withSeed(others, sizeof others, hash);
}

enum outcome digester_open(struct digester *digester, const struct service *service,
                           const struct settings *settings)
{
    *digester = (struct digester){
        .room = hash_room(settings),
        .completion = json_pack("{s:i}", "--parse-special", service->completion_flags),
        .chat = json_pack("{s:I, s:O}", "--chat-template-file", hash_text(service->template.source),
                          "--chat-template-kwargs", service->template.variables),
        .embedding =
            json_pack("{s:i, s:i}", "--parse-special", service->input_flags, "--pooling", service->pooling),
        .ranking = json_object()};
    json_t *cache = json_pack("[s, s]", settings->context.key_type, settings->context.value_type);
    bool is_whole = !json_object_update_new(digester->completion, generation_flags(settings)) &&
                    !json_object_update_new(digester->chat, generation_flags(settings)) &&
                    !json_object_set(digester->completion, "--cache-types", cache) &&
                    !json_object_set(digester->chat, "--cache-types", cache) &&
                    !json_object_set(digester->embedding, "--cache-types", cache) &&
                    !json_object_set(digester->ranking, "--cache-types", cache);
    json_decref(cache);
    if (!is_whole)
        return out_of_memory();
    if (!service->limits_chats)
        json_object_del(digester->chat, "max_tokens");
    voltaic_error error;
    return voltaic_model_digest(service->model, &digester->model, &error) ? library_failure(&error)
                                                                          : SUCCEEDED;
}

void digester_close(struct digester *digester)
{
    json_decref(digester->completion);
    json_decref(digester->chat);
    json_decref(digester->embedding);
    json_decref(digester->ranking);
}

/* ---- Lines ---- */

/* Fields that change no result. */
static const char ignored_fields[] =
    "model|user|metadata|cache_prompt|store|service_tier|prompt_cache_key|safety_identifier";

static bool overrides(const json_t *body, const char *flag)
{
    const json_t *value = field_of(body, flag);
    if (!strcmp(flag, "seed"))
        return value && json_number_value(value) != -1;
    if (!strcmp(flag, "--constraint"))
        return field_of(body, "response_format") || field_of(body, "json_schema") ||
               field_of(body, "regex") || json_string_length(field_of(body, "grammar"));
    return value || (!strcmp(flag, "max_tokens") && field_of(body, "max_completion_tokens")) ||
           (!strcmp(flag, "repeat_penalty") && field_of(body, "repetition_penalty"));
}

struct digest digest_request(const struct digester *digester, const char *url, json_t *body,
                             uint64_t identity)
{
    struct digest digest = {.model = digester->model};
    if (!body)
        return digest;
    digest.request = mix(identity, hash_text(url));
    const char *name;
    json_t *value;
    json_object_foreach(body, name, value)
    {
        /* A reply's properties come in the order of its schema's. */
        bool holds_schema =
            !strcmp(name, "json_schema") || (!strcmp(name, "response_format") && json_object_size(value) > 1);
        if (!json_is_null(value) && !is_among(name, ignored_fields))
            digest.request += hash_member(name, value, holds_schema);
    }
    json_t *flags = !strcmp(url, "/v1/embeddings")         ? digester->embedding
                    : !strcmp(url, "/v1/rerank")           ? digester->ranking
                    : !strcmp(url, "/v1/chat/completions") ? digester->chat
                                                           : digester->completion;
    json_object_foreach(flags, name, value)
    {
        if (!overrides(body, name))
            digest.flags += hash_member(name, value, false);
    }
    return digest;
}

struct digest digest_with_room(const struct digester *digester, struct digest digest)
{
    digest.flags = mix(digest.flags, digester->room);
    return digest;
}

/* ---- As a record spells it ---- */

json_t *digest_to_json(struct digest digest)
{
    return json_sprintf("%016" PRIx64 "-%016" PRIx64 "-%016" PRIx64, digest.model, digest.request,
                        digest.flags);
}

struct digest digest_from_json(const json_t *value)
{
    enum { PART_LENGTH = 17 }; /* with the hyphen that follows it */
    const char *text = json_string_value(value);
    if (json_string_length(value) != 3 * PART_LENGTH - 1)
        return (struct digest){0};
    return (struct digest){strtoull(text, NULL, 16), strtoull(text + PART_LENGTH, NULL, 16),
                           strtoull(text + 2 * PART_LENGTH, NULL, 16)};
}

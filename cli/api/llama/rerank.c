/* /v1/rerank, in Jina's shape or, for a body with `texts`, in that of Text Embeddings Inference (TEI). */
#include "cli/api/llama/llama.h"

#include <stdlib.h>

/* clang-format off */
static const struct known_field known_fields[] = {
    {.name = "query"}, {.name = "documents"}, {.name = "texts"}, {.name = "top_n"},
    {.name = "return_documents"}, {.name = "return_text"},
    {.name = "model"}, {.name = "user"}, {.name = "metadata"}, {.name = "cache_salt"}, {.name = "cache_prompt"},
    {"lora", "[]"}, {"raw_scores", "false"}, {"truncate", "false"}, {.name = "truncation_direction"},
    {"truncate_prompt_tokens", "null"}, {"max_tokens_per_doc", "null"}, {"instruction", "null"},
    {0},
};
/* clang-format on */

static const json_t *text_of(const json_t *item)
{
    return json_is_object(item) ? field_of(item, "text") : item;
}

static voltaic_status check_item(const json_t *item, const char *name, struct api_error *error)
{
    if (field_of(item, "image") || field_of(item, "video"))
        return api_refuse(error, "unsupported_parameter", name, "voltaic ranks text only");
    if (!json_is_string(text_of(item)))
        return api_refuse(error, "invalid_value", name,
                          "%s must hold text, as a string or as {\"text\": STRING}", name);
    return VOLTAIC_OK;
}

/* The prompts begin alike up to the document, so the prefix cache computes the query once. */
static voltaic_status read_documents(struct job *job, const json_t *query, const json_t *documents,
                                     const char *name, struct api_error *error)
{
    size_t n_documents = json_array_size(documents), n_query_bytes = json_string_length(query);
    if (!n_documents)
        return api_refuse(error, "invalid_value", name, "%s must be an array, and not empty", name);
    if (job_make_prompts(job, n_documents, name, error))
        return error->status;
    for (size_t i = 0, n_tokens = 0; i < n_documents; i++) {
        struct job_prompt *prompt = &job->prompts[i];
        prompt->text = text_of(json_array_get(documents, i));
        size_t n_bytes = json_string_length(prompt->text);
        voltaic_error cause;
        if (check_item(json_array_get(documents, i), name, error) ||
            job_check_length(job, n_query_bytes + n_bytes, name, error))
            return error->status;
        if (voltaic_rank_render(job->service->model, json_string_value(query), n_query_bytes,
                                json_string_value(prompt->text), n_bytes, &prompt->tokens, &prompt->n_tokens,
                                &cause))
            return api_library_error(error, NULL, &cause);
        n_tokens += prompt->n_tokens;
        if (n_tokens > MAX_JOB_TOKENS)
            return api_refuse(error, "limit_exceeded", name,
                              "the tokens of %s, each with the query, pass the limit of %d in one request",
                              name, MAX_JOB_TOKENS);
    }
    return VOLTAIC_OK;
}

static voltaic_status parse(struct job *job, struct api_error *error)
{
    json_t *body = job->body;
    bool is_tei = field_of(body, "texts");
    const char *name = is_tei ? "texts" : "documents";
    const json_t *query = field_of(body, "query"), *documents = field_of(body, name);
    int32_t n_best = MAX_CHOICES;
    if (check_fields(job->service, body, known_fields, NULL, error) ||
        read_integer_field(&n_best, body, "top_n", 0, INT32_MAX, error) ||
        read_boolean_field(&job->echoes, body, is_tei ? "return_text" : "return_documents", error))
        return error->status;
    if (!query || !documents)
        return api_refuse(error, "missing_parameter", query ? name : "query", "%s is missing",
                          query ? name : "query");
    if (is_tei && field_of(body, "documents"))
        return api_refuse(error, "invalid_value", name, "give documents or texts, not both");
    job_pool(job, VOLTAIC_POOL_RANK);
    job->notes = json_pack("{s:i, s:b}", "top_n", n_best, "is_tei", is_tei);
    if (!job->notes || (job->echoes && !job_keep(job, documents)))
        return api_out_of_memory(error);
    return check_item(query, "query", error) ? error->status
                                             : read_documents(job, text_of(query), documents, name, error);
}

struct rank {
    float relevance;
    int32_t index;
};

static int compare_ranks(const void *left, const void *right)
{
    const struct rank *a = left, *b = right;
    if (a->relevance == b->relevance)
        return a->index - b->index;
    return a->relevance > b->relevance ? -1 : 1;
}

static json_t *result_of(const struct job *job, struct rank rank, bool is_tei)
{
    json_t *result =
        json_pack("{s:i, s:f}", "index", rank.index, is_tei ? "score" : "relevance_score", rank.relevance);
    if (!job->echoes)
        return result;
    json_t *text = json_incref((json_t *)job->prompts[rank.index].text);
    return is_tei ? with_field(result, "text", text)
                  : with_field(result, "document", json_pack("{s:o}", "text", text));
}

static json_t *respond(const struct job *job)
{
    bool is_tei = json_is_true(json_object_get(job->notes, "is_tei"));
    size_t n_best = (size_t)json_integer_value(json_object_get(job->notes, "top_n"));
    struct rank ranks[MAX_CHOICES];
    for (size_t i = 0; i < job->n_choices; i++)
        ranks[i] = (struct rank){*(const float *)job->choices[i].embedding.bytes, (int32_t)i};
    qsort(ranks, job->n_choices, sizeof *ranks, compare_ranks);
    json_t *results = json_array();
    for (size_t i = 0; i < job->n_choices && i < n_best; i++)
        results = appended(results, result_of(job, ranks[i], is_tei));
    if (is_tei)
        return results;
    return json_pack("{s:o, s:s, s:o, s:o}", "model", repaired_text(job->service->model_name), "object",
                     "list", "usage", usage_object(job), "results", results);
}

const struct endpoint rerank_endpoint = {.url = "/v1/rerank", .parse = parse, .respond = respond};
const struct endpoint reranking_endpoint = {.url = "/v1/reranking", .parse = parse, .respond = respond};

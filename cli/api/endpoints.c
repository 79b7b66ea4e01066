#include "cli/api/endpoints.h"
#include "cli/api/anthropic/anthropic.h"
#include "cli/api/llama/llama.h"
#include "cli/api/openai/openai.h"
#include "cli/api/responses/responses.h"

#include <string.h>

static const struct row {
    const struct endpoint *endpoint;
    const struct protocol *protocol;
    bool is_for_batches;
} rows[] = {
    /* clang-format off */
    {&chat_endpoint, &openai_protocol, true},
    {&completions_endpoint, &openai_protocol, true},
    {&embeddings_endpoint, &openai_protocol, true},
    {&rerank_endpoint, &openai_protocol, true},
    {&reranking_endpoint, &openai_protocol, false},
    {&responses_endpoint, &responses_protocol, false},
    {&messages_endpoint, &anthropic_protocol, false},
    {&count_tokens_endpoint, &anthropic_protocol, false},
    {&llama_completion_endpoint, &llama_protocol, false},
    {&tokenize_endpoint, &llama_protocol, false},
    {&detokenize_endpoint, &llama_protocol, false},
    {&apply_template_endpoint, &llama_protocol, false},
    {NULL, &openai_protocol, false},
    /* clang-format on */
};

const char *without_version(const char *path)
{
    return begins_with(path, strlen(path), "/v1/") ? path + strlen("/v1") : path;
}

/* The last row if no other fits. */
static const struct row *row_at(const char *path)
{
    const struct row *row = rows;
    while (row->endpoint && strcmp(without_version(row->endpoint->url), without_version(path)) != 0)
        row++;
    return row;
}

const struct endpoint *endpoint_at(const char *path)
{
    return row_at(path)->endpoint;
}

const struct protocol *protocol_at(const char *path)
{
    return row_at(path ? path : "")->protocol;
}

voltaic_status job_open_line(struct job **job, struct service *service, const char *url, json_t *body,
                             uint64_t identity, struct api_error *error)
{
    const struct row *row = row_at(url);
    if (row->is_for_batches && !strcmp(row->endpoint->url, url))
        return job_open(job, service, row->endpoint, body, identity, error);
    *job = NULL;
    return api_refuse(
        error, "invalid_url", "url",
        "%.100s is not supported; use /v1/chat/completions, /v1/completions, /v1/embeddings or /v1/rerank",
        url);
}

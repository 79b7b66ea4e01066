/* The table of OpenAI's paths. */
#include "cli/api/openai/openai.h"

#include <string.h>

const struct endpoint *openai_endpoint_at(const char *url)
{
    static const struct endpoint *const endpoints[] = {&chat_endpoint, &completions_endpoint,
                                                       &embeddings_endpoint, NULL};
    const struct endpoint *const *endpoint = endpoints;
    while (*endpoint && strcmp((*endpoint)->url, url) != 0)
        endpoint++;
    return *endpoint;
}

voltaic_status openai_open_job(struct job **job, struct service *service, const char *url, json_t *body,
                               uint64_t identity, struct api_error *error)
{
    const struct endpoint *endpoint = openai_endpoint_at(url);
    if (endpoint)
        return job_open(job, service, endpoint, body, identity, error);
    *job = NULL;
    return api_refuse(error, "invalid_url", "url",
                      "%.100s is not supported; use /v1/chat/completions, /v1/completions or /v1/embeddings",
                      url);
}

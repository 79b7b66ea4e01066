/* llama-server's own paths. Whatever returns JSON returns NULL without memory. */
#pragma once

#include "cli/api/openai/openai.h"

extern const struct protocol llama_protocol;
extern const struct endpoint llama_completion_endpoint, tokenize_endpoint, detokenize_endpoint,
    apply_template_endpoint, rerank_endpoint, reranking_endpoint;

/* The options of sampling, under llama-server's names. */
json_t *generation_settings(const voltaic_request_options *options);

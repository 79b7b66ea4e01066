/* /v1/embeddings */
#include "cli/api/openai/openai.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const struct known_field known_fields[] = {
    {.name = "input"},
    {.name = "encoding_format"},
    {.name = "dimensions"},
    {.name = "model"},
    {.name = "user"},
    {.name = "metadata"},
    {.name = "cache_salt"},
    {.name = "cache_prompt"},
    {"embd_normalize", "2"},
    {"lora", "[]"},
    {"truncate_prompt_tokens", "null"},
    {"add_special_tokens", "true"},
    {0},
};

static voltaic_status parse(struct job *job, struct api_error *error)
{
    const struct service *service = job->service;
    const char *format = "float";
    int32_t n_dimensions = service->facts->n_embedding;
    if (check_fields(service, job->body, known_fields, NULL, error) ||
        read_string_field(&format, job->body, "encoding_format", error) ||
        read_integer_field(&n_dimensions, job->body, "dimensions", 1, INT32_MAX, error))
        return error->status;
    job->wants_base64 = !strcmp(format, "base64");
    if (!job->wants_base64 && strcmp(format, "float") != 0)
        return api_refuse(error, "invalid_value", "encoding_format",
                          "encoding_format must be float or base64");
    if (n_dimensions != service->facts->n_embedding)
        return api_refuse(error, "unsupported_parameter", "dimensions",
                          "dimensions is not supported; leave it out, or make it %d",
                          service->facts->n_embedding);

    job_pool(job, service->pooling);
    return read_prompts(job, "input", service->input_flags, error);
}

static void normalise(float *unit, const float *values, size_t n_values)
{
    double sum_of_squares = 0;
    for (size_t i = 0; i < n_values; i++)
        sum_of_squares += (double)values[i] * values[i];
    double scale = sum_of_squares > 0 ? 1 / sqrt(sum_of_squares) : 0;
    for (size_t i = 0; i < n_values; i++)
        unit[i] = (float)(values[i] * scale);
}

static json_t *base64_string(const void *data, size_t n_bytes)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const unsigned char *bytes = data;
    struct buffer text = {0};
    for (size_t start = 0; start < n_bytes; start += 3) {
        size_t n_taken = n_bytes - start < 3 ? n_bytes - start : 3;
        uint32_t bits = 0;
        for (size_t i = 0; i < n_taken; i++)
            bits |= (uint32_t)bytes[start + i] << (16 - 8 * i);
        char group[] = "====";
        for (size_t i = 0; i <= n_taken; i++)
            group[i] = digits[bits >> (18 - 6 * i) & 63];
        buffer_append(&text, group, 4);
    }
    json_t *string = text.is_incomplete ? NULL : json_stringn(text.bytes, text.length);
    free(text.bytes);
    return string;
}

static json_t *number_array(const float *values, size_t n_values)
{
    json_t *array = json_array();
    for (size_t i = 0; i < n_values; i++)
        array = appended(array, json_real(values[i]));
    return array;
}

static json_t *embedding_of(const struct choice *choice)
{
    size_t n_bytes = choice->embedding.length, n_values = n_bytes / sizeof(float);
    float *unit = calloc(n_values, sizeof *unit);
    if (!unit)
        return NULL;
    normalise(unit, (const float *)choice->embedding.bytes, n_values);
    json_t *embedding =
        choice->job->wants_base64 ? base64_string(unit, n_bytes) : number_array(unit, n_values);
    free(unit);
    return embedding;
}

static json_t *describe(const struct choice *choice)
{
    return json_pack("{s:s, s:I, s:o}", "object", "embedding", "index", (json_int_t)choice_index(choice),
                     "embedding", embedding_of(choice));
}

static json_t *respond(const struct job *job)
{
    return json_pack("{s:s, s:o, s:[], s:o}", "object", "list", "model",
                     repaired_text(job->service->model_name), "data", "usage", usage_object(job));
}

const struct endpoint embeddings_endpoint = {
    .url = "/v1/embeddings", .parse = parse, .respond = respond, .list_name = "data", .describe = describe};

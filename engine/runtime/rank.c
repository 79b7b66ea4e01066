/* A reranker's two ends: the prompt for a query and a document, and the head that judges its last row. */
#include "engine/runtime/model.h"

#include "engine/model/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The head ---- */

static bool has_yes_and_no(const voltaic_model *model)
{
    char key[192];
    snprintf(key, sizeof key, "%s.classifier.output_labels", model->architecture);
    const struct gguf_value *labels = gguf_find_value(&model->file, key);
    if (!labels || labels->kind != GGUF_STRING || labels->count != 2)
        return false;
    const uint8_t *cursor = labels->data;
    return gguf_string_is(gguf_next_string(&cursor), "yes") &&
           gguf_string_is(gguf_next_string(&cursor), "no");
}

static enum status decode_head(float *head, const struct gguf_tensor *tensor, size_t n_values,
                               struct error *err)
{
    void *blocks = head ? malloc(tensor->bytes) : NULL;
    enum status status = blocks ? gguf_read(blocks, tensor, 0, tensor->bytes, err)
                                : fail(err, ERR_MEMORY, "out of memory for the model");
    if (!status)
        decode_blocks(head, (enum tensor_type)tensor->type, blocks, n_values);
    free(blocks);
    for (size_t i = 0; !status && i < n_values; i++)
        if (!isfinite(head[i]))
            status = fail(err, ERR_FORMAT, RANK_HEAD " holds NaN or infinity");
    return status;
}

enum status read_rank_head(voltaic_model *model, struct error *err)
{
    const struct gguf_tensor *tensor = gguf_find_tensor(&model->file, RANK_HEAD);
    int32_t n_embedding = model->config.n_embedding;
    if (!tensor || model->config.pooling != POOLING_RANK)
        return STATUS_OK;
    if (!has_yes_and_no(model))
        return fail(err, ERR_UNSUPPORTED, "a reranker's classifier.output_labels must be yes and no");
    if (memcmp(tensor->shape, (int64_t[]){n_embedding, 2, 1, 1}, sizeof tensor->shape) != 0)
        return fail(err, ERR_FORMAT, RANK_HEAD " does not have the shape [%d, 2]", n_embedding);
    if (!is_supported_type(tensor->type))
        return fail(err, ERR_UNSUPPORTED, RANK_HEAD " has a type that is not supported");
    model->rank_head = calloc(2 * (size_t)n_embedding, sizeof(float));
    return decode_head(model->rank_head, tensor, 2 * (size_t)n_embedding, err);
}

/* A softmax of two logits is the sigmoid of their difference. */
float relevance_of(const voltaic_model *model, const float *hidden)
{
    const float *yes = model->rank_head, *no = yes + model->config.n_embedding;
    double margin = 0;
    for (int32_t i = 0; i < model->config.n_embedding; i++)
        margin += ((double)yes[i] - no[i]) * hidden[i];
    return (float)(1 / (1 + exp(-margin)));
}

enum status need_reranker(const voltaic_model *model, struct error *err)
{
    if (model->rank_head)
        return STATUS_OK;
    return fail(err, ERR_UNSUPPORTED,
                "the model is no reranker: ranking needs pooling_type 4 and " RANK_HEAD);
}

/* ---- The prompt ---- */

static const char template_key[] = "tokenizer.chat_template.rerank";
static const char *const marks[] = {"{query}", "{document}"};

static bool begins_with(struct gguf_string string, struct gguf_string start)
{
    return string.length >= start.length && !memcmp(string.bytes, start.bytes, start.length);
}

/* One pass, so that a mark within the texts stays as it is. Without `text`, it only measures. */
static size_t fill_template(char *text, bool *is_data, struct gguf_string rest,
                            const struct gguf_string texts[2])
{
    size_t n_bytes = 0;
    while (rest.length) {
        struct gguf_string piece = {rest.bytes, 1};
        size_t n_used = 1;
        for (int i = 0; i < 2; i++)
            if (begins_with(rest, (struct gguf_string){marks[i], strlen(marks[i])})) {
                piece = texts[i];
                n_used = strlen(marks[i]);
            }
        if (text && piece.length) {
            memcpy(text + n_bytes, piece.bytes, piece.length);
            memset(is_data + n_bytes, n_used > 1, piece.length);
        }
        n_bytes += piece.length;
        rest = (struct gguf_string){rest.bytes + n_used, rest.length - n_used};
    }
    return n_bytes;
}

static enum status render(const voltaic_model *model, voltaic_token **tokens, size_t *n_tokens,
                          const struct gguf_string texts[2], struct error *err)
{
    struct gguf_string template = {"", 0};
    if (need_reranker(model, err) || need_tokenizer(model, err) ||
        gguf_get_string(&model->file, template_key, &template, err))
        return err->status;
    for (int i = 0; i < 2; i++)
        if (!memmem(template.bytes, template.length, marks[i], strlen(marks[i])))
            return fail(err, ERR_UNSUPPORTED, "the model has no %s with %s in it", template_key, marks[i]);

    size_t n_bytes = fill_template(NULL, NULL, template, texts);
    char *text = calloc(n_bytes + 1, 1 + sizeof(bool));
    if (!text)
        return fail(err, ERR_MEMORY, "out of memory for a prompt of %zu bytes", n_bytes);
    bool *is_data = (bool *)text + n_bytes;
    fill_template(text, is_data, template, texts);
    enum status status =
        tokenizer_encode_chat(model->tokenizer, tokens, n_tokens, text, is_data, n_bytes, err);
    free(text);
    /* Unlike a chat, the prompt has a BOS only if the template spells one. */
    int32_t bos = tokenizer_facts(model->tokenizer)->bos;
    if (*n_tokens && **tokens == bos &&
        !begins_with(template, tokenizer_spelled_piece(model->tokenizer, bos)))
        memmove(*tokens, *tokens + 1, --*n_tokens * sizeof **tokens);
    return status;
}

voltaic_status voltaic_rank_render(const voltaic_model *model, const char *query, size_t n_query_bytes,
                                   const char *document, size_t n_document_bytes, voltaic_token **tokens,
                                   size_t *n_tokens, voltaic_error *error)
{
    if (!model || (!query && n_query_bytes) || (!document && n_document_bytes) || !tokens || !n_tokens)
        return refuse_null(error, __func__);
    *tokens = NULL;
    *n_tokens = 0;
    struct error err;
    const struct gguf_string texts[] = {{query, n_query_bytes}, {document, n_document_bytes}};
    return publish(error, render(model, tokens, n_tokens, texts, &err), &err);
}

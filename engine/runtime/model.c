/* A model before its load: the file, its facts and its tokenizer. */
#include "engine/runtime/model.h"

#include "engine/model/digest.h"
#include "engine/model/mtp.h"
#include "engine/model/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Empty if the key is absent or of another kind. */
static char *copy_string(const struct gguf *file, const char *key)
{
    struct gguf_string string = {"", 0};
    struct error ignored;
    gguf_get_string(file, key, &string, &ignored);
    return strndup(string.bytes, string.length);
}

static enum status open_tokenizer(voltaic_model *model, struct error *err)
{
    enum status status = tokenizer_open(&model->tokenizer, &model->file, err);
    return status == ERR_UNSUPPORTED ? check_support(&model->file, &model->config, err->message, err)
                                     : status;
}

static enum status collect_stop_tokens(voltaic_model *model, struct error *err)
{
    const struct tokenizer_facts *facts = tokenizer_facts(model->tokenizer);
    model->stop_tokens = calloc(facts->n_stop_tokens + 1, sizeof *model->stop_tokens);
    if (!model->stop_tokens)
        return fail(err, ERR_MEMORY, "out of memory for the model");
    for (int32_t i = 0; i < facts->n_stop_tokens; i++)
        if (facts->stop_tokens[i] < model->config.n_vocab)
            model->stop_tokens[model->blueprint.n_stop_tokens++] = facts->stop_tokens[i];
    return STATUS_OK;
}

bool ends_generation(const voltaic_model *model, int32_t token)
{
    for (int32_t i = 0; i < model->blueprint.n_stop_tokens; i++)
        if (model->stop_tokens[i] == token)
            return true;
    return false;
}

static enum status read_model(voltaic_model *model, const char *path, struct error *err)
{
    const struct gguf *file = &model->file;
    if (gguf_open(&model->file, path, err))
        return err->status;
    config_read(&model->config, file, &model->unrunnable);
    if (check_is_model(file, &model->config, err) || open_tokenizer(model, err))
        return blame_file(path, err);

    /* What is unsupported is the likelier cause of a configuration that makes no sense, so it has priority.
     */
    if (!check_support(file, &model->config, NULL, &model->unrunnable) && !file->n_tensors)
        error_set(&model->unrunnable, ERR_FORMAT, "this file has no tensors, so it can at most tokenize");
    model->blueprint = (struct blueprint){.file = file, .config = &model->config};

    model->provider = &installed_cards;
    model->path = strdup(path);
    model->name = copy_string(file, "general.name");
    model->architecture = copy_string(file, "general.architecture");
    if (!model->path || !model->name || !model->architecture)
        return fail(err, ERR_MEMORY, "out of memory for the model");
    if (!model->unrunnable.status)
        read_rank_head(model, &model->unrunnable);
    return model->tokenizer ? collect_stop_tokens(model, err) : STATUS_OK;
}

voltaic_status voltaic_model_open(voltaic_model **model, const char *path, voltaic_error *error)
{
    if (model)
        *model = NULL;
    if (!model || !path)
        return refuse_null(error, __func__);
    struct error err;
    *model = calloc(1, sizeof **model);
    if (!*model)
        return publish(error, fail(&err, ERR_MEMORY, "out of memory for the model"), &err);
    pthread_mutex_init(&(*model)->budget_lock, NULL);
    pthread_mutex_init(&(*model)->vocabulary_lock, NULL);
    enum status status = read_model(*model, path, &err);
    if (status) {
        voltaic_model_close(*model);
        *model = NULL;
    }
    return publish(error, status, &err);
}

void voltaic_model_close(voltaic_model *model)
{
    if (!model)
        return;
    model_unload(model);
    grammar_vocabulary_close(model->vocabulary);
    tokenizer_close(model->tokenizer);
    adapters_close(&model->blueprint.adapters);
    gguf_close(&model->file);
    pthread_mutex_destroy(&model->budget_lock);
    pthread_mutex_destroy(&model->vocabulary_lock);
    free(model->rank_head);
    free(model->stop_tokens);
    free(model->architecture);
    free(model->name);
    free(model->path);
    free(model);
}

voltaic_status voltaic_model_add_adapter(voltaic_model *model, const char *path, float strength,
                                         voltaic_error *error)
{
    if (!model || !path)
        return refuse_null(error, __func__);
    struct error err;
    if (model->plan.n_stages)
        return publish(error, fail(&err, ERR_ARGUMENT, "an adapter must be added before the load"), &err);
    model->fingerprint = 0;
    return publish(error, adapters_add(&model->blueprint.adapters, path, strength, model->architecture, &err),
                   &err);
}

voltaic_status voltaic_model_describe(const voltaic_model *model, voltaic_model_info *info,
                                      voltaic_error *error)
{
    if (!model || !info)
        return refuse_null(error, __func__);
    const struct config *config = &model->config;
    const struct layer_config *first = config->layers;
    int32_t key_tail = first->attention.tail_size; /* with one, head_size is the cache's and no head's */
    const struct tokenizer_facts *facts = model->tokenizer ? tokenizer_facts(model->tokenizer) : NULL;
    voltaic_model_info ours = {
        .size = sizeof ours,
        .name = model->name,
        .architecture = model->architecture,
        .tokenizer = facts ? facts->name : NULL,
        .file_bytes = gguf_file_bytes(&model->file),
        .n_tensors = (int32_t)model->file.n_tensors,
        .n_vocab = config->n_vocab || !facts ? config->n_vocab : facts->n_tokens,
        .n_context = config->n_context,
        .n_embedding = config->n_embedding,
        .n_feed_forward = config->experts.n_experts ? config->experts.n_hidden : first->n_hidden,
        .n_layers = config->n_layers,
        .n_heads = first->attention.n_heads,
        .n_kv_heads = first->attention.n_kv_heads,
        .head_size = key_tail ? first->attention.latent.key_size + key_tail : first->attention.head_size,
        .bos = facts ? facts->bos : -1,
        .eos = facts ? facts->eos : -1,
        .n_experts = config->experts.n_experts,
        .n_used_experts = config->experts.n_used,
        .window = widest_window(config),
        .n_recurrent_layers = count_recurrent_layers(config),
        .n_mtp_blocks = holds_mtp(&model->file, config),
        .is_reranker = model->rank_head != NULL};
    struct gguf_string template = {"", 0}; /* a malformed one is an error only when it is used */
    gguf_get_string(&model->file, "tokenizer.chat_template", &template, &(struct error){0});
    ours.chat_template = template.bytes;
    ours.n_chat_template_bytes = template.length;
    for (const struct layer_config *layer = first; layer < first + config->n_layers; layer++)
        ours.n_local_layers += layer->attention.window > 0;
    for (size_t i = 0; i < model->file.n_tensors; i++) {
        const int64_t *shape = model->file.tensors[i].shape;
        ours.n_parameters += shape[0] * shape[1] * shape[2] * shape[3];
    }
    struct error err;
    return publish(error, write_result(info, &ours, &err), &err);
}

voltaic_status voltaic_model_tensor(const voltaic_model *model, int32_t index, voltaic_tensor_info *info,
                                    voltaic_error *error)
{
    if (!model || !info)
        return refuse_null(error, __func__);
    struct error err;
    if (index < 0 || (size_t)index >= model->file.n_tensors)
        return publish(
            error, fail(&err, ERR_ARGUMENT, "there is no tensor %d among %zu", index, model->file.n_tensors),
            &err);

    const struct gguf_tensor *tensor = &model->file.tensors[index];
    const struct type_info *type = type_info(tensor->type);
    voltaic_tensor_info ours = {.size = sizeof ours, .bytes = tensor->bytes};
    snprintf(ours.name, sizeof ours.name, "%.*s", (int)tensor->name.length, tensor->name.bytes);
    if (type)
        snprintf(ours.type_name, sizeof ours.type_name, "%s", type->name);
    else
        snprintf(ours.type_name, sizeof ours.type_name, "id %u", tensor->type);
    memcpy(ours.shape, tensor->shape, sizeof ours.shape);
    return publish(error, write_result(info, &ours, &err), &err);
}

voltaic_status voltaic_model_digest(const voltaic_model *model, uint64_t *digest, voltaic_error *error)
{
    if (!model || !digest)
        return refuse_null(error, __func__);
    struct error err;
    if (model_digest(digest, &model->file, &err))
        return publish(error, blame_file(model->path, &err), &err);
    return publish(error, hash_adapters(digest, &model->blueprint.adapters, &err), &err);
}

enum status need_tokenizer(const voltaic_model *model, struct error *err)
{
    if (model->tokenizer)
        return STATUS_OK;
    error_set(err, ERR_UNSUPPORTED, "this file has no tokenizer, so it takes token ids and no text");
    return blame_file(model->path, err);
}

voltaic_status voltaic_tokenize(const voltaic_model *model, const char *text, size_t n_bytes, uint32_t flags,
                                voltaic_token **tokens, size_t *n_tokens, voltaic_error *error)
{
    if (!model || (!text && n_bytes) || !tokens || !n_tokens)
        return refuse_null(error, __func__);
    *tokens = NULL;
    *n_tokens = 0;
    struct error err;
    struct encode_options options = {flags & VOLTAIC_ADD_SPECIAL, flags & VOLTAIC_PARSE_SPECIAL};
    enum status status = need_tokenizer(model, &err);
    if (!status && flags & ~(uint32_t)(VOLTAIC_ADD_SPECIAL | VOLTAIC_PARSE_SPECIAL))
        status = fail(&err, ERR_ARGUMENT, "the tokenizer's flags, %#x, include an unknown one", flags);
    if (!status)
        status =
            tokenizer_encode(model->tokenizer, tokens, n_tokens, text ? text : "", n_bytes, options, &err);
    return publish(error, status, &err);
}

voltaic_status voltaic_token_piece(const voltaic_model *model, voltaic_token token, uint32_t flags,
                                   const char **bytes, size_t *n_bytes, voltaic_error *error)
{
    if (!model || !bytes || !n_bytes)
        return refuse_null(error, __func__);
    struct error err;
    if (need_tokenizer(model, &err))
        return publish(error, err.status, &err);
    if (token < 0 || (token >= model->config.n_vocab && token >= tokenizer_facts(model->tokenizer)->n_tokens))
        return publish(error, fail(&err, ERR_ARGUMENT, "the token %d is not in the vocabulary", token), &err);
    if (flags & ~(uint32_t)VOLTAIC_PARSE_SPECIAL)
        return publish(error, fail(&err, ERR_ARGUMENT, "a piece's flags, %#x, include an unknown one", flags),
                       &err);
    struct gguf_string piece = (flags ? tokenizer_spelled_piece : tokenizer_piece)(model->tokenizer, token);
    *bytes = piece.bytes;
    *n_bytes = piece.length;
    return VOLTAIC_OK;
}

void voltaic_free(void *memory)
{
    free(memory);
}

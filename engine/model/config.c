/* Reads what all models have, and leaves the layers to their family. */
#include "engine/model/arch/family.h"

#include <inttypes.h>

static void read_sizes(struct reader *reader, struct config *config)
{
    config->n_blocks = read_count(reader, "block_count", REQUIRED, 1, MAX_LAYERS);
    config->n_layers =
        config->n_blocks - read_count(reader, "nextn_predict_layers", 0, 0, config->n_blocks - 1);
    config->n_context = read_count(reader, "context_length", REQUIRED, 1, INT32_MAX);
    config->n_embedding = config->residual_width =
        read_count(reader, "embedding_length", REQUIRED, 1, MAX_WIDTH);
    config->pooling = read_count(reader, "pooling_type", 0, 0, INT32_MAX);
}

static void read_vocabulary_size(struct reader *reader, struct config *config)
{
    const struct gguf_tensor *table = gguf_find_tensor(reader->file, "token_embd.weight");
    if (!table)
        refuse(reader, ERR_FORMAT, "the tensor token_embd.weight is missing");
    else if (table->shape[1] > MAX_VOCAB)
        refuse(reader, ERR_LIMIT, "token_embd.weight has %" PRId64 " rows; the limit is %d", table->shape[1],
               MAX_VOCAB);
    else
        config->n_vocab = (int32_t)table->shape[1];
}

enum status config_read(struct config *config, const struct gguf *file, struct error *err)
{
    *config = (struct config){.architecture = {"", 0}};
    struct reader reader = {.file = file};
    gguf_get_string(file, "general.architecture", &config->architecture, &reader.failure);
    reader.prefix = config->architecture;
    read_sizes(&reader, config);
    config->logit_cap = (float)read_real(&reader, "final_logit_softcapping", 0, 0, 1e9);

    const struct family *family = find_family(config->architecture);
    struct layer_config layer =
        family && family->reads_heads ? BARE_LAYER : read_plain_layer(&reader, config);
    if (family) {
        family->describe(&reader, config, layer);
    } else { /* its sizes can still be shown */
        read_ffn_or_experts(&reader, config, &layer);
        repeat_layer(config, layer);
    }
    read_vocabulary_size(&reader, config);
    if (!family)
        refuse(&reader, ERR_UNSUPPORTED, "the architecture \"%.*s\" is not supported",
               GGUF_PRINT(reader.prefix));
    double family_epsilon = config->epsilon > 0 ? config->epsilon : REQUIRED;
    config->epsilon = (float)read_real(&reader, "attention.layer_norm_rms_epsilon", family_epsilon, 0, 1);
    refuse_unread_keys(&reader, config);
    if (reader.failure.status)
        *err = reader.failure;
    return reader.failure.status;
}

bool may_cut_before(const struct config *config, int32_t layer)
{
    for (int32_t l = layer; l < config->n_layers; l++)
        if (l - config->layers[l].attention.kv_distance < layer)
            return false;
    return true;
}

int32_t count_recurrent_layers(const struct config *config)
{
    int32_t count = 0;
    for (int32_t l = 0; l < config->n_layers; l++)
        count += config->layers[l].mixer == MIXER_DELTA_NET;
    return count;
}

int32_t widest_window(const struct config *config)
{
    int32_t window = 0;
    for (const struct layer_config *layer = config->layers; layer < config->layers + config->n_layers;
         layer++)
        window = layer->attention.window > window ? layer->attention.window : window;
    return window;
}

/* The tensors before and after the layers, and those of an MTP block, which may share them. */
#include "engine/model/weights/parts.h"

#include <math.h>

static struct product bind_table(struct binder *binder, int32_t layer, const char *stem, int32_t width)
{
    return bind_scaled(binder, layer, stem, (struct binding){width, .n_out = binder->config->n_vocab});
}

static void bind_embeddings(struct binder *binder, struct end_weights *ends)
{
    const struct config *config = binder->config;
    int32_t width = config->n_embedding, of_layers = layer_embeddings_width(config);
    ends->embedding = bind_table(binder, NO_LAYER, "token_embd", width);
    bind_terms(binder, &ends->embedding, name_of(NO_LAYER, "token_embd", ".weight"),
               (struct binding){width, .n_out = config->n_vocab}, true);
    if (config->normalises_embeddings)
        ends->embedding_norm = bind_constant(binder, 1, width);
    if (!of_layers)
        return;
    ends->layer_embeddings = bind_table(binder, NO_LAYER, "per_layer_token_embd", of_layers);
    ends->to_layers = bind_linear(binder, NO_LAYER, "per_layer_model_proj", width, of_layers);
    ends->to_layers_norm = bind_gained(binder, name_of(NO_LAYER, "per_layer_proj_norm", ".weight"),
                                       config->layer_embedding_size, M_SQRT1_2);
}

void bind_ends(struct binder *binder, struct end_weights *ends, struct stage_range range)
{
    int32_t n_embedding = binder->config->n_embedding;
    *ends = (struct end_weights){0};
    binder->latest = NULL;
    if (range.is_first)
        bind_embeddings(binder, ends);
    if (!range.is_last)
        return;
    if (binder->config->n_streams)
        bind_connection(binder, &ends->connection, NO_LAYER, "output_hc", false);
    else
        ends->output_norm = bind_norm(binder, NO_LAYER, "output_norm.weight");
    binder->latest = NULL;
    if (has_tensor(binder, name_of(NO_LAYER, "output", ".weight"))) {
        ends->output = bind_linear(binder, NO_LAYER, "output", n_embedding, binder->config->n_vocab);
        return;
    }
    /* Without a matrix of its own, the output is tied to the embeddings, but not to their adapters. */
    struct product table =
        range.is_first ? ends->embedding : bind_table(binder, NO_LAYER, "token_embd", n_embedding);
    ends->output.product = (struct product){.weight = table.weight, .scale = table.scale};
    bind_terms(binder, &ends->output.product, name_of(NO_LAYER, "output", ".weight"),
               (struct binding){n_embedding, .n_out = binder->config->n_vocab}, false);
}

void bind_mtp(struct binder *binder, struct mtp_weights *mtp, const struct gguf *file,
              const struct end_weights *ends, struct stage_range range)
{
    int32_t block = binder->config->n_layers, n_embedding = binder->config->n_embedding;
    const struct binder before = *binder;
    struct name table = name_of(block, "nextn.embed_tokens", ".weight");
    mtp->ends = *ends;
    if (!range.is_first && !gguf_find_tensor(file, table.text))
        mtp->ends.embedding = has_tensor(binder, name_of(NO_LAYER, "output", ".weight"))
                                  ? bind_table(binder, NO_LAYER, "token_embd", n_embedding)
                                  : (struct product){.weight = ends->output.product.weight,
                                                     .scale = ends->output.product.scale};
    binder->file = file;
    binder->adapters.count = 0; /* the block only guesses */
    if (has_tensor(binder, table))
        mtp->ends.embedding = bind_table(binder, block, "nextn.embed_tokens", n_embedding);
    if (has_tensor(binder, name_of(block, "nextn.shared_head_head", ".weight")))
        mtp->ends.output =
            bind_linear(binder, block, "nextn.shared_head_head", n_embedding, binder->config->n_vocab);
    if (has_tensor(binder, name_of(block, "nextn.shared_head_norm", ".weight")))
        mtp->ends.output_norm = bind_norm(binder, block, "nextn.shared_head_norm.weight");
    mtp->embedding_norm = bind_norm(binder, block, "nextn.enorm.weight");
    mtp->hidden_norm = bind_vector(binder, block, "nextn.hnorm.weight", binder->config->residual_width);
    mtp->projection = bind_linear(binder, block, "nextn.eh_proj", 2 * n_embedding, n_embedding);
    binder->latest = &mtp->projection;
    bind_layer(binder, &mtp->layer, block);
    if (binder->config->n_streams)
        bind_connection(binder, &mtp->ends.connection, block, "nextn.hc_head", false);
    chain_matmul(binder, &mtp->ends.output);
    binder->file = before.file;
    binder->adapters = before.adapters;
}

/* Binds a layer, whose parts are in weights/. */
#include "engine/model/weights/parts.h"

#include <string.h>

static void bind_layer_embedding(struct binder *binder, struct layer *l)
{
    struct layer_embedding_weights *w = &l->embedding;
    int32_t size = binder->config->layer_embedding_size, width = binder->config->n_embedding;
    w->gate = bind_linear(binder, l->index, "inp_gate", width, size);
    w->out = bind_linear(binder, l->index, "proj", size, width);
    w->post_norm = bind_norm(binder, l->index, "post_norm.weight");
    chain_matmul(binder, &w->gate);
    chain_matmul(binder, &w->out);
}

void bind_layer(struct binder *binder, struct layer *l, int32_t index)
{
    const struct layer_config *config = &binder->config->layers[index];
    memset(l, 0, sizeof *l);
    l->index = index;
    l->config = config;
    l->mixer_norm = bind_norm(binder, index, config->mixer_norm);
    l->ffn_norm = bind_norm(binder, index, config->ffn_norm);
    l->post_mixer_norm = bind_norm(binder, index, config->post_mixer_norm);
    l->post_ffn_norm = bind_norm(binder, index, config->post_ffn_norm);
    if (config->has_ngrams)
        bind_ngrams(binder, l);
    if (binder->config->n_streams)
        bind_connection(binder, &l->mixer_connection, index, "hc_attn", true);
    bind_mixer(binder, l);
    if (binder->config->n_streams)
        bind_connection(binder, &l->ffn_connection, index, "hc_ffn", true);
    bind_ffn(binder, l);
    if (binder->config->layer_embedding_size)
        bind_layer_embedding(binder, l);
    if (config->scales_output)
        l->output_scale = bind_optional(binder, name_of(index, "layer_output_scale", ".weight"), 1);
}

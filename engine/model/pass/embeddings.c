/* Where tokens enter: the model's embedding, and in some models one for each layer. */
#include "engine/model/pass/parts.h"

#include <math.h>

static void look_up(const struct pass *p, float *out, struct matrix table)
{
    p->ops->embed(p->queue, &(struct embed_op){out, table, p->program->tables.next_tokens, p->step});
}

void embed_tokens(const struct pass *p, float *out, const struct end_weights *w)
{
    int32_t width = p->config->n_embedding;
    look_up(p, out, w->embedding.weight);
    rescale_rows(p, out, width, 1, w->embedding.scale);
    for (int32_t i = 0; i < w->embedding.n_adapters; i++) {
        const struct low_rank *term = &w->embedding.adapters[i];
        struct linear b = {.product = {.weight = term->b, .scale = term->scale}};
        look_up(p, p->scratch->reduced, term->a);
        multiply(p, OPERATION_embed, rows_of(p, p->scratch->reduced, term->a.n_in),
                 (struct target[MAX_PRODUCTS]){{out, &b}}, true);
    }
    struct input input = normed(p, out, width, w->embedding_norm);
    if (input.norm)
        p->ops->form_input(p->queue, out, &input);
    rescale_rows(p, out, width, p->config->embedding_gain != 0 ? p->config->embedding_gain : 1, NULL);
    book_time(p, OPERATION_embed);
}

/* [row][n_layers][layer_embedding_size] */
static float *layer_embeddings(const struct pass *p)
{
    return p->residual + (size_t)p->step.shape.max_rows * p->config->residual_width;
}

/* (√size · the table's row + the norm of projected / √E) / √2. The norm's weights have their √2 already. */
static void embed_layers(const struct pass *p, float *out, const struct end_weights *w,
                         const float *projected)
{
    int32_t width = layer_embeddings_width(p->config), size = p->config->layer_embedding_size;
    look_up(p, out, w->layer_embeddings.weight);
    rescale_rows(p, out, width, sqrtf((float)size / 2), w->layer_embeddings.scale);
    struct input input = normed(p, projected, width, w->to_layers_norm);
    input.norm_width = size;
    input.epsilon *= (float)p->config->n_embedding;
    p->ops->add_input(p->queue, out, &input, NULL);
    book_time(p, OPERATION_layer_embedding);
}

void begin_model(const struct pass *p, const struct end_weights *w)
{
    float *projected = p->scratch->end.to_layers; /* [row][n_layers][layer_embedding_size] */

    embed_tokens(p, p->config->n_streams ? p->scratch->block.written : p->residual, w);
    fill_streams(p);
    if (!p->config->layer_embedding_size)
        return;
    MULTIPLY(p, layer_embedding, normed_residual(p, NULL), {projected, &w->to_layers});
    embed_layers(p, layer_embeddings(p), w, projected);
}

void add_layer_embedding(const struct pass *p, const struct layer *l)
{
    const struct layer_embedding_weights *w = &l->embedding;
    int32_t size = p->config->layer_embedding_size;
    float *gate = p->scratch->ffn.gate; /* [row][layer_embedding_size] */

    MULTIPLY(p, layer_embedding, normed_residual(p, NULL), {gate, &w->gate});
    struct input own = rows_of(p, layer_embeddings(p) + (size_t)l->index * size, size);
    own.x_gap = layer_embeddings_width(p->config) - size;
    add_product(p, l, OPERATION_layer_embedding,
                (struct addition){p->residual, w->post_norm, p->scratch->ffn.out, .scale = l->output_scale},
                &w->out, gated(own, gate, l->config->activation));
}

/* The tensors of several residual streams, and of the n-grams that join them. */
#include "engine/model/ngrams.h"
#include "engine/model/weights/parts.h"

void bind_connection(struct binder *binder, struct connection_weights *w, int32_t layer, const char *stem,
                     bool injects)
{
    int32_t width = binder->config->residual_width, rank = binder->config->blend_rank,
            n_streams = binder->config->n_streams;
    struct name down = name_of(NO_LAYER, stem, "_down"), inject = name_of(NO_LAYER, stem, "_inject");
    struct name joined = name_of(NO_LAYER, stem, "_down_inject"), up = name_of(NO_LAYER, stem, "_up");
    w->norm = bind_gained(binder, name_of(layer, stem, "_norm.weight"), width, 1.0 / n_streams);
    w->down = bind_part(
        binder, layer, (struct stems){down.text, injects ? joined.text : NULL, {rank + n_streams, 0, {rank}}},
        (struct binding){width, .n_out = rank});
    if (injects)
        w->inject = bind_part(binder, layer,
                              (struct stems){inject.text, joined.text, {rank + n_streams, rank, {n_streams}}},
                              (struct binding){width, .n_out = n_streams});
    w->up = bind_linear(binder, layer, up.text, rank, width);
    chain_matmul(binder, &w->down);
    chain_matmul(binder, &w->up);
}

void bind_ngrams(struct binder *binder, struct layer *l)
{
    struct ngram_weights *w = &l->ngrams;
    int32_t width = binder->config->n_embedding, all = binder->config->residual_width;
    struct name table = name_of(NO_LAYER, NGRAM_TABLE, ".weight");
    w->table = gguf_find_tensor(binder->file, table.text);
    if (!binder->failure.status)
        check_ngram_table(w->table, binder->config, &binder->failure);
    pass_over(binder, table);
    w->table_scale = bind_optional(binder, name_of(NO_LAYER, NGRAM_TABLE, ".scale"), 1);
    w->keys = bind_linear(binder, l->index, "ple_key", width, all);
    w->values = bind_linear(binder, l->index, "ple_value", width, width);
    w->key_norm = bind_vector(binder, l->index, "ple_norm_key.weight", all);
    w->query_norm = bind_vector(binder, l->index, "ple_norm_query.weight", all);
    w->conv_norm = bind_vector(binder, l->index, "ple_norm_conv.weight", all);
    w->conv = bind_matrix(binder, name_of(l->index, "ple_conv1d", ".weight"),
                          (struct binding){CONV_TAPS, all, .as_floats = true})
                  .data;
    chain_matmul(binder, &w->keys);
}

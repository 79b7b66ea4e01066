#include "engine/model/weights.h"

#include "engine/model/ngrams.h"
#include "engine/model/support.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Takes the first matrix of each matmul, in the order in which they run. */
static void chain(struct binder *binder, struct linear *linear)
{
    if (binder->latest)
        binder->latest->successor = &linear->product.weight;
    binder->latest = linear;
}

static const float *bind_norm(struct binder *binder, int32_t layer, const char *name)
{
    return name ? bind_vector(binder, layer, name, binder->config->n_embedding) : NULL;
}

static const float *bind_gained(struct binder *binder, struct name name, int32_t length, double gain)
{
    return bind_matrix(binder, name, (struct binding){length, 1, .as_floats = true, .gain = (float)gain})
        .data;
}

/* With no bias or adapters. */
static struct product bind_scaled(struct binder *binder, int32_t layer, const char *stem,
                                  struct binding wanted)
{
    struct product product = {.weight = bind_matrix(binder, name_of(layer, stem, ".weight"), wanted)};
    product.scale = bind_optional(binder, name_of(layer, stem, ".scale"), 1);
    return product;
}

/* A matrix that reads the residual. */
static struct linear bind_reader(struct binder *binder, const struct layer *l, struct stems stems,
                                 int32_t n_out)
{
    return bind_part(binder, l->index, stems, (struct binding){binder->config->n_embedding, .n_out = n_out});
}

/* ---- Several streams ---- */

static void bind_connection(struct binder *binder, struct connection_weights *w, int32_t layer,
                            const char *stem, bool injects)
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
    chain(binder, &w->down);
    chain(binder, &w->up);
}

static void bind_ngrams(struct binder *binder, struct layer *l)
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
    chain(binder, &w->keys);
}

/* ---- Mixers ---- */

static void bind_indexer(struct binder *binder, struct layer *l)
{
    struct attention_weights *w = &l->attention;
    const struct indexer_config *indexer = &l->config->attention.indexer;
    int32_t width = binder->config->n_embedding;
    w->index_q =
        bind_linear(binder, l->index, "indexer.q_proj", width, indexer->n_heads * indexer->head_size);
    w->index_k = bind_linear(binder, l->index, "indexer.k_proj", width, indexer->head_size);
    w->index_q_norm = bind_vector(binder, l->index, "indexer.q_norm.weight", indexer->head_size);
    w->index_k_norm = bind_vector(binder, l->index, "indexer.k_norm.weight", indexer->head_size);
    chain(binder, &w->index_q);
}

/* One of q, k and v, which has the rows from `first` on if they are joined. */
static struct linear bind_heads(struct binder *binder, const struct layer *l, const char *stem, int32_t first,
                                int32_t n_out)
{
    struct stems stems = {
        stem, "attn_qkv", {query_width(l->config) + 2 * kv_width(l->config), first, {n_out}}};
    return bind_part(binder, l->index, stems,
                     (struct binding){binder->config->n_embedding, n_out,
                                      .needs_bias = l->config->attention.needs_qkv_bias});
}

static void bind_keys(struct binder *binder, struct layer *l)
{
    struct attention_weights *w = &l->attention;
    const struct attention_config *config = &l->config->attention;
    int32_t n_queries = query_width(l->config), n_keys = kv_width(l->config);
    w->k = bind_heads(binder, l, "attn_k", n_queries, n_keys);
    if (!config->normalises_values || has_tensor(binder, name_of(l->index, "attn_v", ".weight")) ||
        has_tensor(binder, name_of(l->index, "attn_qkv", ".weight")))
        w->v = bind_heads(binder, l, "attn_v", n_queries + n_keys, n_keys);
    if (config->has_head_norms)
        w->k_norm = bind_vector(binder, l->index, "attn_k_norm.weight", config->head_size);
}

static void bind_attention(struct binder *binder, struct layer *l)
{
    struct attention_weights *w = &l->attention;
    const struct attention_config *config = &l->config->attention;
    int32_t width = attention_width(l->config);
    w->q = bind_heads(binder, l, "attn_q", 0, query_width(l->config));
    if (!config->kv_distance)
        bind_keys(binder, l);
    static const char *const unused[] = {"attn_k", "attn_v", "attn_k_norm"};
    for (int i = 0; config->kv_distance && i < 3; i++) /* some files have them all the same */
        pass_over(binder, name_of(l->index, unused[i], ".weight"));
    if (config->has_gate_matrix)
        w->gate = bind_reader(binder, l, (struct stems){.own = "attn_gate"}, width);
    w->out = bind_linear(binder, l->index, "attn_output", width, binder->config->n_embedding);
    if (config->has_head_norms)
        w->q_norm = bind_vector(binder, l->index, "attn_q_norm.weight", config->head_size);
    if (config->has_sinks)
        w->sinks = bind_vector(binder, l->index, "attn_sinks.weight", config->n_heads);
    chain(binder, &w->q);
    if (config->indexer.n_heads)
        bind_indexer(binder, l);
    chain(binder, &w->out);
}

/* Old files have both in one tensor, where the keys' part goes from the cache's space to the heads. */
static void bind_latent_heads(struct binder *binder, struct layer *l)
{
    struct attention_weights *w = &l->attention;
    const struct attention_config *a = &l->config->attention;
    int32_t n_keys = a->latent.key_size, n_values = a->latent.value_size;
    struct binding keys = {n_keys, a->head_size, a->n_heads, .is_flat = true};
    struct binding values = {a->head_size, n_values, a->n_heads, .is_flat = true};
    struct name joined = name_of(l->index, "attn_kv_b", ".weight");
    bool is_old = !has_tensor(binder, name_of(l->index, "attn_k_b", ".weight")) && has_tensor(binder, joined);
    if (is_old) {
        keys = (struct binding){a->head_size, a->n_heads * n_keys, .order = {n_keys + n_values, 0, {n_keys}},
                                .as_floats = true, .transposes = true};
        values = (struct binding){a->head_size, a->n_heads * n_values,
                                  .order = {n_keys + n_values, n_keys, {n_values}}};
    }
    w->to_latent = bind_scaled(binder, l->index, is_old ? "attn_kv_b" : "attn_k_b", keys);
    w->to_values = bind_scaled(binder, l->index, is_old ? "attn_kv_b" : "attn_v_b", values);
    pass_over(binder, joined); /* some files have both forms */
}

static void bind_latent_attention(struct binder *binder, struct layer *l)
{
    struct attention_weights *w = &l->attention;
    const struct attention_config *a = &l->config->attention;
    int32_t width = binder->config->n_embedding, rank = a->latent.query_rank, size = a->latent.key_size;
    if (rank) {
        w->q_down = bind_linear(binder, l->index, "attn_q_a", width, rank);
        w->down_norm = bind_vector(binder, l->index, "attn_q_a_norm.weight", rank);
        chain(binder, &w->q_down);
    }
    struct stems heads = {.joined = rank ? "attn_q_b" : "attn_q", .order = {size + a->tail_size, 0, {size}}};
    struct stems tails = {.joined = heads.joined, .order = {size + a->tail_size, size, {a->tail_size}}};
    w->q =
        bind_part(binder, l->index, heads, (struct binding){rank ? rank : width, .n_out = a->n_heads * size});
    w->q_tails = bind_part(binder, l->index, tails,
                           (struct binding){rank ? rank : width, .n_out = a->n_heads * a->tail_size});
    w->k = bind_linear(binder, l->index, "attn_kv_a_mqa", width, kv_width(l->config));
    w->k_norm = bind_vector(binder, l->index, "attn_kv_a_norm.weight", a->head_size);
    bind_latent_heads(binder, l);
    w->out = bind_linear(binder, l->index, "attn_output", a->n_heads * a->latent.value_size, width);
    chain(binder, &w->q);
    chain(binder, &w->out);
}

/* Where value heads are grouped, a joined tensor has all the rows of one key head together. */
static void bind_delta_inputs(struct binder *binder, struct layer *l)
{
    struct delta_net_weights *w = &l->delta_net;
    const struct delta_shape *shape = &l->config->delta;
    int32_t n_groups = shape->groups_heads ? shape->n_key_heads : 1,
            n_heads = shape->n_value_heads / n_groups;
    int32_t n_keys = shape->n_key_heads / n_groups * shape->head_size, n_values = n_heads * shape->head_size;
    int32_t period = 2 * n_keys + 2 * n_values;
    const char *heads = shape->groups_heads ? "ssm_in" : "attn_qkv_gate";
    const char *gates = shape->groups_heads ? "ssm_ba" : "ssm_beta_alpha";
    w->qkv =
        bind_reader(binder, l, (struct stems){"attn_qkv", heads, {period, 0, {n_keys, n_keys, n_values}}},
                    (int32_t)delta_channels(shape));
    w->z = bind_reader(binder, l, (struct stems){"attn_gate", heads, {period, period - n_values, {n_values}}},
                       delta_width(l->config));
    w->z.product.is_late = true; /* it only gates the recurrence's output */
    w->beta = bind_reader(binder, l, (struct stems){"ssm_beta", gates, {2 * n_heads, 0, {n_heads}}},
                          shape->n_value_heads);
    w->alpha = bind_reader(binder, l, (struct stems){"ssm_alpha", gates, {2 * n_heads, n_heads, {n_heads}}},
                           shape->n_value_heads);
}

static void bind_delta_net(struct binder *binder, struct layer *l)
{
    struct delta_net_weights *w = &l->delta_net;
    const struct delta_shape *shape = &l->config->delta;
    int32_t n_heads = shape->n_value_heads;
    bind_delta_inputs(binder, l);
    w->out = bind_linear(binder, l->index, "ssm_out", delta_width(l->config), binder->config->n_embedding);
    w->conv = bind_matrix(binder, name_of(l->index, "ssm_conv1d", ".weight"),
                          (struct binding){CONV_TAPS, (int32_t)delta_channels(shape), .as_floats = true})
                  .data;
    w->decay = bind_vector(binder, l->index, "ssm_a", n_heads);
    w->norm = bind_vector(binder, l->index, "ssm_norm.weight", shape->head_size);
    bool lacks_suffix = has_tensor(binder, name_of(l->index, "ssm_dt", "")); /* as Ollama writes it */
    w->alpha_bias = bind_vector(binder, l->index, lacks_suffix ? "ssm_dt" : "ssm_dt.bias", n_heads);
    chain(binder, &w->qkv);
    chain(binder, &w->out);
}

/* ---- FFNs and experts ---- */

static struct name name_of_expert(int32_t layer, const char *stem, int32_t expert)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "blk.%d.%s.%d.weight", layer, stem, expert);
    return name;
}

/* Early files have a tensor for each expert. Bound in turn, those lie as a stack does. */
static struct product bind_one_by_one(struct binder *binder, int32_t layer, const char *stem,
                                      struct binding one)
{
    one.n_stacked = 0;
    struct matrix first = bind_matrix(binder, name_of_expert(layer, stem, 0), one);
    for (int32_t expert = 1; expert < binder->config->experts.n_experts; expert++) {
        struct name name = name_of_expert(layer, stem, expert);
        struct matrix matrix = bind_matrix(binder, name, one);
        if (!binder->failure.status && matrix.type != first.type)
            error_set(&binder->failure, ERR_UNSUPPORTED,
                      "%s is %s, but the first expert's is %s; get a newer GGUF of the model", name.text,
                      type_info(matrix.type)->name, type_info(first.type)->name);
    }
    return (struct product){.weight = first};
}

static void bind_stacks(struct binder *binder, struct experts_weights *w, int32_t layer)
{
    const struct experts_shape *shape = &binder->config->experts;
    int32_t n_hidden = shape->n_hidden;
    struct binding in = {shape->width, n_hidden, shape->n_experts, .is_on_host = layer < binder->n_offloaded};
    struct binding out = {in.n_out, in.n_in, in.n_stacked, .is_on_host = in.is_on_host};
    if (has_tensor(binder, name_of_expert(layer, "ffn_gate", 0))) {
        w->gate = bind_one_by_one(binder, layer, "ffn_gate", in);
        w->up = bind_one_by_one(binder, layer, "ffn_up", in);
        w->down = bind_one_by_one(binder, layer, "ffn_down", out);
        return;
    }
    /* A card rounds a matrix's rows up, so two that would each be padded stay joined. An adapter may need
     * them apart. */
    const char *joined = "ffn_gate_up_exps";
    if (has_tensor(binder, name_of(layer, joined, ".weight")) && n_hidden % MATRIX_CUT_ROWS &&
        n_hidden % MATRIX_ROW_GROUP == 0 && !binder->adapters.count) {
        in.n_out *= 2;
        w->gate = bind_part(binder, layer, (struct stems){.own = joined}, in).product;
    } else {
        w->gate = bind_part(binder, layer,
                            (struct stems){"ffn_gate_exps", joined, {2 * n_hidden, 0, {n_hidden}}}, in)
                      .product;
        w->up = bind_part(binder, layer,
                          (struct stems){"ffn_up_exps", joined, {2 * n_hidden, n_hidden, {n_hidden}}}, in)
                    .product;
    }
    w->down = bind_part(binder, layer, (struct stems){.own = "ffn_down_exps"}, out).product;
}

static void bind_experts(struct binder *binder, struct layer *l)
{
    struct experts_weights *w = &l->experts;
    const struct experts_shape *shape = &binder->config->experts;
    struct binding router = {shape->width, shape->n_experts,
                             .has_no_scale = l->config->sharing == SHARED_APART};
    w->router = bind_part(binder, l->index, (struct stems){.own = "ffn_gate_inp"}, router);
    if (router.has_no_scale) { /* that name is its norm's */
        w->router_norm = bind_gained(binder, name_of(l->index, "ffn_gate_inp", ".scale"), shape->width,
                                     1 / sqrt(shape->width));
        w->norm = bind_norm(binder, l->index, "pre_ffw_norm_2.weight");
        w->post_norm = bind_norm(binder, l->index, "post_ffw_norm_2.weight");
        w->post_dense_norm = bind_norm(binder, l->index, "post_ffw_norm_1.weight");
    }
    if (l->config->n_hidden && l->config->sharing == SHARED_WITH_GATE)
        w->shared_router = bind_linear(binder, l->index, "ffn_gate_inp_shexp", shape->width, 1);
    if (binder->config->may_bias_choices)
        w->choice_bias = bind_optional(binder, name_of(l->index, "exp_probs_b", ".bias"), shape->n_experts);
    bind_stacks(binder, w, l->index);
    chain(binder, &w->router);
    binder->latest = NULL; /* only the scores say which weights follow the router */
    chain(binder, &w->last);
}

static void bind_feed_forward(struct binder *binder, struct layer *l)
{
    int32_t n_embedding = binder->config->n_embedding, n_hidden = l->config->n_hidden;
    bool is_shared = has_shared_expert(l->config);
    l->gate = bind_linear(binder, l->index, is_shared ? "ffn_gate_shexp" : "ffn_gate", n_embedding, n_hidden);
    l->up = bind_linear(binder, l->index, is_shared ? "ffn_up_shexp" : "ffn_up", n_embedding, n_hidden);
    l->down = bind_linear(binder, l->index, is_shared ? "ffn_down_shexp" : "ffn_down", n_hidden, n_embedding);
    if (is_shared)
        return;
    chain(binder, &l->gate);
    chain(binder, &l->down);
}

/* ---- Layers and ends ---- */

static void bind_layer_embedding(struct binder *binder, struct layer *l)
{
    struct layer_embedding_weights *w = &l->embedding;
    int32_t size = binder->config->layer_embedding_size, width = binder->config->n_embedding;
    w->gate = bind_linear(binder, l->index, "inp_gate", width, size);
    w->out = bind_linear(binder, l->index, "proj", size, width);
    w->post_norm = bind_norm(binder, l->index, "post_norm.weight");
    chain(binder, &w->gate);
    chain(binder, &w->out);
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
    if (config->mixer == MIXER_DELTA_NET)
        bind_delta_net(binder, l);
    else
        (config->attention.tail_size ? bind_latent_attention : bind_attention)(binder, l);
    if (binder->config->n_streams)
        bind_connection(binder, &l->ffn_connection, index, "hc_ffn", true);
    if (config->n_hidden)
        bind_feed_forward(binder, l);
    if (config->has_experts)
        bind_experts(binder, l);
    if (binder->config->layer_embedding_size)
        bind_layer_embedding(binder, l);
    if (config->scales_output)
        l->output_scale = bind_optional(binder, name_of(index, "layer_output_scale", ".weight"), 1);
}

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
    chain(binder, &mtp->ends.output);
    binder->file = before.file;
    binder->adapters = before.adapters;
}

/* ---- What is left over ---- */

/* The configuration has rope_freqs. The others are for engines that round activations and caches in other
 * ways. */
static bool may_stay_unbound(const struct config *config, struct gguf_string name)
{
    char text[128];
    snprintf(text, sizeof text, "%.*s", GGUF_PRINT(name));
    return is_skipped_tensor(config, name) ||
           !fnmatch("@(rope_freqs.weight|*.@(input|k|v)_scale)", text, FNM_EXTMATCH);
}

/* An adapter that was extracted from a whole model repeats that model's norms. */
static bool repeats_norm(const struct gguf_tensor *tensor, const struct gguf *file)
{
    char name[128];
    snprintf(name, sizeof name, "%.*s", GGUF_PRINT(tensor->name));
    const struct gguf_tensor *own = fnmatch("*_norm.weight", name, 0) ? NULL : gguf_find_tensor(file, name);
    char *bytes =
        own && own->type == tensor->type && own->bytes == tensor->bytes ? malloc(2 * own->bytes) : NULL;
    bool is_same = bytes && !gguf_read(bytes, own, 0, own->bytes, &(struct error){0}) &&
                   !gguf_read(bytes + own->bytes, tensor, 0, own->bytes, &(struct error){0}) &&
                   !memcmp(bytes, bytes + own->bytes, own->bytes);
    free(bytes);
    return is_same;
}

/* An unknown tensor means unknown mathematics, and running without it would give wrong text. */
static void refuse_unbound(struct binder *binder)
{
    const struct config *config = binder->config;
    const bool *is_bound = binder->is_bound;
    for (int32_t a = -1; a < binder->adapters.count; a++) {
        const struct gguf *file = a < 0 ? binder->file : &binder->adapters.list[a].file;
        for (const struct gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
            if (*is_bound++ || may_stay_unbound(config, t->name))
                continue;
            if (a < 0)
                reject(binder, ERR_UNSUPPORTED,
                       "the tensor %.*s is no part of the architecture %.*s as voltaic knows it",
                       GGUF_PRINT(t->name), GGUF_PRINT(config->architecture));
            else if (!repeats_norm(t, binder->file))
                reject(binder, ERR_FORMAT,
                       "the adapter %s does not fit this model: %.*s adapts none of its matrices",
                       binder->adapters.list[a].path, GGUF_PRINT(t->name));
        }
    }
}

enum status check_weights(struct binder binder, struct error *err)
{
    size_t n_tensors = binder.file->n_tensors;
    for (int32_t a = 0; a < binder.adapters.count; a++)
        n_tensors += binder.adapters.list[a].file.n_tensors;
    binder.is_bound = calloc(n_tensors, sizeof(bool));
    if (!binder.is_bound)
        return fail(err, ERR_MEMORY, "out of memory for a list of the tensors");
    struct end_weights ends;
    struct layer weights;
    bind_ends(&binder, &ends, (struct stage_range){.is_first = true, .is_last = true});
    for (int32_t layer = 0; layer < binder.config->n_layers; layer++)
        bind_layer(&binder, &weights, layer);
    refuse_unbound(&binder);
    free(binder.is_bound);
    if (binder.failure.status)
        *err = binder.failure;
    return binder.failure.status;
}

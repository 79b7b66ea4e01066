/* The tensors of attention and of DeltaNet. */
#include "engine/model/weights/parts.h"

/* A matrix that reads the residual. */
static struct linear bind_reader(struct binder *binder, const struct layer *l, struct stems stems,
                                 int32_t n_out)
{
    return bind_part(binder, l->index, stems, (struct binding){binder->config->n_embedding, .n_out = n_out});
}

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
    chain_matmul(binder, &w->index_q);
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
    bool may_lack_v = config->normalises_values && !config->window;
    if (!may_lack_v || has_tensor(binder, name_of(l->index, "attn_v", ".weight")) ||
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
    if (config->has_gate_matrix)
        w->gate = bind_reader(binder, l, (struct stems){.own = "attn_gate"}, width);
    w->out = bind_part(
        binder, l->index, (struct stems){.own = "attn_output"},
        (struct binding){width, binder->config->n_embedding, .needs_bias = l->config->needs_other_biases});
    if (config->has_head_norms)
        w->q_norm = bind_vector(binder, l->index, "attn_q_norm.weight", config->head_size);
    if (config->has_sinks)
        w->sinks = bind_vector(binder, l->index, "attn_sinks.weight", config->n_heads);
    chain_matmul(binder, &w->q);
    if (config->indexer.n_heads)
        bind_indexer(binder, l);
    chain_matmul(binder, &w->out);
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
        chain_matmul(binder, &w->q_down);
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
    chain_matmul(binder, &w->q);
    chain_matmul(binder, &w->out);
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
    chain_matmul(binder, &w->qkv);
    chain_matmul(binder, &w->out);
}

void bind_mixer(struct binder *binder, struct layer *l)
{
    if (l->config->mixer == MIXER_DELTA_NET)
        bind_delta_net(binder, l);
    else
        (l->config->attention.tail_size ? bind_latent_attention : bind_attention)(binder, l);
}

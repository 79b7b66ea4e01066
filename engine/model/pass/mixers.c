/* The half of a layer that mixes positions. */
#include "engine/model/pass/parts.h"

/* The first of the entries that a layer reads. */
static const struct cache_entry *cache_of(const struct pass *p, const struct layer *l)
{
    const struct cache_list *list = &p->program->dims->caches;
    return &list->entries[list->first[l->index - l->config->attention.kv_distance]];
}

/* ---- Attention ---- */

static struct kv_cache kv_of(const struct pass *p, const struct cache_entry *keys)
{
    const struct tables *tables = &p->program->tables;
    const int32_t *table = keys->kind == CACHE_RING ? tables->ring_table : tables->page_table;
    return (struct kv_cache){keys[0].data,
                             keys->shape.tail_size || keys->is_plain ? NULL : keys[1].data,
                             {table, p->program->dims->pages_per_slot}};
}

static struct rope_store_op store_into(const struct pass *p, const struct layer *l,
                                       const struct cache_entry *keys, float *q, const float *k)
{
    int32_t index = l->config->attention.rope;
    const struct rope *rope = &p->config->ropes[index];
    struct rope_store_op op = {q,
                               k,
                               .epsilon = p->config->epsilon,
                               .frequencies = p->program->tables.frequencies[index],
                               .n_pairs = rope->n_pairs,
                               .halves = rope->halves,
                               .magnitude = rope->magnitude,
                               .temperature = rope->attention_temperature,
                               .temperature_period = rope->temperature_period,
                               .shape = keys->shape,
                               .cache = kv_of(p, keys),
                               .step = p->step};
    op.shape.n_heads = q ? op.shape.n_heads : 0;
    return op;
}

/* Normalises and rotates q and k, and puts k and v into the layer's cache, if it has one. q may be NULL. */
static void rope_and_store(const struct pass *p, const struct layer *l, float *q, const float *k,
                           const float *v)
{
    struct rope_store_op op = store_into(p, l, cache_of(p, l), q, k);
    op.v = v;
    op.q_norm = l->attention.q_norm;
    op.k_norm = l->attention.k_norm;
    op.normalises_values = l->config->attention.normalises_values;
    op.q_tails = p->scratch->attention.q_tails;
    op.shape.n_kv_heads = l->config->attention.kv_distance ? 0 : op.shape.n_kv_heads;
    p->ops->rope_store(p->queue, &op);
    book_time(p, OPERATION_rope_store);
}

/* Likewise for the indexer, which then chooses the blocks that each row sees, unless q is NULL. */
static void choose_keys(const struct pass *p, const struct layer *l, float *q, const float *k)
{
    const struct cache_entry *after_values = cache_of(p, l) + 2;
    struct index_op op = {store_into(p, l, after_values, q, k), l->config->attention.indexer.sparsity,
                          p->scratch->attention.chosen, p->scratch->workspace};
    op.heads.q_norm = l->attention.index_q_norm;
    op.heads.k_norm = l->attention.index_k_norm;
    p->ops->index(p->queue, &op);
    book_time(p, OPERATION_indexer);
}

static void attend(const struct pass *p, const struct layer *l, float *out, const float *q)
{
    struct attention_op op = {out,
                              q,
                              l->config->attention.score_scale,
                              l->config->attention.window,
                              .on_tensor_cores = p->program->route.tensor_attention,
                              .skip_unit_rescale = p->program->dims->skips_unit_rescale,
                              .rescales_skipped = &p->program->tables.counters->rescales_skipped,
                              .shape = cache_of(p, l)->shape,
                              .cache = kv_of(p, cache_of(p, l)),
                              .step = p->step,
                              .scratch = p->scratch->workspace,
                              .q_tails = p->scratch->attention.q_tails,
                              .sinks = l->attention.sinks,
                              .sparsity = l->config->attention.indexer.sparsity};
    op.chosen = op.sparsity.n_chosen ? p->scratch->attention.chosen : NULL;
    p->ops->attention(p->queue, &op);
    book_time(p, OPERATION_attention);
}

void store_keys(const struct pass *p, const struct layer *l, bool has_queries)
{
    const struct attention_weights *w = &l->attention;
    float *q = p->scratch->attention.q;       /* [row][n_heads][head_size], each with its gate if gated */
    float *k = p->scratch->attention.k;       /* [row][n_kv_heads][head_size] */
    float *v = p->scratch->attention.v;       /* [row][n_kv_heads][head_size] */
    float *gate = p->scratch->attention.gate; /* [row][n_heads][head_size] */
    float *index_q = p->scratch->attention.index_q; /* [row][the indexer's heads][their size] */
    float *index_k = p->scratch->attention.index_k; /* [row][that size] */
    if (!has_queries)
        q = gate = index_q = NULL;

    struct input x = normed_residual(p, l->mixer_norm);
    MULTIPLY(p, matmul_qkv, x, {q, &w->q}, {k, &w->k}, {v, &w->v}, {gate, &w->gate});
    rope_and_store(p, l, q, k, w->v.product.weight.n_out ? v : k);
    if (!l->config->attention.indexer.n_heads)
        return;
    MULTIPLY(p, indexer, x, {index_q, &w->index_q}, {index_k, &w->index_k});
    choose_keys(p, l, index_q, index_k);
}

static void add_attention(const struct pass *p, const struct layer *l)
{
    float *mixed = p->scratch->attention.mixed; /* [row][n_heads][head_size] */
    float *gate = l->config->attention.has_gate_matrix ? p->scratch->attention.gate : NULL;

    store_keys(p, l, true);
    attend(p, l, mixed, p->scratch->attention.q);
    add_product(p, l, OPERATION_matmul_attention_out,
                after_block(p, l->post_mixer_norm, p->scratch->attention.out), &l->attention.out,
                gated(rows_of(p, mixed, attention_width(l->config)), gate, ACTIVATION_SIGMOID));
}

/* Each head of x has its own rows of the weight. */
static void multiply_heads(const struct pass *p, const struct layer *l, float *out, struct product product,
                           const float *x)
{
    product.out = out;
    struct matmul_op op = {rows_of(p, x, product.weight.n_in),
                           {product},
                           1,
                           p->scratch->workspace,
                           .n_heads = l->config->attention.n_heads};
    p->ops->matmul(p->queue, &op);
    book_time(p, OPERATION_matmul_latent);
}

/* The cache has one row for all heads. So each head's query goes into that row's space, and its result back
 * out. */
static void add_latent_attention(const struct pass *p, const struct layer *l)
{
    const struct attention_weights *w = &l->attention;
    const struct attention_config *a = &l->config->attention;
    float *q_down = p->scratch->attention.q_down;   /* [row][query_rank] */
    float *heads = p->scratch->attention.heads;     /* [row][n_heads][key_size], and later value_size */
    float *q_tails = p->scratch->attention.q_tails; /* [row][n_heads][tail_size] */
    float *k = p->scratch->attention.k;             /* [row][head_size + tail_size] */
    float *q = p->scratch->attention.q, *mixed = p->scratch->attention.mixed; /* [row][n_heads][head_size] */

    struct input x = normed_residual(p, l->mixer_norm);
    if (a->latent.query_rank) {
        MULTIPLY(p, matmul_qkv, x, {q_down, &w->q_down}, {k, &w->k});
        MULTIPLY(p, matmul_qkv, normed(p, q_down, a->latent.query_rank, w->down_norm), {heads, &w->q},
                 {q_tails, &w->q_tails});
    } else {
        MULTIPLY(p, matmul_qkv, x, {heads, &w->q}, {q_tails, &w->q_tails}, {k, &w->k});
    }
    multiply_heads(p, l, q, w->to_latent, heads);
    rope_and_store(p, l, q, k, NULL);
    attend(p, l, mixed, q);
    multiply_heads(p, l, heads, w->to_values, mixed);
    add_product(p, l, OPERATION_matmul_attention_out,
                after_block(p, l->post_mixer_norm, p->scratch->attention.out), &w->out,
                rows_of(p, heads, a->n_heads * a->latent.value_size));
}

/* ---- DeltaNet ---- */

static void recur(const struct pass *p, const struct layer *l, float *out, const float *qkv,
                  const float *alpha, const float *beta)
{
    const struct delta_net_weights *w = &l->delta_net;
    struct delta_net_op op = {out,
                              qkv,
                              alpha,
                              beta,
                              w->conv,
                              w->decay,
                              w->alpha_bias,
                              p->config->epsilon,
                              (float *)cache_of(p, l)->data,
                              l->config->delta,
                              p->step,
                              p->program->dims->max_logged};
    p->ops->delta_net(p->queue, &op);
    book_time(p, OPERATION_delta_net);
}

/* DeltaNet's result, with its norm and gate. Where no matmul can form that, it replaces x. */
static struct input gated_heads(const struct pass *p, const struct layer *l, float *x, const float *z)
{
    struct input heads =
        gated(normed(p, x, delta_width(l->config), l->delta_net.norm), z, l->config->delta_gate);
    heads.norm_width = l->config->delta.head_size;
    if (heads.norm_width == HEAD_NORM_WIDTH)
        return heads;
    p->ops->form_input(p->queue, x, &heads);
    return rows_of(p, x, heads.width);
}

static void add_delta_net(const struct pass *p, const struct layer *l)
{
    const struct delta_net_weights *w = &l->delta_net;
    float *qkv = p->scratch->delta_net.qkv;     /* [row][2 · n_key_heads + n_value_heads][head_size] */
    float *z = p->scratch->delta_net.z;         /* [row][n_value_heads][head_size] */
    float *alpha = p->scratch->delta_net.alpha; /* [row][n_value_heads] */
    float *beta = p->scratch->delta_net.beta;   /* [row][n_value_heads] */
    float *mixed = p->scratch->delta_net.mixed; /* [row][n_value_heads][head_size] */

    MULTIPLY(p, matmul_delta_in, normed_residual(p, l->mixer_norm), {qkv, &w->qkv}, {z, &w->z},
             {alpha, &w->alpha}, {beta, &w->beta});
    recur(p, l, mixed, qkv, alpha, beta);
    add_product(p, l, OPERATION_matmul_delta_out,
                after_block(p, l->post_mixer_norm, p->scratch->delta_net.out), &w->out,
                gated_heads(p, l, mixed, z));
}

/* ---- Either ---- */

void add_mixer(const struct pass *p, const struct layer *l)
{
    if (l->config->mixer == MIXER_DELTA_NET)
        add_delta_net(p, l);
    else
        (l->config->attention.tail_size ? add_latent_attention : add_attention)(p, l);
}

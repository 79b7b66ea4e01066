/* The model's mathematics. A layer has two halves, a mixer and an FFN. Each reads the residual through a
 * norm, and adds its result to the residual. Outputs come before inputs. */
#include "engine/model/ngrams.h"
#include "engine/model/pass.h"

/* With several streams, a block's result waits to be injected. */
static struct addition after_block(const struct pass *p, const float *norm, float *spare)
{
    bool has_streams = p->config->n_streams;
    return (struct addition){has_streams ? p->scratch->block.written : p->residual, norm, spare,
                             .is_first = has_streams};
}

/* ---- Several streams ---- */

/* Injects the latest block's result, if that is `pending`, and blends the streams for the next block. */
static void connect(const struct pass *p, const struct connection_weights *w, bool is_pending)
{
    float *streams = p->scratch->connection.normed; /* [row][n_streams][n_embedding] */
    float *down = p->scratch->connection.down;      /* [row][blend_rank] */
    float *gates = p->scratch->connection.gates;    /* [row][n_streams][n_embedding] */
    float *scores = p->scratch->block.scores;       /* [row][n_streams] */
    if (!p->config->n_streams)
        return;

    inject(p, is_pending ? p->scratch->block.written : NULL, scores, streams, w->norm);
    MULTIPLY(p, connections, rows_of(p, streams, p->config->residual_width), {down, &w->down},
             {scores, &w->inject});
    MULTIPLY(p, connections, gated(rows_of(p, down, p->config->blend_rank), down, ACTIVATION_SIGMOID),
             {gates, &w->up});
    blend(p, p->scratch->block.read, streams, gates);
}

static void settle(const struct pass *p, bool is_pending)
{
    if (p->config->n_streams && is_pending)
        inject(p, p->scratch->block.written, p->scratch->block.scores, NULL, NULL);
}

static void add_ngram_embedding(const struct pass *p, const struct layer *l)
{
    const struct ngram_weights *w = &l->ngrams;
    float *keys = p->scratch->ngram.keys;     /* [row][n_streams][n_embedding] */
    float *values = p->scratch->ngram.values; /* [row][n_embedding] */

    rescale_rows(p, p->scratch->ngrams, p->config->n_embedding, 1, w->table_scale);
    MULTIPLY(p, ngrams, rows_of(p, p->scratch->ngrams, p->config->n_embedding), {keys, &w->keys},
             {values, &w->values});
    add_ngrams(p, l, keys, values);
}

/* ---- Mixers ---- */

/* With `is_whole` unset, only the caches are served. */
static void store_keys(const struct pass *p, const struct layer *l, bool is_whole)
{
    const struct attention_weights *w = &l->attention;
    float *q = is_whole ? p->scratch->attention.q
                        : NULL;         /* [row][n_heads][head_size], each with its gate if gated */
    float *k = p->scratch->attention.k; /* [row][n_kv_heads][head_size] */
    float *v = p->scratch->attention.v; /* [row][n_kv_heads][head_size] */
    float *gate = is_whole ? p->scratch->attention.gate : NULL; /* [row][n_heads][head_size] */
    float *index_q =
        is_whole ? p->scratch->attention.index_q : NULL; /* [row][the indexer's heads][their size] */
    float *index_k = p->scratch->attention.index_k;      /* [row][that size] */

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

/* ---- FFNs ---- */

static void add_feed_forward(const struct pass *p, const struct layer *l, struct addition to)
{
    float *gate = p->scratch->ffn.gate, *up = p->scratch->ffn.up; /* [row][n_hidden] */

    MULTIPLY(p, matmul_ffn_up, normed_residual(p, l->ffn_norm), {gate, &l->gate}, {up, &l->up});
    if (!l->config->has_experts)
        fetch_ahead(p, l->index + 1);
    add_product(p, l, OPERATION_matmul_ffn_down, to, &l->down,
                gated(rows_of(p, up, l->config->n_hidden), gate, l->config->activation));
}

static struct input router_input(const struct pass *p, const struct layer *l)
{
    return normed_residual(p, l->config->sharing == SHARED_APART ? l->experts.router_norm : l->ffn_norm);
}

static void add_experts(const struct pass *p, const struct layer *l, struct addition to)
{
    const struct experts_weights *w = &l->experts;
    bool is_apart = l->config->sharing == SHARED_APART;
    float *scores = p->scratch->ffn.scores; /* [row][n_experts] */
    float *shared_scores =
        w->shared_router.product.weight.n_out ? p->scratch->ffn.shared_scores : NULL; /* [row] */

    MULTIPLY(p, matmul_router, router_input(p, l), {scores, &w->router}, {shared_scores, &w->shared_router});
    if (guesses_next_experts(p, l))
        MULTIPLY(p, matmul_router, router_input(p, l + 1),
                 {p->scratch->ffn.guessed_scores, &l[1].experts.router});
    fetch_ahead(p, l->index + 1);
    add_chosen_experts(p, l, to, normed_residual(p, is_apart ? w->norm : l->ffn_norm), scores, shared_scores);
}

static void add_feed_forward_and_experts(const struct pass *p, const struct layer *l, struct addition to)
{
    float *both = p->scratch->ffn.both; /* [row][n_embedding] */

    add_feed_forward(p, l, (struct addition){both, l->experts.post_dense_norm, to.spare, .is_first = true});
    add_experts(p, l, (struct addition){both, l->experts.post_norm, .spare = to.spare});
    add_normed(p, l, to, both);
}

/* ---- Layers ---- */

/* [row][n_layers][layer_embedding_size] */
static float *layer_embeddings(const struct pass *p)
{
    return p->residual + (size_t)p->step.shape.max_rows * p->config->residual_width;
}

static void add_layer_embedding(const struct pass *p, const struct layer *l)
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

/* `is_pending` says that a layer has run, whose last result the streams lack. */
static void enter_layer(const struct pass *p, const struct layer *l, bool is_pending)
{
    if (l->config->has_ngrams) {
        settle(p, is_pending);
        add_ngram_embedding(p, l);
    }
    connect(p, &l->mixer_connection, is_pending && !l->config->has_ngrams);
}

static void add_layer(const struct pass *p, const struct layer *l)
{
    const struct layer_config *config = l->config;
    if (config->mixer == MIXER_DELTA_NET)
        add_delta_net(p, l);
    else
        (config->attention.tail_size ? add_latent_attention : add_attention)(p, l);

    bool has_embedding = p->config->layer_embedding_size;
    struct addition to = after_block(p, l->post_ffn_norm, p->scratch->ffn.out);
    to.scale = has_embedding ? NULL : l->output_scale;
    connect(p, &l->ffn_connection, true);
    if (!config->has_experts)
        add_feed_forward(p, l, to);
    else
        (config->sharing == SHARED_APART ? add_feed_forward_and_experts : add_experts)(p, l, to);
    if (has_embedding)
        add_layer_embedding(p, l);
}

/* ---- The MTP block, which is a layer whose input is a row's token and the hidden state before it ---- */

static void enter_mtp_layer(const struct pass *p, const float *x, const float *norm, bool has_log)
{
    const struct mtp_weights *w = p->program->mtp;
    float *embedded = p->scratch->mtp.embedded; /* [row][n_embedding] */
    float *joined = p->scratch->mtp.joined;     /* [row][stream][2][n_embedding] */

    embed_tokens(p, embedded, &w->ends);
    MULTIPLY(p, mtp, join_hidden(p, joined, embedded, x, norm, has_log), {p->residual, &w->projection});
    enter_layer(p, &w->layer, false);
}

/* The model's rows need only the block's keys and values, for later drafts to attend to. */
static void store_mtp_keys(struct pass p)
{
    const float *hidden = p.residual;
    p.is_mtp = true;
    p.residual = p.scratch->mtp.x;
    enter_mtp_layer(&p, hidden, p.program->ends->output_norm, true);
    store_keys(&p, &p.program->mtp->layer, false);
}

/* The first draft starts from the model's hidden state, and each later one from the block's own. A draft is
 * sampled with the noise that the model's row will have, so the two agree as often as they can. */
void draft_pass(const void *program, struct queue *queue, struct step step)
{
    const struct pass after = start_pass(program, queue, step);
    const struct mtp_weights *w = after.program->mtp;
    float *logits =
        step.shape.drafts_common_tokens ? after.program->tables.common_logits : after.scratch->end.logits;

    for (int32_t draft = 0; draft < step.shape.draft_depth; draft++) {
        const struct pass p = start_draft(&after, draft);
        enter_mtp_layer(&p, draft ? p.residual : NULL, w->ends.output_norm, !draft);
        add_layer(&p, &w->layer);
        connect(&p, &w->ends.connection, true);
        if (step.shape.drafts_common_tokens)
            multiply_common(&p, logits, &w->ends.output, normed_residual(&p, w->ends.output_norm));
        else
            MULTIPLY(&p, mtp, normed_residual(&p, w->ends.output_norm), {logits, &w->ends.output});
        sample_outputs(&p, 0, logits);
    }
}

/* ---- The whole ---- */

static void begin(const struct pass *p, const struct end_weights *w)
{
    float *projected = p->scratch->end.to_layers; /* [row][n_layers][layer_embedding_size] */

    embed_tokens(p, p->config->n_streams ? p->scratch->block.written : p->residual, w);
    if (p->config->n_streams)
        inject(p, p->scratch->block.written, NULL, NULL, NULL);
    if (!p->config->layer_embedding_size)
        return;
    MULTIPLY(p, layer_embedding, normed_residual(p, NULL), {projected, &w->to_layers});
    embed_layers(p, layer_embeddings(p), w, projected);
}

static void finish(const struct pass *p, const struct end_weights *w)
{
    float *logits = p->scratch->end.logits; /* [output of a piece][n_vocab] */
    float *hidden = p->scratch->end.normed; /* [row][n_embedding] */
    float *sums = p->scratch->end.sums;     /* [span][n_embedding], for embeddings */

    if (p->step.shape.max_outputs || p->step.shape.has_sums)
        connect(p, &w->connection, false);
    for (int32_t piece = 0; piece < count_pieces(p->step.shape); piece++) {
        struct input outputs = outputs_of(p, piece, normed_residual(p, w->output_norm));
        if (outputs.max_rows) {
            MULTIPLY(p, matmul_logits, outputs, {logits, &w->output});
            scale_logits(p, logits, outputs);
        }
        /* Sampling runs even without outputs, since it notes the tokens for later penalties. */
        if (!p->step.shape.defers_sampling)
            sample_outputs(p, piece, logits);
    }
    if (p->step.shape.has_sums)
        sum_spans(p, sums, hidden, normed_residual(p, w->output_norm));
}

/* Most steps of a long prompt have no outputs. Only its cache then needs the last layer that has one, and
 * nothing needs the layers after it. Offloaded experts are on their way by then, and must be waited for. */
static int32_t count_whole_layers(const struct pass *p)
{
    int32_t last = p->config->n_layers - 1;
    while (p->config->layers[last].attention.kv_distance)
        last--;
    const struct layer_config *layer = &p->config->layers[last];
    bool is_unread = layer->mixer == MIXER_ATTENTION && !layer->attention.tail_size &&
                     !p->step.shape.max_outputs && !p->step.shape.has_sums && !p->program->dims->has_mtp &&
                     !p->program->layers[last].experts.gate.weight.is_on_host;
    return is_unread ? last : p->config->n_layers;
}

void forward_pass(const void *program, struct queue *queue, struct step step)
{
    const struct program *stage = program;
    const struct pass p = start_pass(stage, queue, step);
    fetch_ahead(&p, stage->range.first_layer);
    if (stage->range.is_first)
        begin(&p, stage->ends);
    int32_t n_whole = count_whole_layers(&p);
    bool is_pending = false;
    for (int32_t i = stage->range.first_layer; i < stage->range.end_layer && i <= n_whole; i++) {
        enter_layer(&p, &stage->layers[i], is_pending);
        is_pending = i < n_whole;
        if (is_pending)
            add_layer(&p, &stage->layers[i]);
        else /* with q, since the keys' bits depend on what they are multiplied beside */
            store_keys(&p, &stage->layers[i], true);
    }
    settle(&p, is_pending);
    if (stage->mtp)
        store_mtp_keys(p);
    if (stage->range.is_last)
        finish(&p, stage->ends);
}

void sample_pass(const void *program, struct queue *queue, struct step step)
{
    const struct pass p = start_pass(program, queue, step);
    sample_outputs(&p, 0, p.scratch->end.logits);
}

/* ---- Between steps ---- */

const struct layer *find_ngram_layer(const struct program *stage)
{
    for (int32_t i = stage->range.first_layer; i < stage->range.end_layer; i++)
        if (stage->layers[i].config->has_ngrams)
            return &stage->layers[i];
    return NULL;
}

enum status look_up_rows(const void *program, float *rows, struct step step, const int32_t *earlier,
                         struct error *err)
{
    const struct program *stage = program;
    return look_up_ngrams(rows, find_ngram_layer(stage)->ngrams.table, stage->dims->config, step, earlier,
                          err);
}

static void copy_item(struct queue *queue, void *items, size_t item_bytes, int32_t to, int32_t from)
{
    if (items && from >= 0)
        queue->device->api->copy(queue, (char *)items + to * item_bytes, (char *)items + from * item_bytes,
                                 item_bytes);
}

void copy_prefix(const void *program, struct queue *queue, struct prefix_copy copy)
{
    const struct program *stage = program;
    const struct cache_list *list = &stage->dims->caches;
    for (int32_t i = list->first[stage->range.first_layer]; i < list->first[end_block(stage->range)]; i++) {
        const struct cache_entry *entry = &list->entries[i];
        size_t items_a_slot = entry->kind == CACHE_RING ? stage->dims->ring_pages : 1;
        if (entry->kind == CACHE_PAGED)
            copy_item(queue, entry->data, entry->item_bytes, copy.to_page, copy.from_page);
        else
            copy_item(queue, entry->data, items_a_slot * entry->item_bytes, copy.to_slot, copy.from_slot);
    }
    copy_item(queue, stage->tables.tokens, PAGE_TOKENS * sizeof(int32_t), copy.to_page, copy.from_page);
}

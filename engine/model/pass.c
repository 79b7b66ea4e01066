#include "engine/model/pass.h"

#include <math.h>

struct pass start_pass(const struct program *program, struct queue *queue, struct step step)
{
    if (program->dims->times_operations)
        queue->device->ops->lap(queue, NULL, &program->tables.counters->clock);
    return (struct pass){program,
                         program->dims->config,
                         &program->scratch,
                         queue->device->ops,
                         queue,
                         step,
                         program->scratch.residual,
                         .results = program->scratch.results};
}

struct pass start_draft(const struct pass *step, int32_t draft)
{
    struct pass p = *step;
    p.step = step_at(p.scratch->draft_descriptor, step->step.shape);
    p.draft = draft + 1;
    p.results = p.scratch->drafts + (size_t)draft * p.step.shape.max_spans;
    p.is_mtp = true;
    p.ops->follow(p.queue, &(struct follow_op){p.step, step->step, draft});
    return p;
}

/* Books the time since the last operation ended. */
static void book_time(const struct pass *p, enum operation operation)
{
    struct counters *counters = p->program->tables.counters;
    if (p->program->dims->times_operations)
        p->ops->lap(p->queue, &counters->nanoseconds[p->is_mtp ? OPERATION_mtp : operation],
                    &counters->clock);
}

/* ---- Matmuls ---- */

struct input rows_of(const struct pass *p, const float *x, int32_t width)
{
    return (struct input){.x = x,
                          .width = width,
                          .norm_width = width,
                          .epsilon = p->config->epsilon,
                          .max_rows = p->step.shape.max_rows,
                          .n_rows = &p->step.counts->n_rows};
}

struct input normed(const struct pass *p, const float *x, int32_t width, const float *norm)
{
    struct input input = rows_of(p, x, width);
    input.norm = norm;
    return input;
}

struct input normed_residual(const struct pass *p, const float *norm)
{
    return normed(p, p->config->n_streams ? p->scratch->block.read : p->residual, p->config->n_embedding,
                  norm);
}

struct input gated(struct input input, const float *gate, enum activation activation)
{
    input.gate = gate;
    input.activation = activation;
    return input;
}

struct input gated_heads(const struct pass *p, const struct layer *l, float *x, const float *z)
{
    struct input heads =
        gated(normed(p, x, delta_width(l->config), l->delta_net.norm), z, l->config->delta_gate);
    heads.norm_width = l->config->delta.head_size;
    if (heads.norm_width == HEAD_NORM_WIDTH)
        return heads;
    p->ops->form_input(p->queue, x, &heads);
    return rows_of(p, x, heads.width);
}

struct input outputs_of(const struct pass *p, int32_t piece, struct input input)
{
    struct step_shape shape = p->step.shape;
    input.picks = p->step.outputs + (size_t)piece * shape.max_logit_rows;
    input.max_rows = outputs_in_piece(shape, piece, shape.max_outputs);
    input.n_rows = &p->step.piece_counts[piece];
    return input;
}

/* A matmul's products go to cuBLAS together, so each must gain by it. F32 weights never go. */
static struct blas *blas_for(const struct pass *p, int32_t n_rows, const struct product *products,
                             int32_t n_products)
{
    for (const struct product *product = products; product < products + n_products; product++) {
        enum tensor_type type = product->weight.type;
        int32_t min_rows = type == TYPE_F16 || type == TYPE_F32        ? F16_TENSOR_ROWS
                           : type == TYPE_BF16 || type == TYPE_F8_E4M3 ? BF16_TENSOR_ROWS
                                                                       : p->program->route.tensor_rows;
        if (n_rows < min_rows)
            return NULL;
    }
    return p->program->blas;
}

static void multiply_unfused(const struct pass *p, const struct matmul_op *op)
{
    struct matmul_op single = {.input = op->input,
                               .n_products = 1,
                               .scratch = op->scratch,
                               .blas = op->blas,
                               .reduced = op->reduced};
    if (op->input.norm || op->input.gate) {
        p->ops->form_input(p->queue, p->scratch->formed, &op->input);
        single.input.x = p->scratch->formed;
        single.input.norm = single.input.gate = NULL;
        single.input.norm_width = single.input.width;
        single.input.picks = NULL;
        single.input.x_gap = 0;
    }
    for (int32_t i = 0; i < op->n_products; i++) {
        single.products[0] = op->products[i];
        single.products[0].is_late = false;
        p->ops->matmul(p->queue, &single);
    }
}

static struct product product_of(const struct linear *linear, float *out)
{
    struct product product = linear->product;
    product.out = out;
    return product;
}

void multiply(const struct pass *p, enum operation role, struct input input, const struct target *targets,
              bool accumulate)
{
    struct matmul_op op = {.input = input, .scratch = p->scratch->workspace, .reduced = p->scratch->reduced};
    if (targets->linear->successor)
        op.upcoming = *targets->linear->successor;
    for (const struct target *t = targets; t < targets + MAX_PRODUCTS && t->linear; t++) {
        op.products[op.n_products] = product_of(t->linear, t->out);
        op.products[op.n_products].accumulate = accumulate;
        op.n_products += t->out && t->linear->product.weight.n_out;
    }
    op.blas = blas_for(p, input.max_rows, op.products, op.n_products);
    if (p->program->dims->fuses)
        p->ops->matmul(p->queue, &op);
    else
        multiply_unfused(p, &op);
    book_time(p, role);
}

void multiply_heads(const struct pass *p, const struct layer *l, float *out, struct product product,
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

void add_normed(const struct pass *p, const struct layer *l, struct addition to, const float *x)
{
    struct input input = normed(p, x, p->config->n_embedding, to.norm);
    if (l->config->post_norm_epsilon > 0)
        input.epsilon = l->config->post_norm_epsilon;
    if (to.is_first)
        p->ops->form_input(p->queue, to.sum, &input);
    else
        p->ops->add_input(p->queue, to.sum, &input, to.scale);
    book_time(p, OPERATION_post_norm);
}

void add_product(const struct pass *p, const struct layer *l, enum operation role, struct addition to,
                 const struct linear *linear, struct input input)
{
    multiply(p, role, input, (struct target[MAX_PRODUCTS]){{to.norm ? to.spare : to.sum, linear}},
             !to.norm && !to.is_first);
    if (to.norm)
        add_normed(p, l, to, to.spare);
}

/* ---- Mixers ---- */

/* The first of the entries that a layer reads. */
static const struct cache_entry *cache_of(const struct pass *p, const struct layer *l)
{
    const struct cache_list *list = &p->program->dims->caches;
    return &list->entries[list->first[l->index - l->config->attention.kv_distance]];
}

static float *log_of(const struct pass *p, const struct layer *l)
{
    const struct cache_list *list = &p->program->dims->caches;
    return (float *)list->entries[list->first[l->index + 1] - 1].data;
}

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

void rope_and_store(const struct pass *p, const struct layer *l, float *q, const float *k, const float *v)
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

void choose_keys(const struct pass *p, const struct layer *l, float *q, const float *k)
{
    const struct cache_entry *after_values = cache_of(p, l) + 2;
    struct index_op op = {store_into(p, l, after_values, q, k), l->config->attention.indexer.sparsity,
                          p->scratch->attention.chosen, p->scratch->workspace};
    op.heads.q_norm = l->attention.index_q_norm;
    op.heads.k_norm = l->attention.index_k_norm;
    p->ops->index(p->queue, &op);
    book_time(p, OPERATION_indexer);
}

void attend(const struct pass *p, const struct layer *l, float *out, const float *q)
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

void recur(const struct pass *p, const struct layer *l, float *out, const float *qkv, const float *alpha,
           const float *beta)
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

/* ---- Several streams ---- */

static struct streams streams_at(const struct pass *p, float *values)
{
    return (struct streams){values, p->config->n_streams, p->config->n_embedding, p->config->epsilon,
                            p->step};
}

void inject(const struct pass *p, const float *result, const float *scores, float *normed, const float *norm)
{
    p->ops->inject(p->queue, &(struct inject_op){streams_at(p, p->residual), result, result ? scores : NULL,
                                                 normed, norm});
    book_time(p, OPERATION_connections);
}

void blend(const struct pass *p, float *out, float *normed, const float *gates)
{
    p->ops->blend(p->queue, &(struct blend_op){out, streams_at(p, normed), gates});
    book_time(p, OPERATION_connections);
}

void add_ngrams(const struct pass *p, const struct layer *l, float *keys, const float *values)
{
    const struct ngram_weights *w = &l->ngrams;
    struct ngram_op op = {streams_at(p, p->residual),
                          keys,
                          values,
                          w->key_norm,
                          w->query_norm,
                          w->conv_norm,
                          w->conv,
                          .dilation = p->config->ngrams.longest,
                          .log = log_of(p, l),
                          .max_logged = p->program->dims->max_logged};
    p->ops->ngram(p->queue, &op);
    book_time(p, OPERATION_ngrams);
}

/* ---- Experts ---- */

static bool is_wide(const struct pass *p)
{
    return !p->is_mtp && fetches_ahead(&p->config->experts, p->step.shape.max_rows);
}

/* A layer's stacks, and how they reach the device if they are on the host. */
static struct experts_op experts_of(const struct pass *p, const struct layer *l)
{
    const struct experts_weights *w = &l->experts;
    struct experts_op op = {.gate = w->gate, .up = w->up, .down = w->down, .shape = p->config->experts};
    if (!w->gate.weight.is_on_host)
        return op;
    op.cache = p->program->expert_cache;
    op.cache_layer = l->index - first_expert_layer(p->config, p->program->range.first_layer);
    if (is_wide(p))
        op.fetching = FETCH_AHEAD;
    else
        op.fetching =
            p->step.shape.has_chunks && !p->step.shape.has_drafts ? FETCH_IN_PASSING : FETCH_TO_KEEP;
    return op;
}

void fetch_ahead(const struct pass *p, int32_t layer)
{
    const struct program *stage = p->program;
    if (!stage->expert_cache.frames || !is_wide(p))
        return;
    struct experts_op op =
        layer < stage->range.end_layer ? experts_of(p, &stage->layers[layer]) : (struct experts_op){0};
    p->ops->fetch_ahead(p->queue, op.cache.frames ? &op : NULL);
}

bool guesses_next_experts(const struct pass *p, const struct layer *l)
{
    const struct program *stage = p->program;
    const struct experts_shape *shape = &p->config->experts;
    return stage->dims->guesses_experts && l->index + 1 < stage->range.end_layer &&
           l[1].experts.gate.weight.is_on_host && p->step.shape.max_rows == 1 &&
           stage->expert_cache.n_frames > shape->n_experts + shape->n_used;
}

void add_chosen_experts(const struct pass *p, const struct layer *l, struct addition to, struct input input,
                        const float *scores, const float *shared_scores)
{
    struct experts_op op = experts_of(p, l);
    op.out = to.norm ? to.spare : to.sum;
    op.overwrites = to.norm || to.is_first;
    op.input = gated(input, NULL, l->config->activation);
    op.scores = scores;
    op.routing = p->config->routing;
    op.choice_bias = l->experts.choice_bias;
    op.choices = p->scratch->choices;
    op.has_shared = has_shared_expert(l->config);
    op.shared_scores = shared_scores;
    if (op.has_shared) {
        op.shared_gate = product_of(&l->gate, p->scratch->ffn.gate);
        op.shared_up = product_of(&l->up, p->scratch->ffn.up);
        op.shared_down = product_of(&l->down, p->scratch->ffn.out);
        op.blas =
            blas_for(p, input.max_rows, (struct product[]){op.shared_gate, op.shared_up, op.shared_down}, 3);
    }
    op.upcoming = l->experts.last.successor ? *l->experts.last.successor : (struct matrix){0};
    op.scratch = p->scratch->workspace;
    op.reduced = p->scratch->reduced;
    if (guesses_next_experts(p, l)) {
        const struct experts_weights *next = &l[1].experts;
        op.guess = (struct guess){p->scratch->ffn.guessed_scores, next->gate.weight, next->up.weight,
                                  next->down.weight};
    }
    p->ops->experts(p->queue, &op);
    book_time(p, OPERATION_experts);
    if (to.norm)
        add_normed(p, l, to, to.spare);
}

/* ---- The model's ends ---- */

void rescale_rows(const struct pass *p, float *x, int32_t width, float gain, const float *scale)
{
    if (gain != 1 || scale)
        p->ops->rescale(p->queue, &(struct rescale_op){x, gain, 0, width, p->step.shape.max_rows,
                                                       &p->step.counts->n_rows, scale});
}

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

/* (√size · the table's row + the norm of projected / √E) / √2. The norm's weights have their √2 already. */
void embed_layers(const struct pass *p, float *out, const struct end_weights *w, const float *projected)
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

struct input join_hidden(const struct pass *p, float *out, const float *embedded, const float *x,
                         const float *norm, bool has_log)
{
    const struct mtp_weights *w = p->program->mtp;
    struct join_op op = {out,
                         embedded,
                         x,
                         norm,
                         w->embedding_norm,
                         w->hidden_norm,
                         p->config->epsilon,
                         p->config->n_embedding,
                         .log = has_log ? log_of(p, &w->layer) : NULL,
                         .max_logged = p->program->dims->max_logged,
                         .step = p->step,
                         .n_streams = p->config->n_streams,
                         .n_out = p->scratch->n_joined};
    p->ops->join(p->queue, &op);
    book_time(p, OPERATION_mtp);
    struct input joined = rows_of(p, out, 2 * p->config->n_embedding);
    joined.max_rows *= p->config->residual_width / p->config->n_embedding;
    joined.n_rows = op.n_out;
    return joined;
}

void multiply_common(const struct pass *p, float *logits, const struct linear *output, struct input input)
{
    struct rare_tokens rare = rare_tokens_of(p->config);
    const struct product *all = &output->product;
    struct linear common = {
        .product = {NULL, matrix_rows(all->weight, 0, rare.first), all->bias, .scale = all->scale}};
    struct linear control = {.product = {NULL,
                                         matrix_rows(all->weight, rare.end, p->config->n_vocab - rare.end),
                                         all->bias ? all->bias + rare.end : NULL, .scale = all->scale}};
    MULTIPLY(p, matmul_logits, input, {logits, &common}, {logits + rare.end, &control});
}

void scale_logits(const struct pass *p, float *logits, struct input outputs)
{
    float gain = p->config->logit_gain != 0 ? p->config->logit_gain : 1;
    if (gain == 1 && p->config->logit_cap == 0)
        return;
    p->ops->rescale(p->queue, &(struct rescale_op){logits, gain, p->config->logit_cap, p->config->n_vocab,
                                                   outputs.max_rows, .n_rows = outputs.n_rows});
    book_time(p, OPERATION_matmul_logits);
}

void sample_outputs(const struct pass *p, int32_t piece, const float *logits)
{
    const struct tables *tables = &p->program->tables;
    struct sample_op op = {p->results,
                           p->scratch->top_logprobs,
                           logits,
                           p->config->n_vocab,
                           .tokens = tables->tokens,
                           .pages = {tables->page_table, p->program->dims->pages_per_slot},
                           .next_tokens = tables->next_tokens,
                           .stop_tokens = tables->stop_tokens,
                           .n_stop_tokens = p->program->dims->n_stop_tokens,
                           .filters = tables->filters,
                           .bases = tables->bases,
                           .step = p->step,
                           .scratch = p->scratch->workspace,
                           .piece = piece,
                           .draft = p->draft};
    p->ops->sample(p->queue, &op);
    book_time(p, OPERATION_sample);
}

void sum_spans(const struct pass *p, float *sums, float *spare, struct input input)
{
    p->ops->form_input(p->queue, spare, &input);
    p->ops->sum_rows(p->queue, &(struct sum_rows_op){sums, spare, input.width, p->step});
    book_time(p, OPERATION_pool);
}

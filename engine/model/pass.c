#include "engine/model/pass.h"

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

struct input normed_residual(const struct pass *p, const float *norm)
{
    struct input input = rows_of(p, p->scratch->residual, p->config->n_embedding);
    input.norm = norm;
    return input;
}

struct input activated(const struct pass *p, const struct layer *l, const float *gate, const float *up)
{
    struct input input = rows_of(p, up, l->config->n_hidden);
    input.gate = gate;
    input.gelu = l->config->activation == ACTIVATION_GELU;
    return input;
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
    struct matmul_op single = {.input = op->input, .n_products = 1, .scratch = op->scratch, .blas = op->blas};
    if (op->input.norm || op->input.gate) {
        p->ops->form_input(p->queue, p->scratch->formed, &op->input);
        single.input.x = p->scratch->formed;
        single.input.norm = single.input.gate = NULL;
        single.input.norm_width = single.input.width;
        single.input.picks = NULL;
    }
    for (int32_t i = 0; i < op->n_products; i++) {
        single.products[0] = op->products[i];
        single.products[0].is_late = false;
        p->ops->matmul(p->queue, &single);
    }
}

void multiply(const struct pass *p, enum operation role, struct input input, const struct target *targets,
              bool accumulate)
{
    struct matmul_op op = {.input = input, .scratch = p->scratch->workspace};
    if (targets->linear->successor)
        op.upcoming = *targets->linear->successor;
    for (const struct target *t = targets; t < targets + MAX_PRODUCTS && t->out; t++)
        op.products[op.n_products++] =
            (struct product){t->out, t->linear->weight, t->linear->bias, accumulate, t->linear->is_late};
    op.blas = blas_for(p, input.max_rows, op.products, op.n_products);
    if (p->program->dims->fuses)
        p->ops->matmul(p->queue, &op);
    else
        multiply_unfused(p, &op);
    book_time(p, role);
}

void add_product(const struct pass *p, enum operation role, const struct linear *linear, struct input input,
                 const float *norm, float *spare)
{
    multiply(p, role, input, (struct target[MAX_PRODUCTS]){{norm ? spare : p->scratch->residual, linear}},
             !norm);
    if (!norm)
        return;
    struct input normed = rows_of(p, spare, p->config->n_embedding);
    normed.norm = norm;
    p->ops->add_input(p->queue, p->scratch->residual, &normed);
    book_time(p, OPERATION_post_norm);
}

/* ---- Mixers ---- */

/* The first of the entries that a layer reads. */
static const struct cache_entry *cache_of(const struct pass *p, const struct layer *l)
{
    const struct cache_list *list = &p->program->dims->caches;
    return &list->entries[list->first[l->index - l->config->attention.kv_distance]];
}

static struct kv_cache kv_of(const struct pass *p, const struct cache_entry *keys)
{
    const struct tables *tables = &p->program->tables;
    const int32_t *table = keys->kind == CACHE_RING ? tables->ring_table : tables->page_table;
    return (struct kv_cache){keys[0].data, keys[1].data, {table, p->program->dims->pages_per_slot}};
}

void rope_and_store(const struct pass *p, const struct layer *l, float *q, const float *k, const float *v)
{
    int32_t index = l->config->attention.rope;
    const struct rope *rope = &p->config->ropes[index];
    struct rope_store_op op = {q,
                               k,
                               v,
                               l->attention.q_norm,
                               l->attention.k_norm,
                               .epsilon = p->config->epsilon,
                               .frequencies = p->program->tables.frequencies[index],
                               .n_pairs = rope->n_pairs,
                               .halves = rope->halves,
                               .magnitude = rope->magnitude,
                               .temperature = rope->attention_temperature,
                               .temperature_period = rope->temperature_period,
                               .shape = cache_of(p, l)->shape,
                               .cache = kv_of(p, cache_of(p, l)),
                               .step = p->step};
    op.shape.n_heads = q ? op.shape.n_heads : 0;
    p->ops->rope_store(p->queue, &op);
    book_time(p, OPERATION_rope_store);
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
                              .scratch = p->scratch->workspace};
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
    if (!w->gate.is_on_host)
        return op;
    op.cache = p->program->expert_cache;
    op.cache_layer = l->index - p->program->range.first_layer;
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

void add_chosen_experts(const struct pass *p, const struct layer *l, struct input input, const float *scores,
                        const float *shared_scores)
{
    struct experts_op op = experts_of(p, l);
    op.out = p->scratch->residual;
    op.input = input;
    op.choices = p->scratch->choices;
    op.shared_gate = (struct product){p->scratch->ffn.gate, l->gate.weight, .bias = l->gate.bias};
    op.shared_up = (struct product){p->scratch->ffn.up, l->up.weight, .bias = l->up.bias};
    op.shared_down = (struct product){p->scratch->ffn.out, l->down.weight, .bias = l->down.bias};
    op.blas =
        blas_for(p, input.max_rows, (struct product[]){op.shared_gate, op.shared_up, op.shared_down}, 3);
    op.upcoming = l->down.successor ? *l->down.successor : (struct matrix){0};
    op.shared_scores = shared_scores;
    op.scratch = p->scratch->workspace;
    op.scores = scores;
    p->ops->experts(p->queue, &op);
    book_time(p, OPERATION_experts);
}

/* ---- The model's ends ---- */

void embed_tokens(const struct pass *p, float *out, const struct end_weights *w)
{
    p->ops->embed(p->queue, &(struct embed_op){out, w->embedding, p->program->tables.next_tokens, p->step});
    if (p->config->embedding_gain != 0)
        p->ops->rescale(p->queue,
                        &(struct rescale_op){out, p->config->embedding_gain, 0, p->config->n_embedding,
                                             p->step.shape.max_rows, &p->step.counts->n_rows});
    book_time(p, OPERATION_embed);
}

void join_hidden(const struct pass *p, float *out, const float *embedded, const float *x, const float *norm,
                 bool has_log)
{
    const struct mtp_weights *w = p->program->mtp;
    const struct cache_entry *after_values = cache_of(p, &w->layer) + 2;
    struct join_op op = {out,
                         embedded,
                         x,
                         norm,
                         w->embedding_norm,
                         w->hidden_norm,
                         p->config->epsilon,
                         p->config->n_embedding,
                         .log = has_log ? (float *)after_values->data : NULL,
                         .max_logged = p->program->dims->max_logged,
                         .step = p->step};
    p->ops->join(p->queue, &op);
    book_time(p, OPERATION_mtp);
}

void multiply_common(const struct pass *p, float *logits, const struct linear *output, struct input input)
{
    struct rare_tokens rare = rare_tokens_of(p->config);
    struct linear common = {matrix_rows(output->weight, 0, rare.first), .bias = output->bias};
    struct linear control = {matrix_rows(output->weight, rare.end, p->config->n_vocab - rare.end),
                             .bias = output->bias ? output->bias + rare.end : NULL};
    MULTIPLY(p, matmul_logits, input, {logits, &common}, {logits + rare.end, &control});
}

void cap_logits(const struct pass *p, float *logits, struct input outputs)
{
    p->ops->rescale(p->queue, &(struct rescale_op){logits, 1, p->config->logit_cap, p->config->n_vocab,
                                                   outputs.max_rows, outputs.n_rows});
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

#include "engine/model/forward.h"

#include <math.h>

struct pass {
    const struct program *program;
    const struct config *config;
    const struct scratch *scratch;
    const struct op_table *ops;
    struct queue *queue;
    struct step step;
    struct page_table pages;
};

static bool is_selected(const struct pass *p, enum selector selector)
{
    return is_on(&p->program->dims->settings.selection, selector);
}

static void start_clock(const struct pass *p)
{
    if (p->program->dims->settings.time_operations)
        p->ops->lap(p->queue, NULL, &p->program->tables.counters->clock);
}

/* Books the time since the last operation ended. */
static void book_time(const struct pass *p, enum operation operation)
{
    struct counters *counters = p->program->tables.counters;
    if (p->program->dims->settings.time_operations)
        p->ops->lap(p->queue, &counters->nanoseconds[operation], &counters->clock);
}

/* ---- Matmuls ---- */

static struct input rows_of(const struct pass *p, const float *x, int32_t width)
{
    return (struct input){.x = x,
                          .width = width,
                          .norm_width = width,
                          .epsilon = p->config->epsilon,
                          .max_rows = p->step.shape.max_rows,
                          .n_rows = &p->step.counts->n_rows};
}

static struct input normed_residual(const struct pass *p, const float *norm)
{
    struct input input = rows_of(p, p->scratch->residual, p->config->n_embedding);
    input.norm = norm;
    return input;
}

static struct product into(float *out, const struct linear *linear)
{
    return (struct product){.out = out, .weight = linear->weight, .bias = linear->bias};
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
        p->ops->matmul(p->queue, &single);
    }
}

/* Takes the products up to the first without an `out`. */
static void multiply(const struct pass *p, enum operation role, struct matmul_op op)
{
    while (op.n_products < MAX_PRODUCTS && op.products[op.n_products].out)
        op.n_products++;
    op.scratch = p->scratch->workspace;
    op.blas = op.input.max_rows >= p->program->route.tensor_rows ? p->program->blas : NULL;
    if (is_selected(p, SELECT_FUSION))
        p->ops->matmul(p->queue, &op);
    else
        multiply_unfused(p, &op);
    book_time(p, role);
}

#define MULTIPLY(p, role, next, source, ...)                                                                 \
    multiply(p, OPERATION_##role,                                                                            \
             (struct matmul_op){.input = (source), .products = {__VA_ARGS__}, .upcoming = (next)})

/* Adds linear · source to the residual. With a norm, it passes through `spare` and that norm first. */
static void add_product(const struct pass *p, enum operation role, struct matrix upcoming,
                        struct input source, const struct linear *linear, const float *norm, float *spare)
{
    struct product product = into(norm ? spare : p->scratch->residual, linear);
    product.accumulate = !norm;
    multiply(p, role, (struct matmul_op){.input = source, .products = {product}, .upcoming = upcoming});
    if (!norm)
        return;
    struct input normed = rows_of(p, spare, p->config->n_embedding);
    normed.norm = norm;
    p->ops->add_input(p->queue, p->scratch->residual, &normed);
    book_time(p, OPERATION_post_norm);
}

/* The first that a layer's second half reads. */
static struct matrix ffn_matrix(const struct pass *p, const struct layer_weights *layer)
{
    return p->config->experts.n_experts ? layer->experts.router.weight : layer->gate.weight;
}

/* ---- The model ---- */

static void embed(const struct pass *p)
{
    p->ops->embed(p->queue, &(struct embed_op){.out = p->scratch->residual,
                                               .table = p->program->ends->embedding,
                                               .last_sampled = p->program->tables.last_sampled,
                                               .step = p->step});
    if (p->config->architecture->is_gemma)
        p->ops->rescale(p->queue, &(struct rescale_op){.x = p->scratch->residual,
                                                       .gain = sqrtf((float)p->config->n_embedding),
                                                       .width = p->config->n_embedding,
                                                       .max_rows = p->step.shape.max_rows,
                                                       .n_rows = &p->step.counts->n_rows});
    book_time(p, OPERATION_embed);
}

static void add_attention(const struct pass *p, const struct layer_weights *layer,
                          const struct layer_cache *cache, bool is_local)
{
    const struct attention_weights *w = &layer->attention;
    const struct config *config = p->config;
    const struct tables *tables = &p->program->tables;
    float *q = p->scratch->attention.q, *k = p->scratch->attention.k, *v = p->scratch->attention.v;
    float *mixed = p->scratch->attention.mixed;
    struct kv_cache kv = {cache->keys, cache->values, p->pages};
    if (is_local && tables->ring_table)
        kv.pages.entries = tables->ring_table;
    const uint64_t *frequencies = is_local ? tables->local_rope_turns : tables->rope_turns;
    const struct rope *rope = is_local ? &config->local_rope : &config->rope;

    MULTIPLY(p, matmul_qkv, w->out.weight, normed_residual(p, layer->mixer_norm), into(q, &w->q),
             into(k, &w->k), into(v, &w->v));

    p->ops->rope_store(p->queue, &(struct rope_store_op){.q = q,
                                                         .k = k,
                                                         .v = v,
                                                         .q_norm = w->q_norm,
                                                         .k_norm = w->k_norm,
                                                         .epsilon = config->epsilon,
                                                         .frequencies = frequencies,
                                                         .n_pairs = config->n_rope_pairs,
                                                         .halves = config->architecture->rotates_halves,
                                                         .magnitude = rope->magnitude,
                                                         .temperature = config->temperature,
                                                         .temperature_period = config->temperature_period,
                                                         .shape = p->program->dims->attention,
                                                         .cache = kv,
                                                         .step = p->step});
    book_time(p, OPERATION_rope_store);

    p->ops->attention(p->queue,
                      &(struct attention_op){.out = mixed,
                                             .q = q,
                                             .scale = config->score_scale,
                                             .window = is_local ? config->window : 0,
                                             .on_tensor_cores = p->program->route.tensor_attention,
                                             .skip_unit_rescale = is_selected(p, SELECT_UNIT_RESCALE),
                                             .rescales_skipped = &tables->counters->rescales_skipped,
                                             .shape = p->program->dims->attention,
                                             .cache = kv,
                                             .step = p->step,
                                             .scratch = p->scratch->workspace});
    book_time(p, OPERATION_attention);

    add_product(p, OPERATION_matmul_attention_out, ffn_matrix(p, layer),
                rows_of(p, mixed, attention_width(config)), &w->out, layer->post_mixer_norm,
                p->scratch->attention.out);
}

static void add_delta_net(const struct pass *p, const struct layer_weights *layer,
                          const struct layer_cache *cache)
{
    const struct delta_net_weights *w = &layer->delta_net;
    float *qkv = p->scratch->delta_net.qkv, *z = p->scratch->delta_net.z,
          *mixed = p->scratch->delta_net.mixed;
    float *alpha = p->scratch->delta_net.alpha, *beta = p->scratch->delta_net.beta;

    MULTIPLY(p, matmul_delta_in, w->out.weight, normed_residual(p, layer->mixer_norm), into(qkv, &w->qkv),
             into(z, &w->z), into(alpha, &w->alpha), into(beta, &w->beta));

    p->ops->delta_net(p->queue, &(struct delta_net_op){.out = mixed,
                                                       .qkv = qkv,
                                                       .alpha = alpha,
                                                       .beta = beta,
                                                       .conv = w->conv,
                                                       .decay = w->decay,
                                                       .alpha_bias = w->alpha_bias,
                                                       .epsilon = p->config->epsilon,
                                                       .state = cache->state,
                                                       .shape = p->config->delta,
                                                       .step = p->step});
    book_time(p, OPERATION_delta_net);

    struct input gated = rows_of(p, mixed, delta_width(p->config));
    gated.norm = w->norm;
    gated.norm_width = p->config->delta.head_size;
    gated.gate = z;
    add_product(p, OPERATION_matmul_delta_out, ffn_matrix(p, layer), gated, &w->out, NULL, NULL);
}

static struct input ffn_hidden(const struct pass *p)
{
    struct input gated = rows_of(p, p->scratch->ffn.up, p->config->n_feed_forward);
    gated.gate = p->scratch->ffn.gate;
    gated.gelu = p->config->architecture->is_gemma;
    return gated;
}

static void add_feed_forward(const struct pass *p, const struct layer_weights *layer, struct matrix upcoming)
{
    MULTIPLY(p, matmul_ffn_up, layer->down.weight, normed_residual(p, layer->ffn_norm),
             into(p->scratch->ffn.gate, &layer->gate), into(p->scratch->ffn.up, &layer->up));
    add_product(p, OPERATION_matmul_ffn_down, upcoming, ffn_hidden(p), &layer->down, layer->post_ffn_norm,
                p->scratch->ffn.out);
}

/* A layer's stacks, and how they reach the device if they are on the host. */
static struct experts_op experts_of(const struct pass *p, int32_t layer)
{
    const struct experts_weights *w = &p->program->weights[layer].experts;
    struct experts_op op = {.gate = w->gate, .up = w->up, .down = w->down, .shape = p->config->experts};
    if (!w->gate.is_on_host)
        return op;
    op.cache = p->program->expert_cache;
    op.cache_layer = layer - p->program->range.first_layer;
    if (fetches_ahead(&op.shape, p->step.shape.max_rows))
        op.fetching = FETCH_AHEAD;
    else
        op.fetching = p->step.shape.has_chunks ? FETCH_IN_PASSING : FETCH_TO_KEEP;
    return op;
}

/* In a wide step: waits for the experts of the layer before, and starts on those of this one, if any. */
static void fetch_ahead(const struct pass *p, int32_t layer)
{
    const struct program *stage = p->program;
    if (!stage->expert_cache.frames || !fetches_ahead(&p->config->experts, p->step.shape.max_rows))
        return;
    bool is_ours = layer < stage->range.first_layer + stage->range.n_layers;
    struct experts_op op = is_ours ? experts_of(p, layer) : (struct experts_op){0};
    p->ops->fetch_ahead(p->queue, op.cache.frames ? &op : NULL);
}

static void add_experts(const struct pass *p, int32_t index)
{
    const struct layer_weights *layer = &p->program->weights[index];
    const struct experts_weights *w = &layer->experts;
    const struct matrix unknown = {0}; /* the scores say which weights come next */
    struct input normed = normed_residual(p, layer->ffn_norm);
    float *scores = p->scratch->ffn.scores, *shared_scores = p->scratch->ffn.shared_scores;
    if (has_shared_expert(p->config)) {
        MULTIPLY(p, matmul_router, layer->down.weight, normed, into(scores, &w->router),
                 into(shared_scores, &w->shared_router), into(p->scratch->ffn.gate, &layer->gate),
                 into(p->scratch->ffn.up, &layer->up));
        MULTIPLY(p, matmul_ffn_down, unknown, ffn_hidden(p), into(p->scratch->ffn.out, &layer->down));
    } else {
        MULTIPLY(p, matmul_router, unknown, normed, into(scores, &w->router));
    }
    fetch_ahead(p, index + 1);
    struct experts_op op = experts_of(p, index);
    op.out = p->scratch->residual;
    op.input = normed;
    op.choices = p->scratch->ffn.choices;
    p->ops->choose_experts(p->queue,
                           &(struct choose_op){op.choices, scores, op.shape, normed.max_rows, normed.n_rows});
    op.shared = p->scratch->ffn.out;
    op.shared_scores = shared_scores;
    op.scratch = p->scratch->workspace;
    p->ops->experts(p->queue, &op);
    book_time(p, OPERATION_experts);
}

static struct matrix matrix_after(const struct pass *p, int32_t layer)
{
    const struct program *stage = p->program;
    if (layer + 1 == stage->range.first_layer + stage->range.n_layers)
        return (struct matrix){0};
    const struct layer_weights *next = &stage->weights[layer + 1];
    return p->config->is_recurrent[layer + 1] ? next->delta_net.qkv.weight : next->attention.q.weight;
}

static void compute_logits(const struct pass *p)
{
    const struct end_weights *ends = p->program->ends;
    struct input picked = normed_residual(p, ends->output_norm);
    picked.picks = p->step.outputs;
    picked.max_rows = p->step.shape.max_outputs;
    picked.n_rows = &p->step.counts->n_outputs;
    MULTIPLY(p, matmul_logits, (struct matrix){0}, picked, into(p->scratch->end.logits, &ends->output));
    if (p->config->logit_cap == 0)
        return;
    p->ops->rescale(p->queue, &(struct rescale_op){.x = p->scratch->end.logits,
                                                   .gain = 1,
                                                   .cap = p->config->logit_cap,
                                                   .width = p->config->n_vocab,
                                                   .max_rows = picked.max_rows,
                                                   .n_rows = picked.n_rows});
    book_time(p, OPERATION_matmul_logits);
}

/* Also for a step with no outputs, whose tokens the penalties may need later. */
static void sample(const struct pass *p)
{
    const struct tables *tables = &p->program->tables;
    p->ops->sample(p->queue, &(struct sample_op){.results = p->scratch->results,
                                                 .top_logprobs = p->scratch->top_logprobs,
                                                 .logits = p->scratch->end.logits,
                                                 .n_vocab = p->config->n_vocab,
                                                 .tokens = tables->tokens,
                                                 .pages = p->pages,
                                                 .last_sampled = tables->last_sampled,
                                                 .stop_tokens = tables->stop_tokens,
                                                 .n_stop_tokens = p->program->dims->n_stop_tokens,
                                                 .step = p->step,
                                                 .scratch = p->scratch->workspace});
    book_time(p, OPERATION_sample);
}

static void pool(const struct pass *p)
{
    struct input hidden = normed_residual(p, p->program->ends->output_norm);
    p->ops->form_input(p->queue, p->scratch->end.normed, &hidden);
    p->ops->sum_rows(
        p->queue, &(struct sum_rows_op){p->scratch->end.sums, p->scratch->end.normed, hidden.width, p->step});
    book_time(p, OPERATION_pool);
}

void forward_pass(const void *program, struct queue *queue, struct step step)
{
    const struct program *stage = program;
    const struct pass *p =
        &(struct pass){.program = stage,
                       .config = stage->dims->config,
                       .scratch = &stage->scratch,
                       .ops = queue->device->ops,
                       .queue = queue,
                       .step = step,
                       .pages = {stage->tables.page_table, stage->dims->capacity.pages_per_slot}};
    start_clock(p);
    fetch_ahead(p, stage->range.first_layer);
    if (stage->range.is_first)
        embed(p);
    for (int32_t l = stage->range.first_layer; l < stage->range.first_layer + stage->range.n_layers; l++) {
        if (p->config->is_recurrent[l])
            add_delta_net(p, &stage->weights[l], &stage->caches[l]);
        else
            add_attention(p, &stage->weights[l], &stage->caches[l], p->config->is_local[l]);
        if (p->config->experts.n_experts)
            add_experts(p, l);
        else
            add_feed_forward(p, &stage->weights[l], matrix_after(p, l));
    }
    if (stage->range.is_last && step.shape.max_outputs)
        compute_logits(p);
    if (stage->range.is_last)
        sample(p);
    if (stage->range.is_last && step.shape.has_sums)
        pool(p);
}

/* ---- Prefixes ---- */

static void copy_item(struct queue *queue, void *expert_cache, size_t item_bytes, int32_t to, int32_t from)
{
    if (expert_cache && from >= 0)
        queue->device->api->copy(queue, (char *)expert_cache + to * item_bytes,
                                 (char *)expert_cache + from * item_bytes, item_bytes);
}

void copy_prefix(const void *program, struct queue *queue, struct prefix_copy copy)
{
    const struct program *stage = program;
    const struct attention_shape *shape = &stage->dims->attention;
    size_t state_bytes = delta_state_floats(&stage->dims->config->delta) * sizeof(float);
    int32_t to_page = copy.to_page, from_page = copy.from_page;
    for (int32_t l = stage->range.first_layer; l < stage->range.first_layer + stage->range.n_layers; l++) {
        const struct layer_cache *cache = &stage->caches[l];
        copy_item(queue, cache->state, state_bytes, copy.to_slot, copy.from_slot);
        bool is_ring = has_rings(stage->dims, l);
        size_t n_pages = is_ring ? stage->dims->capacity.ring_pages : 1;
        int32_t to = is_ring ? copy.to_slot : to_page, from = is_ring ? copy.from_slot : from_page;
        copy_item(queue, cache->keys, n_pages * kv_page_bytes(shape, shape->key_type), to, from);
        copy_item(queue, cache->values, n_pages * kv_page_bytes(shape, shape->value_type), to, from);
    }
    copy_item(queue, stage->tables.tokens, PAGE_TOKENS * sizeof(int32_t), to_page, from_page);
}

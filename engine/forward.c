#include "engine/forward.h"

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

static struct product onto_residual(const struct pass *p, const struct linear *linear)
{
    struct product product = into(p->scratch->residual, linear);
    product.accumulate = true;
    return product;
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

/* ---- The model ---- */

static void embed(const struct pass *p)
{
    p->ops->embed(p->queue, &(struct embed_op){.out = p->scratch->residual,
                                               .table = p->program->ends->embedding,
                                               .last_drawn = p->program->tables.last_drawn,
                                               .step = p->step});
    book_time(p, OPERATION_embed);
}

static void add_attention(const struct pass *p, const struct layer_weights *layer,
                          const struct layer_cache *cache)
{
    const struct attention_weights *w = &layer->attention;
    const struct config *config = p->config;
    const struct tables *tables = &p->program->tables;
    float *q = p->scratch->attention.q, *k = p->scratch->attention.k, *v = p->scratch->attention.v;
    float *mixed = p->scratch->attention.mixed;
    struct kv_cache kv = {cache->keys, cache->values, p->pages};

    MULTIPLY(p, matmul_qkv, w->out.weight, normed_residual(p, layer->mixer_norm), into(q, &w->q),
             into(k, &w->k), into(v, &w->v));

    p->ops->rope_store(p->queue, &(struct rope_store_op){.q = q,
                                                         .k = k,
                                                         .v = v,
                                                         .q_norm = w->q_norm,
                                                         .k_norm = w->k_norm,
                                                         .epsilon = config->epsilon,
                                                         .turns = tables->rope_turns,
                                                         .n_pairs = config->n_rope_pairs,
                                                         .halves = config->architecture->rotates_halves,
                                                         .magnitude = config->rope_magnitude,
                                                         .shape = p->program->dims->attention,
                                                         .cache = kv,
                                                         .step = p->step});
    book_time(p, OPERATION_rope_store);

    p->ops->attention(p->queue,
                      &(struct attention_op){.out = mixed,
                                             .q = q,
                                             .scale = 1 / sqrtf((float)config->head_size),
                                             .on_tensor_cores = p->program->route.tensor_attention,
                                             .skip_unit_rescale = is_selected(p, SELECT_UNIT_RESCALE),
                                             .rescales_skipped = &tables->counters->rescales_skipped,
                                             .shape = p->program->dims->attention,
                                             .cache = kv,
                                             .step = p->step,
                                             .scratch = p->scratch->workspace});
    book_time(p, OPERATION_attention);

    MULTIPLY(p, matmul_attention_out, layer->gate.weight, rows_of(p, mixed, attention_width(config)),
             onto_residual(p, &w->out));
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
    MULTIPLY(p, matmul_delta_out, layer->gate.weight, gated, onto_residual(p, &w->out));
}

static void add_swiglu(const struct pass *p, const struct layer_weights *layer, struct matrix upcoming)
{
    float *gate = p->scratch->ffn.gate, *up = p->scratch->ffn.up;
    MULTIPLY(p, matmul_ffn_up, layer->down.weight, normed_residual(p, layer->ffn_norm),
             into(gate, &layer->gate), into(up, &layer->up));

    struct input gated = rows_of(p, up, p->config->n_feed_forward);
    gated.gate = gate;
    MULTIPLY(p, matmul_ffn_down, upcoming, gated, onto_residual(p, &layer->down));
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
}

/* Also for a step with no outputs, whose tokens the penalties may need later. */
static void sample(const struct pass *p)
{
    const struct tables *tables = &p->program->tables;
    p->ops->sample(p->queue, &(struct sample_op){.results = p->scratch->results,
                                                 .alternatives = p->scratch->alternatives,
                                                 .logits = p->scratch->end.logits,
                                                 .n_vocab = p->config->n_vocab,
                                                 .tokens = tables->tokens,
                                                 .pages = p->pages,
                                                 .last_drawn = tables->last_drawn,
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
    if (stage->range.is_first)
        embed(p);
    for (int32_t l = stage->range.first_layer; l < stage->range.first_layer + stage->range.n_layers; l++) {
        if (p->config->is_recurrent[l])
            add_delta_net(p, &stage->weights[l], &stage->caches[l]);
        else
            add_attention(p, &stage->weights[l], &stage->caches[l]);
        add_swiglu(p, &stage->weights[l], matrix_after(p, l));
    }
    if (stage->range.is_last && step.shape.max_outputs)
        compute_logits(p);
    if (stage->range.is_last)
        sample(p);
    if (stage->range.is_last && step.shape.has_sums)
        pool(p);
}

/* ---- Prefixes ---- */

static void copy_item(struct queue *queue, void *pool, size_t item_bytes, int32_t to, int32_t from)
{
    if (pool && from >= 0)
        queue->device->api->copy(queue, (char *)pool + to * item_bytes, (char *)pool + from * item_bytes,
                                 item_bytes);
}

void copy_prefix(const void *program, struct queue *queue, const struct admission *admission)
{
    const struct program *stage = program;
    const struct attention_shape *shape = &stage->dims->attention;
    size_t state_bytes = delta_state_floats(&stage->dims->config->delta) * sizeof(float);
    int32_t to_page = admission->to_page, from_page = admission->from_page;
    for (int32_t l = stage->range.first_layer; l < stage->range.first_layer + stage->range.n_layers; l++) {
        const struct layer_cache *cache = &stage->caches[l];
        copy_item(queue, cache->state, state_bytes, admission->slot, admission->from_slot);
        copy_item(queue, cache->keys, kv_page_bytes(shape, shape->key_type), to_page, from_page);
        copy_item(queue, cache->values, kv_page_bytes(shape, shape->value_type), to_page, from_page);
    }
    copy_item(queue, stage->tables.tokens, PAGE_TOKENS * sizeof(int32_t), to_page, from_page);
}

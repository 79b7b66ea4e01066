/* The half of a layer that takes each row alone: a dense FFN, experts, or both. */
#include "engine/model/pass/parts.h"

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

/* Whether it pays to guess at the next layer's experts. */
static bool guesses_next_experts(const struct pass *p, const struct layer *l)
{
    const struct program *stage = p->program;
    const struct experts_shape *shape = &p->config->experts;
    return stage->dims->guesses_experts && l->index + 1 < stage->range.end_layer &&
           l[1].experts.gate.weight.is_on_host && p->step.shape.max_rows == 1 &&
           stage->expert_cache.n_frames > shape->n_experts + shape->n_used;
}

/* Adds the experts that the scores choose, and any shared one, times σ(shared_scores) unless those are NULL.
 */
static void add_chosen_experts(const struct pass *p, const struct layer *l, struct addition to,
                               struct input input, const float *scores, const float *shared_scores)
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

void add_ffn(const struct pass *p, const struct layer *l, struct addition to)
{
    if (!l->config->has_experts)
        add_feed_forward(p, l, to);
    else
        (l->config->sharing == SHARED_APART ? add_feed_forward_and_experts : add_experts)(p, l, to);
}

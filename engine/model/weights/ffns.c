/* The tensors of dense FFNs and of experts. */
#include "engine/model/weights/parts.h"

#include <math.h>
#include <stdio.h>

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

static void bind_stacks(struct binder *binder, struct experts_weights *w, int32_t layer, bool needs_bias)
{
    const struct experts_shape *shape = &binder->config->experts;
    int32_t n_hidden = shape->n_hidden;
    struct binding in = {shape->width, n_hidden, shape->n_experts, .is_on_host = layer < binder->n_offloaded};
    struct binding out = {in.n_out, in.n_in, in.n_stacked, .is_on_host = in.is_on_host};
    in.needs_bias = out.needs_bias = needs_bias;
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
    struct binding router = {shape->width, shape->n_experts, .needs_bias = l->config->needs_other_biases,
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
    bind_stacks(binder, w, l->index, router.needs_bias);
    chain_matmul(binder, &w->router);
    binder->latest = NULL; /* only the scores say which weights follow the router */
    chain_matmul(binder, &w->last);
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
    chain_matmul(binder, &l->gate);
    chain_matmul(binder, &l->down);
}

void bind_ffn(struct binder *binder, struct layer *l)
{
    if (l->config->n_hidden)
        bind_feed_forward(binder, l);
    if (l->config->has_experts)
        bind_experts(binder, l);
}

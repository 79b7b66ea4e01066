#include "engine/model/pass/pass.h"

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

void book_time(const struct pass *p, enum operation operation)
{
    struct counters *counters = p->program->tables.counters;
    if (p->program->dims->times_operations)
        p->ops->lap(p->queue, &counters->nanoseconds[p->is_mtp ? OPERATION_mtp : operation],
                    &counters->clock);
}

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

/* A matmul's products go to cuBLAS together, so each must gain by it. F32 weights never go. */
struct blas *blas_for(const struct pass *p, int32_t n_rows, const struct product *products,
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

struct product product_of(const struct linear *linear, float *out)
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

struct addition after_block(const struct pass *p, const float *norm, float *spare)
{
    bool has_streams = p->config->n_streams;
    return (struct addition){has_streams ? p->scratch->block.written : p->residual, norm, spare,
                             .is_first = has_streams};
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

void rescale_rows(const struct pass *p, float *x, int32_t width, float gain, const float *scale)
{
    if (gain != 1 || scale)
        p->ops->rescale(p->queue, &(struct rescale_op){x, gain, 0, width, p->step.shape.max_rows,
                                                       &p->step.counts->n_rows, scale});
}

float *log_of(const struct pass *p, const struct layer *l)
{
    const struct cache_list *list = &p->program->dims->caches;
    return (float *)list->entries[list->first[l->index + 1] - 1].data;
}

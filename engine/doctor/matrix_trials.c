/* Trials of the operations on rows, matrices and experts. */
#include "engine/doctor/operands.h"

#include "engine/model/caches.h"
#include "kernels/capture.h"

static struct matrix place_matrix(struct site *site, enum tensor_type type)
{
    return place_stack(site, type, WIDTH, N_OUT, 1);
}

static struct embed_op plan_embed(struct site *site, struct trial trial)
{
    struct embed_op op = {.table = place_matrix(site, trial.type)};
    op.out = take_zeros(site, sizeof(float) * trial.n_rows * WIDTH);
    op.next_tokens = take_zeros(site, sizeof(int32_t));
    op.step = STEP(site, {.n_rows = trial.n_rows});
    return op;
}

struct output try_embed(struct site *site, struct trial trial)
{
    struct embed_op op = plan_embed(site, trial);
    site->device->ops->embed(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

static struct input plain_input(struct site *site, const float *x, int32_t n_rows)
{
    return (struct input){x, .width = WIDTH, .epsilon = EPSILON, .max_rows = n_rows,
                          .n_rows = &STEP(site, {.n_rows = n_rows}).counts->n_rows};
}

static struct input gated_input(struct site *site, int32_t n_rows)
{
    struct input input = plain_input(site, place_noise(site, n_rows * WIDTH), n_rows);
    input.norm_width = 128;
    input.norm = place_between(site, input.norm_width, 0.5F, 1.5F);
    input.gate = place_noise(site, n_rows * WIDTH);
    return input;
}

/* Whole numbers that reach 127 in every block, under a norm of signs, lose nothing as int8. That leaves a
 * bound below the effect of one wrong weight. */
static struct input lossless_input(struct site *site, int32_t n_rows, int32_t width)
{
    size_t count = (size_t)n_rows * width;
    float *x = stage_bytes(site, count * sizeof *x), *signs = stage_bytes(site, width * sizeof *signs);
    for (size_t i = 0; i < count; i++)
        x[i] = i % 32 == i / 32 % 32 ? 127 : (float)(random_bits(site) % 255) - 127;
    for (int i = 0; i < width; i++)
        signs[i] = random_bits(site) & 1 ? 1 : -1;
    struct input input = plain_input(site, place_bytes(site, x, count * sizeof *x), n_rows);
    input.width = input.norm_width = width;
    input.norm = place_bytes(site, signs, width * sizeof *signs);
    return input;
}

struct output try_form_input(struct site *site, struct trial trial)
{
    struct input input = gated_input(site, trial.n_rows);
    float *out = take_zeros(site, sizeof(float) * trial.n_rows * WIDTH);
    site->device->ops->form_input(site->queue, out, &input);
    return (struct output){out, trial.n_rows, .width = WIDTH};
}

/* The rows as one, since a card has other kernels for a long norm. */
struct output try_long_row(struct site *site, struct trial trial)
{
    int32_t width = trial.n_rows * WIDTH;
    struct input input = plain_input(site, place_noise(site, width), 1);
    input.width = input.norm_width = width;
    input.norm = place_between(site, width, 0.5F, 1.5F);
    float *out = take_zeros(site, sizeof(float) * width);
    site->device->ops->form_input(site->queue, out, &input);
    return (struct output){out, 1, .width = width};
}

static struct matmul_op plan_matmul(struct site *site, struct trial trial, struct input input,
                                    struct product to)
{
    struct matmul_op op = {
        input, {to}, 1, .blas = trial.on_tensor_cores ? site->blas : NULL, .reads_once = true};
    op.scratch = take_zeros(site, site->device->ops->matmul_scratch_bytes(trial.n_rows, input.width));
    return op;
}

static struct output multiply(struct site *site, struct trial trial, struct input input, struct product to)
{
    struct matmul_op op = plan_matmul(site, trial, input, to);
    site->device->ops->matmul(site->queue, &op);
    return (struct output){to.out, trial.n_rows, .width = to.weight.n_out};
}

static struct output multiply_exactly(struct site *site, struct trial trial, int32_t n_in, int32_t n_out)
{
    struct product product = {.weight = place_stack(site, trial.type, n_in, n_out, 1)};
    product.out = take_zeros(site, sizeof(float) * trial.n_rows * n_out);
    product.bias = place_between(site, n_out, -0.2F, 0.2F);
    product.scale = place_between(site, 1, 1.2F, 1.5F);
    return multiply(site, trial, lossless_input(site, trial.n_rows, n_in), product);
}

struct output try_matmul(struct site *site, struct trial trial)
{
    return multiply_exactly(site, trial, WIDTH, N_OUT);
}

/* A card gives each of a few long rows of weights a whole block. */
struct output try_long_matmul(struct site *site, struct trial trial)
{
    return multiply_exactly(site, trial, 5 * WIDTH, 7);
}

/* A card loads such weights one at a time. */
struct output try_ragged_matmul(struct site *site, struct trial trial)
{
    return multiply_exactly(site, trial, WIDTH - 2, N_OUT);
}

/* Each type has a matrix and a row of the output. With no hint, a card takes them as it does small ones. */
static struct output multiply_single_row(struct site *site, struct trial trial, const enum tensor_type *types,
                                         int32_t n_types)
{
    float *out = take_zeros(site, sizeof(float) * n_types * N_OUT);
    struct matmul_op op = plan_matmul(site, trial, lossless_input(site, 1, WIDTH), (struct product){0});
    for (int32_t i = 0; i < n_types; i++)
        op.products[i] = (struct product){out + (size_t)i * N_OUT, place_matrix(site, types[i]),
                                          .bias = place_between(site, N_OUT, -0.2F, 0.2F)};
    op.n_products = n_types;
    op.reads_once = false;
    site->device->ops->matmul(site->queue, &op);
    return (struct output){out, n_types, .width = N_OUT};
}

struct output try_small_matmul(struct site *site, struct trial trial)
{
    return multiply_single_row(site, trial, &trial.type, 1);
}

struct output try_mixed_matmul(struct site *site, struct trial trial)
{
    enum tensor_type types[] = {trial.type, trial.type == TYPE_Q4_K ? TYPE_Q6_K : TYPE_Q4_K};
    return multiply_single_row(site, trial, types, COUNT(types));
}

struct output try_heads(struct site *site, struct trial trial)
{
    enum { N_HEADS = 4, N_RESULTS = N_HEADS * MATRIX_CUT_ROWS };
    struct product product = {.weight = place_stack(site, trial.type, WIDTH / N_HEADS, N_RESULTS, 1)};
    product.out = take_zeros(site, sizeof(float) * trial.n_rows * N_RESULTS);
    struct matmul_op op = plan_matmul(site, trial, lossless_input(site, trial.n_rows, WIDTH), product);
    op.input.norm = NULL;
    op.input.width /= N_HEADS;
    op.n_heads = N_HEADS;
    site->device->ops->matmul(site->queue, &op);
    return (struct output){product.out, trial.n_rows, .width = N_RESULTS};
}

struct output try_gated_matmul(struct site *site, struct trial trial)
{
    struct product product = {.weight = place_matrix(site, trial.type), .accumulate = true};
    product.out = place_between(site, trial.n_rows * N_OUT, -0.5F, 0.5F);
    return multiply(site, trial, gated_input(site, trial.n_rows), product);
}

/* The operations on rows that only some models need: GELU, an addition and a cap. */
struct output try_rescale(struct site *site, struct trial trial)
{
    struct input input = gated_input(site, trial.n_rows);
    input.activation = ACTIVATION_GELU;
    struct rescale_op op = {
        place_noise(site, trial.n_rows * WIDTH), 2, 3, WIDTH, trial.n_rows, .n_rows = input.n_rows};
    site->device->ops->add_input(site->queue, op.x, &input, NULL);
    site->device->ops->rescale(site->queue, &op);
    return (struct output){op.x, trial.n_rows, .width = WIDTH};
}

static struct experts_op plan_experts(struct site *site, struct trial trial, int32_t n_experts,
                                      int32_t n_hidden)
{
    struct experts_op op = {.input = lossless_input(site, trial.n_rows, WIDTH),
                            .shape = {n_experts, 2, WIDTH, n_hidden}};
    const struct op_table *ops = site->device->ops;
    op.scores = place_between(site, (size_t)trial.n_rows * n_experts, -1, 1);
    op.choices = take_zeros(site, ops->choices_bytes(&op.shape, trial.n_rows));
    op.gate.weight = place_stack(site, trial.type, WIDTH, n_hidden, n_experts);
    op.up.weight = place_stack(site, trial.type, WIDTH, n_hidden, n_experts);
    op.down.weight = place_stack(site, trial.type, n_hidden, WIDTH, n_experts);
    op.out = take_zeros(site, sizeof(float) * trial.n_rows * WIDTH);
    op.scratch = take_zeros(site, ops->experts_scratch_bytes(&op.shape, trial.n_rows));
    return op;
}

struct output try_experts(struct site *site, struct trial trial)
{
    struct experts_op op = plan_experts(site, trial, 4, 256);
    site->device->ops->experts(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

/* Routing by groups, with biases and the clamped activation. */
struct output try_biased_experts(struct site *site, struct trial trial)
{
    enum { N_EXPERTS = 8 };
    struct experts_op op = plan_experts(site, trial, N_EXPERTS, 128);
    op.routing = (struct routing){.is_sigmoid = true, .gain = 2.5F, .n_groups = 2, .n_used_groups = 1};
    op.choice_bias = place_between(site, N_EXPERTS, -0.05F, 0.05F);
    op.input.activation = ACTIVATION_CLAMPED;
    struct product *products[3] = {&op.gate, &op.up, &op.down};
    for (int i = 0; i < 3; i++) {
        products[i]->bias = place_between(site, (size_t)N_EXPERTS * products[i]->weight.n_out, -1, 1);
        products[i]->scale = place_between(site, N_EXPERTS, 0.7F, 1.4F);
    }
    site->device->ops->experts(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

/* Returns the bytes of one expert. */
static size_t move_to_host(struct site *site, struct experts_op *op)
{
    struct matrix *stacks[3] = {&op->gate.weight, &op->up.weight, &op->down.weight};
    size_t expert_bytes = 0;
    for (int i = 0; i < 3; i++) {
        size_t pitch = stack_pitch(site->device->ops->matrix_bytes(stacks[i]));
        void *host = stage_bytes(site, op->shape.n_experts * pitch);
        site->device->api->download(site->queue, host, stacks[i]->data, op->shape.n_experts * pitch);
        stacks[i]->data = host;
        stacks[i]->is_on_host = true;
        expert_bytes += pitch;
    }
    return expert_bytes;
}

/* The cache has room for so many layers like this one. */
static struct experts_op plan_pooled_experts(struct site *site, struct trial trial, int32_t n_layers)
{
    struct experts_op op = plan_experts(site, trial, 4, 128);
    struct expert_cache_shape shape = {.n_layers = n_layers, .n_frames = n_layers * op.shape.n_experts};
    shape.frame_bytes = move_to_host(site, &op);
    struct arena measured = {0};
    lay_out_expert_cache(&measured, &op.cache, &op.shape, shape);
    lay_out_expert_cache(&(struct arena){.base = take_zeros(site, measured.used)}, &op.cache, &op.shape,
                         shape);
    op.cache.counts = take_zeros(site, sizeof *op.cache.counts);
    return op;
}

/* One row fetches its own experts, and more rows fetch them all ahead. */
struct output try_expert_cache(struct site *site, struct trial trial)
{
    const struct op_table *ops = site->device->ops;
    struct experts_op op = plan_pooled_experts(site, trial, 1);
    if (trial.n_rows > 1) {
        op.fetching = FETCH_AHEAD;
        ops->fetch_ahead(site->queue, &op);
        ops->fetch_ahead(site->queue, NULL);
    }
    ops->experts(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

/* The second layer is the first with its gate and up exchanged. The guess is right, so its frame is read. */
struct output try_guess(struct site *site, struct trial trial)
{
    struct experts_op first = plan_pooled_experts(site, trial, 2), second = first;
    second.gate = first.up;
    second.up = first.gate;
    second.cache_layer = 1;
    first.guess = (struct guess){second.scores, second.gate.weight, second.up.weight, second.down.weight};
    site->device->ops->experts(site->queue, &first);
    site->device->ops->experts(site->queue, &second);
    return (struct output){second.out, trial.n_rows, .width = WIDTH};
}

struct graph_work {
    struct embed_op embed;
    struct matmul_op matmul;
};

static void enqueue_graph_work(struct queue *queue, const void *context)
{
    const struct graph_work *work = context;
    queue->device->ops->embed(queue, &work->embed);
    queue->device->ops->matmul(queue, &work->matmul);
}

/* The tokens change between two replays, whose products add up. */
struct output try_graph(struct site *site, struct trial trial)
{
    const struct device_api *api = site->device->api;
    struct embed_op embed = plan_embed(site, trial);
    struct step next = STEP(site, {.n_rows = trial.n_rows});
    struct input input = plain_input(site, embed.out, trial.n_rows);
    struct product product = {take_zeros(site, sizeof(float) * trial.n_rows * N_OUT), embed.table,
                              .accumulate = true};

    struct graph_work work = {embed, plan_matmul(site, trial, input, product)};
    struct output output = {product.out, trial.n_rows, .width = N_OUT};
    struct graph *graph;
    if (capture_work(site->queue, enqueue_graph_work, &work, &graph, &output.failure))
        return output;
    api->graph_replay(site->queue, graph);
    api->copy(site->queue, embed.step.counts, next.counts, step_bytes(next.shape));
    api->graph_replay(site->queue, graph);
    api->graph_close(site->device, graph);
    return output;
}

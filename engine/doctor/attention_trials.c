/* Trials of the KV store and of attention. */
#include "engine/doctor/operands.h"

/* Each head size has the norms, gate and pairing of the models that use it. */
static struct rope_store_op plan_rope_store(struct site *site, struct trial trial,
                                            enum tensor_type value_type)
{
    int size = trial.head_size, tail = trial.tail_size;
    struct rope_store_op op = {
        .epsilon = EPSILON,
        .n_pairs = size == 256 || tail ? 32 : size / 2,
        .halves = size > 64 && !tail,
        .magnitude = 1,
        .shape = {6, tail ? 1 : 2, size, size == 256 && !tail, trial.type, value_type, tail},
        .normalises_values = size == 512 && !tail};
    uint64_t *frequencies = stage_bytes(site, op.n_pairs * sizeof *frequencies);
    for (int i = 0; i < op.n_pairs; i++)
        frequencies[i] = (uint64_t)(pow(1e4, -(double)i / op.n_pairs) / (2 * M_PI) * 0x1p64);
    op.frequencies = place_bytes(site, frequencies, op.n_pairs * sizeof *frequencies);
    op.q_norm = size > 64 && !tail ? place_between(site, size, 0.5F, 1.5F) : NULL;
    op.k_norm = size > 64 ? place_between(site, size, 0.5F, 1.5F) : NULL;
    op.cache.keys = take_zeros(site, N_PAGES * kv_page_bytes(&op.shape, trial.type));
    op.cache.values = tail ? NULL : take_zeros(site, N_PAGES * kv_page_bytes(&op.shape, value_type));
    op.cache.pages = place_pages(site);
    return op;
}

/* The output is the part of the queries that turns. */
static struct output store_rows(struct site *site, struct rope_store_op *op, struct step step)
{
    const struct attention_shape *shape = &op->shape;
    int n_rows = step.shape.max_rows, q_width = shape->n_heads * shape->head_size * (1 + shape->gated);
    int tails_width = shape->n_heads * shape->tail_size;
    op->step = step;
    op->q = place_noise(site, n_rows * q_width);
    op->q_tails = tails_width ? place_noise(site, n_rows * tails_width) : NULL;
    op->k = place_noise(site, n_rows * shape->n_kv_heads * key_size(shape));
    op->v = tails_width ? NULL : place_noise(site, n_rows * shape->n_kv_heads * shape->head_size);
    site->device->ops->rope_store(site->queue, op);
    return (struct output){tails_width ? op->q_tails : op->q, n_rows,
                           .width = tails_width ? tails_width : q_width};
}

struct output try_rope_store(struct site *site, struct trial trial)
{
    struct rope_store_op op = plan_rope_store(site, trial, trial.type);
    return store_rows(site, &op, STEP(site, {.n_rows = trial.n_rows, .position = DEPTH}));
}

/* One span lies deep in its context, and one near the start, where a single key counts for much. */
static struct output attend(struct site *site, struct trial trial, enum tensor_type value_type,
                            int32_t window, bool has_sinks)
{
    const struct op_table *ops = site->device->ops;
    struct rope_store_op store = plan_rope_store(site, trial, value_type);
    store_rows(site, &store, STEP(site, {.n_rows = DEPTH}, {.n_rows = 5, .slot = 1}));
    store_rows(site, &store,
               STEP(site, {.n_rows = trial.n_rows, .position = DEPTH},
                    {.n_rows = trial.n_rows, .position = 5, .slot = 1}));

    int n_rows = 2 * trial.n_rows, width = store.shape.n_heads * trial.head_size;
    struct attention_op op = {.q = store.q,
                              .scale = 1 / sqrtf((float)trial.head_size),
                              .window = window,
                              .on_tensor_cores = trial.on_tensor_cores,
                              .skip_unit_rescale = true,
                              .shape = store.shape,
                              .cache = store.cache,
                              .step = store.step,
                              .q_tails = store.q_tails};
    op.sinks = has_sinks ? place_between(site, store.shape.n_heads, 2, 6) : NULL;
    op.out = take_zeros(site, sizeof(float) * n_rows * width);
    op.rescales_skipped = take_zeros(site, sizeof(uint64_t));
    op.scratch = take_zeros(site, ops->attention_scratch_bytes(site->device, &op.shape, n_rows));
    ops->attention(site->queue, &op);
    return (struct output){op.out, n_rows, .width = width};
}

struct output try_attention(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type, 0, false);
}

struct output try_mixed_cache(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type == TYPE_F16 ? TYPE_Q8_0 : TYPE_F16, 0, false);
}

struct output try_window(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type, DEPTH / 3, false);
}

struct output try_sinks(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type, 0, true);
}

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
static struct step place_history(struct site *site)
{
    return STEP(site, {.n_rows = DEPTH}, {.n_rows = 5, .slot = 1});
}

static struct step place_spans(struct site *site, int32_t n_rows)
{
    return STEP(site, {.n_rows = n_rows, .position = DEPTH}, {.n_rows = n_rows, .position = 5, .slot = 1});
}

static struct attention_op plan_attention(struct site *site, struct trial trial, enum tensor_type value_type)
{
    struct rope_store_op store = plan_rope_store(site, trial, value_type);
    store_rows(site, &store, place_history(site));
    store_rows(site, &store, place_spans(site, trial.n_rows));
    return (struct attention_op){.q = store.q,
                                 .scale = 1 / sqrtf((float)trial.head_size),
                                 .on_tensor_cores = trial.on_tensor_cores,
                                 .skip_unit_rescale = true,
                                 .shape = store.shape,
                                 .cache = store.cache,
                                 .step = store.step,
                                 .q_tails = store.q_tails};
}

static struct output attend(struct site *site, struct attention_op op)
{
    const struct op_table *ops = site->device->ops;
    int n_rows = op.step.shape.max_rows, width = op.shape.n_heads * op.shape.head_size;
    op.out = take_zeros(site, sizeof(float) * n_rows * width);
    op.rescales_skipped = take_zeros(site, sizeof(uint64_t));
    op.scratch = take_zeros(site, ops->attention_scratch_bytes(site->device, &op.shape, n_rows));
    ops->attention(site->queue, &op);
    return (struct output){op.out, n_rows, .width = width};
}

struct output try_attention(struct site *site, struct trial trial)
{
    return attend(site, plan_attention(site, trial, trial.type));
}

struct output try_mixed_cache(struct site *site, struct trial trial)
{
    return attend(site, plan_attention(site, trial, trial.type == TYPE_F16 ? TYPE_Q8_0 : TYPE_F16));
}

struct output try_window(struct site *site, struct trial trial)
{
    struct attention_op op = plan_attention(site, trial, trial.type);
    op.window = DEPTH / 3;
    return attend(site, op);
}

struct output try_sinks(struct site *site, struct trial trial)
{
    struct attention_op op = plan_attention(site, trial, trial.type);
    op.sinks = place_between(site, op.shape.n_heads, 2, 6);
    return attend(site, op);
}

/* With these data, each row's last choice beats the next block by far more than rounding could change. */
static struct index_op run_index(struct site *site, int32_t n_rows)
{
    enum { N_HEADS = 4, SIZE = 128, BLOCK_SIZE = 4, N_CHOSEN = 15 };
    const struct op_table *ops = site->device->ops;
    struct index_op op = {plan_rope_store(site, (struct trial){TYPE_F16, .head_size = SIZE}, TYPE_F16),
                          .sparsity = {BLOCK_SIZE, N_CHOSEN}};
    op.heads.shape.n_kv_heads = 1;
    op.chosen = take_zeros(site, sizeof(int32_t) * 2 * n_rows * (N_CHOSEN + 1));
    op.scratch =
        take_zeros(site, ops->index_scratch_bytes(2 * n_rows, SLOT_PAGES * PAGE_TOKENS / BLOCK_SIZE));
    for (int chooses = 0; chooses < 2; chooses++) {
        op.heads.step = chooses ? place_spans(site, n_rows) : place_history(site);
        op.heads.shape.n_heads = chooses ? N_HEADS : 0;
        op.heads.q = chooses ? place_noise(site, (size_t)2 * n_rows * N_HEADS * SIZE) : NULL;
        op.heads.k = place_noise(site, (size_t)op.heads.step.shape.max_rows * SIZE);
        ops->index(site->queue, &op);
    }
    return op;
}

/* Read as floats, the lists are subnormal numbers in proportion to their entries. */
struct output try_index(struct site *site, struct trial trial)
{
    struct index_op op = run_index(site, trial.n_rows);
    return (struct output){(const float *)op.chosen, 2 * trial.n_rows, .width = op.sparsity.n_chosen + 1};
}

struct output try_sparse_attention(struct site *site, struct trial trial)
{
    struct index_op index = run_index(site, trial.n_rows);
    trial.head_size = 256;
    struct attention_op op = plan_attention(site, trial, trial.type);
    op.sparsity = index.sparsity;
    op.chosen = index.chosen;
    return attend(site, op);
}

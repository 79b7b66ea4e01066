/* Attention with the heads of gpt-oss (D64), Llama 3 8B (D128), Qwen3.5 9B (D256), Gemma 4 (D512) and
 * GLM-4.7-Flash (D576, which is latent), and Qwen3.8-Flash-Next's sparse attention. Masked products are not
 * counted. */
#include "tools/bench/kernels/bench.h"

#include <math.h>

enum { N_PAIRS = 32 };

struct attention_work {
    struct rope_store_op store;
    struct attention_op attend;
    struct copies caches; /* each has its keys, then its values */
    size_t keys_bytes;
    struct index_op index;
    struct copies
        lists; /* of chosen blocks, since a launch reads too little of a cache to push it out of the L2 */
};

static struct kv_cache cache_at(const struct attention_work *work, int copy)
{
    char *keys = copy_at(work->caches, copy % work->caches.count);
    return (struct kv_cache){keys, keys + work->keys_bytes, work->store.cache.pages};
}

static void enqueue_attention(struct queue *queue, const void *context, int copy)
{
    const struct attention_work *work = context;
    struct attention_op op = work->attend;
    op.cache = cache_at(work, copy);
    op.chosen = work->lists.count ? copy_at(work->lists, copy) : NULL;
    queue->device->ops->attention(queue, &op);
}

static void enqueue_store(struct queue *queue, const void *context, int copy)
{
    const struct attention_work *work = context;
    struct rope_store_op op = work->store;
    op.cache = cache_at(work, copy);
    queue->device->ops->rope_store(queue, &op);
}

static size_t query_row_floats(const struct attention_shape *shape)
{
    return (size_t)shape->n_heads * shape->head_size * (shape->gated ? 2 : 1);
}

static float *random_tails(struct bench *bench, const struct attention_shape *shape, size_t n_rows)
{
    return shape->tail_size ? device_normals(bench, n_rows * shape->n_heads * shape->tail_size, 1) : NULL;
}

/* Latent keys are the values too. */
static int count_caches(const struct attention_shape *shape)
{
    return shape->tail_size ? 1 : 2;
}

/* All but the caches, to store the first n_tokens of each sequence. */
static struct attention_work plan_store(struct bench *bench, struct attention_shape shape, int32_t n_spans,
                                        int32_t n_tokens)
{
    struct error err;
    require_ok(bench->device->ops->check_attention(&shape, &err), &err);
    int32_t pages_per_slot = (n_tokens + PAGE_TOKENS - 1) / PAGE_TOKENS;
    size_t n_rows = (size_t)n_spans * n_tokens, kv_floats = n_rows * shape.n_kv_heads * key_size(&shape);
    uint64_t frequencies[N_PAIRS];
    for (int i = 0; i < N_PAIRS; i++)
        frequencies[i] = (uint64_t)(pow(1e7, -(double)i / N_PAIRS) / (2 * M_PI) * 0x1p64);

    return (struct attention_work){
        .store = {.q = device_zeros(bench, n_rows * query_row_floats(&shape) * sizeof(float)),
                  .k = device_normals(bench, kv_floats, 1),
                  .v = device_normals(bench, kv_floats, 1),
                  .frequencies = device_copy_of(bench, frequencies, sizeof frequencies),
                  .n_pairs = N_PAIRS,
                  .halves = true,
                  .magnitude = 1,
                  .q_tails = random_tails(bench, &shape, n_rows),
                  .shape = shape,
                  .cache.pages = device_pages(bench, n_spans, pages_per_slot),
                  .step = device_step(bench, n_spans, n_tokens, 0, (struct sampling){0})},
        .keys_bytes = kv_page_bytes(&shape, shape.key_type) * n_spans * pages_per_slot,
    };
}

static struct attention_work fill_caches(struct bench *bench, struct attention_shape shape, int32_t n_spans,
                                         int32_t n_tokens)
{
    struct attention_work work = plan_store(bench, shape, n_spans, n_tokens);
    work.caches = device_copies(bench, count_caches(&shape) * work.keys_bytes);
    for (int copy = 0; copy < work.caches.count; copy++)
        enqueue_store(bench->queue, &work, copy);
    return work;
}

static struct attention_op plan_attention(struct bench *bench, struct attention_shape shape, int32_t n_spans,
                                          int32_t n_rows, int32_t depth)
{
    int32_t max_rows = n_spans * n_rows;
    size_t width = (size_t)shape.n_heads * shape.head_size;
    return (struct attention_op){
        .out = device_zeros(bench, max_rows * width * sizeof(float)),
        .q = device_normals(bench, max_rows * query_row_floats(&shape), 1),
        .q_tails = random_tails(bench, &shape, max_rows),
        .scale = 1 / sqrtf((float)shape.head_size),
        .skip_unit_rescale = true,
        .rescales_skipped = device_zeros(bench, sizeof(uint64_t)),
        .shape = shape,
        .step = device_step(bench, n_spans, n_rows, depth, (struct sampling){0}),
        .scratch =
            device_zeros(bench, bench->device->ops->attention_scratch_bytes(bench->device, &shape, max_rows)),
    };
}

/* Each head has n_scores, of n_read tokens in all. */
static void measure_attention(struct bench *bench, const struct attention_work *work, double n_scores,
                              double n_read)
{
    const struct attention_shape *shape = &work->attend.shape;
    double token_bytes = count_caches(shape) * (double)kv_page_bytes(shape, shape->key_type) / PAGE_TOKENS;
    measure(bench, &(struct work){enqueue_attention, work,
                                  work->lists.count ? work->lists.count : work->caches.count,
                                  2 * n_scores * shape->n_heads * (key_size(shape) + shape->head_size),
                                  token_bytes * n_read, UNIT_HFMA2});
}

/* A window, if there is one, is no longer than the depth. */
static void run_window(struct bench *bench, const char *group, struct attention_shape shape, int32_t n_spans,
                       int32_t n_rows, int32_t depth, int32_t window)
{
    if (!begin_case(bench, "%s/D%d_%s/%s_%d@%d", group, key_size(&shape), type_info(shape.key_type)->name,
                    n_spans > 1 ? "spans" : "rows", n_spans * n_rows, depth))
        return;
    struct attention_work work = fill_caches(bench, shape, n_spans, depth + n_rows);
    work.attend = plan_attention(bench, shape, n_spans, n_rows, depth);
    work.attend.window = window;
    double n_scores = n_spans * n_rows * (window ? window : depth + (n_rows + 1) / 2.0);
    measure_attention(bench, &work, n_scores, n_spans * (n_rows + (window ? window - 1 : depth)));
}

static void run_attention(struct bench *bench, const char *group, struct attention_shape shape,
                          int32_t n_spans, int32_t n_rows, int32_t depth)
{
    run_window(bench, group, shape, n_spans, n_rows, depth, 0);
}

static void run_store(struct bench *bench, struct attention_shape shape, int32_t n_rows)
{
    if (!begin_case(bench, "rope_store/D%d_%s/rows_%d", key_size(&shape), type_info(shape.key_type)->name,
                    n_rows))
        return;
    struct attention_work work = fill_caches(bench, shape, 1, n_rows);
    double row_bytes = 2.0 * sizeof(float) * (shape.n_heads + shape.n_kv_heads) * key_size(&shape);
    measure(bench, &(struct work){enqueue_store, &work, work.caches.count, 0, row_bytes * n_rows, UNIT_FFMA});
}

/* ---- Sparse attention ---- */

enum { INDEX_HEADS = 4, INDEX_SIZE = 128 };
static const struct sparsity sparsity = {4, 512};

static void enqueue_index(struct queue *queue, const void *context, int copy)
{
    const struct attention_work *work = context;
    struct index_op op = work->index;
    op.heads.cache = cache_at(work, copy);
    queue->device->ops->index(queue, &op);
}

static size_t list_bytes(int32_t n_rows)
{
    return sizeof(int32_t) * n_rows * (sparsity.n_chosen + 1);
}

/* A launch reads one key of each block. Its queries change in place, and their norm keeps their size. */
static struct attention_work fill_indexer(struct bench *bench, int32_t n_rows, int32_t depth)
{
    struct attention_shape shape = {1, 1, INDEX_SIZE, false, TYPE_F16, .value_type = TYPE_F16};
    struct attention_work work = plan_store(bench, shape, 1, depth + n_rows);
    work.caches = copies_read_in_part(bench, work.keys_bytes, work.keys_bytes / sparsity.block_size);
    work.index = (struct index_op){work.store, .sparsity = sparsity};
    struct rope_store_op *heads = &work.index.heads;
    float ones[INDEX_SIZE];
    for (int i = 0; i < INDEX_SIZE; i++)
        ones[i] = 1;
    heads->q_norm = heads->k_norm = device_copy_of(bench, ones, sizeof ones);
    heads->shape.n_heads = 0;
    for (int copy = 0; copy < work.caches.count; copy++)
        enqueue_index(bench->queue, &work, copy);

    int32_t max_blocks = heads->cache.pages.pages_per_slot * PAGE_TOKENS / sparsity.block_size;
    heads->shape.n_heads = INDEX_HEADS;
    heads->step = device_step(bench, 1, n_rows, depth, (struct sampling){0});
    work.index.scratch = device_zeros(bench, bench->device->ops->index_scratch_bytes(n_rows, max_blocks));
    return work;
}

static void run_index(struct bench *bench, int32_t n_rows, int32_t depth)
{
    if (!begin_case(bench, "index/rows_%d@%d", n_rows, depth))
        return;
    struct attention_work work = fill_indexer(bench, n_rows, depth);
    work.index.heads.q = device_normals(bench, (size_t)n_rows * INDEX_HEADS * INDEX_SIZE, 1);
    work.index.chosen = device_zeros(bench, list_bytes(n_rows));
    double n_values = (depth + n_rows / 2.0) / sparsity.block_size * INDEX_SIZE;
    measure(bench,
            &(struct work){enqueue_index, &work, work.caches.count, 2 * n_values * INDEX_HEADS * n_rows,
                           n_values * sizeof(uint16_t), UNIT_FFMA});
}

/* Each list has queries of its own. Random ones choose unrelated blocks, which is the worst case. */
static void choose_at_random(struct bench *bench, struct copies lists, int32_t n_rows, int32_t depth)
{
    struct attention_work work = fill_indexer(bench, n_rows, depth);
    size_t q_floats = (size_t)n_rows * INDEX_HEADS * INDEX_SIZE;
    work.index.heads.q = device_normals(bench, lists.count * q_floats, 1);
    for (int copy = 0; copy < lists.count; copy++, work.index.heads.q += q_floats) {
        work.index.chosen = copy_at(lists, copy);
        enqueue_index(bench->queue, &work, 0);
    }
}

static void run_sparse(struct bench *bench, enum tensor_type type, int32_t n_rows, int32_t depth)
{
    if (!begin_case(bench, "sparse/D256_%s/rows_%d@%d", type_info(type)->name, n_rows, depth))
        return;
    struct attention_shape shape = {2, 2, 256, false, type, .value_type = type};
    struct attention_work work = fill_caches(bench, shape, 1, depth + n_rows);
    double n_scores = (double)n_rows * count_seen(sparsity, depth), n_read = fmin(n_scores, depth + n_rows);
    work.lists = copies_read_in_part(bench, list_bytes(n_rows),
                                     (size_t)(n_read / PAGE_TOKENS) * 2 * kv_page_bytes(&shape, type));
    choose_at_random(bench, work.lists, n_rows, depth);
    shape.n_heads = 24, shape.gated = true; /* only now, or filling would need gigabytes of queries */
    work.attend = plan_attention(bench, shape, 1, n_rows, depth);
    work.attend.sparsity = sparsity;
    measure_attention(bench, &work, n_scores, n_read);
}

void bench_attention(struct bench *bench)
{
    static const struct attention_shape shapes[] = {
        {32, 8, 128, false, TYPE_F16, .value_type = TYPE_F16},
        {32, 8, 128, false, TYPE_Q8_0, .value_type = TYPE_Q8_0},
        {16, 4, 256, true, TYPE_F16, .value_type = TYPE_F16},
        {16, 4, 256, true, TYPE_Q8_0, .value_type = TYPE_Q8_0},
        {16, 4, 256, true, TYPE_Q4_0, .value_type = TYPE_Q4_0},
        {64, 8, 64, false, TYPE_F16, .value_type = TYPE_F16},
        {16, 1, 512, false, TYPE_F16, .value_type = TYPE_F16},
        {16, 1, 512, false, TYPE_Q8_0, .value_type = TYPE_Q8_0},
        {20, 1, 512, false, TYPE_F16, TYPE_F16, 64},
        {20, 1, 512, false, TYPE_Q8_0, TYPE_Q8_0, 64},
    };
    static const int32_t depths[] = {0, 8192, 32768};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int d = 0; d < COUNT(depths); d++)
            run_attention(bench, "prefill", shapes[s], 1, 512, depths[d]);
    for (int32_t n_rows = 2; n_rows < 512; n_rows *= 2)
        run_attention(bench, "sweep/prefill", shapes[2], 1, n_rows, 32768);
    for (int s = 0; s < COUNT(shapes); s++) {
        for (int d = 0; d < COUNT(depths); d++)
            run_attention(bench, "decode", shapes[s], 1, 1, depths[d]);
        run_attention(bench, "decode", shapes[s], 32, 1, 128);
    }
    for (int s = 2; s < COUNT(shapes); s++) {
        run_window(bench, "window_1024", shapes[s], 1, 512, 8192, 1024);
        run_window(bench, "window_1024", shapes[s], 1, 1, 8192, 1024);
        run_store(bench, shapes[s], 1);
        run_store(bench, shapes[s], 512);
    }
    for (int i = 0; i < 4; i++) {
        int32_t n_rows = i % 2 ? 512 : 1, depth = i / 2 ? 250000 : 8192;
        run_index(bench, n_rows, depth);
        run_sparse(bench, TYPE_F16, n_rows, depth);
        run_sparse(bench, TYPE_Q8_0, n_rows, depth);
    }
}

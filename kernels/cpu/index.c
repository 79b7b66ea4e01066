/* The indexer of sparse attention. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"
#include "kernels/kv_blocks.h"

#include <stdlib.h>
#include <string.h>

static uint16_t *key_at(const struct rope_store_op *op, int32_t slot, size_t position)
{
    return (uint16_t *)op->cache.keys + paged_index(op->cache.pages, slot, position) * op->shape.head_size;
}

/* A task a span, since a block's last row reads the others'. */
static void store_span(const void *context, size_t task, float *workspace)
{
    const struct index_op *op = context;
    const struct rope_store_op *heads = &op->heads;
    const struct step_span *span = &heads->step.spans[task];
    size_t size = heads->shape.head_size;
    float *mean = workspace, *raw = mean + size;
    for (int32_t t = 0, block_size = op->sparsity.block_size; t < span->n_rows; t++) {
        int32_t position = span->position + t, start = position + 1 - block_size;
        encode_head(key_at(heads, span->slot, position), TYPE_F16, heads->k + (span->first_row + t) * size,
                    size);
        if ((position + 1) % block_size)
            continue;
        memset(mean, 0, size * sizeof *mean);
        for (int32_t p = start; p <= position; p++) {
            decode_blocks(raw, TYPE_F16, key_at(heads, span->slot, p), size);
            for (size_t i = 0; i < size; i++)
                mean[i] += raw[i] / (float)block_size;
        }
        cpu_rotate_at(mean, heads->k_norm, start, heads, raw);
        encode_head(key_at(heads, span->slot, position), TYPE_F16, mean, size);
    }
}

struct candidate {
    float score;
    int32_t block;
};

static int by_position(const void *left, const void *right)
{
    return ((const struct candidate *)left)->block - ((const struct candidate *)right)->block;
}

static int by_score(const void *left, const void *right)
{
    float a = ((const struct candidate *)left)->score, b = ((const struct candidate *)right)->score;
    return a != b ? (a < b) - (a > b) : by_position(left, right);
}

static void choose_for_row(const void *context, size_t r, float *workspace)
{
    const struct index_op *op = context;
    const struct rope_store_op *heads = &op->heads;
    struct step_row row = heads->step.rows[r];
    size_t size = heads->shape.head_size, n_heads = heads->shape.n_heads,
           block_size = op->sparsity.block_size;
    size_t n_blocks = (row.position + 1) / block_size, n_chosen = min_size(n_blocks, op->sparsity.n_chosen);
    float *key = workspace, *dots = key + size;
    struct candidate *candidates = (struct candidate *)(dots + n_heads);
    for (size_t b = 0; b < n_blocks; b++) {
        decode_blocks(key, TYPE_F16, key_at(heads, row.slot, (b + 1) * block_size - 1), size);
        memset(dots, 0, n_heads * sizeof *dots);
        add_dots(dots, 1, (struct vectors){heads->q + r * n_heads * size, n_heads, size},
                 (struct vectors){key, 1, 0}, size);
        candidates[b] = (struct candidate){0, (int32_t)b};
        for (size_t h = 0; h < n_heads; h++)
            candidates[b].score += fmaxf(0, dots[h]);
    }
    qsort(candidates, n_blocks, sizeof *candidates, by_score);
    qsort(candidates, n_chosen, sizeof *candidates, by_position);
    int32_t *chosen = op->chosen + r * (op->sparsity.n_chosen + 1);
    for (size_t i = 0; i < n_chosen; i++)
        chosen[i] = (int32_t)paged_index(heads->cache.pages, row.slot, candidates[i].block * block_size);
    if ((row.position + 1) % block_size)
        chosen[n_chosen] = (int32_t)paged_index(heads->cache.pages, row.slot, n_blocks * block_size);
}

static enum status run_index(struct cpu_device *device, const void *args, struct error *err)
{
    const struct index_op *op = args;
    const struct rope_store_op *heads = &op->heads;
    const struct step *step = &heads->step;
    size_t size = heads->shape.head_size, max_rows = step->shape.max_rows,
           n_lists = heads->shape.n_heads ? max_rows : 0;
    size_t max_blocks = (size_t)heads->cache.pages.pages_per_slot * PAGE_TOKENS / op->sparsity.block_size;
    if (cpu_check_step(device, "index", step, err) ||
        cpu_check_pages(device, "index", step, heads->cache.pages,
                        (struct region){"keys", heads->cache.keys, kv_page_bytes(&heads->shape, TYPE_F16)},
                        err) ||
        CHECK_REGIONS(device, "index", err, {"k", heads->k, max_rows * size * sizeof(float)},
                      {"k_norm", heads->k_norm, size * sizeof(float)},
                      {"chosen", op->chosen, n_lists * (op->sparsity.n_chosen + 1) * sizeof(int32_t)}) ||
        thread_pool_run(device->pool, store_span, op, step->counts->n_spans, 2 * size, err))
        return err->status;
    return thread_pool_run(device->pool, choose_for_row, op, n_lists ? step->counts->n_rows : 0,
                           size + heads->shape.n_heads + 2 * max_blocks, err);
}

void cpu_index(struct queue *queue, const struct index_op *op)
{
    struct rope_store_op queries = op->heads;
    queries.shape.n_kv_heads = 0;
    if (queries.shape.n_heads)
        cpu_rope_store(queue, &queries);
    cpu_enqueue(queue, run_index, op, sizeof *op);
}

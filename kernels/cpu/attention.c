/* Causal attention. A task takes some rows of one span, with all the query heads of one KV head, and walks
 * the span's pages with a running softmax, so that each page is decoded once for all those queries. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"
#include "kernels/kv_blocks.h"

#include <string.h>

enum { TILE_ROWS = 64 };

struct tile {
    const struct attention_op *op;
    size_t first_row, position, kv_head;
    int32_t slot;
    size_t n_rows, group, n_queries; /* query i is head i % group of row i / group */
    size_t head_size;                /* with any tail, which goes through the sums as well */

    float *queries, *sums;  /* [query][head_size] */
    float *weights;         /* [query][PAGE_TOKENS] */
    float *greatest, *mass; /* [query]: of the scores so far, and of exp(score − greatest) */
    float *page;            /* [PAGE_TOKENS][head_size] */
    float *columns;         /* [head_size][PAGE_TOKENS] */
    uint64_t rescales_skipped;
};

static size_t workspace_floats(const struct attention_shape *shape)
{
    size_t n_queries = (size_t)TILE_ROWS * (shape->n_heads / shape->n_kv_heads), size = key_size(shape);
    return n_queries * (2 * size + PAGE_TOKENS + 2) + 2 * size * PAGE_TOKENS;
}

static void lay_out(struct tile *t, float *workspace)
{
    t->page = workspace;
    t->columns = t->page + PAGE_TOKENS * t->head_size;
    t->weights = t->columns + PAGE_TOKENS * t->head_size;
    t->queries = t->weights + t->n_queries * PAGE_TOKENS;
    t->sums = t->queries + t->n_queries * t->head_size;
    t->greatest = t->sums + t->n_queries * t->head_size;
    t->mass = t->greatest + t->n_queries;
}

/* A query's index among all the heads of the step. */
static size_t step_head(const struct tile *t, size_t query)
{
    return (t->first_row + query / t->group) * t->op->shape.n_heads + t->kv_head * t->group +
           query % t->group;
}

static size_t window_start(const struct attention_op *op, size_t position)
{
    return op->window && position >= (size_t)op->window ? position + 1 - op->window : 0;
}

/* Tokens [first, end) of a page. */
struct token_range {
    size_t first, end;
};

/* What n_rows rows from `position` see of the page at `start`, between them. */
static struct token_range visible(const struct tile *t, size_t start, size_t position, size_t n_rows)
{
    size_t first = window_start(t->op, position), end = position + n_rows;
    return (struct token_range){first > start ? min_size(PAGE_TOKENS, first - start) : 0,
                                end > start ? min_size(PAGE_TOKENS, end - start) : 0};
}

static void decode_page(struct tile *t, const void *pages, enum tensor_type type, size_t start,
                        struct token_range tokens)
{
    const struct attention_op *op = t->op;
    size_t run = op->chosen ? op->sparsity.block_size : PAGE_TOKENS;
    memset(t->page, 0, tokens.first * t->head_size * sizeof(float));
    for (size_t i = tokens.first; i < tokens.end; i += run) {
        size_t index =
            op->chosen ? (size_t)op->chosen[t->first_row * (op->sparsity.n_chosen + 1) + (start + i) / run]
                       : paged_index(op->cache.pages, t->slot, start + i);
        decode_blocks(t->page + i * t->head_size, type,
                      (const char *)pages + kv_offset(&op->shape, type, index, t->kv_head),
                      min_size(run, tokens.end - i) * t->head_size);
    }
}

/* Turns a query's products with the page's keys into weights, which are 0 for the keys it may not see. */
static void weigh_keys(struct tile *t, size_t query, struct token_range seen)
{
    float *weights = t->weights + query * PAGE_TOKENS, greatest = t->greatest[query];
    memset(weights, 0, seen.first * sizeof(float));
    memset(weights + seen.end, 0, (PAGE_TOKENS - seen.end) * sizeof(float));
    if (seen.first == seen.end) /* before a query's first key, the factor would be exp(−∞ + ∞) */
        return;
    for (size_t i = seen.first; i < seen.end; i++)
        if (weights[i] > greatest)
            greatest = weights[i];

    float factor = expf(t->greatest[query] - greatest), mass = 0;
    if (factor == 1 && t->op->skip_unit_rescale)
        t->rescales_skipped++;
    else
        for (size_t d = 0; d < t->head_size; d++)
            t->sums[query * t->head_size + d] *= factor;

    for (size_t i = seen.first; i < seen.end; i++)
        weights[i] = expf(weights[i] - greatest);
    for (size_t i = seen.first; i < seen.end; i++)
        mass += weights[i];
    t->mass[query] = t->mass[query] * factor + mass;
    t->greatest[query] = greatest;
}

static void attend_to_page(struct tile *t, size_t start)
{
    const struct attention_op *op = t->op;
    size_t size = t->head_size;
    struct token_range tokens = visible(t, start, t->position, t->n_rows);

    decode_page(t, op->cache.keys, op->shape.key_type, start, tokens);
    memset(t->weights, 0, t->n_queries * PAGE_TOKENS * sizeof(float));
    add_dots(t->weights, PAGE_TOKENS, (struct vectors){t->queries, t->n_queries, size},
             (struct vectors){t->page, tokens.end, size}, size);
    for (size_t query = 0; query < t->n_queries; query++)
        weigh_keys(t, query, visible(t, start, t->position + query / t->group, 1));

    /* Padded to a whole page, so that the order of a sum does not depend on where the span ends. */
    if (!op->shape.tail_size)
        decode_page(t, op->cache.values, op->shape.value_type, start, tokens);
    for (size_t d = 0; d < size; d++)
        for (size_t i = 0; i < PAGE_TOKENS; i++)
            t->columns[d * PAGE_TOKENS + i] = i < tokens.end ? t->page[i * size + d] : 0;
    add_dots(t->sums, size, (struct vectors){t->weights, t->n_queries, PAGE_TOKENS},
             (struct vectors){t->columns, size, PAGE_TOKENS}, PAGE_TOKENS);
}

static void attend(struct tile *t)
{
    const struct attention_op *op = t->op;
    size_t size = t->head_size, pitch = query_pitch(&op->shape), out_size = op->shape.head_size;
    for (size_t query = 0; query < t->n_queries; query++) {
        size_t head = step_head(t, query);
        for (size_t d = 0; d < size; d++) {
            float q = d < out_size ? op->q[head * pitch + d]
                                   : op->q_tails[head * op->shape.tail_size + d - out_size];
            t->queries[query * size + d] = q * op->scale;
            t->sums[query * size + d] = 0;
        }
        t->greatest[query] = op->sinks ? op->sinks[head % op->shape.n_heads] : -INFINITY;
        t->mass[query] = op->sinks != NULL;
    }
    size_t first_page = window_start(op, t->position) / PAGE_TOKENS;
    for (size_t start = first_page * PAGE_TOKENS; start < t->position + t->n_rows; start += PAGE_TOKENS)
        attend_to_page(t, start);
    for (size_t query = 0; query < t->n_queries; query++) {
        size_t head = step_head(t, query);
        if (is_spread(op->shape.value_type))
            hadamard(t->sums + query * size, size);
        for (size_t d = 0; d < out_size; d++) {
            float gate = op->shape.gated ? sigmoid(op->q[head * pitch + size + d]) : 1;
            op->out[head * out_size + d] = t->sums[query * size + d] / t->mass[query] * gate;
        }
    }
    if (op->rescales_skipped)
        __atomic_fetch_add(op->rescales_skipped, t->rescales_skipped, __ATOMIC_RELAXED);
}

/* A narrow step's rows go one by one, or a wrong draft's NaN would reach the rows before it. */
static size_t tile_rows(const struct attention_op *op)
{
    return is_narrow(op->step.shape) || op->chosen ? 1 : TILE_ROWS;
}

static size_t count_tiles(const struct attention_op *op, const struct step_span *span)
{
    return (span->n_rows + tile_rows(op) - 1) / tile_rows(op);
}

static void attend_task(const void *context, size_t task, float *workspace)
{
    const struct attention_op *op = context;
    const struct step_span *span = op->step.spans;
    size_t index = task / op->shape.n_kv_heads;
    for (; index >= count_tiles(op, span); span++)
        index -= count_tiles(op, span);
    struct tile t = {
        .op = op,
        .first_row = span->first_row + index * tile_rows(op),
        .position = span->position + index * tile_rows(op),
        .kv_head = task % op->shape.n_kv_heads,
        .slot = span->slot,
        .n_rows = min_size(tile_rows(op), span->n_rows - index * tile_rows(op)),
        .group = op->shape.n_heads / op->shape.n_kv_heads,
        .head_size = key_size(&op->shape),
    };
    if (op->chosen) /* the keys that the row sees then count as the only positions */
        t.position = count_seen(op->sparsity, (int32_t)t.position) - 1;
    t.n_queries = t.n_rows * t.group;
    lay_out(&t, workspace);
    attend(&t);
}

static enum status run_attention(struct cpu_device *device, const void *args, struct error *err)
{
    const struct attention_op *op = args;
    const struct attention_shape *shape = &op->shape;
    size_t max_heads = (size_t)op->step.shape.max_rows * shape->n_heads;
    if (op->window < 0)
        return fail(err, ERR_DEVICE, "attention: a window of %d positions", op->window);
    if (cpu_check_cache(device, "attention", &op->step, shape, &op->cache, err) ||
        CHECK_REGIONS(
            device, "attention", err, {"out", op->out, max_heads * shape->head_size * sizeof(float)},
            {"q", op->q, max_heads * query_pitch(shape) * sizeof(float)},
            {"q_tails", op->q_tails, max_heads * shape->tail_size * sizeof(float)},
            {"chosen", op->chosen,
             op->chosen ? sizeof(int32_t) * op->step.shape.max_rows * (op->sparsity.n_chosen + 1) : 0},
            {"sinks", op->sinks, op->sinks ? shape->n_heads * sizeof(float) : 0},
            {"rescales_skipped", op->rescales_skipped, op->rescales_skipped ? sizeof(uint64_t) : 0}))
        return err->status;
    size_t n_tiles = 0;
    for (int32_t i = 0; i < op->step.counts->n_spans; i++)
        n_tiles += count_tiles(op, &op->step.spans[i]);
    return thread_pool_run(device->pool, attend_task, op, n_tiles * shape->n_kv_heads,
                           workspace_floats(shape), err);
}

void cpu_attention(struct queue *queue, const struct attention_op *op)
{
    queue->tallies[TALLY_attention_decode] += op->step.shape.has_decodes || tile_rows(op) == 1;
    queue->tallies[TALLY_attention_prefill] += op->step.shape.has_chunks && tile_rows(op) > 1;
    cpu_enqueue(queue, run_attention, op, sizeof *op);
}

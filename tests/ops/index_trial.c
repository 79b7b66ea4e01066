/* Runs the indexer. Its keys and queries are checked against FP64, and its lists against FP64 scores of
 * those. */
#include "tests/ops/attention.h"

#include "kernels/kv_blocks.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <math.h>
#include <string.h>

enum { MAX_STORED_ROWS = 4001 };

struct indexer {
    const struct index_plan *plan;
    struct attention_inputs in;
    struct page_table pages; /* on the host */
    struct index_op op;
    size_t size;
};

static int32_t paged(struct page_table pages, int32_t slot, int32_t position)
{
    return pages.entries[slot * pages.pages_per_slot + position / PAGE_TOKENS] * PAGE_TOKENS +
           position % PAGE_TOKENS;
}

static struct choices no_choices(const struct attention_plan *plan, struct page_table pages)
{
    size_t max_blocks = (size_t)pages.pages_per_slot * PAGE_TOKENS / plan->sparsity.block_size;
    return (struct choices){NULL, HOST_ARRAY(bool, shape_of(&plan->step, 0).max_rows *max_blocks),
                            max_blocks};
}

struct choices random_choices(const struct attention_plan *plan, struct test_pages pages)
{
    struct choices choices = no_choices(plan, pages.host);
    struct step step = planned_step(&plan->step).host;
    int32_t size = plan->sparsity.block_size;
    size_t pitch = plan->sparsity.n_chosen + 1, bytes = step.shape.max_rows * pitch * sizeof(int32_t);
    int32_t *lists = memset(host_zeros(bytes), POISON, bytes);
    for (int32_t r = 0; r < step.counts->n_rows; r++) {
        struct step_row row = step.rows[r];
        int32_t n_blocks = (row.position + 1) / size, n_left = plan->sparsity.n_chosen,
                *list = lists + r * pitch;
        for (int32_t b = 0; b * size <= row.position; b++) {
            if (b < n_blocks && random_below(n_blocks - b) >= n_left)
                continue;
            choices.is_chosen[r * choices.max_blocks + b] = true;
            *list++ = paged(pages.host, row.slot, b * size);
            n_left--;
        }
    }
    choices.lists = device_input(lists, bytes);
    return choices;
}

static void make_raw_key(float *key, const struct indexer *x, int32_t slot, int32_t position)
{
    const struct index_plan *plan = x->plan;
    make_key(key, &x->in, slot, plan->period ? position % plan->period : position, 0);
    key[position % x->size] += plan->jitter * (float)(position % 101);
}

/* ---- Running ---- */

/* From position `end` on, the rows are wrong drafts. */
static void write_keys(const struct indexer *x, float *keys, const struct step *step, int32_t end)
{
    for (int32_t r = 0; r < step->counts->n_rows; r++) {
        struct step_row row = step->rows[r];
        make_raw_key(keys + r * x->size, x, row.slot + (row.position >= end), row.position);
    }
    write_device((float *)x->op.heads.k, keys, step->counts->n_rows * x->size * sizeof *keys);
}

/* Without queries, in steps that grow from one row and so end at each place of a block. */
static void store_history(struct indexer x)
{
    float *keys = HOST_ARRAY(float, MAX_STORED_ROWS *x.size);
    struct test_step step =
        new_step((struct step_shape){MAX_STORED_ROWS, 1, 0, .has_decodes = true, .has_chunks = true});
    x.op.heads.k = device_output("k", MAX_STORED_ROWS * x.size * sizeof *keys);
    x.op.heads.shape.n_heads = 0;
    x.op.heads.step = step.device;
    for (const struct span_plan *span = x.plan->heads.step.spans; span->n_rows; span++) {
        int32_t end = span->position + (x.plan->follows_rejection ? span->n_rows : 0);
        for (int32_t done = 0, n_rows; done < end; done += n_rows) {
            n_rows = done < 4 ? 1 : done - 1 < MAX_STORED_ROWS ? done - 1 : MAX_STORED_ROWS;
            n_rows = n_rows < end - done ? n_rows : end - done;
            plan_step(&step, &(struct step_plan){.spans = {{n_rows, done, span->slot}}});
            send_step(&step);
            write_keys(&x, keys, &step.host, span->position);
            tested.ops->index(tested.queue, &x.op);
        }
    }
}

static size_t list_words(const struct indexer *x)
{
    return x->op.sparsity.n_chosen + 1;
}

/* Returns a host copy of the lists. */
static const int32_t *run_step(struct indexer *x, const struct test_step *step, const float *q)
{
    struct rope_store_op *heads = &x->op.heads;
    int32_t n_rows = step->host.counts->n_rows, max_rows = step->host.shape.max_rows,
            max_blocks = x->pages.pages_per_slot * PAGE_TOKENS / x->op.sparsity.block_size;
    size_t row_bytes = list_words(x) * sizeof(int32_t);
    heads->step = step->device;
    heads->q = padded_input(q, n_rows, max_rows, heads->shape.n_heads * x->size);
    heads->k = device_output("k", max_rows * x->size * sizeof(float));
    write_keys(x, HOST_ARRAY(float, n_rows * x->size), &step->host, INT32_MAX);
    x->op.chosen = device_output("chosen", max_rows * row_bytes);
    x->op.scratch = device_output("scratch", tested.ops->index_scratch_bytes(max_rows, max_blocks));
    tested.ops->index(tested.queue, &x->op);
    const int32_t *lists = read_device(x->op.chosen, max_rows * row_bytes);
    expect_unwritten("chosen", lists, n_rows, max_rows, row_bytes);
    return lists;
}

/* ---- The oracle ---- */

static void read_key(float *key, const struct indexer *x, const uint16_t *cache, int32_t slot,
                     int32_t position)
{
    decode_blocks(key, TYPE_F16, cache + paged(x->pages, slot, position) * x->size, x->size);
}

static void check_keys(const struct indexer *x, const uint16_t *cache, const struct step_span *span)
{
    int32_t block_size = x->op.sparsity.block_size;
    float got[MAX_KEY_SIZE], raw[MAX_KEY_SIZE], mean[MAX_KEY_SIZE] = {0};
    double want[MAX_KEY_SIZE] = {0};
    struct comparison c = {.name = "keys", .axes = {"slot", "position", "column"}};
    for (int32_t p = 0; p < span->position + span->n_rows; p++) {
        uint16_t halves[MAX_KEY_SIZE];
        make_raw_key(raw, x, span->slot, p);
        encode_head(halves, TYPE_F16, raw, x->size);
        decode_blocks(raw, TYPE_F16, halves, x->size);
        for (size_t d = 0; d < x->size; d++)
            mean[d] = (p % block_size ? mean[d] : 0) + raw[d] / (float)block_size;
        read_key(got, x, cache, span->slot, p);
        if ((p + 1) % block_size) {
            EXPECT(memcmp((char *)got, (char *)raw, x->size * sizeof *raw) == 0,
                   "slot %d has another raw key at %d", span->slot, p);
            continue;
        }
        /* F16's rounding, and FP32's of values that stay below 8. */
        rotate_key(want, mean, p + 1 - block_size, &x->in);
        for (int d = 0; d < (int)x->size; d++)
            compare(&c,
                    (struct element){{span->slot, p, d}, got[d], want[d], 0x1p-11 * fabs(want[d]) + 0x1p-17});
    }
    if (span->position + span->n_rows >= block_size)
        conclude(&c);
}

/* Marks the blocks of a list, which must be in order, with any incomplete one last. */
static void read_list(bool *chosen, const int32_t *list, const struct indexer *x, struct step_row row)
{
    struct sparsity sparsity = x->op.sparsity;
    int32_t n_blocks = (row.position + 1) / sparsity.block_size, n_found = 0,
            n_wanted = n_blocks < sparsity.n_chosen ? n_blocks : sparsity.n_chosen;
    for (int32_t b = 0; b < n_blocks && n_found < n_wanted; b++)
        n_found += chosen[b] = list[n_found] == paged(x->pages, row.slot, b * sparsity.block_size);
    /* Attention would read wherever a wrong list points. */
    if (n_found < n_wanted)
        abandon_case("slot %d at %d: entry %d is %d, which is no later block", row.slot, row.position,
                     n_found, list[n_found]);
    if (n_blocks * sparsity.block_size > row.position)
        return;
    chosen[n_blocks] = true;
    if (list[n_found] != paged(x->pages, row.slot, n_blocks * sparsity.block_size))
        abandon_case("slot %d at %d: %d is not the incomplete block", row.slot, row.position, list[n_found]);
}

struct candidate {
    int32_t block;
    double score, bound;
};

static struct candidate score_block(const struct indexer *x, const float *q, const float *key, int32_t block)
{
    struct candidate scored = {.block = block};
    for (int h = 0; h < x->op.heads.shape.n_heads; h++, q += x->size) {
        double dot = 0, magnitude = 0;
        for (size_t d = 0; d < x->size; d++) {
            dot += (double)q[d] * key[d];
            magnitude += fabs((double)q[d] * key[d]);
        }
        scored.score += dot > 0 ? dot : 0;
        scored.bound += DEVIATIONS * sqrt((double)x->size) * FLOAT_ROUNDING * magnitude;
    }
    return scored;
}

/* The worst block that is chosen must beat the best that is not, or lose by no more than rounding. */
static void check_choice(const bool *chosen, const struct indexer *x, const float *q, const uint16_t *cache,
                         struct step_row row)
{
    struct candidate worst = {.score = INFINITY}, best = {.score = -INFINITY};
    for (int32_t b = 0, size = x->op.sparsity.block_size; b < (row.position + 1) / size; b++) {
        float key[MAX_KEY_SIZE];
        read_key(key, x, cache, row.slot, (b + 1) * size - 1);
        struct candidate own = score_block(x, q, key, b);
        if (chosen[b] && own.score <= worst.score)
            worst = own;
        if (!chosen[b] && own.score > best.score)
            best = own;
    }
    EXPECT(worst.score == best.score ? worst.block < best.block
                                     : best.score - worst.score <= worst.bound + best.bound,
           "slot %d at %d chose block %d with %.9g over block %d with %.9g", row.slot, row.position,
           worst.block, worst.score, best.block, best.score);
}

static void check_row_by_row(struct indexer x, const int32_t *together, struct span_plan span)
{
    for (int32_t r = 0; r < span.n_rows; r++) {
        struct test_step step =
            planned_step(&(struct step_plan){.spans = {{1, span.position + r, span.slot}}});
        expect_same_bits("a row alone", run_step(&x, &step, x.in.q + r * x.size * x.op.heads.shape.n_heads),
                         together + r * list_words(&x), list_words(&x));
    }
}

struct choices check_indexer(const struct index_plan *plan, struct test_pages pages)
{
    const struct attention_plan *heads = &plan->heads;
    struct choices choices = no_choices(heads, pages.host);
    pages = plan->pages_per_slot ? widen_table(pages, plan->pages_per_slot) : pages;
    struct indexer x = {plan, random_attention_inputs(heads), pages.host, .size = heads->shape.head_size};
    x.op = (struct index_op){make_store_op(&x.in, pages, false), .sparsity = heads->sparsity};
    store_history(x);
    struct test_step step = planned_step(&heads->step);
    const int32_t *lists = run_step(&x, &step, x.in.q);
    choices.lists = x.op.chosen;

    size_t q_floats = heads->shape.n_heads * x.size,
           cache_bytes = pages.n_pages * kv_page_bytes(&heads->shape, TYPE_F16);
    const float *q = read_device(x.op.heads.q, step.host.counts->n_rows * q_floats * sizeof *q);
    const uint16_t *cache = read_device(x.op.heads.cache.keys, cache_bytes);
    check_rotated_queries(q, &x.in, &step.host);
    for (int32_t i = 0; i < step.host.counts->n_spans; i++)
        check_keys(&x, cache, &step.host.spans[i]);
    for (int32_t r = 0; r < step.host.counts->n_rows; r++) {
        bool *chosen = choices.is_chosen + r * choices.max_blocks;
        read_list(chosen, lists + r * list_words(&x), &x, step.host.rows[r]);
        check_choice(chosen, &x, q + r * q_floats, cache, step.host.rows[r]);
    }
    if (heads->row_by_row) {
        check_row_by_row(x, lists, heads->step.spans[0]);
        expect_same_bits("the keys, row by row", read_device(x.op.heads.cache.keys, cache_bytes), cache,
                         cache_bytes / 4);
    }
    return choices;
}

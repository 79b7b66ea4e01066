#include "tests/ops/attention.h"

#include "tests/ops/harness.h"
#include "tests/ops/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { HISTORY_CHUNK_ROWS = 2000 }; /* no multiple of a page */

struct new_tokens {
    float *keys, *values; /* [row][kv_head], on the host */
    size_t row_bytes;
};

static struct new_tokens new_tokens(const struct attention_shape *shape, int32_t max_rows)
{
    size_t row_bytes = (size_t)shape->n_kv_heads * key_size(shape) * sizeof(float);
    return (struct new_tokens){host_zeros(max_rows * row_bytes), host_zeros(max_rows * row_bytes), row_bytes};
}

/* Stores a step's keys and values. Its q must be on the device already. */
static void store(struct rope_store_op op, const struct attention_inputs *in, const struct test_step *step,
                  const struct new_tokens *tokens)
{
    int32_t n_rows = step->host.counts->n_rows;
    size_t at = 0;
    for (const struct step_row *row = step->host.rows; row < step->host.rows + n_rows; row++) {
        for (int h = 0; h < op.shape.n_kv_heads; h++, at += key_size(&op.shape)) {
            make_key(tokens->keys + at, in, row->slot, row->position, h);
            make_value(tokens->values + at, in, row->slot, row->position, h);
        }
    }
    write_device((float *)op.k, tokens->keys, n_rows * tokens->row_bytes);
    write_device((float *)op.v, tokens->values, n_rows * tokens->row_bytes);
    op.v = op.shape.tail_size ? NULL : in->plan->values_are_keys ? op.k : op.v;
    send_step(step);
    op.step = step->device;
    if (in->plan->stores_apart) {
        struct rope_store_op without_q = op;
        without_q.q = NULL, without_q.shape.n_heads = 0;
        tested.ops->rope_store(tested.queue, &without_q);
        op.k = op.v = op.k_norm = NULL, op.shape.n_kv_heads = 0;
    }
    tested.ops->rope_store(tested.queue, &op);
}

static size_t query_row_bytes(const struct attention_shape *shape)
{
    return shape->n_heads * (query_floats(shape) - shape->tail_size) * sizeof(float);
}

static size_t tails_row_bytes(const struct attention_shape *shape)
{
    return sizeof(float) * shape->n_heads * shape->tail_size;
}

/* The oracle's queries have their tails behind them, and the device's have them apart. */
static void write_queries(const struct rope_store_op *op, const float *joined, size_t n_rows)
{
    size_t tail = op->shape.tail_size, size = query_floats(&op->shape) - tail,
           count = n_rows * op->shape.n_heads;
    float *heads = HOST_ARRAY(float, count *size), *tails = HOST_ARRAY(float, count *tail);
    for (size_t i = 0; i < count; i++, joined += size + tail) {
        memcpy(heads + i * size, joined, size * sizeof(float));
        memcpy(tails + i * tail, joined + size, tail * sizeof(float));
    }
    write_device(op->q, heads, n_rows * query_row_bytes(&op->shape));
    if (tail)
        write_device(op->q_tails, tails, n_rows * tails_row_bytes(&op->shape));
}

static const float *read_queries(const struct rope_store_op *op, size_t n_rows)
{
    size_t tail = op->shape.tail_size, size = op->shape.head_size, count = n_rows * op->shape.n_heads;
    const float *heads = read_device(op->q, n_rows * query_row_bytes(&op->shape));
    if (!tail)
        return heads;
    const float *tails = read_device(op->q_tails, n_rows * tails_row_bytes(&op->shape));
    float *joined = HOST_ARRAY(float, (size + tail) * count);
    for (size_t i = 0; i < count; i++) {
        memcpy(joined + i * (size + tail), heads + i * size, size * sizeof(float));
        memcpy(joined + i * (size + tail) + size, tails + i * tail, tail * sizeof(float));
    }
    return joined;
}

static void allocate_rows(struct rope_store_op *op, int32_t max_rows, const struct new_tokens *tokens)
{
    op->q = device_output("q", max_rows * query_row_bytes(&op->shape));
    op->q_tails =
        op->shape.tail_size ? device_output("q_tails", max_rows * tails_row_bytes(&op->shape)) : NULL;
    op->k = device_output("k", max_rows * tokens->row_bytes);
    op->v = device_output("v", max_rows * tokens->row_bytes);
}

static void store_history(struct rope_store_op op, const struct attention_inputs *in)
{
    int32_t max_rows = 0;
    for (const struct span_plan *span = in->plan->step.spans; span->n_rows; span++)
        max_rows = span->position > max_rows ? span->position : max_rows;
    max_rows = max_rows < HISTORY_CHUNK_ROWS ? max_rows : HISTORY_CHUNK_ROWS;
    if (!max_rows)
        return;
    struct new_tokens tokens = new_tokens(&op.shape, max_rows);
    struct test_step step =
        new_step((struct step_shape){max_rows, 1, 0, .has_decodes = true, .has_chunks = true});
    op.shape.n_heads = 1; /* its results are not read */
    allocate_rows(&op, max_rows, &tokens);
    write_queries(&op, HOST_ARRAY(float, query_floats(&op.shape) * max_rows), max_rows);
    int32_t row = 0;
    for (const struct span_plan *span = in->plan->step.spans; span->n_rows; row += span++->n_rows) {
        for (int32_t done = first_seen(in->plan, span->position); done < span->position;) {
            int32_t n_rows = 0;
            while (n_rows < max_rows && done + n_rows < span->position &&
                   is_chosen(in, row, span->n_rows, done + n_rows))
                n_rows++;
            if (n_rows) {
                plan_step(&step, &(struct step_plan){.spans = {{n_rows, done, span->slot}}});
                store(op, in, &step, &tokens);
            }
            done += n_rows ? n_rows : 1;
        }
    }
}

struct rope_store_op make_store_op(const struct attention_inputs *in, struct test_pages pages,
                                   bool has_values)
{
    const struct attention_plan *plan = in->plan;
    const struct attention_shape *shape = &plan->shape;
    size_t head_bytes = shape->head_size * sizeof(float);
    return (struct rope_store_op){
        .q_norm = in->q_norm ? device_input(in->q_norm, head_bytes) : NULL,
        .k_norm = in->k_norm ? device_input(in->k_norm, head_bytes) : NULL,
        .epsilon = in->epsilon,
        .frequencies = plan->n_pairs ? device_input(in->frequencies, plan->n_pairs * sizeof(uint64_t)) : NULL,
        .n_pairs = plan->n_pairs,
        .halves = plan->halves,
        .magnitude = plan->magnitude,
        .temperature = plan->temperature,
        .temperature_period = plan->temperature_period,
        .shape = *shape,
        .cache = {device_output("keys", pages.n_pages * kv_page_bytes(shape, shape->key_type)),
                  has_values
                      ? device_output("values", pages.n_pages * kv_page_bytes(shape, shape->value_type))
                      : NULL,
                  pages.device},
        .normalises_values = plan->normalises_values,
    };
}

static size_t output_row_bytes(const struct attention_shape *shape)
{
    return (size_t)shape->n_heads * shape->head_size * sizeof(float);
}

/* Returns a host copy of the output, and what the run added to the count of skipped rescales. */
static const float *run_attention(struct attention_op op, bool skip_unit_rescale, uint64_t *n_skipped)
{
    const uint64_t before = UINT32_MAX; /* the next skip carries into the upper word */
    int32_t max_rows = op.step.shape.max_rows;
    op.out = device_output("out", max_rows * output_row_bytes(&op.shape));
    op.scratch =
        device_output("scratch", tested.ops->attention_scratch_bytes(tested.device, &op.shape, max_rows));
    op.rescales_skipped = device_input(&before, sizeof before);
    op.skip_unit_rescale = skip_unit_rescale;
    tested.ops->attention(tested.queue, &op);
    *n_skipped = *(const uint64_t *)read_device(op.rescales_skipped, sizeof before) - before;
    return read_device(op.out, max_rows * output_row_bytes(&op.shape));
}

static void check_repeats(const struct attention_op *op, const float *first, int32_t n_rows, bool must_skip)
{
    for (int skip = 0; skip < 2; skip++) {
        uint64_t n_skipped;
        const float *again = run_attention(*op, skip, &n_skipped), *want = first;
        EXPECT(skip || n_skipped == 0, "%" PRIu64 " rescales were skipped with the skip off", n_skipped);
        EXPECT(!skip || !must_skip || (n_skipped > 0 && n_skipped < UINT32_MAX),
               "the count of skipped rescales rose by %" PRId64, (int64_t)n_skipped);
        struct comparison c = {.name = skip ? "a second run" : "a run without the skip",
                               .axes = {"row", "head", "column"}};
        for (int r = 0; r < n_rows; r++)
            for (int h = 0; h < op->shape.n_heads; h++)
                for (int d = 0; d < op->shape.head_size; d++)
                    compare(&c, (struct element){{r, h, d}, *again++, *want++, 0});
        conclude(&c);
    }
}

static void check_row_by_row(struct attention_op op, const float *together, struct span_plan span)
{
    size_t n_values = output_row_bytes(&op.shape) / sizeof(float);
    for (int32_t r = 0; r < span.n_rows; r++) {
        op.step = planned_step(&(struct step_plan){.spans = {{1, span.position + r, span.slot}}}).device;
        expect_same_bits("a row alone", run_attention(op, true, &(uint64_t){0}), together + r * n_values,
                         n_values);
        op.q += query_row_bytes(&op.shape) / sizeof(float);
        if (op.chosen)
            op.chosen += op.sparsity.n_chosen + 1;
        if (op.q_tails)
            op.q_tails += tails_row_bytes(&op.shape) / sizeof(float);
    }
}

static void describe_trial(const struct attention_plan *plan)
{
    static const char *const names[] = {"random", "census", "sink", "rising", "key bias", "large values"};
    const struct attention_shape *shape = &plan->shape;
    char sparsity[48] = "";
    if (plan->sparsity.n_chosen)
        snprintf(sparsity, sizeof sparsity, ", %d blocks of %d", plan->sparsity.n_chosen,
                 plan->sparsity.block_size);
    begin_trial("%s; heads %d/%d of %d%s%s, K %s, V %s; %d pairs%s x %g; temperature %g; window %d; "
                "rows@position %s%s%s%s%s%s%s%s",
                names[plan->data], shape->n_heads, shape->n_kv_heads, shape->head_size,
                shape->gated ? ", gated" : "", plan->normed ? ", normed" : "",
                type_info(shape->key_type)->name, type_info(shape->value_type)->name, plan->n_pairs,
                plan->halves ? " in halves" : "", plan->magnitude, plan->temperature, plan->window,
                describe_plan(&plan->step), plan->general_shape ? ", general shape" : "",
                shape->tail_size ? ", latent" : "", plan->has_sinks ? ", sinks" : "",
                plan->normalises_values ? ", normalised values" : "", plan->values_are_keys ? ", v = k" : "",
                plan->stores_apart ? ", q apart" : "", sparsity);
}

struct attended try_attention(const struct attention_plan *plan)
{
    describe_trial(plan);
    const struct attention_shape *shape = &plan->shape;
    struct error err;
    require_ok(tested.ops->check_attention(shape, &err), &err);
    struct attention_inputs in = random_attention_inputs(plan);
    struct test_pages pages = assign_rings(&plan->step, plan->first_page, plan->window);
    if (plan->sparsity.n_chosen)
        in.choices = plan->indexer ? check_indexer(plan->indexer, pages) : random_choices(plan, pages);
    struct rope_store_op store_op = make_store_op(&in, pages, !shape->tail_size);
    store_history(store_op, &in);

    struct step_shape bounds = shape_of(&plan->step, 0);
    bounds.has_decodes |= plan->general_shape;
    bounds.has_chunks |= plan->general_shape;
    struct test_step step = new_step(bounds);
    plan_step(&step, &plan->step);
    int32_t n_rows = step.host.counts->n_rows;
    struct new_tokens tokens = new_tokens(shape, bounds.max_rows);
    allocate_rows(&store_op, bounds.max_rows, &tokens);
    write_queries(&store_op, in.q, n_rows);
    store(store_op, &in, &step, &tokens);
    const float *rotated = read_queries(&store_op, bounds.max_rows);
    check_rotated_queries(rotated, &in, &step.host);
    expect_unwritten("q", rotated, n_rows, bounds.max_rows, query_row_bytes(shape) + tails_row_bytes(shape));

    struct attention_op op = {.q = store_op.q,
                              .q_tails = store_op.q_tails,
                              .sinks =
                                  in.sinks ? device_input(in.sinks, shape->n_heads * sizeof(float)) : NULL,
                              .scale = in.scale,
                              .window = plan->window,
                              .shape = *shape,
                              .cache = store_op.cache,
                              .step = step.device,
                              .on_tensor_cores = tested.on_tensor_cores,
                              .sparsity = plan->sparsity,
                              .chosen = in.choices.lists};
    uint64_t n_skipped;
    const float *got = run_attention(op, true, &n_skipped);
    check_attention_output(got, &in, &step.host);
    expect_unwritten("out", got, n_rows, bounds.max_rows, output_row_bytes(shape));
    if (plan->row_by_row)
        check_row_by_row(op, got, plan->step.spans[0]);
    if (plan->repeat)
        check_repeats(&op, got, n_rows, plan->data == SINK);
    return (struct attended){got, in.choices};
}

/* Each trial enqueues operations on seeded data, and says where their output will be. */
#include "engine/doctor/internal.h"

#include "engine/model/caches.h"
#include "kernels/capture.h"
#include "kernels/random_block.h"

#include <assert.h>
#include <string.h>

/* With 500 rows, these give 60 to 160 SMs enough tiles to prefer the GEMM. The last tiles are partial. */
enum { WIDTH = 1024, N_OUT = 1000 };
enum { N_SLOTS = 5, SLOT_PAGES = 6, N_PAGES = N_SLOTS * SLOT_PAGES, DEPTH = 300 };
static const float UNIT_RMS = 1.732F, EPSILON = 1e-6F;

/* ---- Data ---- */

/* Zeroed, so that an earlier trial's result cannot stand in for a missing one. */
static void *take(struct site *site, size_t bytes)
{
    void *memory = arena_take(&site->memory, bytes);
    assert(site->memory.used <= SITE_BYTES);
    site->device->api->zero(site->queue, memory, bytes);
    return memory;
}

static void *stage(struct site *site, size_t bytes)
{
    void *host = arena_take(&site->staging, bytes);
    assert(host && site->staging.used <= STAGING_BYTES);
    return host;
}

static void *place(struct site *site, const void *staged, size_t bytes)
{
    void *memory = take(site, bytes);
    site->device->api->upload(site->queue, memory, staged, bytes);
    return memory;
}

static float random_between(struct site *site, float low, float high)
{
    return low + (high - low) * (float)(random_bits(site) >> 40) * 0x1p-24F;
}

static float *place_between(struct site *site, size_t count, float low, float high)
{
    float *values = stage(site, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(site, low, high);
    return place(site, values, count * sizeof *values);
}

static float *place_noise(struct site *site, size_t count)
{
    return place_between(site, count, -UNIT_RMS, UNIT_RMS);
}

static void fill_matrix(struct site *site, struct matrix matrix)
{
    enum tensor_type type = matrix.type;
    int block_bytes = type_info(type)->block_bytes;
    size_t bytes = type_bytes(type, (size_t)matrix.n_out * matrix.n_in);
    uint8_t *file = stage(site, bytes);
    for (size_t at = 0; at < bytes; at += block_bytes) {
        float size = random_between(site, 0.03F, 0.05F);
        for (int i = 0; i < block_bytes; i++)
            file[at + i] = (uint8_t)random_bits(site);
        set_block_size(file + at, type, random_bits(site) & 1 ? size : -size);
    }
    site->device->ops->repack(site->queue, &matrix, place(site, file, bytes), 0, matrix.n_out);
}

static struct matrix place_stack(struct site *site, enum tensor_type type, int n_in, int n_out, int count)
{
    struct matrix first = {.type = type, .n_in = n_in, .n_out = n_out};
    size_t pitch = stack_pitch(site->device->ops->matrix_bytes(&first));
    first.data = take(site, count * pitch);
    for (int i = 0; i < count; i++)
        fill_matrix(site,
                    (struct matrix){(char *)first.data + i * pitch, type, .n_in = n_in, .n_out = n_out});
    return first;
}

static struct matrix place_matrix(struct site *site, enum tensor_type type)
{
    return place_stack(site, type, WIDTH, N_OUT, 1);
}

/* Spans of one row come first. Each span has an output, which samples a token unless the span has no seed. */
static struct step place_step(struct site *site, const struct step_span *spans, int n_spans)
{
    struct step_counts counts = {.n_spans = n_spans, .n_outputs = n_spans};
    for (int i = 0; i < n_spans; i++) {
        counts.n_rows += spans[i].n_rows;
        counts.n_decodes += spans[i].n_rows == 1;
    }
    struct step_shape shape = {
        counts.n_rows, n_spans, n_spans, counts.n_decodes > 0,
        .has_chunks = counts.n_decodes<n_spans, .has_top_logprobs = spans->sampling.n_top_logprobs> 0};
    struct step step = step_at(stage(site, step_bytes(shape)), shape);
    *step.counts = counts;
    for (int i = 0, row = 0; i < n_spans; i++) {
        step.spans[i] = spans[i];
        step.spans[i].first_row = row;
        for (int r = 0; r < spans[i].n_rows; r++)
            step.rows[row++] =
                (struct step_row){(int32_t)(random_bits(site) % N_OUT), spans[i].position + r, spans[i].slot};
        step.outputs[i] = (struct step_output){row - 1, i, spans[i].sampling.seed ? TARGET_SAMPLE : i};
    }
    return step_at(place(site, step.counts, step_bytes(shape)), shape);
}

#define STEP(site, ...)                                                                                      \
    place_step(site, (struct step_span[]){__VA_ARGS__}, COUNT(((struct step_span[]){__VA_ARGS__})))

static struct page_table place_pages(struct site *site)
{
    int32_t *entries = stage(site, N_PAGES * sizeof *entries);
    for (int i = 0; i < N_PAGES; i++)
        entries[i] = 7 * i % N_PAGES;
    return (struct page_table){place(site, entries, N_PAGES * sizeof *entries), SLOT_PAGES};
}

/* ---- Matrices ---- */

static struct embed_op plan_embed(struct site *site, struct trial trial)
{
    struct embed_op op = {.table = place_matrix(site, trial.type)};
    op.out = take(site, sizeof(float) * trial.n_rows * WIDTH);
    op.next_tokens = take(site, sizeof(int32_t));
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
static struct input lossless_input(struct site *site, int32_t n_rows)
{
    size_t count = (size_t)n_rows * WIDTH;
    float *x = stage(site, count * sizeof *x), *signs = stage(site, WIDTH * sizeof *signs);
    for (size_t i = 0; i < count; i++)
        x[i] = i % 32 == i / 32 % 32 ? 127 : (float)(random_bits(site) % 255) - 127;
    for (int i = 0; i < WIDTH; i++)
        signs[i] = random_bits(site) & 1 ? 1 : -1;
    struct input input = plain_input(site, place(site, x, count * sizeof *x), n_rows);
    input.norm_width = WIDTH;
    input.norm = place(site, signs, WIDTH * sizeof *signs);
    return input;
}

struct output try_form_input(struct site *site, struct trial trial)
{
    struct input input = gated_input(site, trial.n_rows);
    float *out = take(site, sizeof(float) * trial.n_rows * WIDTH);
    site->device->ops->form_input(site->queue, out, &input);
    return (struct output){out, trial.n_rows, .width = WIDTH};
}

static struct matmul_op plan_matmul(struct site *site, struct trial trial, struct input input,
                                    struct product to)
{
    struct matmul_op op = {
        input, {to}, 1, .blas = trial.on_tensor_cores ? site->blas : NULL, .reads_once = true};
    op.scratch = take(site, site->device->ops->matmul_scratch_bytes(trial.n_rows, WIDTH));
    return op;
}

static struct output multiply(struct site *site, struct trial trial, struct input input, struct product to)
{
    struct matmul_op op = plan_matmul(site, trial, input, to);
    site->device->ops->matmul(site->queue, &op);
    return (struct output){to.out, trial.n_rows, .width = N_OUT};
}

struct output try_matmul(struct site *site, struct trial trial)
{
    struct product product = {.weight = place_matrix(site, trial.type)};
    product.out = take(site, sizeof(float) * trial.n_rows * N_OUT);
    product.bias = place_between(site, N_OUT, -0.2F, 0.2F);
    return multiply(site, trial, lossless_input(site, trial.n_rows), product);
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

static struct experts_op plan_experts(struct site *site, struct trial trial, int32_t n_hidden)
{
    enum { N_EXPERTS = 4 };
    struct experts_op op = {.input = lossless_input(site, trial.n_rows),
                            .shape = {N_EXPERTS, 2, WIDTH, n_hidden}};
    const struct op_table *ops = site->device->ops;
    op.scores = place_between(site, (size_t)trial.n_rows * N_EXPERTS, -1, 1);
    op.choices = take(site, ops->choices_bytes(&op.shape, trial.n_rows));
    op.gate.weight = place_stack(site, trial.type, WIDTH, n_hidden, N_EXPERTS);
    op.up.weight = place_stack(site, trial.type, WIDTH, n_hidden, N_EXPERTS);
    op.down.weight = place_stack(site, trial.type, n_hidden, WIDTH, N_EXPERTS);
    op.out = take(site, sizeof(float) * trial.n_rows * WIDTH);
    op.scratch = take(site, ops->experts_scratch_bytes(&op.shape, trial.n_rows));
    return op;
}

struct output try_experts(struct site *site, struct trial trial)
{
    struct experts_op op = plan_experts(site, trial, 256);
    site->device->ops->experts(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

/* Returns the pitch. */
static size_t move_to_host(struct site *site, struct matrix *stack, size_t n_experts)
{
    size_t pitch = stack_pitch(site->device->ops->matrix_bytes(stack));
    void *host = stage(site, n_experts * pitch);
    site->device->api->download(site->queue, host, stack->data, n_experts * pitch);
    stack->data = host;
    stack->is_on_host = true;
    return pitch;
}

/* One row fetches its own experts, and more rows fetch them all ahead. */
struct output try_expert_cache(struct site *site, struct trial trial)
{
    const struct op_table *ops = site->device->ops;
    struct experts_op op = plan_experts(site, trial, 128);
    struct expert_cache_shape shape = {.n_layers = 1, .n_frames = op.shape.n_experts};
    shape.frame_bytes = move_to_host(site, &op.gate.weight, shape.n_frames);
    shape.frame_bytes += move_to_host(site, &op.up.weight, shape.n_frames);
    shape.frame_bytes += move_to_host(site, &op.down.weight, shape.n_frames);
    struct arena measured = {0};
    lay_out_expert_cache(&measured, &op.cache, &op.shape, shape);
    lay_out_expert_cache(&(struct arena){.base = take(site, measured.used)}, &op.cache, &op.shape, shape);
    op.cache.counts = take(site, sizeof *op.cache.counts);
    if (trial.n_rows > 1) {
        op.fetching = FETCH_AHEAD;
        ops->fetch_ahead(site->queue, &op);
        ops->fetch_ahead(site->queue, NULL);
    }
    ops->experts(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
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
    struct product product = {take(site, sizeof(float) * trial.n_rows * N_OUT), embed.table,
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

/* ---- Attention ---- */

/* Each head size has the norms, gate and pairing of the models that use it. */
static struct rope_store_op plan_rope_store(struct site *site, struct trial trial,
                                            enum tensor_type value_type)
{
    int size = trial.head_size;
    struct rope_store_op op = {.epsilon = EPSILON,
                               .n_pairs = size == 256 ? 32 : size / 2,
                               .halves = size > 64,
                               .magnitude = 1,
                               .shape = {6, 2, size, size == 256, trial.type, value_type}};
    uint64_t *frequencies = stage(site, op.n_pairs * sizeof *frequencies);
    for (int i = 0; i < op.n_pairs; i++)
        frequencies[i] = (uint64_t)(pow(1e4, -(double)i / op.n_pairs) / (2 * M_PI) * 0x1p64);
    op.frequencies = place(site, frequencies, op.n_pairs * sizeof *frequencies);
    op.q_norm = size > 64 ? place_between(site, size, 0.5F, 1.5F) : NULL;
    op.k_norm = size > 64 ? place_between(site, size, 0.5F, 1.5F) : NULL;
    op.cache.keys = take(site, N_PAGES * kv_page_bytes(&op.shape, trial.type));
    op.cache.values = take(site, N_PAGES * kv_page_bytes(&op.shape, value_type));
    op.cache.pages = place_pages(site);
    return op;
}

static struct output store_rows(struct site *site, struct rope_store_op *op, struct step step)
{
    const struct attention_shape *shape = &op->shape;
    int n_rows = step.shape.max_rows, q_width = shape->n_heads * shape->head_size * (1 + shape->gated);
    op->step = step;
    op->q = place_noise(site, n_rows * q_width);
    op->k = place_noise(site, n_rows * shape->n_kv_heads * shape->head_size);
    op->v = place_noise(site, n_rows * shape->n_kv_heads * shape->head_size);
    site->device->ops->rope_store(site->queue, op);
    return (struct output){op->q, n_rows, .width = q_width};
}

struct output try_rope_store(struct site *site, struct trial trial)
{
    struct rope_store_op op = plan_rope_store(site, trial, trial.type);
    return store_rows(site, &op, STEP(site, {.n_rows = trial.n_rows, .position = DEPTH}));
}

/* One span lies deep in its context, and one near the start, where a single key counts for much. */
static struct output attend(struct site *site, struct trial trial, enum tensor_type value_type,
                            int32_t window)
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
                              .step = store.step};
    op.out = take(site, sizeof(float) * n_rows * width);
    op.rescales_skipped = take(site, sizeof(uint64_t));
    op.scratch = take(site, ops->attention_scratch_bytes(site->device, &op.shape, n_rows));
    ops->attention(site->queue, &op);
    return (struct output){op.out, n_rows, .width = width};
}

struct output try_attention(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type, 0);
}

struct output try_mixed_cache(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type == TYPE_F16 ? TYPE_Q8_0 : TYPE_F16, 0);
}

struct output try_window(struct site *site, struct trial trial)
{
    return attend(site, trial, trial.type, DEPTH / 3);
}

/* ---- DeltaNet and sampling ---- */

/* The second step's output shows the state and the log that the first one left. It undoes one row of two. */
struct output try_delta_net(struct site *site, struct trial trial)
{
    struct delta_net_op op = {.epsilon = EPSILON, .shape = {2, 4, 128}, .max_logged = 2};
    size_t n_heads = op.shape.n_value_heads, channels = delta_channels(&op.shape);
    int width = op.shape.n_value_heads * op.shape.head_size;
    op.conv = place_between(site, channels * CONV_TAPS, -1, 1);
    op.decay = place_between(site, n_heads, -0.1F, -0.01F);
    op.alpha_bias = place_noise(site, n_heads);
    op.state = take(site, 2 * delta_state_floats(&op.shape, op.max_logged) * sizeof(float));
    struct step steps[2];
    steps[0] = STEP(site, {.n_rows = 6, .position = 1, .n_logged = 2}, {.n_rows = trial.n_rows, .slot = 1});
    steps[1] = STEP(site, {.n_rows = 1, .position = 6, .parity = 1, .n_pending = 1},
                    {.n_rows = trial.n_rows, .position = trial.n_rows, .slot = 1, .parity = 1});
    for (int i = 0; i < COUNT(steps); i++) {
        size_t n_rows = steps[i].shape.max_rows;
        op.step = steps[i];
        op.out = take(site, n_rows * width * sizeof(float));
        op.qkv = place_noise(site, n_rows * channels);
        op.alpha = place_noise(site, n_rows * n_heads);
        op.beta = place_noise(site, n_rows * n_heads);
        site->device->ops->delta_net(site->queue, &op);
    }
    return (struct output){op.out, op.step.shape.max_rows, .width = width};
}

static struct sample_op run_sample(struct site *site, struct trial trial, int32_t n_top_logprobs)
{
    enum { N_VOCAB = 50001, N_TOKENS = N_PAGES * PAGE_TOKENS };
    /* A score, the greatest logit, a plain sample, the filters, and a penalty that lifts recent tokens to the
     * top. */
    static const struct sampling ways[N_SLOTS] = {
        {0},
        {1, .top_p = 1},
        {2, .temperature = 1, .top_p = 1},
        {3, .temperature = 0.8F, .top_p = 0.9F, .min_p = 0.05F, .top_k = 40},
        {4, .top_p = 1, .repeat_penalty = 1.1F, .presence_penalty = -8, .penalty_window = 64},
    };
    struct step_span spans[N_SLOTS];
    for (int i = 0; i < N_SLOTS; i++) {
        spans[i] =
            (struct step_span){.n_rows = trial.n_rows, .position = DEPTH, .slot = i, .sampling = ways[i]};
        spans[i].sampling.n_top_logprobs = n_top_logprobs;
    }
    int32_t *tokens = stage(site, N_TOKENS * sizeof *tokens);
    for (int i = 0; i < N_TOKENS; i++)
        tokens[i] = (int32_t)(random_bits(site) % N_VOCAB);

    struct sample_op op = {.n_vocab = N_VOCAB, .step = place_step(site, spans, N_SLOTS)};
    op.results = take(site, N_SLOTS * sizeof *op.results);
    op.top_logprobs = take(site, sizeof(struct step_result[N_SLOTS][MAX_TOP_LOGPROBS]));
    op.logits = place_between(site, N_SLOTS * N_VOCAB, -8, 8);
    op.tokens = place(site, tokens, N_TOKENS * sizeof *tokens);
    op.pages = place_pages(site);
    op.next_tokens = take(site, sizeof(int32_t[N_SLOTS][NARROW_ROWS]));
    op.scratch = take(site, site->device->ops->sample_scratch_bytes(N_SLOTS, N_SLOTS, N_VOCAB));
    site->device->ops->sample(site->queue, &op);
    return op;
}

struct output try_sample(struct site *site, struct trial trial)
{
    return (struct output){(const float *)run_sample(site, trial, 0).results, N_SLOTS, 2, .has_tokens = true};
}

struct output try_top_logprobs(struct site *site, struct trial trial)
{
    const struct step_result *lists = run_sample(site, trial, MAX_TOP_LOGPROBS).top_logprobs;
    return (struct output){(const float *)lists, N_SLOTS * MAX_TOP_LOGPROBS, 2, .has_tokens = true};
}

struct output try_join(struct site *site, struct trial trial)
{
    struct join_op op = {.epsilon = EPSILON, .width = WIDTH, .max_logged = 1};
    op.step = STEP(site, {.n_rows = trial.n_rows, .position = DEPTH, .n_logged = 1, .n_pending = 1});
    op.out = take(site, sizeof(float) * trial.n_rows * 2 * WIDTH);
    op.embedded = place_noise(site, trial.n_rows * WIDTH);
    op.x = place_noise(site, trial.n_rows * WIDTH);
    op.norm = place_noise(site, WIDTH);
    op.embedding_norm = op.hidden_norm = place_noise(site, WIDTH);
    op.log = place_noise(site, 2 * 2 * WIDTH);
    site->device->ops->join(site->queue, &op);
    return (struct output){op.out, 2 * trial.n_rows, .width = WIDTH};
}

struct output try_sum_rows(struct site *site, struct trial trial)
{
    struct sum_rows_op op = {.width = WIDTH};
    op.step = STEP(site, {.n_rows = 1, .n_summed = 1},
                   {.n_rows = trial.n_rows - 1, .slot = 1, .first_summed = 2, .n_summed = trial.n_rows - 4});
    op.x = place_between(site, trial.n_rows * WIDTH, -1, 1);
    op.sums = take(site, sizeof(float[2][WIDTH]));
    site->device->ops->sum_rows(site->queue, &op);
    return (struct output){op.sums, 2, .width = WIDTH};
}

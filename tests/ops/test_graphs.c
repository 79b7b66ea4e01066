/* One graph of every operation is captured, and replayed for steps of other rows, positions and slots. It
 * must give the same bytes as the operations enqueued directly. */
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"
#include "tests/ops/weights.h"

#include <math.h>
#include <string.h>

enum { WIDTH = 256, HEAD_SIZE = 128, N_VOCAB = 300, N_SLOTS = 3, N_PAIRS = 16 };
static const struct attention_shape attention = {2, 1, HEAD_SIZE, false, TYPE_Q8_0, .value_type = TYPE_F16};
static const struct delta_shape delta = {1, 2, .head_size = HEAD_SIZE};

struct model {
    struct matrix table, q, k, v, qkv, alpha, beta, merge;
    const float *norm, *conv, *decay;
    const uint64_t *frequencies;
    struct test_pages pages;
    struct test_step step;
};

/* All that a pass writes. */
struct pass {
    float *x, *q, *k, *v, *attended, *qkv, *alpha, *beta, *recalled, *logits, *state;
    void *keys, *values, *scratch;
    int32_t *tokens, *next_tokens;
    uint64_t *rescales_skipped;
    struct step_result *results, *copied_results;
};

static const float *random_floats(size_t count, float low, float high)
{
    return device_input(random_range(count, low, high), count * sizeof(float));
}

static struct model make_model(struct step_shape shape)
{
    uint64_t frequencies[N_PAIRS];
    for (int i = 0; i < N_PAIRS; i++)
        frequencies[i] = random_bits() >> i;
    return (struct model){
        .table = random_weights(TYPE_Q6_K, WIDTH, N_VOCAB, false).matrix,
        .q = random_weights(TYPE_Q4_K, WIDTH, WIDTH, false).matrix,
        .k = random_weights(TYPE_Q8_0, WIDTH, HEAD_SIZE, false).matrix,
        .v = random_weights(TYPE_F16, WIDTH, HEAD_SIZE, false).matrix,
        .qkv = random_weights(TYPE_Q5_K, WIDTH, (int32_t)delta_channels(&delta), false).matrix,
        .alpha = random_weights(TYPE_F32, WIDTH, delta.n_value_heads, false).matrix,
        .beta = random_weights(TYPE_Q4_0, WIDTH, delta.n_value_heads, false).matrix,
        .merge = random_weights(TYPE_Q5_0, WIDTH, WIDTH, false).matrix,
        .norm = random_floats(WIDTH, 0.5F, 1.5F),
        .conv = random_floats(delta_channels(&delta) * CONV_TAPS, -1, 1),
        .decay = random_floats(delta.n_value_heads, -1, 0),
        .frequencies = device_input(frequencies, sizeof frequencies),
        .pages = assign_pages(&(struct step_plan){.spans = {{1, 200, 0}, {1, 200, 1}, {1, 200, 2}}}, 0),
        .step = new_step(shape),
    };
}

static struct pass make_pass(const struct model *m)
{
    struct step_shape shape = m->step.host.shape;
    size_t rows_bytes = shape.max_rows * delta_channels(&delta) * sizeof(float); /* enough for any rows */
    size_t scratch_bytes = tested.ops->matmul_scratch_bytes(shape.max_rows, WIDTH) +
                           tested.ops->attention_scratch_bytes(tested.device, &attention, shape.max_rows) +
                           tested.ops->sample_scratch_bytes(shape.max_spans, shape.max_outputs, N_VOCAB);
    struct pass p = {
        .state = device_output("state", N_SLOTS * delta_state_floats(&delta, 0) * sizeof(float)),
        .keys = device_output("keys", m->pages.n_pages * kv_page_bytes(&attention, attention.key_type)),
        .values = device_output("values", m->pages.n_pages * kv_page_bytes(&attention, attention.value_type)),
        .scratch = device_output("scratch", scratch_bytes),
        .tokens = device_output("tokens", sizeof(int32_t) * m->pages.n_pages * PAGE_TOKENS),
        .next_tokens = device_output("next_tokens", sizeof(int32_t[N_SLOTS][NARROW_ROWS])),
        .rescales_skipped = device_output("rescales_skipped", sizeof(uint64_t)),
        .results = device_output("results", shape.max_outputs * sizeof *p.results),
        .copied_results = device_output("copied results", shape.max_outputs * sizeof *p.results),
    };
    float **rows[] = {&p.x, &p.q, &p.k, &p.v, &p.attended, &p.qkv, &p.alpha, &p.beta, &p.recalled, &p.logits};
    for (int i = 0; i < COUNT(rows); i++)
        *rows[i] = device_output("rows", rows_bytes);
    return p;
}

static void enqueue_pass(const struct model *m, const struct pass *p)
{
    const struct op_table *ops = tested.ops;
    struct queue *queue = tested.queue;
    struct step step = m->step.device;
    struct kv_cache cache = {p->keys, p->values, m->pages.device};
    struct input normed = {p->x,  .norm = m->norm,     .width = WIDTH,      WIDTH,
                           1e-5F, step.shape.max_rows, &step.counts->n_rows};
    struct input mixed = normed, picked = normed;
    mixed.x = p->recalled, mixed.gate = p->attended, mixed.norm_width = HEAD_SIZE;
    picked.picks = step.outputs, picked.max_rows = step.shape.max_outputs,
    picked.n_rows = &step.counts->n_outputs;

    ops->embed(queue, &(struct embed_op){p->x, m->table, p->next_tokens, step});
    ops->matmul(queue, &(struct matmul_op){normed,
                                           {{.out = p->q, .weight = m->q},
                                            {.out = p->k, .weight = m->k},
                                            {.out = p->v, .weight = m->v}},
                                           3,
                                           p->scratch,
                                           .blas = NULL});
    ops->rope_store(queue,
                    &(struct rope_store_op){p->q, p->k, p->v, .frequencies = m->frequencies, N_PAIRS,
                                            .halves = true, .magnitude = 1, .shape = attention, cache, step});
    ops->attention(queue, &(struct attention_op){p->attended, p->q, 0.1F, .skip_unit_rescale = true,
                                                 p->rescales_skipped, attention, cache, step, p->scratch});
    ops->matmul(queue, &(struct matmul_op){normed,
                                           {{.out = p->qkv, .weight = m->qkv},
                                            {.out = p->alpha, .weight = m->alpha},
                                            {.out = p->beta, .weight = m->beta}},
                                           3,
                                           p->scratch,
                                           .blas = NULL});
    ops->delta_net(queue, &(struct delta_net_op){p->recalled, p->qkv, p->alpha, p->beta, m->conv, m->decay,
                                                 m->norm, 1e-6F, p->state, delta, step, 0});
    ops->matmul(queue, &(struct matmul_op){
                           mixed, {{p->x, m->merge, .accumulate = true}}, 1, p->scratch, .blas = NULL});
    ops->matmul(queue, &(struct matmul_op){
                           picked, {{.out = p->logits, .weight = m->table}}, 1, p->scratch, .blas = NULL});
    ops->sample(queue, &(struct sample_op){p->results, NULL, p->logits, N_VOCAB, p->tokens, m->pages.device,
                                           p->next_tokens, .step = step, .scratch = p->scratch});
    tested.api->copy(queue, p->copied_results, p->results, step.shape.max_outputs * sizeof *p->results);
}

static void send_plan(const struct model *m, const struct step_plan *plan, int32_t *parities)
{
    const struct step *step = &m->step.host;
    plan_step(&m->step, plan);
    for (int32_t r = 0; r < step->counts->n_rows; r++)
        step->rows[r].token = r < step->counts->n_decodes && step->rows[r].position ? TOKEN_LAST_SAMPLED
                                                                                    : random_below(N_VOCAB);
    for (int32_t i = 0; i < step->counts->n_spans; i++) {
        struct step_span *span = &step->spans[i];
        span->parity = parities[span->slot] ^= 1;
        span->sampling = (struct sampling){random_bits(), .temperature = (float)(i % 2), .top_p = 0.9F};
        step->outputs[step->counts->n_outputs++] =
            (struct step_output){span->first_row + span->n_rows - 1, i, TARGET_SAMPLE};
    }
    send_step(&m->step);
}

static void expect_same(const char *name, int step, const void *replayed, const void *direct, size_t bytes)
{
    EXPECT(memcmp(read_device(replayed, bytes), read_device(direct, bytes), bytes) == 0,
           "step %d: the replay's %s differ from the direct run's", step, name);
}

static void try_steps(struct step_shape shape, const struct step_plan *plans, int n_plans)
{
    begin_trial("a graph for %d rows", shape.max_rows);
    struct model m = make_model(shape);
    struct pass direct = make_pass(&m), replayed = make_pass(&m);
    size_t x_bytes = sizeof(float) * shape.max_rows * WIDTH,
           results_bytes = shape.max_outputs * sizeof *direct.results;
    struct error err;
    struct graph *graph;
    tested.api->capture_begin(tested.queue);
    enqueue_pass(&m, &replayed);
    require_ok(tested.api->capture_end(tested.queue, &graph, &err), &err);
    expect_unwritten("x after the capture", read_device(replayed.x, x_bytes), 0, 1, x_bytes);

    int32_t parities[N_SLOTS] = {0};
    for (int i = 0; i < n_plans; i++) {
        send_plan(&m, &plans[i], parities);
        enqueue_pass(&m, &direct);
        struct queue before = *tested.queue;
        tested.api->graph_replay(tested.queue, graph);
        EXPECT(memcmp(before.tallies, tested.queue->tallies, sizeof before.tallies) == 0,
               "a replay was tallied");
        if (i == n_plans - 1)
            tested.api->graph_close(tested.device, graph); /* with the replay in flight */
        expect_same("rows", i, replayed.x, direct.x, x_bytes);
        expect_same("results", i, replayed.copied_results, direct.results, results_bytes);
        const struct step_result *results = read_device(replayed.results, results_bytes);
        for (int32_t output = 0; output < m.step.host.counts->n_outputs; output++)
            EXPECT(isfinite(results[output].logprob), "step %d: output %d is not finite", i, output);
    }
    const uint64_t *tallies = tested.queue->tallies, n_passes = n_plans + 1;
    EXPECT(tallies[TALLY_delta_net] == n_passes && tallies[TALLY_attention_decode] == n_passes &&
               tallies[TALLY_attention_prefill] == n_passes * shape.has_chunks,
           "%d passes were tallied as %d delta_net, %d attention_decode and %d attention_prefill",
           (int)n_passes, (int)tallies[TALLY_delta_net], (int)tallies[TALLY_attention_decode],
           (int)tallies[TALLY_attention_prefill]);
}

static void test_chunks(int max_rows)
{
    static const struct step_plan plans[] = {
        {.spans = {{60, 0, 1}, {3, 0, 0}}},
        {.spans = {{1, 3, 0}, {1, 0, 2}, {40, 60, 1}}},
        {.spans = {{1, 100, 1}}},
        {.spans = {{1, 101, 1}, {64, 1, 2}}},
    };
    try_steps((struct step_shape){max_rows, N_SLOTS, N_SLOTS, .has_decodes = true, .has_chunks = true}, plans,
              COUNT(plans));
}

static void test_decodes(int max_rows)
{
    struct step_plan plans[6] = {0};
    for (int i = 0; i < COUNT(plans); i++)
        for (int32_t span = 0; span < max_rows && span <= i; span++)
            plans[i].spans[span] = (struct span_plan){1, i - span, N_SLOTS - 1 - span};
    try_steps((struct step_shape){max_rows, max_rows, max_rows, .has_decodes = true}, plans, COUNT(plans));
}

void add_graph_cases(void)
{
    add_case(ON_BOTH, test_chunks, 80, "graphs/chunks");
    add_case(ON_BOTH, test_decodes, 1, "graphs/one_decode");
    add_case(ON_BOTH, test_decodes, N_SLOTS, "graphs/decodes");
}

/* What rounds add to the operations: checking drafts, undoing DeltaNet, and an MTP block's input and steps.
 */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"

#include <math.h>
#include <string.h>

enum { N_SLOTS = 3, SLOT = 2 };

/* ---- DeltaNet ---- */

enum { N_SPANS = 24, MAX_TOKENS = CHUNK_SPAN_ROWS * N_SPANS };

/* Runs a span whose inputs are those at its positions. Undone rows get others. */
static const float *recur(struct delta_net_op op, struct step_span span, int32_t n_right, const float *inputs)
{
    size_t n_heads = op.shape.n_value_heads, widths[] = {delta_channels(&op.shape), n_heads, n_heads};
    const float **fields[] = {&op.qkv, &op.alpha, &op.beta};
    op.step = send_spans(&span, 1, span.n_rows == 3).device;
    for (int i = 0; i < COUNT(fields); inputs += MAX_TOKENS * widths[i++]) {
        float *rows = random_normals(op.step.shape.max_rows * widths[i], 1);
        memcpy(rows, inputs + span.position * widths[i], n_right * widths[i] * sizeof *rows);
        *fields[i] = device_floats(rows, op.step.shape.max_rows * widths[i]);
    }
    size_t bytes = op.step.shape.max_rows * n_heads * op.shape.head_size * sizeof(float);
    op.out = device_output("out", bytes);
    tested.ops->delta_net(tested.queue, &op);
    return read_device(op.out, bytes);
}

static void test_undoing(int n_value_heads)
{
    begin_trial("%d value heads", n_value_heads);
    struct delta_shape shape = {n_value_heads > 3 ? 2 : 1, n_value_heads, 128,
                                .groups_heads = n_value_heads == 6};
    size_t n_channels = delta_channels(&shape), width = (size_t)n_value_heads * shape.head_size;
    const float *inputs = random_normals(MAX_TOKENS * (n_channels + (size_t)2 * n_value_heads), 1);
    struct delta_net_op plain = {.conv = device_floats(random_normals(n_channels * CONV_TAPS, 0.5F),
                                                       n_channels * CONV_TAPS),
                                 .decay = device_floats(random_range(n_value_heads, -0.1F, 0), n_value_heads),
                                 .alpha_bias = device_floats(random_normals(n_value_heads, 1), n_value_heads),
                                 .epsilon = 1e-6F,
                                 .state = device_output("state", N_SLOTS * delta_state_floats(&shape, 0) *
                                                                     sizeof(float)),
                                 .shape = shape},
                        logged = plain;
    logged.max_logged = MAX_DRAFTS;
    logged.state =
        device_output("logged state", N_SLOTS * delta_state_floats(&shape, MAX_DRAFTS) * sizeof(float));

    struct step_span span = next_span((struct step_span){.slot = SLOT});
    for (int i = 0; i < N_SPANS; i++) {
        struct step_span next = next_span(span);
        const float *got = recur(logged, span, next.position - span.position, inputs);
        for (int32_t p = span.position; p < next.position; p++, got += width)
            expect_same_bits("a row that stands", got,
                             recur(plain, (struct step_span){0, 1, p, SLOT, .parity = p % 2}, 1, inputs),
                             width);
        span = next;
    }
}

/* ---- An MTP block's input ---- */

enum { WIDTH = 1100 };
static const float EPSILON = 1e-3F;

static const double *normalised(const double *x, const float *weights)
{
    return oracle_rms(x, weights, WIDTH, EPSILON);
}

enum { MAX_STREAMS = 4 };

struct joining {
    struct join_op op;
    size_t n_streams;
    const float *norm, *embedding_norm, *hidden_norm;
    const double *before[MAX_TOKENS + 1][MAX_STREAMS]; /* [position]: the hidden state before it */
};

/* The span follows one of another slot. */
static void check_join(struct joining *j, struct step_span span, bool has_x, bool has_log)
{
    struct join_op op = j->op;
    op.step = send_spans((struct step_span[]){{.n_rows = 1}, span}, 2, 1).device;
    size_t max_rows = op.step.shape.max_rows, n_streams = j->n_streams,
           n_values = max_rows * n_streams * WIDTH;
    const float *embedded = random_normals(max_rows * WIDTH, 3), *x = random_normals(n_values, 20);
    op.out = device_output("out", 2 * n_values * sizeof(float));
    op.n_out = op.n_streams ? device_output("n_out", sizeof *op.n_out) : NULL;
    op.embedded = device_floats(embedded, max_rows * WIDTH);
    op.x = has_x ? device_floats(x, n_values) : NULL;
    op.log = has_log ? op.log : NULL;
    tested.ops->join(tested.queue, &op);

    const float *got = read_device(op.out, 2 * n_values * sizeof(float));
    struct comparison c = {.name = "out", .axes = {"row", "stream", "column"}};
    for (size_t index = n_streams; index < (1 + span.n_rows) * n_streams; index++) {
        size_t row = index / n_streams, s = index % n_streams, position = span.position + row - 1;
        const double *own = widened(x + index * WIDTH, WIDTH);
        own = op.norm ? normalised(own, j->norm) : own;
        const double *halves[] = {
            normalised(widened(embedded + row * WIDTH, WIDTH), j->embedding_norm),
            normalised(has_log ? j->before[position][s] : own, j->hidden_norm + s * WIDTH)};
        if (has_x && has_log)
            j->before[position + 1][s] = own;
        for (int i = 0; i < 2 * WIDTH; i++) {
            double want = halves[i / WIDTH][i % WIDTH];
            compare(&c, (struct element){{(int)row, (int)s, i},
                                         got[2 * index * WIDTH + i],
                                         want,
                                         64 * FLOAT_ROUNDING * fabs(want)});
        }
    }
    conclude(&c);
    expect_unwritten("out", got, 1 + span.n_rows, max_rows, n_streams * sizeof(float[2][WIDTH]));
    if (op.n_out)
        expect_same_bits("n_out", read_device(op.n_out, sizeof *op.n_out),
                         &(int32_t){(1 + span.n_rows) * op.n_streams}, 1);
}

/* Several streams come with no norm. */
static void test_join(int n_streams)
{
    begin_trial("%d streams", n_streams);
    struct joining j = {.n_streams = n_streams ? n_streams : 1};
    j.norm = random_normals(WIDTH, 1);
    j.embedding_norm = random_normals(WIDTH, 1);
    j.hidden_norm = random_normals(j.n_streams * WIDTH, 1);
    for (size_t s = 0; s < j.n_streams; s++)
        j.before[0][s] = HOST_ARRAY(double, WIDTH);
    j.op = (struct join_op){
        .norm = n_streams ? NULL : device_floats(j.norm, WIDTH),
        .embedding_norm = device_floats(j.embedding_norm, WIDTH),
        .hidden_norm = device_floats(j.hidden_norm, j.n_streams * WIDTH),
        .epsilon = EPSILON,
        .width = WIDTH,
        .log = device_output("log", j.n_streams * sizeof(float[N_SLOTS][2][NARROW_ROWS][WIDTH])),
        .max_logged = MAX_DRAFTS,
        .n_streams = n_streams};
    struct step_span span = {.slot = SLOT};
    for (int i = 0; i < N_SPANS; i++) {
        span = next_span(span);
        struct step_span draft = {0, 1, span.position, SLOT, span.parity, .n_pending = span.n_pending};
        check_join(&j, draft, false, true);
        check_join(&j, draft, true, false);
        check_join(&j, span, true, true);
    }
}

/* ---- Checking drafts ---- */

enum { N_VOCAB = 5000, FIRST_POSITION = 61 };

static const struct sampling way = {7,           .temperature = 1.5F, .top_p = 0.9F,
                                    .top_k = 30, .repeat_penalty = 4, .penalty_window = 3};

struct round {
    struct sample_op op;
    const float *logits; /* [position from the first][N_VOCAB] */
};

/* Each span has n_rows from FIRST_POSITION + first on, with those tokens. */
static const struct step_result *sample_rows(struct round *round, int32_t n_spans, int32_t first,
                                             int32_t n_rows, const int32_t (*tokens)[NARROW_ROWS])
{
    struct step_plan plan = {0};
    for (int32_t s = 0; s < n_spans; s++)
        plan.spans[s] = (struct span_plan){n_rows, FIRST_POSITION + first, s};
    struct step_shape shape = shape_of(&plan, n_spans * n_rows);
    shape.has_drafts = n_rows > 1;
    struct test_step step = new_step(shape);
    plan_step(&step, &plan);
    float *logits = HOST_ARRAY(float, (size_t)shape.max_rows *N_VOCAB);
    for (int32_t r = 0; r < shape.max_rows; r++) {
        struct step_span *span = &step.host.spans[r / n_rows];
        span->sampling = way;
        span->n_drafts = span->n_logged = n_rows - 1;
        step.host.rows[r].token = tokens[r / n_rows][r % n_rows];
        step.host.outputs[step.host.counts->n_outputs++] = (struct step_output){r, r / n_rows, TARGET_SAMPLE};
        memcpy(logits + (size_t)r * N_VOCAB, round->logits + (size_t)(first + r % n_rows) * N_VOCAB,
               sizeof(float[N_VOCAB]));
    }
    send_step(&step);
    round->op.step = step.device;
    round->op.logits = device_floats(logits, (size_t)shape.max_rows * N_VOCAB);
    round->op.results = device_output("results", shape.max_rows * sizeof(struct step_result));
    round->op.scratch =
        device_output("scratch", tested.ops->sample_scratch_bytes(n_spans, shape.max_rows, N_VOCAB));
    tested.ops->sample(tested.queue, &round->op);
    return read_device(round->op.results, shape.max_rows * sizeof(struct step_result));
}

static void check_following(struct step from, int32_t n_spans, const int32_t *n_accepted)
{
    struct test_step to = new_step((struct step_shape){n_spans, n_spans, n_spans, .has_decodes = true});
    tested.ops->follow(tested.queue, &(struct follow_op){to.device, from, 2});
    struct step got = step_at(read_device(to.device.counts, step_bytes(to.device.shape)), to.device.shape);
    expect_same_bits("counts", got.counts, &(struct step_counts){n_spans, n_spans, n_spans, n_spans}, 4);
    for (int32_t s = 0; s < n_spans; s++) {
        int32_t position = FIRST_POSITION + 1 + n_accepted[s] + 2;
        struct step_span span = {s, 1, position, s, .parity = 1, .n_pending = n_accepted[s], .sampling = way};
        expect_same_bits("a span", &got.spans[s], &span, sizeof span / sizeof(int32_t));
        expect_same_bits("a row", &got.rows[s], &(struct step_row){TOKEN_LAST_SAMPLED - 2, position, s}, 3);
        expect_same_bits("an output", &got.outputs[s], &(struct step_output){s, s, TARGET_SAMPLE}, 3);
    }
}

/* The reply is sampled row by row first. Rounds then get it as drafts, spoilt at one place. The likeliest
 * tokens are the same in every row, so that penalties decide. */
static void test_checking(int n_spans)
{
    begin_trial("%d spans", n_spans);
    int32_t n_rows = NARROW_ROWS / n_spans, reply[NARROW_ROWS + 1] = {3};
    struct test_pages pages = assign_pages(&(struct step_plan){.spans = {{80, 0, 0}, {80, 0, 1}}}, 0);
    size_t tokens_bytes = pages.n_pages * sizeof(int32_t[PAGE_TOKENS]);
    float *logits = random_normals((size_t)NARROW_ROWS * N_VOCAB, 1);
    for (int i = 0; i < NARROW_ROWS * 5; i++)
        logits[i / 5 * N_VOCAB + i % 5 * 1001] += 12;
    struct round round = {{.n_vocab = N_VOCAB,
                           .tokens = device_input(host_zeros(tokens_bytes), tokens_bytes),
                           .pages = pages.device,
                           .next_tokens = device_output("next_tokens", sizeof(int32_t[2][NARROW_ROWS]))},
                          logits};
    struct step_result want[NARROW_ROWS];
    for (int32_t r = 0; r < n_rows; r++) {
        want[r] = *sample_rows(&round, 1, r, 1, &(const int32_t[NARROW_ROWS]){reply[r]});
        reply[r + 1] = want[r].token;
    }
    for (int32_t n_right = 0; n_right < n_rows; n_right++) {
        int32_t n_accepted[2] = {n_right, n_rows - 1 - n_right}, given[2][NARROW_ROWS], held[2][NARROW_ROWS];
        for (int32_t i = 0; i < 2 * NARROW_ROWS; i++) { /* every other token is on the device */
            int32_t s = i / NARROW_ROWS, r = i % NARROW_ROWS;
            held[s][r] = reply[r] + (r == n_accepted[s] + 1);
            given[s][r] = (r + n_right) % 2 ? held[s][r] : TOKEN_LAST_SAMPLED - r;
        }
        write_device(round.op.next_tokens, held, sizeof held);
        const struct step_result *got =
            sample_rows(&round, n_spans, 0, n_rows, (const int32_t(*)[NARROW_ROWS])given);
        const int32_t *next = read_device(round.op.next_tokens, sizeof held);
        for (int32_t s = 0; s < n_spans; s++, got += n_rows, next += NARROW_ROWS) {
            expect_same_bits("the results that stand", got, want, (size_t)2 * (n_accepted[s] + 1));
            for (int32_t r = n_accepted[s] + 1; r < n_rows; r++)
                EXPECT(got[r].token == TOKEN_REJECTED, "row %d stands after a wrong draft", r);
            EXPECT(*next == reply[n_accepted[s] + 1], "the slot's next token is %d", *next);
        }
        check_following(round.op.step, n_spans, n_accepted);
    }
}

void add_draft_cases(void)
{
    add_case(ON_BOTH, test_undoing, 3, "drafts/undoing_3_heads");
    add_case(ON_BOTH, test_undoing, 4, "drafts/undoing_4_heads");
    add_case(ON_BOTH, test_undoing, 6, "drafts/undoing_6_grouped_heads");
    /* With more heads than SMs, a decode has the kernel for many sequences. */
    add_case(ON_CARD, test_undoing, 134, "drafts/large_undoing_134_heads");
    add_case(ON_BOTH, test_join, 0, "drafts/join");
    add_case(ON_BOTH, test_join, MAX_STREAMS, "drafts/join_streams");
    add_case(ON_BOTH, test_checking, 1, "drafts/checking_one_span");
    add_case(ON_BOTH, test_checking, 2, "drafts/checking_two_spans");
}

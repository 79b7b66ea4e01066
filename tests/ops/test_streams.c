/* The operations on several residual streams, against FP64. */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"

#include <math.h>
#include <string.h>

static const float EPSILON = 0.05F; /* large enough to show */
/* Relative, for a norm or a sigmoid with a card's quick exponential and reciprocal. */
static const double ROUNDING = 32 * FLOAT_ROUNDING;

/* Qwen3.8-Flash-Next's, one that ends within a card's second turn, and the least. */
static const struct streams shapes[] = {
    {.n_streams = 4, .width = 2560}, {.n_streams = 3, .width = 1028}, {.n_streams = 1, .width = 4}};

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static size_t row_floats(const struct streams *all)
{
    return (size_t)all->n_streams * all->width;
}

/* A host copy of rows whose padding must still be poisoned. */
static const float *read_rows(const char *name, const float *rows, const struct test_step *step, size_t width)
{
    const float *got = read_device(rows, step->host.shape.max_rows * width * sizeof(float));
    expect_unwritten(name, got, step->host.counts->n_rows, step->host.shape.max_rows, width * sizeof(float));
    return got;
}

/* ---- Hyper-connections ---- */

struct mixing {
    struct streams streams;
    struct test_step step;
    size_t n_rows, max_rows;
    const float *x;
};

static struct mixing begin_mixing(struct streams shape, const char *what, int32_t n_rows)
{
    begin_trial("%s; %d rows of %d streams of %d", what, n_rows, shape.n_streams, shape.width);
    struct mixing m = {shape, planned_step(&(struct step_plan){{{n_rows, 5, 1}}, n_rows / 4}),
                       .n_rows = n_rows};
    m.max_rows = m.step.host.shape.max_rows;
    m.x = random_normals(n_rows * row_floats(&shape), 1);
    m.streams.values = padded_input(m.x, n_rows, m.max_rows, row_floats(&shape));
    m.streams.epsilon = EPSILON;
    m.streams.step = m.step.device;
    return m;
}

/* Two of them saturate a sigmoid. */
static float *random_gates(size_t count)
{
    float *gates = random_normals(count, 2);
    gates[random_below((int)count)] = 100;
    gates[random_below((int)count)] = -100;
    return gates;
}

/* The norm is judged on the streams as they were stored. */
static void check_normed(const struct inject_op *op, const struct mixing *m, const float *x,
                         const float *norm)
{
    int width = op->streams.width, n_streams = op->streams.n_streams;
    const float *got = read_rows("normed", op->normed, &m->step, row_floats(&op->streams));
    struct comparison c = {.name = "normed", .axes = {"row", "stream", "column"}};
    for (int s = 0; s < (int)m->n_rows * n_streams; s++, x += width) {
        const double *want =
            oracle_rms(widened(x, width), norm + (size_t)(s % n_streams) * width, width, EPSILON);
        for (int i = 0; i < width; i++)
            compare(&c, (struct element){
                            {s / n_streams, s % n_streams, i}, *got++, want[i], ROUNDING * fabs(want[i])});
    }
    conclude(&c);
}

static void try_inject(struct streams shape, int32_t n_rows, const char *operands)
{
    struct mixing m = begin_mixing(shape, operands, n_rows);
    size_t width = shape.width, n_streams = shape.n_streams, floats = row_floats(&shape);
    const float *result = random_normals(n_rows * width, 1), *scores = random_gates(n_rows * n_streams),
                *norm = random_normals(floats, 1);
    struct inject_op op = {.streams = m.streams};
    op.result = strstr(operands, "result") ? padded_input(result, n_rows, m.max_rows, width) : NULL;
    op.scores = strstr(operands, "scores") ? padded_input(scores, n_rows, m.max_rows, n_streams) : NULL;
    op.norm = strstr(operands, "norm") ? device_floats(norm, floats) : NULL;
    op.normed = op.norm ? device_output("normed", m.max_rows * floats * sizeof(float)) : NULL;
    bool replaces = op.result && !op.scores;
    if (replaces)
        poison_device(op.streams.values, n_rows * floats * sizeof(float));
    tested.ops->inject(tested.queue, &op);

    const float *got = read_rows("streams", op.streams.values, &m.step, floats);
    struct comparison c = {.name = "streams", .axes = {"row", "stream", "column"}};
    for (size_t at = 0; at < n_rows * floats; at++) {
        size_t row = at / floats, s = at / width, i = at % width;
        double term = op.scores ? 2 * sigmoid(scores[s]) * result[row * width + i] : 0;
        double want = replaces ? result[row * width + i] : m.x[at] + term;
        compare(&c, (struct element){{(int)row, (int)(s % n_streams), (int)i},
                                     got[at],
                                     want,
                                     op.scores ? ROUNDING * (fabs(term) + fabs(want)) : 0});
    }
    conclude(&c);
    if (op.norm)
        check_normed(&op, &m, got, norm);
}

static void test_inject(int shape)
{
    static const char *const operands[] = {"result", "result, norm", "result, scores", "result, scores, norm",
                                           "norm"};
    for (int i = 0; i < 2 * COUNT(operands); i++)
        try_inject(shapes[shape], i % 2 ? 9 : 1, operands[i / 2]);
}

static void test_blend(int shape)
{
    for (int32_t n_rows = 1; n_rows <= 9; n_rows += 8) {
        struct mixing m = begin_mixing(shapes[shape], "blend", n_rows);
        size_t width = m.streams.width, floats = row_floats(&m.streams);
        const float *gates = random_gates(n_rows * floats);
        struct blend_op op = {device_output("out", m.max_rows * width * sizeof(float)), m.streams,
                              padded_input(gates, n_rows, m.max_rows, floats)};
        tested.ops->blend(tested.queue, &op);

        const float *got = read_rows("out", op.out, &m.step, width);
        struct comparison c = {.name = "out", .axes = {"row", "column"}};
        for (size_t i = 0; i < n_rows * width; i++) {
            double want = 0, bound = 0x1p-120; /* a card flushes what is less */
            for (size_t at = i / width * floats + i % width; at < (i / width + 1) * floats; at += width) {
                want += sigmoid(gates[at]) * m.x[at];
                bound += ROUNDING * sigmoid(gates[at]) * fabsf(m.x[at]);
            }
            compare(&c, (struct element){{(int)(i / width), (int)(i % width)}, got[i], want, bound});
        }
        conclude(&c);
    }
}

/* ---- N-grams ---- */

enum { N_SLOTS = 3, N_TOKENS = 40, N_STEPS = 16 };
enum { STREAMS, KEYS, VALUES, N_INPUTS };

struct ngrams {
    struct ngram_op op;
    const float *key_norm, *query_norm, *conv_norm, *conv;
    size_t widths[N_INPUTS];
    float *inputs[N_INPUTS]; /* [slot][N_TOKENS] rows */
};

static struct ngrams begin_ngrams(struct streams shape, int32_t dilation)
{
    begin_trial("%d streams of %d, dilation %d", shape.n_streams, shape.width, dilation);
    size_t floats = row_floats(&shape);
    struct ngrams n = {.widths = {floats, floats, shape.width}};
    n.key_norm = random_normals(floats, 1);
    n.query_norm = random_normals(floats, 1);
    n.conv_norm = random_normals(floats, 1);
    n.conv = random_normals(floats * CONV_TAPS, 0.5F);
    for (int i = 0; i < N_INPUTS; i++)
        n.inputs[i] = random_normals(n.widths[i] * N_SLOTS * N_TOKENS, 1);
    for (size_t i = 0; i < floats; i++) { /* a = 0 in one row, and |a| < 1e-6 in another */
        n.inputs[KEYS][2 * floats + i] = 0;
        n.inputs[KEYS][5 * floats + i] *= 1e-9F;
    }
    size_t log_rows = (size_t)N_SLOTS * 2 * ((CONV_TAPS - 1) * dilation + MAX_DRAFTS);
    shape.epsilon = EPSILON;
    n.op = (struct ngram_op){shape,
                             .key_norm = device_floats(n.key_norm, floats),
                             .query_norm = device_floats(n.query_norm, floats),
                             .conv_norm = device_floats(n.conv_norm, floats),
                             .conv = device_floats(n.conv, floats * CONV_TAPS),
                             .dilation = dilation,
                             .log = device_output("log", log_rows * floats * sizeof(float)),
                             .max_logged = MAX_DRAFTS};
    return n;
}

/* A span's rows have the inputs of their positions, up to its slot's end. Later ones, which are undone, get
 * others. Returns the streams. */
static const float *run_ngrams(const struct ngrams *n, const struct test_step *step, const int32_t *ends)
{
    size_t n_rows = step->host.counts->n_rows;
    float *inputs[N_INPUTS];
    for (int i = 0; i < N_INPUTS; i++) {
        size_t width = n->widths[i];
        float *rows = random_normals(n_rows * width, 1);
        for (size_t r = 0; r < n_rows; r++) {
            struct step_row row = step->host.rows[r];
            if (row.position < ends[row.slot])
                memcpy(rows + r * width, n->inputs[i] + (row.slot * N_TOKENS + row.position) * width,
                       width * sizeof *rows);
        }
        inputs[i] = padded_input(rows, n_rows, step->host.shape.max_rows, width);
    }
    struct ngram_op op = n->op;
    op.streams.step = step->device;
    op.streams.values = inputs[STREAMS], op.keys = inputs[KEYS], op.values = inputs[VALUES];
    tested.ops->ngram(tested.queue, &op);
    read_rows("keys", op.keys, step, n->widths[KEYS]);
    return read_rows("streams", op.streams.values, step, n->widths[STREAMS]);
}

static double gate_of(double a)
{
    return sigmoid(((a > 0) - (a < 0)) * sqrt(fmax(fabs(a), 1e-6)));
}

/* One stream of one row. Near a = 0 the root magnifies the error of a. */
struct gated {
    const double *z, *keys;
    double error; /* relative, of both */
};

static struct gated gate_stream(const struct ngrams *n, size_t row, size_t stream)
{
    int width = n->op.streams.width;
    size_t first = stream * width, at = row * n->widths[STREAMS] + first;
    const double *query = oracle_rms(widened(n->inputs[STREAMS] + at, width), n->query_norm + first, width,
                                     EPSILON),
                 *key = oracle_rms(widened(n->inputs[KEYS] + at, width), n->key_norm + first, width, EPSILON);
    double *z = widened(n->inputs[VALUES] + row * width, width), a = 0, error = 0;
    for (int i = 0; i < width; i++) {
        a += query[i] * key[i] / sqrt(width);
        error += ROUNDING * fabs(query[i] * key[i]) / sqrt(width);
    }
    double gate = gate_of(a);
    for (int i = 0; i < width; i++)
        z[i] *= gate;
    return (struct gated){z, oracle_rms(z, n->conv_norm + first, width, EPSILON),
                          2 * ROUNDING + (gate_of(a + error) - gate_of(a - error)) / gate};
}

static void check_stream(struct comparison *c, const float *got, const struct ngrams *n, int slot, int stream)
{
    size_t width = n->op.streams.width;
    struct gated gated[N_TOKENS];
    for (int t = 0; t < N_TOKENS; t++) {
        int row = slot * N_TOKENS + t;
        gated[t] = gate_stream(n, row, stream);
        for (size_t i = 0, channel = stream * width; i < width; i++, channel++) {
            size_t at = row * n->widths[STREAMS] + channel;
            double sum = 0, x = n->inputs[STREAMS][at],
                   bound = ROUNDING * fabs(x) + gated[t].error * fabs(gated[t].z[i]);
            for (int tap = CONV_TAPS - 1, from = t; tap >= 0 && from >= 0; tap--, from -= n->op.dilation) {
                double term = n->conv[channel * CONV_TAPS + tap] * gated[from].keys[i];
                sum += term;
                bound += 1.1 * gated[from].error * fabs(term); /* silu's greatest slope */
            }
            compare(c, (struct element){
                           {row, stream, (int)i}, got[at], x + gated[t].z[i] + sum * sigmoid(sum), bound});
        }
    }
}

/* The slots go on in rounds, decodes and chunks. One that nears its end starts again, over its old log. */
static void check_in_steps(const struct ngrams *n, const float *whole)
{
    size_t floats = n->widths[STREAMS];
    struct step_span next[N_SLOTS];
    for (int slot = 0; slot < N_SLOTS; slot++)
        next[slot] = (struct step_span){.n_rows = 1 + slot, .slot = slot, .parity = slot % 2};
    for (int i = 0; i < N_STEPS; i++) {
        struct step_span spans[N_SLOTS];
        int32_t ends[N_SLOTS];
        for (int slot = 0, first = 0, last = N_SLOTS - 1; slot < N_SLOTS; slot++) {
            spans[next[slot].n_rows == 1 ? first++ : last--] = next[slot];
            next[slot] = next_span(next[slot]);
            ends[slot] = next[slot].position;
            if (next[slot].position + next[slot].n_rows > N_TOKENS)
                next[slot] = next_span((struct step_span){.slot = slot});
        }
        struct test_step step = send_spans(spans, N_SLOTS, i % 3);
        const float *got = run_ngrams(n, &step, ends);
        for (int32_t r = 0; r < step.host.counts->n_rows; r++) {
            struct step_row row = step.host.rows[r];
            if (row.position < ends[row.slot])
                expect_same_bits("a row that stands", got + r * floats,
                                 whole + (row.slot * N_TOKENS + row.position) * floats, floats);
        }
    }
}

static void test_ngram(int shape)
{
    static const int32_t dilations[COUNT(shapes)] = {3, 1, 2};
    struct ngrams n = begin_ngrams(shapes[shape], dilations[shape]);
    struct test_step step =
        planned_step(&(struct step_plan){{{N_TOKENS, 0, 0}, {N_TOKENS, 0, 1}, {N_TOKENS, 0, 2}}, 2});
    const float *whole = run_ngrams(&n, &step, (const int32_t[]){N_TOKENS, N_TOKENS, N_TOKENS});
    struct comparison c = {.name = "streams", .axes = {"row", "stream", "column"}};
    for (int i = 0; i < N_SLOTS * n.op.streams.n_streams; i++)
        check_stream(&c, whole, &n, i % N_SLOTS, i / N_SLOTS);
    conclude(&c);
    check_in_steps(&n, whole);
}

void add_stream_cases(void)
{
    for (int i = 0; i < COUNT(shapes); i++) {
        add_case(ON_BOTH, test_inject, i, "streams/inject_%d_of_%d", shapes[i].n_streams, shapes[i].width);
        add_case(ON_BOTH, test_blend, i, "streams/blend_%d_of_%d", shapes[i].n_streams, shapes[i].width);
        add_case(ON_BOTH, test_ngram, i, "streams/ngram_%d_of_%d", shapes[i].n_streams, shapes[i].width);
    }
}

/* Gated DeltaNet against its recurrence in FP64. The whole state is checked after each step. */
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { N_SLOTS = 5, HISTORY_ROWS = CONV_TAPS - 1 };
static const float EPSILON = 1e-3F;
/* Of an element of M, relative to its head's greatest. A row's update rounds a few dozen times, in the
 * convolution, the norms, exp and M k. The recurrence contracts, so errors do not pile up along a sequence.
 */
static const double STATE_BOUND = 128 * FLOAT_ROUNDING;

struct layer {
    struct delta_net_op op; /* on the device */
    const float *conv, *decay, *alpha_bias;
    size_t size, n_channels, matrix_floats;
    double *state; /* the oracle's, laid out as the device's; NaN until written */
    int32_t positions[N_SLOTS], parities[N_SLOTS];
};

struct rows {
    const float *qkv, *alpha, *beta;
    double *out, *bounds; /* [row][head][column], [row][head] */
};

static double *slot_state(const struct layer *l, int slot)
{
    return l->state + slot * delta_state_floats(&l->op.shape, 0);
}

static double greatest_magnitude(const double *x, size_t count)
{
    double greatest = 0;
    for (size_t i = 0; i < count; i++)
        greatest = fabs(x[i]) > greatest ? fabs(x[i]) : greatest;
    return greatest;
}

/* `window` holds CONV_TAPS rows of qkv, oldest first. */
static void convolve(double *y, const double *window, const struct layer *l)
{
    for (size_t c = 0; c < l->n_channels; c++) {
        double sum = 0;
        for (size_t tap = 0; tap < CONV_TAPS; tap++)
            sum += l->conv[c * CONV_TAPS + tap] * window[tap * l->n_channels + c];
        y[c] = sum / (1 + exp(-sum));
    }
    for (double *head = y; head < y + 2 * l->size * l->op.shape.n_key_heads; head += l->size) {
        double squares = 0;
        for (size_t i = 0; i < l->size; i++)
            squares += head[i] * head[i];
        for (size_t i = 0; i < l->size; i++)
            head[i] /= sqrt(squares + EPSILON);
    }
}

static void advance_head(double *m, const double *y, const struct layer *l, const struct rows *rows, int row,
                         int head)
{
    size_t size = l->size, n_keys = l->op.shape.n_key_heads,
           at = (size_t)row * l->op.shape.n_value_heads + head;
    size_t key_head = l->op.shape.groups_heads ? head / (l->op.shape.n_value_heads / n_keys) : head % n_keys;
    const double *q = y + key_head * size, *k = q + n_keys * size, *v = y + (2 * n_keys + head) * size;
    double kept = exp(l->decay[head] * log1p(exp((double)rows->alpha[at] + l->alpha_bias[head])));
    double rate = 1 / (1 + exp(-(double)rows->beta[at]));
    for (size_t i = 0; i < size; i++) {
        double recalled = 0, out = 0;
        for (size_t j = 0; j < size; j++)
            recalled += kept * m[i * size + j] * k[j];
        for (size_t j = 0; j < size; j++) {
            m[i * size + j] = kept * m[i * size + j] + rate * (v[i] - recalled) * k[j];
            out += m[i * size + j] * q[j];
        }
        rows->out[at * size + i] = out / sqrt((double)size);
    }
    /* q is at most of unit length, so Σ|q| / sqrt(size) ≤ 1. */
    rows->bounds[at] = STATE_BOUND * greatest_magnitude(m, size * size);
}

static void advance_span(const struct layer *l, const struct rows *rows, const struct step_span *span)
{
    size_t history_values = HISTORY_ROWS * l->n_channels;
    double *m = slot_state(l, span->slot), *histories = m + l->matrix_floats;
    double *inputs = HOST_ARRAY(double, history_values + span->n_rows * l->n_channels);
    double *y = HOST_ARRAY(double, l->n_channels);
    if (span->position == 0)
        memset(m, 0, l->matrix_floats * sizeof *m);
    else
        memcpy(inputs, histories + span->parity * history_values, history_values * sizeof *m);
    for (size_t i = 0; i < span->n_rows * l->n_channels; i++)
        inputs[history_values + i] = rows->qkv[span->first_row * l->n_channels + i];

    for (int t = 0; t < span->n_rows; t++) {
        convolve(y, inputs + t * l->n_channels, l);
        for (int head = 0; head < l->op.shape.n_value_heads; head++)
            advance_head(m + head * l->size * l->size, y, l, rows, span->first_row + t, head);
    }
    memcpy(histories + (1 - span->parity) * history_values, inputs + span->n_rows * l->n_channels,
           history_values * sizeof *m);
}

static void check_state(const struct layer *l, const char *step_name)
{
    size_t slot_floats = delta_state_floats(&l->op.shape, 0), head_floats = l->size * l->size;
    const float *got = read_device(l->op.state, N_SLOTS * slot_floats * sizeof(float));
    for (int slot = 0; slot < N_SLOTS; slot++, got += slot_floats) {
        const double *want = slot_state(l, slot);
        char name[160];
        snprintf(name, sizeof name, "%s: state of slot %d", step_name, slot);
        struct comparison m = {.name = name, .axes = {"head", "v", "k"}};
        struct comparison history = {.name = name, .axes = {"history", "row", "channel"}};
        size_t at = 0;
        for (int head = 0; head < l->op.shape.n_value_heads; head++) {
            double bound = STATE_BOUND * greatest_magnitude(want + at, head_floats);
            for (int i = 0; i < (int)l->size; i++)
                for (int j = 0; j < (int)l->size; j++, at++)
                    compare(&m, (struct element){{head, i, j}, got[at], want[at], bound});
        }
        for (int row = 0; row < 2 * HISTORY_ROWS; row++)
            for (int c = 0; c < (int)l->n_channels; c++, at++)
                compare(&history,
                        (struct element){{row / HISTORY_ROWS, row % HISTORY_ROWS, c}, got[at], want[at], 0});
        conclude(&m);
        conclude(&history);
    }
}

static void check_outputs(const float *got, const struct layer *l, const struct rows *rows, int32_t n_rows,
                          const char *step_name)
{
    struct comparison c = {.name = step_name, .axes = {"row", "head", "column"}};
    const double *want = rows->out, *bound = rows->bounds;
    for (int r = 0; r < n_rows; r++)
        for (int head = 0; head < l->op.shape.n_value_heads; head++, bound++)
            for (int i = 0; i < (int)l->size; i++)
                compare(&c, (struct element){{r, head, i}, *got++, *want++, *bound});
    conclude(&c);
}

enum { CONTINUE = -1 }; /* as a span's position: where its slot left off */

static void run_step(struct layer *l, struct step_plan plan)
{
    for (struct span_plan *span = plan.spans; span->n_rows; span++) {
        if (span->position == CONTINUE)
            span->position = l->positions[span->slot];
        l->positions[span->slot] = span->position + span->n_rows;
    }
    char name[128];
    snprintf(name, sizeof name, "step %s", describe_plan(&plan));
    struct test_step step = new_step(shape_of(&plan, 0));
    plan_step(&step, &plan);
    for (struct step_span *span = step.host.spans; span < step.host.spans + step.host.counts->n_spans; span++)
        span->parity = l->parities[span->slot] ^= 1;
    send_step(&step);

    size_t n_rows = step.host.counts->n_rows, max_rows = step.host.shape.max_rows;
    size_t n_heads = l->op.shape.n_value_heads, row_bytes = n_heads * l->size * sizeof(float);
    float *alpha = random_normals(n_rows * n_heads, 2);
    alpha[random_below((int)(n_rows * n_heads))] = 100; /* where a plain softplus overflows */
    struct rows rows = {random_normals(n_rows * l->n_channels, 1), alpha, random_normals(n_rows * n_heads, 2),
                        HOST_ARRAY(double, (n_rows * n_heads * l->size)),
                        HOST_ARRAY(double, (n_rows * n_heads))};
    l->op.out = device_output("out", max_rows * row_bytes);
    l->op.qkv = padded_input(rows.qkv, n_rows, max_rows, l->n_channels);
    l->op.alpha = padded_input(rows.alpha, n_rows, max_rows, n_heads);
    l->op.beta = padded_input(rows.beta, n_rows, max_rows, n_heads);
    l->op.step = step.device;
    tested.ops->delta_net(tested.queue, &l->op);

    for (int i = 0; i < step.host.counts->n_spans; i++)
        advance_span(l, &rows, &step.host.spans[i]);
    const float *got = read_device(l->op.out, max_rows * row_bytes);
    check_outputs(got, l, &rows, (int32_t)n_rows, name);
    expect_unwritten(name, got, n_rows, max_rows, row_bytes);
    check_state(l, name);
}

static struct layer begin_layer(struct delta_shape shape, int variant)
{
    begin_trial("%d key and %d value heads of %d, variant %d", shape.n_key_heads, shape.n_value_heads,
                shape.head_size, variant);
    struct error err;
    require_ok(tested.ops->check_delta_net(&shape, &err), &err);
    size_t n_heads = shape.n_value_heads, n_channels = delta_channels(&shape);
    size_t state_floats = N_SLOTS * delta_state_floats(&shape, 0);
    float *decay = HOST_ARRAY(float, n_heads);
    for (size_t head = 0; head < n_heads; head++) /* from a memory of hundreds of rows to one of none */
        decay[head] = -ldexpf(random_between(0.003F, 0.006F), 3 * (int)(head % 4));
    struct layer l = {
        .conv = random_normals(n_channels * CONV_TAPS, 0.5F),
        .decay = decay,
        .alpha_bias = random_normals(n_heads, 1),
        .size = shape.head_size,
        .n_channels = n_channels,
        .matrix_floats = n_heads * shape.head_size * shape.head_size,
        .state = HOST_ARRAY(double, state_floats),
        .parities = {0, 1, 0, 1, 1},
    };
    for (size_t i = 0; i < state_floats; i++)
        l.state[i] = NAN;
    l.op = (struct delta_net_op){
        .conv = device_input(l.conv, n_channels * CONV_TAPS * sizeof(float)),
        .decay = device_input(l.decay, n_heads * sizeof(float)),
        .alpha_bias = device_input(l.alpha_bias, n_heads * sizeof(float)),
        .epsilon = EPSILON,
        .state = device_output("state", state_floats * sizeof(float)),
        .shape = shape,
    };
    return l;
}

static void test_length(int n_rows)
{
    struct layer l = begin_layer((struct delta_shape){2, 4, 128, false}, n_rows);
    run_step(&l, (struct step_plan){.spans = {{n_rows, 0, 1}}});
    run_step(&l, (struct step_plan){{{n_rows, CONTINUE, 1}}, 3});
    run_step(&l, (struct step_plan){.spans = {{1, CONTINUE, 1}}});
}

static const struct delta_shape shapes[] = {{1, 1, 128, false},  {2, 2, 128, false},   {2, 6, 128, false},
                                            {3, 6, 128, false},  {16, 32, 128, false}, {2, 4, 16, false},
                                            {1, 3, 33, false},   {2, 6, 128, true},    {3, 6, 128, true},
                                            {16, 32, 128, true}, {2, 4, 64, false},    {3, 6, 64, true}};

static void test_sequences(int shape)
{
    struct layer l = begin_layer(shapes[shape], 0);
    run_step(&l, (struct step_plan){{{1, 0, 3}, {17, 0, 0}, {2, 0, 4}}, 2});
    run_step(&l, (struct step_plan){{{1, CONTINUE, 4}, {1, CONTINUE, 0}, {1, CONTINUE, 3}}, 1});
    /* Slot 0 starts a new sequence over its old state. */
    run_step(&l, (struct step_plan){{{1, CONTINUE, 3}, {1, 0, 1}, {5, CONTINUE, 4}, {2, 0, 0}}, 7});
    run_step(&l, (struct step_plan){.spans = {{2, CONTINUE, 1}, {3, CONTINUE, 0}}});
    run_step(&l, (struct step_plan){{{1, CONTINUE, 4}, {1, 0, 2}, {1, CONTINUE, 0}, {1, CONTINUE, 1}}, 1});
}

void add_delta_net_cases(void)
{
    static const int lengths[] = {1, 2, 3, 4, 15, 16, 17, 33, 100, 512};
    for (int i = 0; i < COUNT(lengths); i++)
        add_case(ON_BOTH, test_length, lengths[i], "delta_net/%srows_%d", lengths[i] > 100 ? "large_" : "",
                 lengths[i]);
    for (int i = 0; i < COUNT(shapes); i++)
        add_case(shapes[i].head_size >= 64 ? ON_BOTH : ON_CPU, test_sequences, i,
                 "delta_net/%sheads_%d_%d_of_%d%s", shapes[i].n_key_heads > 3 ? "large_" : "",
                 shapes[i].n_key_heads, shapes[i].n_value_heads, shapes[i].head_size,
                 shapes[i].groups_heads ? "_grouped" : "");
}

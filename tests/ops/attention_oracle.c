/* Attention in FP64, from the keys and values as they were before the cache rounded them.
 *
 * Beside each output goes the variance of the error that it may have. Errors e_t in the scores move it by
 * Σ p_t e_t (v_t − out), and errors in the values by their mean under p. They come from:
 *   - the cache: F16, or int8 with an F16 scale for each 32 values. Q4_0's errors are too large for such a
 *     sum, so its rounding is repeated here, and only its scales and its near ties count as errors;
 *   - on the tensor route, both operands rounded to FP16;
 *   - with keys in strips, each strip's part of a score rounded to FP16. Their queries never become int8;
 *   - on the DP4A route, queries rounded to int8 for quantized keys, with one scale a head at the coarsest;
 *   - on the DP4A route, sums kept in FP16 for up to HALF_RUN terms, each of which rounds the partial sum. */
#include "tests/ops/attention.h"

#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <math.h>
#include <stdio.h>

enum { HALF_RUN = 64, BLOCK_VALUES = 32 };
/* Queries are sampled, so that a span costs about this many products of a query's value with a key's. */
enum { SPAN_BUDGET = 3 << 20, LEAST_QUERIES = 3 };
static const double HALF_ROUNDING = 0x1p-11, HALF_VARIANCE = 0x1p-22 / 3;

struct rotation {
    double cosines[MAX_KEY_SIZE / 2], sines[MAX_KEY_SIZE / 2];
};

static void rotation_at(struct rotation *r, const struct attention_inputs *in, int position)
{
    for (int i = 0; i < in->plan->n_pairs; i++) {
        double angle = (double)in->frequencies[i] * 0x1p-64 * position * 2 * M_PI;
        r->cosines[i] = cos(angle);
        r->sines[i] = sin(angle);
    }
}

static void compose(struct rotation *r, const struct rotation *with, int n_pairs)
{
    for (int i = 0; i < n_pairs; i++) {
        double cosine = r->cosines[i], sine = r->sines[i];
        r->cosines[i] = cosine * with->cosines[i] - sine * with->sines[i];
        r->sines[i] = sine * with->cosines[i] + cosine * with->sines[i];
    }
}

static double norm_factor(const float *head, const struct attention_inputs *in)
{
    double squares = 0;
    for (int d = 0; d < in->plan->shape.head_size; d++)
        squares += (double)head[d] * head[d];
    return 1 / sqrt(squares / in->plan->shape.head_size + in->epsilon);
}

static void rotate(double *out, const float *head, const float *norm, const struct rotation *r,
                   const struct attention_inputs *in)
{
    const struct attention_plan *plan = in->plan;
    int size = plan->shape.head_size;
    double factor = norm ? norm_factor(head, in) : 1;
    for (int d = 0; d < key_size(&plan->shape); d++)
        out[d] = norm && d < size ? head[d] * factor * norm[d] : head[d];
    out += plan->shape.tail_size ? size : 0;
    for (int i = 0; i < plan->n_pairs; i++) {
        int first = plan->halves ? i : 2 * i, second = plan->halves ? i + plan->n_pairs : 2 * i + 1;
        double a = out[first] * plan->magnitude, b = out[second] * plan->magnitude;
        out[first] = a * r->cosines[i] - b * r->sines[i];
        out[second] = a * r->sines[i] + b * r->cosines[i];
    }
}

void rotate_key(double *out, const float *key, int position, const struct attention_inputs *in)
{
    struct rotation rotation = {0};
    rotation_at(&rotation, in, position);
    rotate(out, key, in->k_norm, &rotation, in);
}

/* Of the dimensions that spreading mixes. */
static int spread_run(int size)
{
    return size > MAX_WHOLE_HEAD ? STRIP_SIZE : size & -size;
}

/* In FP64, and by halves, so that it shares nothing with the back ends. */
static void spread(double *x, int size)
{
    int n = spread_run(size), half = n / 2;
    for (double *run = x; half && run < x + size; run += n) {
        spread(run, half);
        spread(run + half, half);
        for (int i = 0; i < half; i++) {
            double a = run[i], b = run[half + i];
            run[i] = (a + b) * M_SQRT1_2;
            run[half + i] = (a - b) * M_SQRT1_2;
        }
    }
}

static void rotate_query(double *out, const float *head, int position, const struct rotation *r,
                         const struct attention_inputs *in)
{
    const struct attention_plan *plan = in->plan;
    rotate(out, head, in->q_norm, r, in);
    for (int d = 0; plan->temperature != 0 && d < key_size(&plan->shape); d++)
        out[d] *= 1 + plan->temperature * log1p(floor((double)position / plan->temperature_period));
    if (is_spread(plan->shape.key_type))
        spread(out, key_size(&plan->shape));
}

void check_rotated_queries(const float *got, const struct attention_inputs *in, const struct step *step)
{
    const struct attention_shape *shape = &in->plan->shape;
    int size = key_size(shape), pitch = (int)query_floats(shape);
    struct rotation *rotation = HOST_ARRAY(struct rotation, 1);
    double *want = HOST_ARRAY(double, size);
    struct comparison c = {.name = "rotated q", .axes = {"row", "head", "column"}};
    for (int r = 0; r < step->counts->n_rows; r++) {
        rotation_at(rotation, in, step->rows[r].position);
        for (int h = 0; h < shape->n_heads; h++) {
            size_t at = ((size_t)r * shape->n_heads + h) * pitch;
            rotate_query(want, in->q + at, step->rows[r].position, rotation, in);
            double greatest = 0;
            for (int d = 0; d < size; d++)
                greatest = fabs(want[d]) > greatest ? fabs(want[d]) : greatest;
            /* A card's sine and cosine are good to 2^−21, and an angle in FP32 to 2^−22. */
            for (int d = 0; d < size; d++)
                compare(&c, (struct element){{r, h, d}, got[at + d], want[d], 0x1p-19 * greatest});
            for (int d = size; d < pitch; d++)
                compare(&c, (struct element){{r, h, d}, got[at + d], in->q[at + d], 0});
        }
    }
    conclude(&c);
}

struct token {
    double key[MAX_KEY_SIZE], key_variance[MAX_KEY_SIZE], key_squares;
    double value[MAX_KEY_SIZE], value_variance[MAX_KEY_SIZE];
};

/* Scores stay far below 350, so even the square of exp(score) needs no running maximum. */
struct query {
    int row, head, position;
    double q[MAX_KEY_SIZE], q_variance; /* with the scale applied */
    /* Sums over tokens, where p = exp(score) and n = p² · the score's variance. */
    double p, pp, n;
    double root_n, sink; /* p includes the sink's exp(score) */
    double pv[MAX_KEY_SIZE], nv[MAX_KEY_SIZE];
    double nvv[MAX_KEY_SIZE]; /* also holds p² · the value's variance */
};

static bool sums_in_half(void)
{
    return tested.device->is_card && !tested.on_tensor_cores;
}

static void round_to_q4(double *variances, double *x)
{
    double above = 0, below = 0;
    for (int d = 0; d < BLOCK_VALUES; d++) {
        above = fmax(above, x[d]);
        below = fmax(below, -x[d]);
    }
    double step = fmax(fmax(above, below) / 8, fmin(above, below) / 7);
    for (int d = 0; step > 0 && d < BLOCK_VALUES; d++) {
        double code = rint(x[d] / step);
        variances[d] += fabs(x[d] / step - code) > 0.499 ? step * step / 9 : 0;
        x[d] = code * step;
        variances[d] += BLOCK_VALUES * HALF_VARIANCE * x[d] * x[d]; /* a block shares its scale's error */
    }
}

/* Makes x what the cache holds. */
static void store(double *variances, double *x, int size, enum tensor_type type, bool lossless)
{
    if (is_spread(type))
        spread(x, size);
    double relative = HALF_VARIANCE * (tested.on_tensor_cores ? 3 : sums_in_half() ? 1 + HALF_RUN : 1);
    for (int d = 0; d < size; d++)
        variances[d] = relative * x[d] * x[d];
    for (int first = 0; is_spread(type) && !lossless && first < size; first += BLOCK_VALUES) {
        double variance = int8_rounding_variance(x + first, BLOCK_VALUES);
        for (int d = first; type == TYPE_Q8_0 && d < first + BLOCK_VALUES; d++)
            variances[d] += variance;
        if (type == TYPE_Q4_0)
            round_to_q4(variances + first, x + first);
    }
}

/* Transforming back gives every dimension of a run an equal share of each error. */
static void unspread(double *variances, double *x, int size)
{
    spread(x, size);
    for (int first = 0, run = spread_run(size); first < size; first += run) {
        double sum = 0;
        for (int d = first; d < first + run; d++)
            sum += variances[d];
        for (int d = first; d < first + run; d++)
            variances[d] = sum / run;
    }
}

static void load_token(struct token *token, const struct attention_inputs *in,
                       const struct rotation *rotation, int slot, int position, int kv_head)
{
    const struct attention_shape *shape = &in->plan->shape;
    int size = key_size(shape);
    float given[MAX_KEY_SIZE];
    make_key(given, in, slot, position, kv_head);
    rotate(token->key, given, in->k_norm, rotation, in);
    make_value(given, in, slot, position, kv_head);
    double squares = 0, factor = in->plan->normalises_values ? norm_factor(given, in) : 1;
    for (int d = 0; d < size; d++) {
        token->value[d] = shape->tail_size ? token->key[d] : given[d] * factor;
        squares += token->key[d] * token->key[d];
    }
    token->key_squares = squares;
    store(token->key_variance, token->key, size, shape->key_type, false);
    store(token->value_variance, token->value, size, shape->value_type, in->plan->data == CENSUS);
    if (is_spread(shape->value_type))
        unspread(token->value_variance, token->value, size);
}

/* Each part has one strip, and an eighth of any tail. */
static double partial_scores_variance(const double *q, const double *key, const struct attention_shape *shape)
{
    enum { N_PARTS = 8 };
    double parts[N_PARTS] = {0}, squares = 0;
    for (int d = 0; d < shape->head_size; d++)
        parts[d / STRIP_SIZE] += q[d] * key[d];
    for (int d = 0; d < shape->tail_size; d++)
        parts[d * N_PARTS / shape->tail_size] += q[shape->head_size + d] * key[shape->head_size + d];
    for (int i = 0; i < N_PARTS; i++)
        squares += parts[i] * parts[i];
    return HALF_VARIANCE * squares;
}

static void attend(struct query *restrict query, const struct token *restrict token,
                   const struct attention_shape *shape)
{
    int size = key_size(shape);
    double score = 0, variance = query->q_variance * token->key_squares;
    if (tested.device->is_card && is_in_strips(shape))
        variance += partial_scores_variance(query->q, token->key, shape);
    for (int d = 0; d < size; d++) {
        score += query->q[d] * token->key[d];
        variance += query->q[d] * query->q[d] * token->key_variance[d];
    }
    double p = exp(score), n = p * p * variance;
    query->p += p;
    query->pp += p * p;
    query->n += n;
    query->root_n += sqrt(n);
    for (int d = 0; d < size; d++) {
        query->pv[d] += p * token->value[d];
        query->nv[d] += n * token->value[d];
        query->nvv[d] += n * token->value[d] * token->value[d] + p * p * token->value_variance[d];
    }
}

static void start_query(struct query *query, const struct attention_inputs *in, const struct step *step,
                        int row, int head)
{
    const struct attention_shape *shape = &in->plan->shape;
    query->row = row;
    query->head = head;
    query->position = step->rows[row].position;
    struct rotation rotation = {0};
    rotation_at(&rotation, in, query->position);
    rotate_query(query->q, in->q + ((size_t)row * shape->n_heads + head) * query_floats(shape),
                 query->position, &rotation, in);
    for (int d = 0; d < key_size(shape); d++)
        query->q[d] *= in->scale;
    query->p = query->sink = in->sinks ? exp((double)in->sinks[head]) : 0;
    if (is_in_strips(shape))
        return;
    if (shape->key_type == TYPE_Q4_0 ? tested.device->is_card : sums_in_half() && is_spread(shape->key_type))
        query->q_variance = int8_rounding_variance(query->q, shape->head_size);
}

static int count_keys(const struct attention_plan *plan, int first_position, int last_position)
{
    return plan->sparsity.n_chosen ? count_seen(plan->sparsity, last_position)
                                   : last_position + 1 - first_seen(plan, first_position);
}

static void compare_query(struct comparison *c, const float *got, const struct query *query,
                          const struct attention_inputs *in)
{
    const struct attention_shape *shape = &in->plan->shape;
    size_t size = shape->head_size, head = (size_t)query->row * shape->n_heads + query->head;
    bool is_card = tested.device->is_card;
    /* Where values share a sign, a partial sum grows with the run's length and not with its root. */
    double drift = sums_in_half() ? query->pp * HALF_VARIANCE * HALF_RUN * HALF_RUN / 3 : 0;
    /* Errors that all terms may share: of equal weights, or scales, rounded alike, and of a long FP32 sum. */
    int n_earlier = count_keys(in->plan, query->position, query->position) - 1;
    double shared = (is_card ? 2 * HALF_ROUNDING : 0) + (32 + sqrt(n_earlier)) * FLOAT_ROUNDING;
    /* Spread values are summed in other dimensions, whose errors of both kinds reach all of these. */
    double spread_variances[MAX_KEY_SIZE / BLOCK_VALUES] = {0};
    size_t run = is_in_strips(shape) ? STRIP_SIZE : size;
    for (size_t d = 0; is_spread(shape->value_type) && d < size; d++)
        spread_variances[d / run] +=
            query->pv[d] * query->pv[d] / (double)run * (drift / query->p / query->p + shared * shared / 3);
    /* A rounded query may move all of its scores alike, which matters only beside a sink. */
    double shift = is_card ? pow(query->root_n * query->sink / query->p, 2) : 0;
    shared += is_spread(shape->value_type) ? HALF_ROUNDING : 0; /* of equal scales */
    for (size_t d = 0; d < size; d++) {
        double out = query->pv[d] / query->p;
        double variance = query->nvv[d] - 2 * out * query->nv[d] + out * out * (query->n + drift + shift) +
                          spread_variances[d / run];
        double bound = DEVIATIONS * sqrt(variance) / query->p + shared * fabs(out) + 0x1p-24;
        double gate = shape->gated ? 1 / (1 + exp(-(double)in->q[(2 * head + 1) * size + d])) : 1;
        compare(c, (struct element){
                       {query->row, query->head, (int)d}, got[head * size + d], out * gate, bound * gate});
    }
}

static void check_group(struct comparison *c, const float *got, const struct attention_inputs *in,
                        const struct step *step, const struct step_span *span, int kv_head)
{
    const struct attention_shape *shape = &in->plan->shape;
    int group = shape->n_heads / shape->n_kv_heads, end = span->position + span->n_rows;
    int start = first_seen(in->plan, span->position), n_all = span->n_rows * group;
    int n_queries =
        SPAN_BUDGET / shape->n_kv_heads / count_keys(in->plan, span->position, end - 1) / shape->head_size;
    n_queries = n_queries < LEAST_QUERIES ? LEAST_QUERIES : n_queries;
    n_queries = n_queries < n_all ? n_queries : n_all;

    /* One from each of n_queries equal parts, with the very first and last among them. */
    struct query *queries = HOST_ARRAY(struct query, n_queries);
    for (int i = 0; i < n_queries; i++) {
        int first = n_all * i / n_queries, next = n_all * (i + 1) / n_queries;
        int index = i == 0 ? 0 : next == n_all ? n_all - 1 : first + random_below(next - first);
        start_query(&queries[i], in, step, span->first_row + index / group, kv_head * group + index % group);
    }

    struct token token = {0};
    struct rotation rotation = {0}, one_position = {0};
    rotation_at(&rotation, in, start);
    rotation_at(&one_position, in, 1);
    for (int position = start; position < end; position++) {
        if (is_chosen(in, span->first_row, span->n_rows, position))
            load_token(&token, in, &rotation, span->slot, position, kv_head);
        compose(&rotation, &one_position, in->plan->n_pairs);
        for (int i = 0; i < n_queries; i++)
            if (position >= first_seen(in->plan, queries[i].position) && position <= queries[i].position &&
                is_chosen(in, queries[i].row, 1, position))
                attend(&queries[i], &token, shape);
    }
    for (int i = 0; i < n_queries; i++)
        compare_query(c, got, &queries[i], in);
}

void check_attention_output(const float *got, const struct attention_inputs *in, const struct step *step)
{
    const struct attention_shape *shape = &in->plan->shape;
    for (int i = 0; i < step->counts->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        char name[64];
        snprintf(name, sizeof name, "span %d@%d from row %d", span->n_rows, span->position, span->first_row);
        struct comparison c = {.name = name, .axes = {"row", "head", "column"}};
        for (int kv_head = 0; kv_head < shape->n_kv_heads; kv_head++)
            check_group(&c, got, in, step, span, kv_head);
        conclude(&c);
    }

    struct comparison c = {.name = "finite outputs", .axes = {"row", "head", "column"}};
    for (int r = 0; r < step->counts->n_rows; r++)
        for (int h = 0; h < shape->n_heads; h++)
            for (int d = 0; d < shape->head_size; d++, got++)
                compare(&c, (struct element){{r, h, d}, *got, isfinite(*got) ? *got : 0, 0});
    conclude(&c);
}

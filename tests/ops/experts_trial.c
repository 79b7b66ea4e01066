/* The oracle follows each rounding to int8 through an expert as a variance, as matmul_trial.c does for one
 * product. That allows about a tenth of a typical result, and a wrong expert makes several times more. */
#include "tests/ops/experts_trial.h"

#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <math.h>
#include <string.h>

struct estimate {
    double value, variance;
};

struct network {
    struct test_product gate, up, down;
};

struct oracle {
    const struct experts_plan *plan;
    struct test_input input;
    struct network routed, shared;
    const float *scores, *shared_scores, *choice_bias;
    const struct estimate **of_expert; /* [input pattern][expert], or NULL until it is needed */
};

static struct estimate *multiply(const struct weights *w, const double *x, const double *variances)
{
    int width = w->matrix.n_in, block = rounding_width(w->matrix.type);
    bool rounds_input = tested.device->is_card && is_quantized(w->matrix.type);
    struct estimate of_pattern[WEIGHT_PATTERNS] = {0}, *out = HOST_ARRAY(struct estimate, w->matrix.n_out);
    double rounding = 0;
    for (int i = 0; i < width; i++) {
        if (rounds_input && i % block == 0)
            rounding = int8_rounding_variance(x + i, block);
        double variance = rounding + (variances ? variances[i] : 0) + pow(x[i] * FLOAT_ROUNDING, 2) * width;
        for (int p = 0; p < w->n_patterns; p++) {
            double weight = w->patterns[(size_t)p * width + i];
            of_pattern[p].value += weight * x[i];
            of_pattern[p].variance += weight * weight * variance;
        }
    }
    for (int o = 0; o < w->matrix.n_out; o++)
        out[o] = of_pattern[w->pattern_of[o]];
    return out;
}

/* A sum may start from what it is added to, which is then rounded at each of the terms. */
static void add_term(struct estimate *sum, struct estimate term, double scale, int n_terms)
{
    sum->variance += scale * scale * term.variance + pow(sum->value * FLOAT_ROUNDING, 2) * n_terms;
    sum->value += scale * term.value;
}

static const struct estimate *apply(const struct test_product *p, int expert, const double *x,
                                    const double *variances)
{
    int n_out = p->product.weight.n_out;
    struct estimate *out = HOST_ARRAY(struct estimate, n_out),
                    *term = multiply(&p->weights[expert], x, variances);
    for (int o = 0; o < n_out; o++) {
        out[o].value = p->biases[expert * n_out + o];
        add_term(&out[o], term[o], p->scales[expert], p->product.weight.n_in);
    }
    for (const struct test_adapter *adapter = p->adapters; adapter < p->adapters + p->product.n_adapters;
         adapter++) {
        int rank = adapter->a->matrix.n_out;
        double *reduced = HOST_ARRAY(double, 2 * rank);
        term = multiply(&adapter->a[expert], x, variances);
        for (int i = 0; i < rank; i++)
            reduced[i] = term[i].value, reduced[rank + i] = term[i].variance;
        term = multiply(&adapter->b[expert], reduced, reduced + rank);
        for (int o = 0; o < n_out; o++)
            add_term(&out[o], term[o], adapter->scales[expert], rank);
    }
    return out;
}

/* The shared expert follows the others. */
static const struct estimate *expert_result(const struct oracle *oracle, int row, int expert)
{
    const struct experts_shape *shape = &oracle->plan->shape;
    const struct network *network = expert == shape->n_experts ? &oracle->shared : &oracle->routed;
    int n_hidden = network->down.product.weight.n_in, index = expert % shape->n_experts;
    size_t pattern = oracle->input.pattern_of[row];
    const struct estimate **known = &oracle->of_expert[pattern * (shape->n_experts + 1) + expert];
    if (*known)
        return *known;
    const double *x = oracle->input.formed + pattern * shape->width;
    const struct estimate *gate = apply(&network->gate, index, x, NULL),
                          *up = network->up.weights ? apply(&network->up, index, x, NULL) : gate + n_hidden;
    double *hidden = HOST_ARRAY(double, n_hidden), *variances = HOST_ARRAY(double, n_hidden);
    enum activation kind = oracle->plan->activation;
    for (int i = 0; i < n_hidden; i++) {
        double u = up[i].value, g = gate[i].value, du = sqrt(up[i].variance), dg = sqrt(gate[i].variance);
        hidden[i] = oracle_activation(u, g, kind);
        variances[i] = (pow(oracle_activation(u + du, g, kind) - oracle_activation(u - du, g, kind), 2) +
                        pow(oracle_activation(u, g + dg, kind) - oracle_activation(u, g - dg, kind), 2)) /
                       4;
    }
    return *known = apply(&network->down, index, hidden, variances);
}

static int count_better(const double *merits, int count, int own)
{
    int n_better = 0;
    for (int other = 0; other < count; other++)
        n_better += merits[other] > merits[own] || (merits[other] == merits[own] && other < own);
    return n_better;
}

static void drop_groups(double *merits, int n_experts, struct routing routing)
{
    int size = n_experts / routing.n_groups;
    double sums[MAX_EXPERT_GROUPS] = {0};
    for (int e = 0; e < n_experts; e++)
        sums[e / size] += count_better(merits + e - e % size, size, e % size) < 2 ? merits[e] : 0;
    for (int e = 0; e < n_experts; e++)
        if (count_better(sums, routing.n_groups, e / size) >= routing.n_used_groups)
            merits[e] = -INFINITY;
}

/* An expert that is not chosen gets 0. */
static void weigh_experts(double *weights, const struct oracle *oracle, const float *scores)
{
    int n_experts = oracle->plan->shape.n_experts;
    struct routing routing = oracle->plan->routing;
    double merits[MAX_EXPERTS] = {0}, sum = 0, chosen_sum = 0;
    for (int e = 0; e < n_experts; e++)
        sum += exp((double)scores[e]);
    for (int e = 0; e < n_experts; e++) {
        weights[e] = routing.is_sigmoid ? 1 / (1 + exp(-(double)scores[e])) : exp((double)scores[e]) / sum;
        merits[e] = weights[e] + oracle->choice_bias[e];
    }
    if (routing.n_groups > 1)
        drop_groups(merits, n_experts, routing);
    for (int e = 0; e < n_experts; e++)
        chosen_sum += weights[e] *= count_better(merits, n_experts, e) < oracle->plan->shape.n_used;
    for (int e = 0; e < n_experts; e++)
        weights[e] *= (routing.gain ? routing.gain : 1) / (routing.keeps_sum ? 1 : chosen_sum);
}

/* Adds a row's routed experts to `sums`. A weight that is NaN makes them all so. */
static void add_routed(struct estimate *sums, const struct oracle *oracle, int row)
{
    const struct experts_shape *shape = &oracle->plan->shape;
    double weights[MAX_EXPERTS] = {0};
    weigh_experts(weights, oracle, oracle->scores + (size_t)row * shape->n_experts);
    for (int e = 0; e < shape->n_experts; e++) {
        const struct estimate *result =
            weights[e] ? expert_result(oracle, row, isnan(weights[e]) ? 0 : e) : NULL;
        for (int i = 0; result && i < shape->width; i++)
            add_term(&sums[i], result[i], weights[e], 0);
    }
}

static float *make_scores(const struct experts_plan *plan)
{
    size_t n_experts = plan->shape.n_experts;
    float *all = random_normals((plan->n_rows + plan->padding_rows) * n_experts, 0.5F);
    for (int r = 0; r < plan->n_rows + plan->padding_rows; r++) {
        float *scores = all + r * n_experts;
        for (size_t e = 0; plan->scores == TIED && e < n_experts; e++)
            scores[e] = copysignf((float)(random_below(n_experts) == 0), scores[e]);
        if (plan->scores == LOPSIDED) {
            scores[0] = -INFINITY;
            scores[n_experts - 1] = 2.5F;
        }
        if (r >= plan->n_rows || (plan->scores == WITH_NAN_SCORES && r % 3 == 1))
            scores[random_below(n_experts)] = r % 2 ? NAN : -NAN;
    }
    return all;
}

/* Large enough to change choices. Ties get none, since sums that are equal would then round apart. */
static float *make_choice_bias(const struct experts_plan *plan)
{
    int n_experts = plan->shape.n_experts;
    if (!plan->has_choice_bias || plan->scores == TIED)
        return HOST_ARRAY(float, n_experts);
    float *bias = random_normals(n_experts, plan->routing.is_sigmoid ? 0.1F : 0.5F / (float)n_experts);
    bias[0] -= plan->scores == LOPSIDED ? 1.0F : 0;
    return bias;
}

static void check_rows(const float *got, const struct oracle *oracle, const float *before)
{
    const struct experts_plan *plan = oracle->plan;
    size_t width = plan->shape.width;
    struct estimate *sums = HOST_ARRAY(struct estimate, width);
    struct comparison c = {.name = "out", .axes = {"row", "column"}};
    for (int r = 0; r < plan->n_rows; r++) {
        memset(sums, 0, width * sizeof *sums);
        add_routed(sums, oracle, r);
        double shared_weight =
            plan->lacks_shared_scores ? 1 : 1 / (1 + exp(-(double)oracle->shared_scores[r]));
        const struct estimate *of_shared =
            oracle->shared.gate.weights ? expert_result(oracle, r, plan->shape.n_experts) : NULL;
        for (size_t i = 0, at = r * width; i < width; i++, at++) {
            double shared = of_shared ? shared_weight * of_shared[i].value : 0;
            sums[i].variance += of_shared ? shared_weight * shared_weight * of_shared[i].variance : 0;
            double earlier = plan->overwrites ? 0 : before[at];
            double sums_bound = (8 + plan->shape.n_used) * FLOAT_ROUNDING * (fabs(earlier) + fabs(shared));
            compare(&c, (struct element){{r, (int)i},
                                         got[at],
                                         earlier + sums[i].value + shared,
                                         sums_bound + DEVIATIONS * sqrt(sums[i].variance)});
        }
    }
    if (plan->n_rows)
        conclude(&c);
}

/* With no rows for up, the gate has them too. */
static struct network random_network(const struct experts_plan *plan, const enum tensor_type types[3],
                                     int32_t n_hidden, int count, bool is_joined)
{
    int32_t width = plan->shape.width;
    struct network network = {0};
    network.gate =
        random_product(random_stack(types[0], width, n_hidden << is_joined, count), count, plan->extras);
    if (!is_joined)
        network.up = random_product(random_stack(types[1], width, n_hidden, count), count, plan->extras);
    network.down = random_product(random_stack(types[2], n_hidden, width, count), count, plan->extras);
    return network;
}

static struct product with_out(struct product product, size_t max_rows)
{
    product.out = device_output("a shared product", max_rows * product.weight.n_out * sizeof(float));
    return product;
}

/* In other types than the stacks, where their blocks allow. */
static void add_shared(struct experts_op *op, struct oracle *oracle)
{
    const struct experts_plan *plan = oracle->plan;
    size_t max_rows = op->input.max_rows;
    bool are_alike = type_info(plan->gate)->block_values > type_info(plan->down)->block_values;
    oracle->shared =
        random_network(plan, (enum tensor_type[]){plan->up, plan->gate, are_alike ? plan->down : plan->gate},
                       2 * plan->shape.n_hidden, 1, false);
    op->has_shared = true;
    op->shared_gate = with_out(oracle->shared.gate.product, max_rows);
    op->shared_up = with_out(oracle->shared.up.product, max_rows);
    op->shared_down = with_out(oracle->shared.down.product, max_rows);
    if (!plan->lacks_shared_scores)
        op->shared_scores = device_input(oracle->shared_scores, max_rows * sizeof(float));
}

static void describe_trial(const struct experts_plan *plan)
{
    struct experts_shape shape = plan->shape;
    struct routing way = plan->routing;
    begin_trial("%d of %d experts, %d to %d, %s %s %s%s%s, activation %d, rows %d and %d more, scores "
                "%d%s%s%s x %g from %d of %d groups%s%s%s",
                shape.n_used, shape.n_experts, shape.width, shape.n_hidden, type_info(plan->gate)->name,
                type_info(plan->up)->name, type_info(plan->down)->name, plan->is_joined ? " joined" : "",
                describe_extras(plan->extras), plan->activation, plan->n_rows, plan->padding_rows,
                plan->scores, way.is_sigmoid ? " sigmoid" : "", way.keeps_sum ? " kept" : "",
                plan->has_choice_bias ? " biased" : "", way.gain, way.n_used_groups, way.n_groups,
                plan->has_shared ? ", shared" : "", plan->lacks_shared_scores ? " unscored" : "",
                plan->overwrites ? ", overwrites" : "");
}

static struct experts_op make_op(struct oracle *oracle)
{
    const struct experts_plan *plan = oracle->plan;
    struct experts_shape shape = plan->shape;
    describe_trial(plan);
    int32_t max_rows = plan->n_rows + plan->padding_rows;
    oracle->input =
        random_input(&(struct input_plan){plan->n_rows, plan->padding_rows, shape.width,
                                          .norm_width = shape.width, .activation = plan->activation});
    oracle->routed = random_network(plan, (enum tensor_type[]){plan->gate, plan->up, plan->down},
                                    shape.n_hidden, shape.n_experts, plan->is_joined);
    oracle->of_expert = HOST_ARRAY(const struct estimate *, INPUT_PATTERNS *(shape.n_experts + 1));
    oracle->scores = make_scores(plan);
    oracle->shared_scores = random_normals(max_rows, 2);
    oracle->choice_bias = make_choice_bias(plan);

    size_t scratch_bytes = tested.ops->experts_scratch_bytes(&shape, max_rows),
           shared_bytes =
               plan->has_shared ? tested.ops->matmul_scratch_bytes(max_rows, 2 * shape.n_hidden) : 0;
    struct experts_op op = {
        .overwrites = plan->overwrites,
        .input = oracle->input.input,
        .scores = device_input(oracle->scores, sizeof(float) * max_rows * shape.n_experts),
        .routing = plan->routing,
        .choice_bias =
            plan->has_choice_bias ? device_input(oracle->choice_bias, sizeof(float) * shape.n_experts) : NULL,
        .choices = device_output("choices", tested.ops->choices_bytes(&shape, max_rows)),
        .gate = oracle->routed.gate.product,
        .up = oracle->routed.up.product,
        .down = oracle->routed.down.product,
        .reduced = reduced_rows(plan->extras, max_rows * shape.n_used + MAX_FILLERS * shape.n_experts),
        .shape = shape,
        .scratch = device_output("scratch", shared_bytes > scratch_bytes ? shared_bytes : scratch_bytes),
    };
    if (plan->has_shared)
        add_shared(&op, oracle);
    if (plan->scores == LOPSIDED)
        poison_device(op.down.weight.data, tested.ops->matrix_bytes(&op.down.weight));
    return op;
}

struct experts_op begin_experts(struct experts_plan plan)
{
    return make_op(&(struct oracle){.plan = &plan});
}

static size_t pitch_of(const struct matrix *stack)
{
    return stack_pitch(tested.ops->matrix_bytes(stack));
}

size_t expert_bytes(const struct experts_op *op)
{
    return pitch_of(&op->gate.weight) + pitch_of(&op->up.weight) + pitch_of(&op->down.weight);
}

struct expert_cache empty_cache(int32_t n_frames, size_t frame_bytes, int32_t n_experts_in_all)
{
    struct expert_cache cache = {.n_frames = n_frames, .frame_bytes = frame_bytes};
    cache.frames = device_output("frames", n_frames * frame_bytes);
    cache.frame_of = device_zeros("frame_of", n_experts_in_all * sizeof(int32_t));
    cache.holders = device_zeros("holders", n_frames * sizeof(int32_t));
    cache.ranks = device_zeros("ranks", n_frames * sizeof(uint64_t));
    cache.state = device_zeros("state", sizeof *cache.state);
    cache.counts = device_zeros("counts", sizeof *cache.counts);
    return cache;
}

struct experts_op behind_cache(struct experts_op op, struct expert_cache cache, int32_t layer)
{
    struct matrix *stacks[] = {&op.gate.weight, &op.down.weight, &op.up.weight};
    for (int i = 0; i < (op.up.weight.n_out ? 3 : 2); i++) {
        size_t bytes = op.shape.n_experts * pitch_of(stacks[i]);
        void *host = pinned_memory(bytes);
        tested.api->download(tested.queue, host, stacks[i]->data, bytes);
        stacks[i]->data = host;
        stacks[i]->is_on_host = true;
    }
    op.cache = cache;
    op.cache_layer = layer;
    return op;
}

static const char *run(const struct experts_op *op, const float *before, size_t bytes)
{
    write_device(op->out, before, bytes);
    tested.ops->experts(tested.queue, op);
    return read_device(op->out, bytes);
}

void try_experts(struct experts_plan plan)
{
    struct oracle oracle = {.plan = &plan};
    struct experts_op op = make_op(&oracle);
    size_t row_bytes = plan.shape.width * sizeof(float), bytes = op.input.max_rows * row_bytes,
           used = plan.n_rows * row_bytes;
    op.out = device_output("out", bytes);
    const float *before = read_device(plan.overwrites ? op.out : op.input.x, bytes);
    op.input.x = plan.overwrites ? op.input.x : op.out;

    const char *got = run(&op, before, bytes);
    check_rows((const float *)got, &oracle, before);
    EXPECT(memcmp(got + used, (const char *)before + used, bytes - used) == 0, "padding was written");
    EXPECT(memcmp(got, run(&op, before, bytes), bytes) == 0, "a second run gave other bytes");
    if (!plan.also_cached)
        return;
    /* As two layers, so that in one of them no expert's frame has the expert's own number. */
    int32_t n_frames = 2 * plan.shape.n_experts;
    op = behind_cache(op, empty_cache(n_frames, expert_bytes(&op), n_frames), 0);
    for (; op.cache_layer < 2; op.cache_layer++)
        EXPECT(memcmp(got, run(&op, before, bytes), bytes) == 0, "the cache changed layer %d",
               op.cache_layer);
}

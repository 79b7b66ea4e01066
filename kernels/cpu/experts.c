/* Routed experts. Each expert's rows are gathered, so that its weights are decoded once a step. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"

#include <string.h>

/* A row has n_used choices, the best first. */
struct choice {
    int32_t expert;
    float weight;
};

struct work {
    float *formed;               /* [row][width] */
    float *gathered, *gate, *up; /* the rows of one expert */
    float *results;              /* [choice][width] */
    struct choice *choices;
    size_t bytes;
};

static void *take(struct work *work, uintptr_t scratch, size_t bytes)
{
    work->bytes += bytes;
    return (void *)(scratch + work->bytes - bytes);
}

static struct work lay_out(uintptr_t scratch, const struct experts_shape *shape, size_t max_rows)
{
    size_t wide = max_rows * shape->width * sizeof(float),
           hidden = max_rows * shape->n_hidden * sizeof(float);
    struct work work = {0};
    work.formed = take(&work, scratch, wide);
    work.gathered = take(&work, scratch, wide);
    work.gate = take(&work, scratch, hidden);
    work.up = take(&work, scratch, hidden);
    work.results = take(&work, scratch, wide * shape->n_used);
    return work;
}

size_t cpu_experts_scratch_bytes(const struct experts_shape *shape, int32_t max_rows)
{
    return lay_out(0, shape, max_rows).bytes;
}

size_t cpu_choices_bytes(const struct experts_shape *shape, int32_t max_rows)
{
    return sizeof(struct choice) * max_rows * shape->n_used;
}

int32_t cpu_take_best(bool *is_taken, const float *merits, int32_t count)
{
    int32_t best = -1;
    for (int32_t i = 0; i < count; i++)
        if (!is_taken[i] && (best < 0 || merits[i] > merits[best] || isnan(merits[i])))
            best = i;
    is_taken[best] = true;
    return best;
}

/* The experts outside the best groups count as taken. */
static void drop_groups(bool *is_taken, const float *merits, int32_t n_experts, struct routing routing)
{
    int32_t size = n_experts / routing.n_groups;
    float sums[MAX_EXPERT_GROUPS] = {0};
    bool is_used[MAX_EXPERT_GROUPS] = {0};
    for (int32_t first = 0; first < n_experts; first += size)
        for (int i = 0; i < 2; i++)
            sums[first / size] += merits[first + cpu_take_best(is_taken + first, merits + first, size)];
    for (int32_t i = 0; i < routing.n_used_groups; i++)
        cpu_take_best(is_used, sums, routing.n_groups);
    for (int32_t e = 0; e < n_experts; e++)
        is_taken[e] = !is_used[e / size];
}

static void choose(struct choice *choices, const float *scores, const struct experts_op *op)
{
    int32_t n_experts = op->shape.n_experts, n_used = op->shape.n_used;
    struct routing routing = op->routing;
    float shares[MAX_EXPERTS] = {0}, merits[MAX_EXPERTS] = {0}, sum = 0, chosen_sum = 0;
    bool is_taken[MAX_EXPERTS] = {0}, is_plain = routes_plainly(op);
    float greatest = scores[cpu_take_best((bool[MAX_EXPERTS]){0}, scores, n_experts)];
    for (int32_t e = 0; e < n_experts; e++)
        sum += shares[e] = routing.is_sigmoid ? sigmoid(scores[e]) : expf(scores[e] - greatest);
    for (int32_t e = 0; !is_plain && e < n_experts; e++) {
        shares[e] /= routing.is_sigmoid ? 1 : sum;
        merits[e] = shares[e] + (op->choice_bias ? op->choice_bias[e] : 0);
    }
    if (routing.n_groups > 1)
        drop_groups(is_taken, merits, n_experts, routing);
    for (int32_t k = 0; k < n_used; k++) {
        choices[k].expert = cpu_take_best(is_taken, is_plain ? scores : merits, n_experts);
        chosen_sum += shares[choices[k].expert];
    }
    for (int32_t k = 0; k < n_used; k++)
        choices[k].weight = shares[choices[k].expert] * (routing.gain != 0 ? routing.gain : 1) /
                            (routing.keeps_sum ? 1 : chosen_sum + 1e-20F);
}

/* The products are the gate, up and down. */
static enum status feed_forward(struct cpu_device *device, const struct experts_op *op,
                                const struct product products[3], int32_t expert, const float *x,
                                size_t n_rows, struct error *err)
{
    if (cpu_multiply(device, products[0], expert, x, n_rows, op->reduced, err) ||
        cpu_multiply(device, products[1], expert, x, n_rows, op->reduced, err))
        return err->status;
    size_t n_hidden = products[2].weight.n_in, pitch = products[0].weight.n_out;
    float *hidden = products[0].out;
    const float *up = pitch > n_hidden ? hidden + n_hidden : products[1].out;
    for (size_t i = 0; i < n_rows * n_hidden; i++) {
        size_t at = i / n_hidden * pitch + i % n_hidden;
        hidden[i] = activated(up[at], hidden[at], op->input.activation);
    }
    return cpu_multiply(device, products[2], expert, hidden, n_rows, op->reduced, err);
}

static enum status run_expert(struct cpu_device *device, const struct experts_op *op, const struct work *work,
                              int32_t expert, struct error *err)
{
    size_t width = op->shape.width, n_used = op->shape.n_used, n_choices = *op->input.n_rows * n_used;
    size_t n_rows = 0;
    for (size_t c = 0; c < n_choices; c++)
        if (work->choices[c].expert == expert)
            memcpy(work->gathered + n_rows++ * width, work->formed + c / n_used * width,
                   width * sizeof(float));

    struct expert weights = cpu_find_expert(op, expert);
    struct product products[] = {op->gate, op->up, op->down};
    products[0].out = work->gate, products[0].weight = weights.gate;
    products[1].out = work->up, products[1].weight = weights.up;
    products[2].out = work->gathered, products[2].weight = weights.down;
    if (feed_forward(device, op, products, expert, work->gathered, n_rows, err))
        return err->status;

    for (size_t c = 0, row = 0; c < n_choices; c++)
        if (work->choices[c].expert == expert)
            memcpy(work->results + c * width, work->gathered + row++ * width, width * sizeof(float));
    return STATUS_OK;
}

static void add_results(const struct experts_op *op, const struct work *work, size_t row)
{
    size_t width = op->shape.width, n_used = op->shape.n_used;
    float *out = op->out + row * width,
          shared_weight = op->shared_scores ? sigmoid(op->shared_scores[row]) : 1;
    if (op->overwrites)
        memset(out, 0, width * sizeof(float));
    for (size_t c = row * n_used; c < (row + 1) * n_used; c++)
        for (size_t i = 0; i < width; i++)
            out[i] += work->choices[c].weight * work->results[c * width + i];
    for (size_t i = 0; op->has_shared && i < width; i++)
        out[i] += shared_weight * op->shared_down.out[row * width + i];
}

static struct region stack_region(const char *name, const struct matrix *stack, const struct experts_op *op)
{
    size_t bytes = cpu_matrix_bytes(stack), n_before_last = op->shape.n_experts - 1;
    return (struct region){name, stack->data,
                           op->cache.frames ? 0 : n_before_last * stack_pitch(bytes) + bytes};
}

static enum status run_experts(struct cpu_device *device, const void *args, struct error *err)
{
    const struct experts_op *op = args;
    size_t max_rows = op->input.max_rows;
    size_t column_bytes = max_rows * sizeof(float), shared_bytes = op->has_shared ? column_bytes : 0;
    struct work work = lay_out((uintptr_t)op->scratch, &op->shape, max_rows);
    work.choices = op->choices;
    if (CHECK_REGIONS(
            device, "experts", err, {"out", op->out, column_bytes * op->shape.width},
            {"scores", op->scores, column_bytes * op->shape.n_experts},
            {"choices", op->choices, cpu_choices_bytes(&op->shape, op->input.max_rows)},
            {"shared gate", op->shared_gate.out, shared_bytes * op->shared_gate.weight.n_out},
            {"shared up", op->shared_up.out, shared_bytes * op->shared_up.weight.n_out},
            {"shared down", op->shared_down.out, shared_bytes * op->shape.width},
            {"shared_scores", op->shared_scores, op->shared_scores ? column_bytes : 0},
            {"choice_bias", op->choice_bias, op->choice_bias ? op->shape.n_experts * sizeof(float) : 0},
            {"scratch", op->scratch, work.bytes}, stack_region("gate", &op->gate.weight, op),
            stack_region("up", &op->up.weight, op), stack_region("down", &op->down.weight, op)) ||
        cpu_form_rows(device, work.formed, &op->input, err))
        return err->status;

    size_t n_rows = *op->input.n_rows;
    for (size_t row = 0; row < n_rows; row++)
        choose(work.choices + row * op->shape.n_used, op->scores + row * op->shape.n_experts, op);
    const struct product shared[] = {op->shared_gate, op->shared_up, op->shared_down};
    if (op->has_shared && feed_forward(device, op, shared, 0, work.formed, n_rows, err))
        return err->status;
    bool is_needed[MAX_EXPERTS] = {0};
    for (size_t c = 0; c < n_rows * op->shape.n_used; c++)
        is_needed[work.choices[c].expert] = true;
    if (op->cache.frames && op->fetching != FETCH_AHEAD && cpu_admit_experts(device, op, is_needed, err))
        return err->status;
    if (op->guess.scores && cpu_guess_expert(device, op, err))
        return err->status;
    for (int32_t expert = 0; expert < op->shape.n_experts; expert++)
        if (is_needed[expert] && run_expert(device, op, &work, expert, err))
            return err->status;
    for (size_t row = 0; row < n_rows; row++)
        add_results(op, &work, row);
    return STATUS_OK;
}

void cpu_experts(struct queue *queue, const struct experts_op *op)
{
    queue->tallies[TALLY_experts]++;
    cpu_enqueue(queue, run_experts, op, sizeof *op);
}

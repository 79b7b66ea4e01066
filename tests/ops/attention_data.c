#include "tests/ops/attention.h"

#include "kernels/kv_blocks.h"
#include "kernels/noise.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <string.h>

/* A key or value is a window on one table of random numbers. No two positions of a head start together. */
enum { TABLE_STARTS = 1 << 19, ODD_STRIDE = 324011 };
static const float PROBE = 4; /* SINK and RISING steer the scores through each query's last value */

static const float *random_table(void)
{
    static float table[TABLE_STARTS + MAX_KEY_SIZE];
    static bool is_filled;
    for (size_t i = 0; !is_filled && i < TABLE_STARTS + MAX_KEY_SIZE; i++)
        table[i] = normal_from_bits(noise_mix(i));
    is_filled = true;
    return table;
}

static float query_deviation(enum attention_data data)
{
    return data == CENSUS ? 0 : data == LARGE_VALUES ? 0.25F : data == RANDOM ? 2 : 1;
}

/* From one that counts for nothing to one that outweighs any context. */
static float *random_sinks(int n_heads)
{
    static const float sizes[] = {4, 10, 1, 7, -30, 30, -INFINITY};
    float *sinks = random_normals(n_heads, 0.5F);
    for (int h = 0; h < n_heads; h++)
        sinks[h] += sizes[h % (sizeof sizes / sizeof *sizes)];
    return sinks;
}

struct attention_inputs random_attention_inputs(const struct attention_plan *plan)
{
    const struct attention_shape *shape = &plan->shape;
    int size = key_size(shape);
    size_t n_heads = (size_t)(shape_of(&plan->step, 0).max_rows - plan->step.padding_rows) * shape->n_heads;
    struct attention_inputs in = {
        .plan = plan,
        .q = random_normals(n_heads * query_floats(shape), 2),
        .q_norm = plan->normed && !shape->tail_size ? random_range(size, 1, 3) : NULL,
        .k_norm = plan->normed ? random_range(size, 0.5F, 1.5F) : NULL,
        .sinks = plan->has_sinks ? random_sinks(shape->n_heads) : NULL,
        .frequencies = HOST_ARRAY(uint64_t, plan->n_pairs),
        .epsilon = 0.05F, /* large enough to show */
        .scale = 1 / sqrtf((float)size),
        .table = random_table(),
        .seed = random_bits(),
    };
    for (int i = 0; i < plan->n_pairs; i++)
        in.frequencies[i] = (uint64_t)(pow(1e6, -(double)i / plan->n_pairs) / (2 * M_PI) * 0x1p64);
    for (size_t head = 0; head < n_heads; head++) {
        float *q = in.q + head * query_floats(shape);
        for (int d = 0; d < size; d++)
            q[d] *= query_deviation(plan->data) / 2;
        if (plan->data == SINK || plan->data == RISING)
            q[size - 1] = PROBE;
        if (plan->data == LARGE_VALUES && shape->tail_size) /* as keys, they must not count */
            memset(q, 0, shape->head_size * sizeof(float));
    }
    return in;
}

static size_t head_offset(const struct attention_inputs *in, int slot, int kv_head, bool of_values)
{
    return noise_mix(in->seed + (uint64_t)(slot * 1024 + kv_head * 2 + of_values)) % TABLE_STARTS;
}

static void copy_window(float *out, const struct attention_inputs *in, size_t offset, int position)
{
    memcpy(out, in->table + (offset + (size_t)position * ODD_STRIDE) % TABLE_STARTS,
           key_size(&in->plan->shape) * sizeof(float));
}

void make_key(float *key, const struct attention_inputs *in, int slot, int position, int kv_head)
{
    const struct attention_plan *plan = in->plan;
    if (plan->shape.tail_size && (plan->data == CENSUS || plan->data == LARGE_VALUES)) {
        make_value(key, in, slot, position, kv_head);
        return;
    }
    float *last = key + key_size(&plan->shape) - 1, per_score = 1 / (PROBE * in->scale);
    copy_window(key, in, head_offset(in, slot, kv_head, false), position);
    if (plan->data == SINK)
        *last = position ? 0 : 7 * per_score;
    if (plan->data == RISING)
        *last = 0.04F * (float)position * per_score;
    if (plan->data == KEY_BIAS) {
        /* More than this would leave too little of a quantized head's other values to test. */
        float bias = is_spread(plan->shape.key_type) ? 40 : 200;
        last[0] += bias;
        last[-6] -= bias;
    }
}

void make_value(float *value, const struct attention_inputs *in, int slot, int position, int kv_head)
{
    int size = in->plan->shape.head_size, with_tail = key_size(&in->plan->shape);
    size_t offset = head_offset(in, slot, kv_head, !in->plan->values_are_keys);
    if (in->plan->data == CENSUS) {
        /* Deep in a context one token is too small a share to see, so one counts for its whole page. */
        int page = position / PAGE_TOKENS;
        memset(value, 0, with_tail * sizeof(float));
        if (position < 8192 || in->plan->sparsity.n_chosen || (in->plan->window && in->plan->window < 8192))
            value[(offset + position) % size] = 127;
        else if (position % PAGE_TOKENS == page % 61)
            value[(offset + page) % size] = 127;
        return;
    }
    copy_window(value, in, offset, position);
    if (in->plan->data != LARGE_VALUES)
        return;
    float most = in->plan->shape.value_type == TYPE_Q4_0 ? 7.0F / 8 : 1; /* its rounding may add a seventh */
    for (int d = 0; d < size; d++)
        value[d] = (55000 + 3000 * value[d]) * (d % 3 ? most : -most);
    if (is_spread(in->plan->shape.value_type)) /* so that those are what the cache gets */
        hadamard(value, with_tail);
}

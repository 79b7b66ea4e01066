/* Rotates queries and keys, and stores keys and values in the cache. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"
#include "kernels/kv_blocks.h"

#include <string.h>

static void store_head(void *to, enum tensor_type type, float *head, size_t head_size)
{
    if (is_spread(type))
        hadamard(head, head_size);
    encode_head(to, type, head, head_size);
}

static void rotate_head(float *head, const float *norm, const float *cosines, const float *sines,
                        const struct rope_store_op *op)
{
    if (norm)
        normalize_rms(head, head, norm, op->shape.head_size, op->epsilon);
    head += op->shape.tail_size ? op->shape.head_size : 0;
    for (int32_t i = 0; i < op->n_pairs; i++) {
        float *first = head + (op->halves ? i : 2 * i), *second = first + (op->halves ? op->n_pairs : 1);
        float a = *first, b = *second;
        *first = a * cosines[i] - b * sines[i];
        *second = a * sines[i] + b * cosines[i];
    }
}

static void find_angles(float *cosines, float *sines, const struct rope_store_op *op, int32_t position)
{
    for (int32_t i = 0; i < op->n_pairs; i++) {
        /* Whole circles fall off the top of the product, so no position loses precision. */
        double angle = (double)((uint64_t)position * op->frequencies[i]) * (0x1p-63 * M_PI);
        cosines[i] = (float)(op->magnitude * cos(angle));
        sines[i] = (float)(op->magnitude * sin(angle));
    }
}

void cpu_rotate_at(float *head, const float *norm, int32_t position, const struct rope_store_op *op,
                   float *workspace)
{
    find_angles(workspace, workspace + op->n_pairs, op, position);
    rotate_head(head, norm, workspace, workspace + op->n_pairs, op);
}

static float query_gain(const struct rope_store_op *op, int32_t position)
{
    int32_t n_periods = op->temperature != 0 ? position / op->temperature_period : 0;
    return 1 + op->temperature * logf((float)(1 + n_periods));
}

static void store_row(const void *context, size_t r, float *workspace)
{
    const struct rope_store_op *op = context;
    const struct attention_shape *shape = &op->shape;
    struct step_row row = op->step.rows[r];
    size_t head_size = shape->head_size, tail_size = shape->tail_size, size = key_size(shape);
    float *head = workspace, *cosines = head + size, *sines = cosines + op->n_pairs;

    find_angles(cosines, sines, op, row.position);
    float gain = query_gain(op, row.position);
    for (int32_t h = 0; h < shape->n_heads; h++) {
        float *query = op->q + (r * shape->n_heads + h) * query_pitch(shape);
        float *tail = tail_size ? op->q_tails + (r * shape->n_heads + h) * tail_size : query;
        memcpy(head, query, head_size * sizeof(float));
        memcpy(head + head_size, tail, tail_size * sizeof(float));
        rotate_head(head, op->q_norm, cosines, sines, op);
        for (size_t d = 0; d < size; d++)
            head[d] *= gain;
        if (is_spread(shape->key_type))
            hadamard(head, size);
        memcpy(query, head, head_size * sizeof(float));
        memcpy(tail, head + head_size, tail_size * sizeof(float));
    }

    size_t index = paged_index(op->cache.pages, row.slot, row.position);
    for (int32_t h = 0; h < shape->n_kv_heads; h++) {
        size_t from = (r * shape->n_kv_heads + h) * size;
        memcpy(head, op->k + from, size * sizeof(float));
        rotate_head(head, op->k_norm, cosines, sines, op);
        store_head((char *)op->cache.keys + kv_offset(shape, shape->key_type, index, h), shape->key_type,
                   head, size);
        if (tail_size)
            continue;
        memcpy(head, op->v + from, head_size * sizeof(float));
        if (op->normalises_values)
            normalize_rms(head, head, NULL, head_size, op->epsilon);
        store_head((char *)op->cache.values + kv_offset(shape, shape->value_type, index, h),
                   shape->value_type, head, head_size);
    }
}

static enum status run_rope_store(struct cpu_device *device, const void *args, struct error *err)
{
    const struct rope_store_op *op = args;
    const struct attention_shape *shape = &op->shape;
    size_t max_rows = op->step.shape.max_rows, head_bytes = shape->head_size * sizeof(float);
    if (op->n_pairs < 0 || op->n_pairs > (shape->tail_size ? shape->tail_size : shape->head_size) / 2)
        return fail(err, ERR_DEVICE, "rope_store: a head of %d has no %d pairs", shape->head_size,
                    op->n_pairs);
    if (op->temperature != 0 && op->temperature_period < 1)
        return fail(err, ERR_DEVICE, "rope_store: a temperature with a period of %d", op->temperature_period);
    if (cpu_check_cache(device, "rope_store", &op->step, shape, &op->cache, err) ||
        CHECK_REGIONS(device, "rope_store", err,
                      {"q", op->q, max_rows * shape->n_heads * query_pitch(shape) * sizeof(float)},
                      {"q_tails", op->q_tails, max_rows * shape->n_heads * shape->tail_size * sizeof(float)},
                      {"k", op->k, max_rows * shape->n_kv_heads * key_size(shape) * sizeof(float)},
                      {"v", op->v, shape->tail_size ? 0 : max_rows * shape->n_kv_heads * head_bytes},
                      {"q_norm", op->q_norm, op->q_norm ? head_bytes : 0},
                      {"k_norm", op->k_norm, op->k_norm ? head_bytes : 0},
                      {"frequencies", op->frequencies, op->n_pairs * sizeof(uint64_t)}))
        return err->status;
    return thread_pool_run(device->pool, store_row, op, op->step.counts->n_rows, (size_t)2 * key_size(shape),
                           err);
}

void cpu_rope_store(struct queue *queue, const struct rope_store_op *op)
{
    cpu_enqueue(queue, run_rope_store, op, sizeof *op);
}

void cpu_convert_page(const struct page_conversion *conversion)
{
    const struct attention_shape *shape = &conversion->shape;
    enum tensor_type type = conversion->holds_values ? shape->value_type : shape->key_type;
    size_t head_bytes = type_bytes(type, key_size(shape));
    char *plain = conversion->plain;
    for (int32_t token = 0; token < PAGE_TOKENS; token++) {
        for (int32_t head = 0; head < shape->n_kv_heads; head++, plain += head_bytes) {
            char *native = (char *)conversion->native + kv_offset(shape, type, token, head);
            memcpy(conversion->to_plain ? plain : native, conversion->to_plain ? native : plain, head_bytes);
        }
    }
}

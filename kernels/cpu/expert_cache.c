/* The pool of kernels/expert_cache.h. A fetch ahead ends before later work begins, so a slot that it took too
 * soon would always show. */
#include "kernels/cpu/cpu.h"

#include <string.h>

static bool is_spared(const struct experts_op *op, const bool *is_needed, int32_t slot)
{
    int32_t n_experts = op->shape.n_experts, number = op->pool.holders[slot] - 1;
    if (number < 0)
        return false;
    if (number / n_experts == op->pool_layer)
        return is_needed[number % n_experts];
    return op->fetching == FETCH_AHEAD && number / n_experts == op->pool_layer - 1;
}

/* -1 if the pool is too small. */
static int32_t choose_victim(const struct experts_op *op, const bool *is_needed)
{
    int32_t victim = -1;
    for (int32_t slot = 0; slot < op->pool.n_slots; slot++)
        if (!is_spared(op, is_needed, slot) && (victim < 0 || op->pool.ranks[slot] < op->pool.ranks[victim]))
            victim = slot;
    return victim;
}

static size_t pitch_of(const struct matrix *stack)
{
    return stack_pitch(cpu_matrix_bytes(stack));
}

static int32_t number_of(const struct experts_op *op, int32_t expert)
{
    return op->pool_layer * op->shape.n_experts + expert;
}

struct expert cpu_find_expert(const struct experts_op *op, int32_t index)
{
    struct expert expert = {op->gate, op->up, op->down};
    char *slot = op->pool.slots;
    if (slot)
        slot += op->pool.slot_of[number_of(op, index)] * op->pool.slot_bytes;
    struct matrix *matrices[] = {&expert.gate, &expert.up, &expert.down};
    for (size_t i = 0, offset = 0; i < 3; offset += pitch_of(matrices[i++]))
        matrices[i]->data = slot ? slot + offset : (char *)matrices[i]->data + index * pitch_of(matrices[i]);
    return expert;
}

static void fetch(const struct experts_op *op, int32_t index)
{
    struct expert in_slot = cpu_find_expert(op, index);
    const struct matrix *stacks[] = {&op->gate, &op->up, &op->down};
    void *places[] = {in_slot.gate.data, in_slot.up.data, in_slot.down.data};
    for (int i = 0; i < 3; i++) {
        size_t bytes = pitch_of(stacks[i]);
        memcpy(places[i], (const char *)stacks[i]->data + index * bytes, bytes);
        op->pool.counts->bytes += bytes;
    }
}

static enum status check_pool(struct cpu_device *device, const struct experts_op *op, struct error *err)
{
    const struct expert_pool *pool = &op->pool;
    size_t n_slots = pool->n_slots;
    if (pitch_of(&op->gate) + pitch_of(&op->up) + pitch_of(&op->down) > pool->slot_bytes)
        return fail(err, ERR_DEVICE, "experts: an expert is larger than a slot");
    return CHECK_REGIONS(device, "experts", err, {"slots", pool->slots, n_slots * pool->slot_bytes},
                         {"slot_of", pool->slot_of, number_of(op, op->shape.n_experts) * sizeof(int32_t)},
                         {"holders", pool->holders, n_slots * sizeof(int32_t)},
                         {"ranks", pool->ranks, n_slots * sizeof(uint64_t)},
                         {"state", pool->state, sizeof *pool->state},
                         {"counts", pool->counts, sizeof *pool->counts});
}

enum status cpu_admit_experts(struct cpu_device *device, const struct experts_op *op, const bool *is_needed,
                              struct error *err)
{
    if (check_pool(device, op, err))
        return err->status;
    const struct expert_pool *pool = &op->pool;
    uint64_t latest = MAX_EXPERTS + ++pool->state->n_lookups;
    for (int32_t expert = 0; expert < op->shape.n_experts; expert++) {
        if (!is_needed[expert])
            continue;
        int32_t number = number_of(op, expert), slot = pool->slot_of[number];
        if (pool->holders[slot] == number + 1) {
            pool->counts->hits++;
        } else {
            slot = choose_victim(op, is_needed);
            if (slot < 0)
                return fail(err, ERR_DEVICE, "experts: a pool of %d slots is too small", pool->n_slots);
            pool->counts->misses++;
            pool->counts->evictions += pool->holders[slot] != 0;
            pool->slot_of[number] = slot;
            pool->holders[slot] = number + 1;
            pool->ranks[slot] = op->shape.n_experts - expert;
            fetch(op, expert);
        }
        if (op->fetching == FETCH_TO_KEEP)
            pool->ranks[slot] = latest;
    }
    return STATUS_OK;
}

static enum status run_fetch_ahead(struct cpu_device *device, const void *op, struct error *err)
{
    bool is_needed[MAX_EXPERTS];
    memset(is_needed, true, sizeof is_needed);
    return cpu_admit_experts(device, op, is_needed, err);
}

void cpu_fetch_ahead(struct queue *queue, const struct experts_op *op)
{
    if (op)
        cpu_enqueue(queue, run_fetch_ahead, op, sizeof *op);
}

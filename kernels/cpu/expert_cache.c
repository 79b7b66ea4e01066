/* The cache of kernels/expert_cache.h. A fetch ahead ends before later work begins, so a frame that it took
 * too soon would always show. */
#include "kernels/cpu/cpu.h"

#include <string.h>

static bool is_spared(const struct experts_op *op, const bool *is_needed, int32_t frame)
{
    int32_t n_experts = op->shape.n_experts, number = op->cache.holders[frame] - 1;
    if (number < 0)
        return false;
    if (number / n_experts == op->cache_layer)
        return is_needed[number % n_experts];
    return op->fetching == FETCH_AHEAD && number / n_experts == op->cache_layer - 1;
}

/* -1 if the cache is too small. */
static int32_t choose_victim(const struct experts_op *op, const bool *is_needed)
{
    int32_t victim = -1;
    for (int32_t frame = 0; frame < op->cache.n_frames; frame++)
        if (!is_spared(op, is_needed, frame) &&
            (victim < 0 || op->cache.ranks[frame] < op->cache.ranks[victim]))
            victim = frame;
    return victim;
}

static size_t pitch_of(const struct matrix *stack)
{
    return stack_pitch(cpu_matrix_bytes(stack));
}

static int32_t number_of(const struct experts_op *op, int32_t expert)
{
    return op->cache_layer * op->shape.n_experts + expert;
}

struct expert cpu_find_expert(const struct experts_op *op, int32_t index)
{
    struct expert expert = {op->gate.weight, op->up.weight, op->down.weight};
    char *frame = op->cache.frames;
    if (frame)
        frame += op->cache.frame_of[number_of(op, index)] * op->cache.frame_bytes;
    struct matrix *matrices[] = {&expert.gate, &expert.up, &expert.down};
    for (size_t i = 0, offset = 0; i < 3; offset += pitch_of(matrices[i++]))
        matrices[i]->data =
            frame ? frame + offset : (char *)matrices[i]->data + index * pitch_of(matrices[i]);
    return expert;
}

static void fetch(const struct experts_op *op, int32_t index)
{
    struct expert in_frame = cpu_find_expert(op, index);
    const struct matrix *stacks[] = {&op->gate.weight, &op->up.weight, &op->down.weight};
    void *places[] = {in_frame.gate.data, in_frame.up.data, in_frame.down.data};
    for (int i = 0; i < 3; i++) {
        size_t bytes = pitch_of(stacks[i]);
        if (bytes)
            memcpy(places[i], (const char *)stacks[i]->data + index * bytes, bytes);
        op->cache.counts->bytes += bytes;
    }
}

static enum status bring_in(const struct experts_op *op, const bool *is_needed, int32_t expert, uint64_t rank,
                            struct error *err)
{
    const struct expert_cache *cache = &op->cache;
    int32_t frame = choose_victim(op, is_needed);
    if (frame < 0)
        return fail(err, ERR_DEVICE, "experts: a cache of %d frames is too small", cache->n_frames);
    cache->counts->evictions += cache->holders[frame] != 0;
    cache->frame_of[number_of(op, expert)] = frame;
    cache->holders[frame] = number_of(op, expert) + 1;
    cache->ranks[frame] = rank;
    fetch(op, expert);
    return STATUS_OK;
}

static enum status check_cache(struct cpu_device *device, const struct experts_op *op, struct error *err)
{
    const struct expert_cache *cache = &op->cache;
    size_t n_frames = cache->n_frames;
    if (pitch_of(&op->gate.weight) + pitch_of(&op->up.weight) + pitch_of(&op->down.weight) >
        cache->frame_bytes)
        return fail(err, ERR_DEVICE, "experts: an expert is larger than a frame");
    return CHECK_REGIONS(device, "experts", err, {"frames", cache->frames, n_frames * cache->frame_bytes},
                         {"frame_of", cache->frame_of, number_of(op, op->shape.n_experts) * sizeof(int32_t)},
                         {"holders", cache->holders, n_frames * sizeof(int32_t)},
                         {"ranks", cache->ranks, n_frames * sizeof(uint64_t)},
                         {"state", cache->state, sizeof *cache->state},
                         {"counts", cache->counts, sizeof *cache->counts});
}

enum status cpu_admit_experts(struct cpu_device *device, const struct experts_op *op, const bool *is_needed,
                              struct error *err)
{
    if (check_cache(device, op, err))
        return err->status;
    const struct expert_cache *cache = &op->cache;
    uint64_t latest = MAX_EXPERTS + ++cache->state->n_lookups;
    for (int32_t expert = 0; expert < op->shape.n_experts; expert++) {
        if (!is_needed[expert])
            continue;
        int32_t number = number_of(op, expert), frame = cache->frame_of[number];
        if (cache->holders[frame] == number + 1) {
            cache->counts->hits++;
            cache->counts->right_guesses += op->fetching == FETCH_TO_KEEP && cache->ranks[frame] == 0;
        } else {
            if (bring_in(op, is_needed, expert, op->shape.n_experts - expert, err))
                return err->status;
            cache->counts->misses++;
            frame = cache->frame_of[number];
        }
        if (op->fetching == FETCH_TO_KEEP)
            cache->ranks[frame] = latest;
    }
    return STATUS_OK;
}

/* Like a fetch ahead, it spares the layer that is running. */
enum status cpu_guess_expert(struct cpu_device *device, const struct experts_op *op, struct error *err)
{
    struct experts_op next = {.gate.weight = op->guess.gate,
                              .up.weight = op->guess.up,
                              .down.weight = op->guess.down,
                              .shape = op->shape,
                              .cache = op->cache,
                              .cache_layer = op->cache_layer + 1,
                              .fetching = FETCH_AHEAD};
    if (check_cache(device, &next, err) ||
        CHECK_REGIONS(device, "experts", err,
                      {"guess", op->guess.scores, op->shape.n_experts * sizeof(float)}))
        return err->status;
    bool is_likely[MAX_EXPERTS] = {0};
    int32_t guess = -1;
    for (int32_t k = 0; k < op->shape.n_used; k++) {
        int32_t expert = cpu_take_best(is_likely, op->guess.scores, op->shape.n_experts),
                number = number_of(&next, expert);
        if (guess < 0 && op->cache.holders[op->cache.frame_of[number]] != number + 1)
            guess = expert;
    }
    op->cache.counts->guesses += guess >= 0;
    return guess < 0 ? STATUS_OK : bring_in(&next, is_likely, guess, 0, err);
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

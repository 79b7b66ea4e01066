// The pool of kernels/expert_cache.h. One block decides which experts go where, and a few more copy them.
#include "kernels/cuda/expert_cache.cuh"

#include "kernels/cuda/lanes.cuh"

namespace
{

constexpr int THREADS = MAX_EXPERTS, WARPS = THREADS / WARP;
constexpr int SLOT_BITS = 24;
// Half as many loads in flight fill a link of 40 GB/s. More blocks would only keep the GEMM from its SMs.
constexpr int FETCH_BLOCKS = 16, FETCH_THREADS = 256, AHEAD = 4;

struct Layer {
    expert_pool pool;
    int first, n_experts; // the numbers of its experts
    fetching way;
    const uint4 *stacks[3];
    int ends[3]; // of the three matrices in a slot, in vectors

    explicit Layer(const experts_op &op)
        : pool(op.pool), first(op.pool_layer * op.shape.n_experts), n_experts(op.shape.n_experts),
          way(op.fetching)
    {
        const matrix *matrices[] = {&op.gate, &op.up, &op.down};
        for (int i = 0, end = 0; i < 3; i++) {
            stacks[i] = static_cast<const uint4 *>(matrices[i]->data);
            ends[i] = end += int(stack_pitch(cuda_matrix_bytes(matrices[i])) / sizeof(uint4));
        }
    }
};

struct Lookup {
    Layer layer;
    Routing routing; // of no experts, to fetch ahead
    const int32_t *n_rows;
};

INLINE bool has_bit(const uint32_t *words, int index)
{
    return words[index / WARP] >> index % WARP & 1;
}

// Every thread gets it. Each reads only the slots that it would also write.
INLINE int choose_victim(const Layer &layer, const uint32_t *needed)
{
    int first_spared = layer.way == FETCH_AHEAD ? max(-layer.first, -layer.n_experts) : 0;
    unsigned long long inverted_least = 0;
#pragma unroll 4
    for (int slot = threadIdx.x; slot < layer.pool.n_slots; slot += THREADS) {
        int expert = layer.pool.holders[slot] - 1 - layer.first;
        unsigned long long key = layer.pool.ranks[slot] << SLOT_BITS | slot;
        bool is_spared =
            expert >= first_spared && expert < layer.n_experts && (expert < 0 || has_bit(needed, expert));
        inverted_least = max(inverted_least, is_spared ? 0 : ~key);
    }
    return int(~reduce_block<Max, THREADS>(inverted_least) % (1 << SLOT_BITS));
}

// By the whole block, a thread an expert.
INLINE void admit(const Layer &layer, const uint32_t *needed)
{
    __shared__ uint32_t missing[WARPS];
    const expert_pool &pool = layer.pool;
    int own = threadIdx.x, own_slot = own < layer.n_experts ? pool.slot_of[layer.first + own] : 0;
    uint64_t n_lookups = pool.state->n_lookups + 1;
    bool is_needed = has_bit(needed, own),
         is_hit = is_needed && pool.holders[own_slot] == layer.first + own + 1;
    bool keeps = layer.way == FETCH_TO_KEEP;
    if (is_hit && keeps)
        pool.ranks[own_slot] = MAX_EXPERTS + n_lookups;
    if (uint32_t bits = __ballot_sync(ALL_LANES, is_needed && !is_hit); lane_id() == 0)
        missing[warp_id()] = bits;
    int n_hits = __syncthreads_count(is_hit), n_misses = 0;

    auto count = [](uint64_t &counter, uint64_t n) {
        atomicAdd(reinterpret_cast<unsigned long long *>(&counter), n);
    };
    for (int word = 0; word * WARP < layer.n_experts; word++) {
        for (uint32_t bits = missing[word]; bits; bits &= bits - 1, n_misses++) {
            int expert = word * WARP + __ffs(bits) - 1, slot = choose_victim(layer, needed);
            if (slot % THREADS != threadIdx.x)
                continue;
            count(pool.counts->evictions, pool.holders[slot] != 0);
            pool.holders[slot] = layer.first + expert + 1;
            pool.ranks[slot] = keeps ? MAX_EXPERTS + n_lookups : layer.n_experts - expert;
            pool.slot_of[layer.first + expert] = slot;
            pool.state->fetches[n_misses] = expert;
        }
    }
    if (threadIdx.x == 0) {
        pool.state->n_lookups = n_lookups;
        pool.state->n_fetches = n_misses;
        count(pool.counts->hits, n_hits);
        count(pool.counts->misses, n_misses);
        count(pool.counts->bytes, n_misses * sizeof(uint4) * layer.ends[2]);
    }
}

__global__ void __launch_bounds__(THREADS, 1) look_up_experts(const __grid_constant__ Lookup args)
{
    __shared__ uint32_t needed[WARPS];
    const Layer &layer = args.layer;
    int32_t *experts = args.routing.experts;
    int n_groups = experts ? *args.n_rows / args.routing.group_rows : 0;
    if (uint32_t bits = __ballot_sync(ALL_LANES, !experts && threadIdx.x < layer.n_experts); lane_id() == 0)
        needed[warp_id()] = bits;
    __syncthreads(); // all are needed, or none yet
    for (int group = threadIdx.x; group < n_groups; group += THREADS)
        atomicOr(&needed[experts[group] / WARP], 1U << experts[group] % WARP);
    __syncthreads(); // and now those of the groups

    if (!experts || layer.way != FETCH_AHEAD)
        admit(layer, needed);
    __syncthreads(); // each has its slot
    for (int group = threadIdx.x; group < n_groups; group += THREADS)
        experts[group] = layer.pool.slot_of[layer.first + experts[group]];
}

// The blocks take turns at pieces of the missing experts.
__global__ void __launch_bounds__(FETCH_THREADS) fetch_experts(const __grid_constant__ Layer layer)
{
    constexpr int PIECE = AHEAD * FETCH_THREADS;
    const expert_pool &pool = layer.pool;
    int pieces_each = ceil_div(layer.ends[2], PIECE), n_pieces = pool.state->n_fetches * pieces_each;
    for (int piece = blockIdx.x; piece < n_pieces; piece += FETCH_BLOCKS) {
        int expert = pool.state->fetches[piece / pieces_each],
            first = piece % pieces_each * PIECE + threadIdx.x;
        uint4 vectors[AHEAD];
        UNROLL
        for (int a = 0; a < AHEAD; a++) {
            int at = min(first + a * FETCH_THREADS, layer.ends[2] - 1);
            int part = (at >= layer.ends[0]) + (at >= layer.ends[1]), start = part ? layer.ends[part - 1] : 0;
            vectors[a] =
                __ldcs(layer.stacks[part] + size_t(expert) * (layer.ends[part] - start) + at - start);
        }
        auto *slot =
            reinterpret_cast<uint4 *>(pool.slots + pool.slot_of[layer.first + expert] * pool.slot_bytes);
        UNROLL
        for (int a = 0; a < AHEAD; a++)
            if (int at = first + a * FETCH_THREADS; at < layer.ends[2])
                slot[at] = vectors[a];
    }
}

} // namespace

void route_to_slots(queue *queue, experts_op &op, Routing &routing, const int32_t *n_rows)
{
    Layer layer(op);
    launch(queue, look_up_experts, {1, THREADS}, {layer, routing, n_rows});
    if (op.fetching != FETCH_AHEAD)
        launch(queue, fetch_experts, {FETCH_BLOCKS, FETCH_THREADS}, layer);
    routing.pitch = op.pool.slot_bytes;
    op.gate.data = op.pool.slots;
    op.up.data = op.pool.slots + layer.ends[0] * sizeof(uint4);
    op.down.data = op.pool.slots + layer.ends[1] * sizeof(uint4);
}

void cuda_fetch_ahead(queue *queue, const experts_op *op)
{
    join_branch(queue);
    if (!op)
        return;
    // The lookup stays before the fork, so that the copy has its SMs before a GEMM fills the card.
    Layer layer(*op);
    launch(queue, look_up_experts, {1, THREADS}, {layer});
    launch_on_branch(queue, reinterpret_cast<const void *>(fetch_experts), {FETCH_BLOCKS, FETCH_THREADS},
                     &layer);
}

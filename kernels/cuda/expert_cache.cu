// The cache of kernels/expert_cache.h. One block decides which experts go where, and a few more copy them.
#include "kernels/cuda/expert_cache.cuh"

#include "kernels/cuda/experts.cuh"

namespace
{

constexpr int THREADS = MAX_EXPERTS, WARPS = THREADS / WARP;
constexpr int FRAME_BITS = 24;
// Half as many loads in flight fill a link of 40 GB/s. More blocks would only keep the GEMM from its SMs.
constexpr int FETCH_BLOCKS = 16, FETCH_THREADS = 256, AHEAD = 4;

struct Layer {
    expert_cache cache;
    int first, n_experts; // the numbers of its experts
    fetching way;
    const uint4 *stacks[3];
    int ends[3]; // of the three matrices in a frame, in vectors
    bool is_guessed;

    explicit Layer(const experts_op &op, bool is_guessed = false)
        : cache(op.cache), first((op.cache_layer + is_guessed) * op.shape.n_experts),
          n_experts(op.shape.n_experts), way(op.fetching), is_guessed(is_guessed)
    {
        const matrix *matrices[] = {is_guessed ? &op.guess.gate : &op.gate.weight,
                                    is_guessed ? &op.guess.up : &op.up.weight,
                                    is_guessed ? &op.guess.down : &op.down.weight};
        for (int i = 0, end = 0; i < 3; i++) {
            stacks[i] = static_cast<const uint4 *>(matrices[i]->data);
            ends[i] = end += int(stack_pitch(cuda_matrix_bytes(matrices[i])) / sizeof(uint4));
        }
    }
};

struct Lookup {
    Layer layer;
    ExpertMap map; // of no experts, to fetch ahead
    const int32_t *n_rows;
    int max_groups;
};

INLINE bool has_bit(const uint32_t *words, int index)
{
    return words[index / WARP] >> index % WARP & 1;
}

// Every thread gets it. Each reads only the frames that it would also write.
INLINE int choose_victim(const Layer &layer, const uint32_t *needed)
{
    int first_spared = layer.way == FETCH_AHEAD || layer.is_guessed ? max(-layer.first, -layer.n_experts) : 0;
    unsigned long long inverted_least = 0;
#pragma unroll 4
    for (int frame = threadIdx.x; frame < layer.cache.n_frames; frame += THREADS) {
        int expert = layer.cache.holders[frame] - 1 - layer.first;
        unsigned long long key = layer.cache.ranks[frame] << FRAME_BITS | frame;
        bool is_spared =
            expert >= first_spared && expert < layer.n_experts && (expert < 0 || has_bit(needed, expert));
        inverted_least = max(inverted_least, is_spared ? 0 : ~key);
    }
    return int(~reduce_block<Max, THREADS>(inverted_least) % (1 << FRAME_BITS));
}

INLINE void count(uint64_t &counter, uint64_t n)
{
    atomicAdd(reinterpret_cast<unsigned long long *>(&counter), n);
}

INLINE void give_frame(const Layer &layer, int expert, int frame, uint64_t rank)
{
    const expert_cache &cache = layer.cache;
    count(cache.counts->evictions, cache.holders[frame] != 0);
    count(cache.counts->bytes, sizeof(uint4) * layer.ends[2]);
    cache.holders[frame] = layer.first + expert + 1;
    cache.ranks[frame] = rank;
    cache.frame_of[layer.first + expert] = frame;
}

// By the whole block, a thread an expert.
INLINE void admit(const Layer &layer, const uint32_t *needed)
{
    __shared__ uint32_t missing[WARPS];
    const expert_cache &cache = layer.cache;
    int own = threadIdx.x, own_frame = own < layer.n_experts ? cache.frame_of[layer.first + own] : 0;
    uint64_t n_lookups = cache.state->n_lookups + 1;
    bool is_needed = has_bit(needed, own),
         is_hit = is_needed && cache.holders[own_frame] == layer.first + own + 1;
    bool keeps = layer.way == FETCH_TO_KEEP;
    if (is_hit && keeps && cache.ranks[own_frame] == 0)
        count(cache.counts->right_guesses, 1);
    if (is_hit && keeps)
        cache.ranks[own_frame] = MAX_EXPERTS + n_lookups;
    if (uint32_t bits = __ballot_sync(ALL_LANES, is_needed && !is_hit); lane_id() == 0)
        missing[warp_id()] = bits;
    int n_hits = __syncthreads_count(is_hit), n_misses = 0;

    for (int word = 0; word * WARP < layer.n_experts; word++) {
        for (uint32_t bits = missing[word]; bits; bits &= bits - 1, n_misses++) {
            int expert = word * WARP + __ffs(bits) - 1, frame = choose_victim(layer, needed);
            if (frame % THREADS != threadIdx.x)
                continue;
            give_frame(layer, expert, frame, keeps ? MAX_EXPERTS + n_lookups : layer.n_experts - expert);
            cache.state->fetches[n_misses] = expert;
        }
    }
    if (threadIdx.x == 0) {
        cache.state->n_lookups = n_lookups;
        cache.state->n_fetches = n_misses;
        count(cache.counts->hits, n_hits);
        count(cache.counts->misses, n_misses);
    }
}

__global__ void __launch_bounds__(THREADS, 1) look_up_experts(const __grid_constant__ Lookup args)
{
    __shared__ uint32_t needed[WARPS];
    const Layer &layer = args.layer;
    const int32_t *experts = args.map.experts;
    int n_groups = experts ? *args.n_rows / args.map.group_rows : 0;
    if (uint32_t bits = __ballot_sync(ALL_LANES, !experts && threadIdx.x < layer.n_experts); lane_id() == 0)
        needed[warp_id()] = bits;
    __syncthreads(); // all are needed, or none yet
    for (int group = threadIdx.x; group < n_groups; group += THREADS)
        atomicOr(&needed[experts[group] / WARP], 1U << experts[group] % WARP);
    __syncthreads(); // and now those of the groups

    if (!experts || layer.way != FETCH_AHEAD)
        admit(layer, needed);
    __syncthreads(); // each has its frame
    for (int group = threadIdx.x; group < args.max_groups; group += THREADS)
        args.map.frames[group] =
            group < n_groups ? layer.cache.frame_of[layer.first + experts[group]] : NO_EXPERT;
}

struct Guess {
    Layer layer;
    experts_shape shape;
    const float *scores;
};

__global__ void __launch_bounds__(THREADS, 1) guess_expert(const __grid_constant__ Guess args)
{
    __shared__ Ranking ranking;
    __shared__ uint32_t likely[WARPS];
    const Layer &layer = args.layer;
    const expert_cache &cache = layer.cache;
    if (threadIdx.x < WARPS)
        likely[threadIdx.x] = 0;
    ranking.rank(args.shape, args.scores);
    bool is_likely = lane_id() < args.shape.n_used;
    int own = ranking.expert(is_likely ? lane_id() : 0), number = layer.first + own;
    uint32_t absent =
        __ballot_sync(ALL_LANES, is_likely && cache.holders[cache.frame_of[number]] != number + 1);
    if (warp_id() == 0)
        atomicOr(&likely[own / WARP], 1U << own % WARP);
    if (threadIdx.x == 0)
        cache.state->n_guesses = absent != 0;
    if (!absent)
        return;
    __syncthreads(); // the likely ones are marked
    int frame = choose_victim(layer, likely);
    if (threadIdx.x == 0) {
        give_frame(layer, cache.state->guess = ranking.expert(__ffs(absent) - 1), frame, 0);
        count(cache.counts->guesses, 1);
    }
}

// The blocks take turns at pieces of the missing experts.
__global__ void __launch_bounds__(FETCH_THREADS) fetch_experts(const __grid_constant__ Layer layer)
{
    constexpr int PIECE = AHEAD * FETCH_THREADS;
    const expert_cache &cache = layer.cache;
    int pieces_each = ceil_div(layer.ends[2], PIECE),
        n_pieces = (layer.is_guessed ? cache.state->n_guesses : cache.state->n_fetches) * pieces_each;
    for (int piece = blockIdx.x; piece < n_pieces; piece += FETCH_BLOCKS) {
        int expert = layer.is_guessed ? cache.state->guess : cache.state->fetches[piece / pieces_each],
            first = piece % pieces_each * PIECE + threadIdx.x;
        uint4 vectors[AHEAD];
        UNROLL
        for (int a = 0; a < AHEAD; a++) {
            int at = min(first + a * FETCH_THREADS, layer.ends[2] - 1);
            int part = (at >= layer.ends[0]) + (at >= layer.ends[1]), start = part ? layer.ends[part - 1] : 0;
            vectors[a] =
                __ldcs(layer.stacks[part] + size_t(expert) * (layer.ends[part] - start) + at - start);
        }
        auto *frame = reinterpret_cast<uint4 *>(cache.frames +
                                                cache.frame_of[layer.first + expert] * cache.frame_bytes);
        UNROLL
        for (int a = 0; a < AHEAD; a++)
            if (int at = first + a * FETCH_THREADS; at < layer.ends[2])
                frame[at] = vectors[a];
    }
}

} // namespace

void map_to_frames(queue *queue, experts_op &op, ExpertMap &map, const input &grouped)
{
    Layer layer(op), next(op, op.guess.scores != nullptr);
    if (op.fetching != FETCH_AHEAD)
        join_branch(queue, FETCH_BRANCH); // which may have a guess for this layer
    launch(queue, look_up_experts, {1, THREADS},
           {layer, map, grouped.n_rows, grouped.max_rows / map.group_rows});
    // The guess is made while the needed experts cross the link, and follows them there.
    if (next.is_guessed)
        run_on_branch(queue, FETCH_BRANCH, [&] {
            launch(queue, guess_expert, {1, THREADS}, {next, op.shape, op.guess.scores});
        });
    if (op.fetching != FETCH_AHEAD)
        launch(queue, fetch_experts, {FETCH_BLOCKS, FETCH_THREADS}, layer);
    if (next.is_guessed)
        run_on_branch(queue, FETCH_BRANCH, [&] {
            launch(queue, fetch_experts, {FETCH_BLOCKS, FETCH_THREADS}, next);
        });
    map.pitch = op.cache.frame_bytes;
    op.gate.weight.data = op.cache.frames;
    op.up.weight.data = op.cache.frames + layer.ends[0] * sizeof(uint4);
    op.down.weight.data = op.cache.frames + layer.ends[1] * sizeof(uint4);
}

void cuda_fetch_ahead(queue *queue, const experts_op *op)
{
    join_branch(queue, FETCH_BRANCH);
    if (!op)
        return;
    // The lookup stays before the fork, so that the copy has its SMs before a GEMM fills the card.
    Layer layer(*op);
    launch(queue, look_up_experts, {1, THREADS}, {layer});
    run_on_branch(queue, FETCH_BRANCH, [&] {
        launch(queue, fetch_experts, {FETCH_BLOCKS, FETCH_THREADS}, layer);
    });
}

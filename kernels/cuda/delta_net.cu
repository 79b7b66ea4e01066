// Gated DeltaNet with its convolution. The rows of a head's state are independent, so a block keeps 32 of
// them in registers across a whole span. Half of its warps run that recurrence, token by token, while the
// other half convolve and normalise the next batch of tokens.
//
// With many decodes, that preparation would take longer than moving the state. So a block then has a whole
// head, and takes its groups of 32 rows in turn.
#include "kernels/cuda/activations.cuh"

namespace
{

constexpr int GROUP_ROWS = WARP;
constexpr int TEAM_WARPS = 4, THREADS = 2 * TEAM_WARPS * WARP;
constexpr int HISTORY = CONV_TAPS - 1;

using Four = Vector<float, 4>;

template <int S, int Groups>
struct Batches {
    static constexpr int WARP_TOKENS = Groups == 1 ? 3 : 2, LENGTH = TEAM_WARPS * WARP_TOKENS;
    static_assert(MAX_DRAFTS < LENGTH); // the first batch holds the pending tokens, and a decode's own
    struct Token {
        alignas(16) Vector<float, S / WARP> q[WARP], k[WARP];
        Vector<float, Groups> v[WARP];
        float decay, beta;
    } tokens[2][LENGTH];
};

// Finds a value head's key head with no division, for which a decode's first loads would wait.
class KeyHeads
{
    static constexpr int SHIFT = 20; // exact for up to 1,024 heads
    int inverse, of_head, of_quotient;

  public:
    KeyHeads(const delta_shape &shape)
        : inverse(ceil_div(1 << SHIFT,
                           shape.groups_heads ? shape.n_value_heads / shape.n_key_heads : shape.n_key_heads)),
          of_head(!shape.groups_heads), of_quotient(shape.groups_heads ? 1 : -shape.n_key_heads)
    {
    }

    INLINE int of(int head) const { return head * of_head + (head * inverse >> SHIFT) * of_quotient; }
};

struct DeltaNet {
    delta_net_op op;
    int channels, log_floats;
    size_t state_floats;
    KeyHeads key_heads;
};

// The block's part of the work. Its tokens are the span's pending rows, and then the span's own.
template <int S, int Groups>
struct Share {
    step_span span;
    int head, key_head, first_state_row;
    int channels, log_floats;
    float *state; // of the slot

    INLINE int n_tokens() const { return span.n_pending + span.n_rows; }

    // Row t of a half of the log. Those that the state has taken in count back from 0.
    INLINE float *logged_qkv(const delta_net_op &op, int parity, int t) const
    {
        return state + size_t(op.shape.n_value_heads) * S * S + parity * log_floats +
               (HISTORY + t) * channels;
    }
    INLINE float *logged_gates(const delta_net_op &op, int parity, int t) const
    {
        return logged_qkv(op, parity, op.max_logged) + 2 * (t * op.shape.n_value_heads) + head;
    }

    // A lane's first channel of each kind.
    INLINE int q_channel() const { return key_head * S + S / WARP * lane_id(); }
    INLINE int k_channel(const delta_shape &shape) const { return shape.n_key_heads * S + q_channel(); }
    INLINE int v_channel(const delta_shape &shape) const
    {
        return (2 * shape.n_key_heads + head) * S + first_state_row + Groups * lane_id();
    }

    // Token t, which may be one of those before the first.
    template <int N>
    INLINE Vector<float, N> input(const delta_net_op &op, int t, int channel) const
    {
        int own = t - span.n_pending;
        const float *row =
            own >= 0 ? op.qkv + size_t(span.first_row + own) * channels : logged_qkv(op, span.parity, t);
        bool exists = own < span.n_rows && (own >= 0 || span.position > 0);
        return exists ? load_vector<N>(row + channel) : Vector<float, N>();
    }

    // Alpha and beta of token t.
    INLINE float2 gates(const delta_net_op &op, int t) const
    {
        size_t at = size_t(span.first_row + t - span.n_pending) * op.shape.n_value_heads + head;
        const float *logged = logged_gates(op, span.parity, t);
        bool is_own = t >= span.n_pending;
        return {*(is_own ? op.alpha + at : logged),
                *(is_own ? op.beta + at : logged + op.shape.n_value_heads)};
    }

    // Row i of the next log, by a warp.
    INLINE void write_log(const delta_net_op &op, int i) const
    {
        float *row = logged_qkv(op, 1 - span.parity, i);
        // The first value heads each log the key head of their own number.
        int t = n_tokens() - span.n_logged + i, q = head * S + S / WARP * lane_id(),
            k = op.shape.n_key_heads * S + q, v = v_channel(op.shape);
        auto of_v = input<Groups>(op, t, v);
        float2 of_gates = i >= 0 ? gates(op, t) : float2();
        if (head < op.shape.n_key_heads && first_state_row == 0) {
            auto of_q = input<S / WARP>(op, t, q), of_k = input<S / WARP>(op, t, k);
            store_vector(row + q, of_q);
            store_vector(row + k, of_k);
        }
        store_vector(row + v, of_v);
        if (i >= 0 && first_state_row == 0 && lane_id() < 2)
            logged_gates(op, 1 - span.parity, i)[lane_id() * op.shape.n_value_heads] =
                lane_id() ? of_gates.y : of_gates.x;
    }
};

// N neighbouring channels over a warp's tokens.
template <int N, int S, int Groups>
struct Convolution {
    using Row = Vector<float, N>;
    static constexpr int N_ROWS = HISTORY + Batches<S, Groups>::WARP_TOKENS;
    int channel;
    Four taps[N];
    Row rows[N_ROWS];

    INLINE Convolution(const delta_net_op &op, int channel) : channel(channel)
    {
        UNROLL
        for (int i = 0; i < N; i++)
            taps[i] = load_vector<CONV_TAPS>(op.conv + (channel + i) * CONV_TAPS);
    }

    INLINE void load(const delta_net_op &op, const Share<S, Groups> &share, int first)
    {
        UNROLL
        for (int i = 0; i < N_ROWS; i++)
            rows[i] = share.template input<N>(op, first - HISTORY + i, channel);
    }

    INLINE Row output(int t) const
    {
        Row y = {};
        UNROLL
        for (int i = 0; i < N; i++) {
            UNROLL
            for (int tap = 0; tap < CONV_TAPS; tap++)
                y[i] = fmaf(taps[i][tap], rows[t + tap][i], y[i]);
            y[i] = silu(y[i]);
        }
        return y;
    }
};

template <int N>
INLINE Vector<float, N> unit_length(const Vector<float, N> &y, float epsilon, float length)
{
    float sum = y[N - 1] * y[N - 1];
    UNROLL
    for (int i = N - 2; i >= 0; i--)
        sum = fmaf(y[i], y[i], sum);
    Vector<float, N> scaled = {};
    add_scaled(scaled, y, rsqrtf(reduce_lanes<Sum>(sum) + epsilon) * length);
    return scaled;
}

INLINE float softplus(float x)
{
    return max(x, 0.0F) + log1pf(expf(-fabsf(x)));
}

// Both teams come here, from their own loops.
INLINE void hand_over_batch()
{
    asm volatile("barrier.sync 0, %0;" : : "n"(THREADS) : "memory");
}

template <int S, int Groups>
INLINE void prepare_tokens(Batches<S, Groups> &batches, const delta_net_op &op, const Share<S, Groups> &share,
                           int warp)
{
    constexpr int WARP_TOKENS = Batches<S, Groups>::WARP_TOKENS, BATCH = Batches<S, Groups>::LENGTH;
    int lane = lane_id();
    Convolution<S / WARP, S, Groups> q(op, share.q_channel()), k(op, share.k_channel(op.shape));
    Convolution<Groups, S, Groups> v(op, share.v_channel(op.shape));

    int each = share.n_tokens() <= TEAM_WARPS ? 1 : WARP_TOKENS; // a decode's time is one warp's
    for (int batch = 0; batch * BATCH < share.n_tokens(); batch++) {
        int first = batch * BATCH + warp * each, n_tokens = min(each, share.n_tokens() - first);
        auto *tokens = batches.tokens[batch % 2] + warp * each;
        q.load(op, share, first), k.load(op, share, first), v.load(op, share, first);
        if (lane < n_tokens) {
            float2 gates = share.gates(op, first + lane);
            tokens[lane].decay = expf(op.decay[share.head] * softplus(gates.x + op.alpha_bias[share.head]));
            tokens[lane].beta = sigmoid(gates.y);
        }
        UNROLL
        for (int t = 0; t < WARP_TOKENS; t++) {
            if (t == 1 && n_tokens <= 1)
                break;
            tokens[t].q[lane] = unit_length(q.output(t), op.epsilon, rsqrtf(S));
            tokens[t].k[lane] = unit_length(k.output(t), op.epsilon, 1);
            tokens[t].v[lane] = v.output(t);
        }
        hand_over_batch();
        if (Groups > 1) // there is no more, and knowing it frees the taps' registers
            break;
    }
}

// A thread has some fours of columns of two rows; eight lanes make a row.
constexpr int ROWS = 2, ROW_LANES = 8, FIRST_ROW_BIT = WARP / ROW_LANES;

template <int PARTS>
INLINE float dot_row(const Four (&row)[PARTS], const Four (&vector)[PARTS])
{
    Four sums = {};
    UNROLL
    for (int i = 0; i < 4 * PARTS; i++)
        sums[i % 2] = fmaf(row[i / 4][i % 4], vector[i / 4][i % 4], sums[i % 2]);
    return reduce_lanes<Sum, FIRST_ROW_BIT>(sums[0] + sums[1]);
}

template <int S, int Groups>
INLINE void run_recurrence(const Batches<S, Groups> &batches, const delta_net_op &op,
                           const Share<S, Groups> &share, int group)
{
    constexpr int BATCH = Batches<S, Groups>::LENGTH, PARTS = S / 4 / ROW_LANES;
    int column_lane = lane_id() / FIRST_ROW_BIT,
        row = group * GROUP_ROWS + ROWS * (warp_id() * FIRST_ROW_BIT + lane_id() % FIRST_ROW_BIT);
    int head_row = share.head * S + share.first_state_row + row, out_width = op.shape.n_value_heads * S;
    Four *stored = reinterpret_cast<Four *>(share.state + size_t(head_row) * S) + column_lane;
    float *out = op.out + size_t(share.span.first_row) * out_width + head_row;
    Four state[ROWS][PARTS];
    UNROLL
    for (int i = 0; i < ROWS * PARTS; i++)
        state[i / PARTS][i % PARTS] = share.span.position ? stored[i * ROW_LANES] : Four();
    for (int i = warp_id() - HISTORY; group == 0 && i < share.span.n_logged; i += TEAM_WARPS)
        share.write_log(op, i); // while the first batch is being prepared

    auto advance = [&](const auto &token, bool has_output) {
        Four k[PARTS], q[PARTS];
        UNROLL
        for (int p = 0; p < PARTS; p++)
            k[p] = reinterpret_cast<const Four *>(token.k)[p * ROW_LANES + column_lane],
            q[p] = reinterpret_cast<const Four *>(token.q)[p * ROW_LANES + column_lane];
        Vector<float, ROWS> results;
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            float change = token.beta * fmaf(-token.decay, dot_row(state[r], k),
                                             reinterpret_cast<const float *>(token.v)[row + r]);
            UNROLL
            for (int i = 0; i < 4 * PARTS; i++)
                state[r][i / 4][i % 4] = fmaf(change, k[i / 4][i % 4], token.decay * state[r][i / 4][i % 4]);
            results[r] = has_output ? dot_row(state[r], q) : 0;
        }
        if (has_output && column_lane == 0)
            store_vector(out, results);
        out += has_output ? out_width : 0;
    };
    // Each turn ends with its batch, or where the state is to be stored.
    if (group == 0)
        hand_over_batch();
    ROLLED
    for (int t = 0; t < share.span.n_pending; t++)
        advance(batches.tokens[0][t], false);
    for (int t = share.span.n_pending, n_stored = share.n_tokens() - share.span.n_logged;;) {
        if (t == n_stored) {
            UNROLL
            for (int i = 0; i < ROWS * PARTS; i++)
                stored[i * ROW_LANES] = state[i / PARTS][i % PARTS];
        }
        if (t == share.n_tokens())
            return;
        if (t > 0 && t % BATCH == 0)
            hand_over_batch();
        const auto *token = &batches.tokens[t / BATCH % 2][t % BATCH];
        int end = min(t - t % BATCH + BATCH, t < n_stored ? n_stored : share.n_tokens());
#pragma unroll(Groups == 1 ? 2 : 1)
        for (; t < end; t++)
            advance(*token++, true);
    }
}

template <int S, int Groups>
__global__ void __launch_bounds__(THREADS, 2) delta_net(const __grid_constant__ DeltaNet args)
{
    __shared__ Batches<S, Groups> batches;
    const delta_net_op &op = args.op;
    step_span span = op.step.spans[blockIdx.x];
    if (blockIdx.x >= op.step.counts->n_spans)
        return;
    Share<S, Groups> share = {
        span,          int(blockIdx.y), args.key_heads.of(blockIdx.y),           int(blockIdx.z) * GROUP_ROWS,
        args.channels, args.log_floats, op.state + span.slot * args.state_floats};
    if (warp_id() < TEAM_WARPS) {
        ROLLED
        for (int group = 0; group < Groups; group++)
            run_recurrence(batches, op, share, group);
        return;
    }
    int warp = warp_id() - TEAM_WARPS;
    for (int group = 1; group < Groups; group++) // a line a thread
        prefetch_line(share.state + (share.head * S + group * GROUP_ROWS) * S +
                      (warp * WARP + lane_id()) * LINE_BYTES / sizeof(float));
    prepare_tokens(batches, op, share, warp);
}

} // namespace

status cuda_check_delta_net(const delta_shape *shape, error *err)
{
    if (shape->head_size != 64 && shape->head_size != 128)
        return fail(err, ERR_UNSUPPORTED,
                    "DeltaNet with head size %d cannot run on a card, which has 64 and 128",
                    shape->head_size);
    return STATUS_OK;
}

void cuda_delta_net(queue *queue, const delta_net_op *op)
{
    const step_shape &bounds = op->step.shape;
    int size = op->shape.head_size;
    bool by_head = size == 128 && !bounds.has_chunks &&
                   bounds.max_spans * op->shape.n_value_heads > queue->device->n_cores;
    dim3 blocks(bounds.max_spans, op->shape.n_value_heads, by_head ? 1 : size / GROUP_ROWS);
    launch(queue,
           by_head       ? delta_net<128, 128 / GROUP_ROWS>
           : size == 128 ? delta_net<128, 1>
                         : delta_net<64, 1>,
           {blocks, THREADS},
           {*op, int(delta_channels(&op->shape)), int(delta_log_floats(&op->shape, op->max_logged)),
            delta_state_floats(&op->shape, op->max_logged), KeyHeads(op->shape)});
    join_branch(queue, LATE_BRANCH);
    queue->tallies[TALLY_delta_net]++;
}

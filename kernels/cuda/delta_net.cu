// Gated DeltaNet with its convolution. The rows of a head's state are independent, so a block keeps 32 of
// them in registers across a whole span. Half of its warps run that recurrence, token by token, while the
// other half convolve and normalise the next batch of tokens.
#include "kernels/cuda/activations.cuh"

namespace
{

constexpr int S = DELTA_HEAD_SIZE, BLOCK_ROWS = WARP;
constexpr int TEAM_WARPS = 4, THREADS = 2 * TEAM_WARPS * WARP;
constexpr int WARP_TOKENS = 3, BATCH = TEAM_WARPS * WARP_TOKENS;
constexpr int HISTORY = CONV_TAPS - 1;

using Four = Vector<float, 4>;

struct Token {
    Four q[S / 4], k[S / 4];
    float v[BLOCK_ROWS];
    float decay, beta;
};

// The block's part of the work.
struct Share {
    step_span span;
    int head, first_state_row;
    int channels;
    float *state; // of the slot

    INLINE float *history(const delta_shape &shape, int parity) const
    {
        return state + size_t(shape.n_value_heads) * S * S + size_t(parity) * HISTORY * channels;
    }

    // A lane's first channel of each kind.
    INLINE int q_channel(const delta_shape &shape) const
    {
        return head % shape.n_key_heads * S + 4 * lane_id();
    }
    INLINE int k_channel(const delta_shape &shape) const { return shape.n_key_heads * S + q_channel(shape); }
    INLINE int v_channel(const delta_shape &shape) const
    {
        return (2 * shape.n_key_heads + head) * S + first_state_row + lane_id();
    }

    // Token t of the span, which may be one of those before it.
    template <int N>
    INLINE Vector<float, N> input(const delta_net_op &op, int t, int channel) const
    {
        const float *row = t >= 0 ? op.qkv + size_t(span.first_row + t) * channels
                                  : history(op.shape, span.parity) + (HISTORY + t) * channels;
        bool exists = t < span.n_rows && (t >= 0 || span.position > 0);
        return exists ? load_vector<N>(row + channel) : Vector<float, N>();
    }

    INLINE void save_history(const delta_net_op &op, int i) const
    {
        float *row = history(op.shape, 1 - span.parity) + i * channels;
        int t = span.n_rows - HISTORY + i, q = q_channel(op.shape), k = k_channel(op.shape),
            v = v_channel(op.shape);
        if (head < op.shape.n_key_heads && first_state_row == 0) {
            Four of_q = input<4>(op, t, q), of_k = input<4>(op, t, k);
            store_vector(row + q, of_q);
            store_vector(row + k, of_k);
        }
        row[v] = input<1>(op, t, v)[0];
    }
};

// N neighbouring channels over a warp's tokens.
template <int N>
struct Convolution {
    using Row = Vector<float, N>;
    int channel;
    Four taps[N];
    Row rows[HISTORY + WARP_TOKENS];

    INLINE Convolution(const delta_net_op &op, int channel) : channel(channel)
    {
        UNROLL
        for (int i = 0; i < N; i++)
            taps[i] = load_vector<CONV_TAPS>(op.conv + (channel + i) * CONV_TAPS);
    }

    INLINE void load(const delta_net_op &op, const Share &share, int first)
    {
        UNROLL
        for (int i = 0; i < HISTORY + WARP_TOKENS; i++)
            rows[i] = share.input<N>(op, first - HISTORY + i, channel);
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

INLINE Four unit_length(const Four &y, float epsilon, float length)
{
    float sum = reduce_lanes<Sum>(y[0] * y[0] + y[1] * y[1] + y[2] * y[2] + y[3] * y[3]);
    Four scaled = {};
    add_scaled(scaled, y, rsqrtf(sum + epsilon) * length);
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

INLINE void prepare_tokens(Token (&batches)[2][BATCH], const delta_net_op &op, const Share &share, int warp)
{
    int lane = lane_id();
    Convolution<4> q(op, share.q_channel(op.shape)), k(op, share.k_channel(op.shape));
    Convolution<1> v(op, share.v_channel(op.shape));

    for (int batch = 0; batch * BATCH < share.span.n_rows; batch++) {
        int first = batch * BATCH + warp * WARP_TOKENS, n_tokens = share.span.n_rows - first;
        Token *tokens = batches[batch % 2] + warp * WARP_TOKENS;
        q.load(op, share, first), k.load(op, share, first), v.load(op, share, first);
        if (lane < min(n_tokens, WARP_TOKENS)) {
            size_t at = size_t(share.span.first_row + first + lane) * op.shape.n_value_heads + share.head;
            tokens[lane].decay =
                expf(op.decay[share.head] * softplus(op.alpha[at] + op.alpha_bias[share.head]));
            tokens[lane].beta = sigmoid(op.beta[at]);
        }
        UNROLL
        for (int t = 0; t < WARP_TOKENS; t++) {
            if (t == 1 && n_tokens <= 1)
                break;
            tokens[t].q[lane] = unit_length(q.output(t), op.epsilon, rsqrtf(S));
            tokens[t].k[lane] = unit_length(k.output(t), op.epsilon, 1);
            tokens[t].v[lane] = v.output(t)[0];
        }
        hand_over_batch();
    }
}

// A thread has 16 columns of two rows; eight lanes make a row.
constexpr int ROWS = 2, PARTS = 4, ROW_LANES = S / (4 * PARTS), FIRST_ROW_BIT = WARP / ROW_LANES;

INLINE float dot_row(const Four (&row)[PARTS], const Four (&vector)[PARTS])
{
    Four sums = {};
    UNROLL
    for (int i = 0; i < 4 * PARTS; i++)
        sums[i % 2] = fmaf(row[i / 4][i % 4], vector[i / 4][i % 4], sums[i % 2]);
    return reduce_lanes<Sum, FIRST_ROW_BIT>(sums[0] + sums[1]);
}

INLINE void run_recurrence(const Token (&batches)[2][BATCH], const delta_net_op &op, const Share &share)
{
    int column_lane = lane_id() / FIRST_ROW_BIT,
        row = ROWS * (warp_id() * FIRST_ROW_BIT + lane_id() % FIRST_ROW_BIT);
    size_t head_row = size_t(share.head) * S + share.first_state_row + row,
           out_width = op.shape.n_value_heads * S;
    Four *stored = reinterpret_cast<Four *>(share.state + head_row * S) + column_lane;
    float *out = op.out + share.span.first_row * out_width + head_row;
    Four state[ROWS][PARTS];
    UNROLL
    for (int i = 0; i < ROWS * PARTS; i++)
        state[i / PARTS][i % PARTS] = share.span.position ? stored[i * ROW_LANES] : Four();
    if (warp_id() < HISTORY)
        share.save_history(op, warp_id()); // while the first batch is being prepared

    for (int batch = 0; batch * BATCH < share.span.n_rows; batch++) {
        hand_over_batch();
        int n_tokens = min(BATCH, share.span.n_rows - batch * BATCH);
#pragma unroll 2
        for (int t = 0; t < n_tokens; t++, out += out_width) {
            const Token &token = batches[batch % 2][t];
            Four k[PARTS], q[PARTS];
            UNROLL
            for (int p = 0; p < PARTS; p++)
                k[p] = token.k[p * ROW_LANES + column_lane], q[p] = token.q[p * ROW_LANES + column_lane];
            Vector<float, ROWS> results;
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                float change = token.beta * (token.v[row + r] - token.decay * dot_row(state[r], k));
                UNROLL
                for (int i = 0; i < 4 * PARTS; i++)
                    state[r][i / 4][i % 4] =
                        fmaf(change, k[i / 4][i % 4], token.decay * state[r][i / 4][i % 4]);
                results[r] = dot_row(state[r], q);
            }
            if (column_lane == 0)
                store_vector(out, results);
        }
    }
    UNROLL
    for (int i = 0; i < ROWS * PARTS; i++)
        stored[i * ROW_LANES] = state[i / PARTS][i % PARTS];
}

struct DeltaNet {
    delta_net_op op;
    int channels;
    size_t state_floats;
};

__global__ void __launch_bounds__(THREADS, 2) delta_net(const __grid_constant__ DeltaNet args)
{
    __shared__ Token batches[2][BATCH];
    const delta_net_op &op = args.op;
    step_span span = op.step.spans[blockIdx.x];
    if (blockIdx.x >= op.step.counts->n_spans)
        return;
    Share share = {span, int(blockIdx.y), int(blockIdx.z) * BLOCK_ROWS, args.channels,
                   op.state + span.slot * args.state_floats};
    if (warp_id() < TEAM_WARPS)
        run_recurrence(batches, op, share);
    else
        prepare_tokens(batches, op, share, warp_id() - TEAM_WARPS);
}

} // namespace

status cuda_check_delta_net(const delta_shape *shape, error *err)
{
    if (shape->head_size != S)
        return fail(err, ERR_UNSUPPORTED, "DeltaNet with head size %d cannot run on a card, which has %d",
                    shape->head_size, S);
    return STATUS_OK;
}

void cuda_delta_net(queue *queue, const delta_net_op *op)
{
    dim3 blocks(op->step.shape.max_spans, op->shape.n_value_heads, S / BLOCK_ROWS);
    launch(queue, delta_net, {blocks, THREADS},
           {*op, int(delta_channels(&op->shape)), delta_state_floats(&op->shape)});
    queue->tallies[TALLY_delta_net]++;
}

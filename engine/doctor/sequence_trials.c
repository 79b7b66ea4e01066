/* Trials of DeltaNet, sampling, and the other operations that go by spans. */
#include "engine/doctor/operands.h"

enum { N_STREAMS = 4, ALL_STREAMS = N_STREAMS * WIDTH };

/* The second step's output shows the state and the log that the first one left. It undoes one row of two. */
struct output try_delta_net(struct site *site, struct trial trial)
{
    struct delta_net_op op = {
        .epsilon = EPSILON, .shape = {2, 4, .head_size = trial.head_size}, .max_logged = 2};
    size_t n_heads = op.shape.n_value_heads, channels = delta_channels(&op.shape);
    int width = op.shape.n_value_heads * op.shape.head_size;
    op.conv = place_between(site, channels * CONV_TAPS, -1, 1);
    op.decay = place_between(site, n_heads, -0.1F, -0.01F);
    op.alpha_bias = place_noise(site, n_heads);
    op.state = take_zeros(site, 2 * delta_state_floats(&op.shape, op.max_logged) * sizeof(float));
    struct step steps[2];
    steps[0] = STEP(site, {.n_rows = 6, .position = 1, .n_logged = 2}, {.n_rows = trial.n_rows, .slot = 1});
    steps[1] = STEP(site, {.n_rows = 1, .position = 6, .parity = 1, .n_pending = 1},
                    {.n_rows = trial.n_rows, .position = trial.n_rows, .slot = 1, .parity = 1});
    for (int i = 0; i < COUNT(steps); i++) {
        size_t n_rows = steps[i].shape.max_rows;
        op.step = steps[i];
        op.out = take_zeros(site, n_rows * width * sizeof(float));
        op.qkv = place_noise(site, n_rows * channels);
        op.alpha = place_noise(site, n_rows * n_heads);
        op.beta = place_noise(site, n_rows * n_heads);
        site->device->ops->delta_net(site->queue, &op);
    }
    return (struct output){op.out, op.step.shape.max_rows, .width = width};
}

static struct sample_op run_sample(struct site *site, struct trial trial, int32_t n_top_logprobs)
{
    enum { N_VOCAB = 50001, N_TOKENS = N_PAGES * PAGE_TOKENS };
    /* A score, the greatest logit, a plain sample, the filters, and a penalty that lifts recent tokens to the
     * top. */
    static const struct sampling ways[N_SLOTS] = {
        {0},
        {1, .top_p = 1},
        {2, .temperature = 1, .top_p = 1},
        {3, .temperature = 0.8F, .top_p = 0.9F, .min_p = 0.05F, .top_k = 40},
        {4, .top_p = 1, .repeat_penalty = 1.1F, .presence_penalty = -8, .penalty_window = 64},
    };
    struct step_span spans[N_SLOTS];
    for (int i = 0; i < N_SLOTS; i++) {
        spans[i] =
            (struct step_span){.n_rows = trial.n_rows, .position = DEPTH, .slot = i, .sampling = ways[i]};
        spans[i].sampling.n_top_logprobs = n_top_logprobs;
    }
    int32_t *tokens = stage_bytes(site, N_TOKENS * sizeof *tokens);
    for (int i = 0; i < N_TOKENS; i++)
        tokens[i] = (int32_t)(random_bits(site) % N_VOCAB);

    struct sample_op op = {.n_vocab = N_VOCAB, .step = place_step(site, spans, N_SLOTS)};
    op.results = take_zeros(site, N_SLOTS * sizeof *op.results);
    op.top_logprobs = take_zeros(site, sizeof(struct step_result[N_SLOTS][MAX_TOP_LOGPROBS]));
    op.logits = place_between(site, N_SLOTS * N_VOCAB, -8, 8);
    op.tokens = place_bytes(site, tokens, N_TOKENS * sizeof *tokens);
    op.pages = place_pages(site);
    op.next_tokens = take_zeros(site, sizeof(int32_t[N_SLOTS][NARROW_ROWS]));
    op.scratch = take_zeros(site, site->device->ops->sample_scratch_bytes(N_SLOTS, N_SLOTS, N_VOCAB));
    site->device->ops->sample(site->queue, &op);
    return op;
}

struct output try_sample(struct site *site, struct trial trial)
{
    return (struct output){(const float *)run_sample(site, trial, 0).results, N_SLOTS, 2, .has_tokens = true};
}

struct output try_top_logprobs(struct site *site, struct trial trial)
{
    const struct step_result *lists = run_sample(site, trial, MAX_TOP_LOGPROBS).top_logprobs;
    return (struct output){(const float *)lists, N_SLOTS * MAX_TOP_LOGPROBS, 2, .has_tokens = true};
}

/* Several streams come with no norm. */
static struct output join(struct site *site, struct trial trial, int32_t n_streams)
{
    struct join_op op = {.epsilon = EPSILON, .width = WIDTH, .max_logged = 1, .n_streams = n_streams};
    size_t width = (size_t)n_streams * WIDTH;
    op.step = STEP(site, {.n_rows = trial.n_rows, .position = DEPTH, .n_logged = 1, .n_pending = 1});
    op.out = take_zeros(site, sizeof(float) * trial.n_rows * 2 * width);
    op.embedded = place_noise(site, trial.n_rows * WIDTH);
    op.x = place_noise(site, trial.n_rows * width);
    op.norm = n_streams == 1 ? place_noise(site, WIDTH) : NULL;
    op.embedding_norm = place_noise(site, WIDTH);
    op.hidden_norm = place_noise(site, width);
    op.log = place_noise(site, width * 2 * 2);
    site->device->ops->join(site->queue, &op);
    return (struct output){op.out, 2 * trial.n_rows * n_streams, .width = WIDTH};
}

struct output try_join(struct site *site, struct trial trial)
{
    return join(site, trial, 1);
}

struct output try_joined_streams(struct site *site, struct trial trial)
{
    return join(site, trial, N_STREAMS);
}

static struct streams place_streams(struct site *site, struct step step)
{
    return (struct streams){place_noise(site, (size_t)step.shape.max_rows * ALL_STREAMS), N_STREAMS, WIDTH,
                            EPSILON, step};
}

struct output try_inject(struct site *site, struct trial trial)
{
    size_t n_rows = trial.n_rows;
    struct inject_op op = {.streams = place_streams(site, STEP(site, {.n_rows = trial.n_rows}))};
    op.result = place_noise(site, n_rows * WIDTH);
    op.scores = place_noise(site, n_rows * N_STREAMS);
    op.norm = place_noise(site, ALL_STREAMS);
    op.normed = take_zeros(site, n_rows * sizeof(float[ALL_STREAMS]));
    site->device->ops->inject(site->queue, &op);
    return (struct output){op.normed, trial.n_rows, .width = ALL_STREAMS};
}

struct output try_blend(struct site *site, struct trial trial)
{
    struct blend_op op = {.streams = place_streams(site, STEP(site, {.n_rows = trial.n_rows}))};
    op.gates = place_noise(site, (size_t)trial.n_rows * ALL_STREAMS);
    op.out = take_zeros(site, trial.n_rows * sizeof(float[WIDTH]));
    site->device->ops->blend(site->queue, &op);
    return (struct output){op.out, trial.n_rows, .width = WIDTH};
}

/* The second step reads the log that the first one left, and undoes one of its rows. */
struct output try_ngram(struct site *site, struct trial trial)
{
    struct ngram_op op = {.dilation = 3, .max_logged = 2};
    size_t n_rows = trial.n_rows, log_rows = (CONV_TAPS - 1) * op.dilation + op.max_logged;
    op.key_norm = place_noise(site, ALL_STREAMS);
    op.query_norm = place_noise(site, ALL_STREAMS);
    op.conv_norm = place_noise(site, ALL_STREAMS);
    op.conv = place_between(site, (size_t)ALL_STREAMS * CONV_TAPS, -1, 1);
    op.log = place_noise(site, 2 * log_rows * ALL_STREAMS);
    const struct step_span spans[] = {
        {.n_rows = trial.n_rows, .position = 1, .n_logged = 2},
        {.n_rows = trial.n_rows, .position = trial.n_rows, .parity = 1, .n_pending = 1}};
    for (int i = 0; i < COUNT(spans); i++) {
        op.streams = place_streams(site, place_step(site, &spans[i], 1));
        op.keys = place_noise(site, n_rows * ALL_STREAMS);
        op.values = place_noise(site, n_rows * WIDTH);
        site->device->ops->ngram(site->queue, &op);
    }
    return (struct output){op.streams.values, trial.n_rows, .width = ALL_STREAMS};
}

struct output try_sum_rows(struct site *site, struct trial trial)
{
    struct sum_rows_op op = {.width = WIDTH};
    op.step = STEP(site, {.n_rows = 1, .n_summed = 1},
                   {.n_rows = trial.n_rows - 1, .slot = 1, .first_summed = 2, .n_summed = trial.n_rows - 4});
    op.x = place_between(site, trial.n_rows * WIDTH, -1, 1);
    op.sums = take_zeros(site, sizeof(float[2][WIDTH]));
    site->device->ops->sum_rows(site->queue, &op);
    return (struct output){op.sums, 2, .width = WIDTH};
}

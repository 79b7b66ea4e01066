/* Experts that come through a cache, against the same ones on the device; and which of them the cache keeps.
 */
#include "tests/ops/compare.h"
#include "tests/ops/experts_trial.h"
#include "tests/ops/harness.h"
#include "tests/ops/inputs.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MOST_LAYERS = 4 };

struct mixture {
    struct experts_shape shape;
    int32_t n_layers;
    struct experts_op resident[MOST_LAYERS], cached[MOST_LAYERS];
    struct expert_cache cache;
    const float *scores; /* of the first row; NULL: random ones */
    bool guesses;
    const float *guessed; /* scores on the device; NULL: the right ones */
};

/* The layers' down matrices take turns at the two types, so that their experts differ in size. */
static struct mixture *make_mixture(struct experts_shape shape, int32_t n_layers, int32_t n_frames,
                                    enum tensor_type type, enum tensor_type other_type)
{
    struct mixture *m = HOST_ARRAY(struct mixture, 1);
    *m = (struct mixture){shape, .n_layers = n_layers};
    size_t frame_bytes = 0;
    for (int32_t l = 0; l < n_layers; l++) {
        struct experts_op *op = &m->resident[l];
        op->shape = shape;
        op->gate.weight = random_stack(type, shape.width, shape.n_hidden, shape.n_experts)->matrix;
        op->up.weight = random_stack(type, shape.width, shape.n_hidden, shape.n_experts)->matrix;
        op->down.weight =
            random_stack(l % 2 ? other_type : type, shape.n_hidden, shape.width, shape.n_experts)->matrix;
        if (expert_bytes(op) > frame_bytes)
            frame_bytes = expert_bytes(op);
    }
    m->cache = empty_cache(n_frames, frame_bytes, n_layers * shape.n_experts);
    for (int32_t l = 0; l < n_layers; l++)
        m->cached[l] = behind_cache(m->resident[l], m->cache, l);
    return m;
}

static struct expert_counts read_counts(const struct mixture *m)
{
    return *(struct expert_counts *)read_device(m->cache.counts, sizeof *m->cache.counts);
}

struct visit {
    enum fetching way;
    int32_t first_layer, end_layer;
    int32_t n_rows, padding_rows;
    int32_t expert; /* that every row likes best; -1: none */
};

/* Every layer has the same scores, so a right guess repeats the first row's. */
static struct guess guess_layer(const struct mixture *m, int32_t layer, const float *scores)
{
    const struct experts_op *op = &m->cached[layer];
    return (struct guess){m->guessed ? m->guessed : scores, op->gate.weight, op->up.weight, op->down.weight};
}

/* Runs the layers both ways, as a forward pass does. Returns what that adds to the counts. */
static struct expert_counts run_layers(struct mixture *m, struct visit visit)
{
    struct expert_counts before = read_counts(m);
    struct input input =
        random_input(&(struct input_plan){visit.n_rows, visit.padding_rows, .width = m->shape.width}).input;
    size_t bytes = sizeof(float) * input.max_rows * m->shape.width,
           n_scores = (size_t)input.max_rows * m->shape.n_experts;
    float *scores = random_normals(n_scores, 1);
    for (size_t i = visit.expert; visit.expert >= 0 && i < n_scores; i += m->shape.n_experts)
        scores[i] = 9;
    if (m->scores)
        memcpy(scores, m->scores, m->shape.n_experts * sizeof *scores);
    const float *on_device = device_input(scores, n_scores * sizeof(float));
    void *choices = device_output("choices", tested.ops->choices_bytes(&m->shape, input.max_rows));
    void *scratch = device_output("scratch", tested.ops->experts_scratch_bytes(&m->shape, input.max_rows));

    const void *sums[2];
    for (int32_t l = visit.first_layer; l < visit.end_layer; l++)
        m->cached[l].fetching = visit.way;
    for (int is_cached = 0; is_cached < 2; is_cached++) {
        float *out = device_zeros("out", bytes);
        bool fetches_ahead = is_cached && visit.way == FETCH_AHEAD;
        if (fetches_ahead)
            tested.ops->fetch_ahead(tested.queue, &m->cached[visit.first_layer]);
        for (int32_t l = visit.first_layer; l < visit.end_layer; l++) {
            struct experts_op op = is_cached ? m->cached[l] : m->resident[l];
            op.out = out;
            op.input = input;
            op.scores = on_device;
            op.choices = choices;
            op.scratch = scratch;
            if (is_cached && m->guesses && visit.way == FETCH_TO_KEEP && l + 1 < visit.end_layer)
                op.guess = guess_layer(m, l + 1, on_device);
            if (fetches_ahead)
                tested.ops->fetch_ahead(tested.queue, l + 1 < visit.end_layer ? &m->cached[l + 1] : NULL);
            tested.ops->experts(tested.queue, &op);
        }
        sums[is_cached] = read_device(out, bytes);
    }
    EXPECT(memcmp(sums[0], sums[1], bytes) == 0, "the cache changed the result of %d rows", visit.n_rows);
    struct expert_counts after = read_counts(m);
    return (struct expert_counts){
        after.hits - before.hits,           after.misses - before.misses,
        after.evictions - before.evictions, after.bytes - before.bytes,
        after.guesses - before.guesses,     after.right_guesses - before.right_guesses};
}

static void test_results(int type)
{
    enum { N_LAYERS = 3, N_EXPERTS = 6, N_VISITS = 9 };
    static const int32_t rows[][2] = {{1, 0}, {1, 1}, {21, 3}, {0, 2}, {3, 0}};
    bool is_float = !is_quantized(type);
    struct experts_shape shape = {N_EXPERTS, 2, is_float ? 43 : 256, is_float ? 40 : 256};
    for (int32_t n_frames = N_EXPERTS; n_frames <= 2 * N_EXPERTS; n_frames += N_EXPERTS) {
        begin_trial("%s in %d frames", type_info(type)->name, n_frames);
        struct mixture *m = make_mixture(shape, N_LAYERS, n_frames, type, is_float ? TYPE_F32 : TYPE_Q6_K);
        for (int i = 0; i < N_VISITS; i++)
            run_layers(m, (struct visit){i % (n_frames > N_EXPERTS ? 3 : 2), 0, N_LAYERS,
                                         rows[i % COUNT(rows)][0], rows[i % COUNT(rows)][1], -1});
        struct expert_counts counts = read_counts(m);
        EXPECT(counts.evictions > 0 && counts.misses == counts.evictions + n_frames,
               "%" PRIu64 " misses evicted %" PRIu64, counts.misses, counts.evictions);
    }
}

static struct mixture *make_tiny_mixture(int32_t n_experts, int32_t n_used, int32_t n_layers,
                                         int32_t n_frames)
{
    begin_trial("%d layers of %d experts in %d frames", n_layers, n_experts, n_frames);
    return make_mixture((struct experts_shape){n_experts, n_used, 8, 8}, n_layers, n_frames, TYPE_F32,
                        TYPE_F32);
}

/* Uses the layer's experts whose digits are given, and expects an h for each hit and an m for each miss. */
static void expect_lookups(struct mixture *m, enum fetching way, int32_t layer, const char *digits,
                           const char *want)
{
    char got[32] = "";
    for (size_t i = 0; digits[i]; i++) {
        struct expert_counts added =
            run_layers(m, (struct visit){way, layer, layer + 1, 2, 0, digits[i] - '0'});
        got[i] = added.hits ? 'h' : 'm';
        EXPECT(added.hits + added.misses == 1, "two rows' one expert did not count once");
        EXPECT(added.bytes == added.misses * expert_bytes(&m->resident[layer]), "%" PRIu64 " bytes",
               added.bytes);
    }
    EXPECT(strcmp(got, want) == 0, "experts %s of layer %d gave %s, not %s", digits, layer, got, want);
}

static void test_least_recent_goes(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(8, 1, 2, 3);
    expect_lookups(m, FETCH_TO_KEEP, 0, "01203023130", "mmmhmhhhmhm");
    expect_lookups(m, FETCH_TO_KEEP, 1, "00", "mh");
    expect_lookups(m, FETCH_TO_KEEP, 0, "031", "hhm");
}

static void test_short_prompts_spare_the_hot(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(8, 1, 1, 4);
    expect_lookups(m, FETCH_TO_KEEP, 0, "0123", "mmmm");
    expect_lookups(m, FETCH_IN_PASSING, 0, "045677", "hmmmmh");
    expect_lookups(m, FETCH_TO_KEEP, 0, "1230", "hhhm");
}

static void test_long_prompts_spare_the_hot(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(8, 1, 4, 24);
    for (int32_t l = 0; l < m->n_layers; l++)
        expect_lookups(m, FETCH_TO_KEEP, l, "76", "mm");
    for (int chunk = 0; chunk < 2; chunk++) {
        struct expert_counts added = run_layers(m, (struct visit){FETCH_AHEAD, 0, m->n_layers, 20, 0, -1});
        EXPECT(added.hits + added.misses == 32 && added.misses >= 8, "%" PRIu64 " misses", added.misses);
    }
    for (int32_t l = 0; l < m->n_layers; l++) {
        expect_lookups(m, FETCH_TO_KEEP, l, "76", "hh");
        expect_lookups(m, FETCH_IN_PASSING, l, "01", "hh"); /* its share of the rest */
    }
}

static void test_more_frames_than_threads(int unused)
{
    (void)unused;
    enum { N_EXPERTS = 400, N_SLOTS = 1100 };
    struct mixture *m = make_tiny_mixture(N_EXPERTS, 1, 3, N_SLOTS);
    struct expert_counts added =
        run_layers(m, (struct visit){FETCH_AHEAD, 0, m->n_layers, 64, 0, N_EXPERTS - 1});
    EXPECT(!added.hits && added.misses == 1200 && added.evictions == 1200 - N_SLOTS,
           "%" PRIu64 " misses evicted %" PRIu64, added.misses, added.evictions);
}

/* Right and wrong guesses, between prompts, in the fewest frames that allow them and in more. */
static void test_guessed_results(int n_spare_frames)
{
    enum { N_LAYERS = 4, N_EXPERTS = 6, N_USED = 2, N_VISITS = 24 };
    int32_t n_frames = N_EXPERTS + N_USED + n_spare_frames;
    begin_trial("%d frames", n_frames);
    struct mixture *m = make_mixture((struct experts_shape){N_EXPERTS, N_USED, 256, 256}, N_LAYERS, n_frames,
                                     TYPE_Q4_K, TYPE_Q6_K);
    m->guesses = true;
    for (int i = 0; i < N_VISITS; i++) {
        m->guessed = i % 2 ? device_floats(random_normals(N_EXPERTS, 1), N_EXPERTS) : NULL;
        enum fetching way = i % 5 < 4                  ? FETCH_TO_KEEP
                            : n_frames < 2 * N_EXPERTS ? FETCH_IN_PASSING
                                                       : FETCH_AHEAD;
        run_layers(m, (struct visit){way, 0, N_LAYERS, i % 3 ? 1 : 8, i % 4 == 1, -1});
    }
    struct expert_counts counts = read_counts(m);
    EXPECT(counts.right_guesses > 0 && counts.right_guesses < counts.guesses,
           "%" PRIu64 " of %" PRIu64 " guesses were right", counts.right_guesses, counts.guesses);
    EXPECT(counts.misses + counts.guesses == counts.evictions + n_frames,
           "%" PRIu64 " misses and %" PRIu64 " guesses evicted %" PRIu64, counts.misses, counts.guesses,
           counts.evictions);
}

/* Layers 0 and 1 use one expert, and the first guesses that the second will use another, or the same. */
static void expect_guess(struct mixture *m, int32_t used, int32_t guessed, struct expert_counts want)
{
    float *scores = HOST_ARRAY(float, m->shape.n_experts);
    scores[guessed] = 1;
    m->guesses = true;
    m->guessed = device_floats(scores, m->shape.n_experts);
    struct expert_counts got = run_layers(m, (struct visit){FETCH_TO_KEEP, 0, 2, 1, 0, used});
    want.bytes = (want.misses + want.guesses) * expert_bytes(&m->resident[0]);
    char name[64];
    snprintf(name, sizeof name, "the counts of using %d and guessing %d", used, guessed);
    expect_same_bits(name, &got, &want, sizeof got / sizeof(uint32_t));
}

static void test_guess_counts(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(4, 1, 3, 6);
    expect_guess(m, 0, 0, (struct expert_counts){.hits = 1, .misses = 1, .guesses = 1, .right_guesses = 1});
    expect_lookups(m, FETCH_TO_KEEP, 2, "0123", "mmmm");
    expect_guess(m, 0, 0, (struct expert_counts){.hits = 2});
    /* A wrong guess is the first to go, and a right one ranks as used. */
    expect_guess(m, 0, 1, (struct expert_counts){.hits = 2, .evictions = 1, .guesses = 1});
    expect_guess(m, 0, 2, (struct expert_counts){.hits = 2, .evictions = 1, .guesses = 1});
    expect_lookups(m, FETCH_TO_KEEP, 1, "21", "hm");
    expect_lookups(m, FETCH_TO_KEEP, 2, "23", "hh");
    expect_lookups(m, FETCH_TO_KEEP, 1, "2", "h");
}

/* The running layer fills all the frames of least rank. */
static void test_guesses_spare_the_running(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(4, 1, 3, 6);
    expect_lookups(m, FETCH_TO_KEEP, 0, "0123", "mmmm");
    expect_lookups(m, FETCH_TO_KEEP, 2, "01", "mm");
    expect_guess(m, 3, 3,
                 (struct expert_counts){.hits = 2, .evictions = 1, .guesses = 1, .right_guesses = 1});
    expect_lookups(m, FETCH_TO_KEEP, 0, "0123", "hhhh");
    expect_lookups(m, FETCH_TO_KEEP, 2, "10", "hm");
}

/* Of the two likely experts, the better is there, with the least rank of all. So the other is the guess. */
static void test_guesses_spare_the_likely(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(3, 2, 3, 6);
    const float earlier[] = {2, 1, 0}, later[] = {2, 0, 1};
    for (int32_t l = 1; l <= 3; l++) {
        m->scores = l < 3 ? earlier : later;
        run_layers(m, (struct visit){FETCH_TO_KEEP, l % 3, l % 3 + 1, 1, 0, -1});
    }
    m->guesses = true;
    struct expert_counts added = run_layers(m, (struct visit){FETCH_TO_KEEP, 0, 2, 1, 0, -1});
    EXPECT(added.hits == 4 && added.right_guesses == 1, "%" PRIu64 " hits, of which %" PRIu64 " were guessed",
           added.hits, added.right_guesses);
}

/* Both likely experts are absent, and only the better one is then used. */
static void test_guess_is_the_best(int unused)
{
    (void)unused;
    struct mixture *m = make_tiny_mixture(4, 2, 2, 7);
    m->scores = (const float[]){0, 1, 2, 0};
    m->guesses = true;
    m->guessed = device_floats((const float[]){1, 0, 2, 0}, 4);
    struct expert_counts added = run_layers(m, (struct visit){FETCH_TO_KEEP, 0, 2, 1, 0, -1});
    EXPECT(added.guesses == 1 && added.right_guesses == 1, "%" PRIu64 " of %" PRIu64 " guesses were right",
           added.right_guesses, added.guesses);
}

void add_expert_cache_cases(void)
{
    static const enum tensor_type types[] = {TYPE_Q4_K, TYPE_Q8_0, TYPE_BF16};
    for (int i = 0; i < COUNT(types); i++)
        add_case(ON_BOTH, test_results, types[i], "expert_cache/%s", type_info(types[i])->name);
    add_case(ON_BOTH, test_least_recent_goes, 0, "expert_cache/least_recent_goes");
    add_case(ON_BOTH, test_short_prompts_spare_the_hot, 0, "expert_cache/short_prompts_spare_the_hot");
    add_case(ON_BOTH, test_long_prompts_spare_the_hot, 0, "expert_cache/long_prompts_spare_the_hot");
    add_case(ON_BOTH, test_more_frames_than_threads, 0, "expert_cache/more_frames_than_threads");
    for (int n_spare_frames = 1; n_spare_frames <= 4; n_spare_frames *= 2)
        add_case(ON_BOTH, test_guessed_results, n_spare_frames, "expert_cache/guesses_with_%d_spare",
                 n_spare_frames);
    add_case(ON_BOTH, test_guess_counts, 0, "expert_cache/guess_counts");
    add_case(ON_BOTH, test_guess_is_the_best, 0, "expert_cache/guess_is_the_best");
    add_case(ON_BOTH, test_guesses_spare_the_running, 0, "expert_cache/guesses_spare_the_running");
    add_case(ON_BOTH, test_guesses_spare_the_likely, 0, "expert_cache/guesses_spare_the_likely");
}

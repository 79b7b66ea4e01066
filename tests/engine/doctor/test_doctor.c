/* The doctor, on CPU devices that pose as cards and have the ailments that it should find. */
#include "engine/doctor/doctor.h"
#include "tests/support/cards/simulated.h"

#include "tests/support/harness.h"

#include <math.h>

enum ailment {
    THROTTLED = 1 << 0,
    NO_CUBLAS = 1 << 1,
    NO_MEMORY = 1 << 2,
    NO_GEMM = 1 << 3,       /* wide matmuls run as GEMVs */
    WRONG_WEIGHT = 1 << 4,  /* one Q8_0 code is off by one */
    WRONG_KERNELS = 1 << 5, /* each is slightly off */
    LOST_BYTES = 1 << 6,    /* large copies stop a word short */
    INTERRUPTED = 1 << 7,   /* another thread spoils two captures in three */
    NAN_PRODUCTS = 1 << 8,
};

struct sick_provider {
    struct device_provider base;
    struct simulated_provider simulated;
    unsigned ailments[3];
};

struct sick_card {
    struct op_table ops; /* first, so that the device leads back here */
    struct device_api real;
    unsigned ailments;
    int *n_captures;
};

static const struct sick_card *card_of(const struct device *device)
{
    return (const struct sick_card *)device->ops;
}

static bool has(const struct queue *queue, enum ailment ailment)
{
    return card_of(queue->device)->ailments & ailment;
}

/* ---- The cards ---- */

static void repack(struct queue *queue, const struct matrix *matrix, const void *rows, int32_t first,
                   int32_t n)
{
    if (has(queue, WRONG_WEIGHT) && matrix->type == TYPE_Q8_0) {
        struct error err;
        assert_int_equal(queue->device->api->queue_wait(queue, &err), STATUS_OK);
        ((uint8_t *)rows)[2] ^= 1; /* where the first row of the doctor's input is greatest */
    }
    cpu_operations()->repack(queue, matrix, rows, first, n);
}

static void embed(struct queue *queue, const struct embed_op *op)
{
    cpu_operations()->embed(queue, op);
    if (has(queue, WRONG_KERNELS))
        queue->device->api->zero(queue, op->out, 4 * sizeof(float));
}

static void form_input(struct queue *queue, float *out, const struct input *given)
{
    struct input input = *given;
    input.epsilon += has(queue, WRONG_KERNELS) ? 1e-3F : 0;
    cpu_operations()->form_input(queue, out, &input);
}

static void matmul(struct queue *queue, const struct matmul_op *given)
{
    struct matmul_op op = *given;
    if (op.input.max_rows > 1000)
        return; /* the probe's, which would take minutes */
    if (has(queue, WRONG_KERNELS))
        op.products[0].bias = NULL, op.products[0].accumulate = false;
    if (has(queue, WRONG_KERNELS) && op.n_heads) /* takes the first head's input for all */
        op.n_heads = 0;
    op.input.epsilon = has(queue, NAN_PRODUCTS) ? NAN : op.input.epsilon;
    bool is_wide = op.input.max_rows > 8 && !has(queue, NO_GEMM);
    queue->tallies[op.blas ? TALLY_matmul_tensor : is_wide ? TALLY_matmul_dp4a : TALLY_matvec_dp4a]++;
    cpu_operations()->matmul(queue, &op);
}

static void rescale(struct queue *queue, const struct rescale_op *given)
{
    struct rescale_op op = *given;
    op.cap *= has(queue, WRONG_KERNELS) ? 1.001F : 1;
    cpu_operations()->rescale(queue, &op);
}

static void experts(struct queue *queue, const struct experts_op *given)
{
    struct experts_op op = *given;
    op.shape.n_used -= has(queue, WRONG_KERNELS);
    cpu_operations()->experts(queue, &op);
}

static void rope_store(struct queue *queue, const struct rope_store_op *given)
{
    struct rope_store_op op = *given;
    op.magnitude *= has(queue, WRONG_KERNELS) ? 1.0001F : 1;
    cpu_operations()->rope_store(queue, &op);
}

static void choose_blocks(struct queue *queue, const struct index_op *given)
{
    struct index_op op = *given;
    op.heads.n_pairs -= has(queue, WRONG_KERNELS);
    cpu_operations()->index(queue, &op);
}

static void attention(struct queue *queue, const struct attention_op *given)
{
    struct attention_op op = *given;
    op.scale *= has(queue, WRONG_KERNELS) ? 1.1F : 1;
    queue->tallies[TALLY_attention_mma] += op.on_tensor_cores;
    cpu_operations()->attention(queue, &op);
}

static void delta_net(struct queue *queue, const struct delta_net_op *op)
{
    cpu_operations()->delta_net(queue, op);
    if (has(queue, WRONG_KERNELS)) /* forgets one row of the state */
        queue->device->api->zero(queue, op->state, op->shape.head_size * sizeof(float));
}

static void inject(struct queue *queue, const struct inject_op *given)
{
    struct inject_op op = *given;
    op.streams.epsilon += has(queue, WRONG_KERNELS) ? 1e-3F : 0;
    cpu_operations()->inject(queue, &op);
}

static void blend(struct queue *queue, const struct blend_op *op)
{
    if (has(queue, WRONG_KERNELS)) /* forgets one gate */
        queue->device->api->zero(queue, (float *)op->gates, sizeof(float));
    cpu_operations()->blend(queue, op);
}

static void ngram(struct queue *queue, const struct ngram_op *op)
{
    if (has(queue, WRONG_KERNELS)) /* forgets which rows of the log have stood */
        queue->device->api->zero(queue, &op->streams.step.spans->n_pending, sizeof(int32_t));
    cpu_operations()->ngram(queue, op);
}

static void sample(struct queue *queue, const struct sample_op *op)
{
    if (has(queue, WRONG_KERNELS)) /* forgets the recent tokens */
        queue->device->api->zero(queue, op->tokens,
                                 sizeof(int32_t) * op->step.shape.max_spans * op->pages.pages_per_slot *
                                     PAGE_TOKENS);
    cpu_operations()->sample(queue, op);
    if (has(queue, WRONG_KERNELS)) /* lists one token twice */
        queue->device->api->copy(queue, op->top_logprobs + 1, op->top_logprobs, sizeof *op->top_logprobs);
}

static void join(struct queue *queue, const struct join_op *op)
{
    struct join_op changed = *op;
    changed.hidden_norm = has(queue, WRONG_KERNELS) ? op->x : op->hidden_norm;
    cpu_operations()->join(queue, &changed);
}

static void sum_rows(struct queue *queue, const struct sum_rows_op *op)
{
    struct sum_rows_op changed = *op;
    changed.width -= has(queue, WRONG_KERNELS);
    cpu_operations()->sum_rows(queue, &changed);
}

static void copy(struct queue *queue, void *to, const void *from, size_t bytes)
{
    card_of(queue->device)
        ->real.copy(queue, to, from, bytes - (has(queue, LOST_BYTES) && bytes > 4096 ? 4 : 0));
}

static enum status capture_end(struct queue *queue, struct graph **graph, struct error *err)
{
    const struct sick_card *card = card_of(queue->device);
    enum status status = card->real.capture_end(queue, graph, err);
    if (status || !has(queue, INTERRUPTED) || ++*card->n_captures % 3 == 0)
        return status;
    card->real.graph_close(queue->device, *graph);
    *graph = NULL;
    *err = (struct error){ERR_CANCELLED, "the capture was spoilt"};
    return err->status;
}

static enum status allocate(struct device *device, void **memory, size_t bytes, struct error *err)
{
    if (!(card_of(device)->ailments & NO_MEMORY))
        return card_of(device)->real.allocate(device, memory, bytes, err);
    *err = (struct error){ERR_MEMORY, "the card is full"};
    return err->status;
}

/* The work differs so much that no timing can change the route. */
static double exercise(struct queue *queue, enum unit unit, void *memory, size_t bytes)
{
    (void)bytes;
    queue->device->api->zero(queue, memory, 4096);
    return unit != UNIT_MMA ? 1 : has(queue, THROTTLED) ? 1e-12 : 1e12;
}

static size_t blas_memory_bytes(size_t n_weights)
{
    return n_weights + 1;
}

static enum status blas_open(struct device *card, struct blas **blas, void *memory, size_t bytes,
                             struct error *err)
{
    (void)bytes;
    assert_false(card_of(card)->ailments & THROTTLED);
    *blas = card_of(card)->ailments & NO_CUBLAS ? NULL : memory;
    if (*blas)
        return STATUS_OK;
    *err = (struct error){ERR_UNSUPPORTED, "no cuBLAS"};
    return err->status;
}

static void blas_close(struct device *card, struct blas *blas)
{
    (void)card, (void)blas;
}

static enum status open_card(const struct device_provider *base, struct device **device, int index,
                             struct error *err)
{
    static const struct card_ops card_ops = {exercise, blas_memory_bytes, blas_open,
                                             .blas_close = blas_close};
    const struct sick_provider *provider = (const struct sick_provider *)base;
    if (provider->simulated.base.open(&provider->simulated.base, device, index, err))
        return err->status;
    struct device_api *api = (struct device_api *)(*device)->api; /* the simulated card's own copy */
    struct sick_card *card = temporary(sizeof *card);
    *card = (struct sick_card){*cpu_operations(), *api, provider->ailments[index], temporary(sizeof(int))};
    api->copy = copy;
    api->capture_end = capture_end;
    api->allocate = allocate;
    card->ops.repack = repack;
    card->ops.embed = embed;
    card->ops.form_input = form_input;
    card->ops.rescale = rescale;
    card->ops.matmul = matmul;
    card->ops.experts = experts;
    card->ops.rope_store = rope_store;
    card->ops.index = choose_blocks;
    card->ops.attention = attention;
    card->ops.delta_net = delta_net;
    card->ops.inject = inject;
    card->ops.blend = blend;
    card->ops.ngram = ngram;
    card->ops.sample = sample;
    card->ops.join = join;
    card->ops.sum_rows = sum_rows;
    card->ops.card = &card_ops;
    (*device)->ops = &card->ops;
    return STATUS_OK;
}

static enum status count_cards(const struct device_provider *base, int *n_cards, struct error *err)
{
    const struct device_provider *simulated = &((const struct sick_provider *)base)->simulated.base;
    return simulated->count(simulated, n_cards, err);
}

#define CARDS(n_cards, ...)                                                                                  \
    ((struct sick_provider){                                                                                 \
        {count_cards, open_card, host_free_bytes, NULL}, simulate_cards(n_cards, false), {__VA_ARGS__}})

/* ---- The findings ---- */

enum { N_CHECKS = 462, N_TENSOR_CHECKS = 26, TEXT_BYTES = 1 << 15 };

struct findings {
    enum status status;
    int n_checks[3];
    char cards[TEXT_BYTES], checks[3][TEXT_BYTES], faults[TEXT_BYTES]; /* a line each; checks by outcome */
};

#define APPEND(text, ...) snprintf((text) + strlen(text), TEXT_BYTES - strlen(text), __VA_ARGS__)

static void note_card(void *user, const voltaic_card_figures *figures)
{
    assert_true(figures->dp4a > 0 && figures->fp16 > 0 && figures->mma > 0 && figures->memory_read > 0);
    assert_true(figures->upload > 0 && figures->download > 0 && figures->probe_seconds > 0);
    APPEND(((struct findings *)user)->cards, "%s%s%s\n", figures->card->name,
           figures->tensor_attention ? " mma" : "", figures->tensor_matmul > 0 ? " cuBLAS" : "");
}

static void note_check(void *user, const voltaic_check *check)
{
    struct findings *found = user;
    found->n_checks[check->outcome]++;
    const char *more = check->peer ? check->peer : check->reason;
    APPEND(found->checks[check->outcome], "%s %s%s%s\n", check->device, check->name, more ? ": " : "",
           more ? more : "");
}

static void note_fault(void *user, const voltaic_fault *fault)
{
    assert_true(*fault->remedy);
    APPEND(((struct findings *)user)->faults, "%s: %s\n", fault->kind, fault->problem);
}

static const struct findings *examine_with(const struct device_provider *provider, const char *devices,
                                           const char *model)
{
    struct findings *found = temporary(sizeof *found);
    struct error err;
    found->status = examine_cards(
        provider, &(voltaic_doctor_options){0, devices, note_card, note_check, note_fault, found, model},
        &err);
    if (found->status)
        expect_phrase(found->faults, err.message);
    return found;
}

static const struct findings *examine(const struct device_provider *provider, const char *devices)
{
    return examine_with(provider, devices, NULL);
}

CASE(ON_CPU | LENGTHY, doctor_passes_a_sound_card_and_pairs_it_with_itself)
{
    const struct findings *found =
        examine_with(&CARDS(2, WRONG_KERNELS, 0).base, "CUDA1,CUDA1", fixture_path("llama", ".gguf"));
    assert_string_equal(found->faults, "");
    assert_int_equal(found->status, STATUS_OK);
    assert_string_equal(found->cards, "CUDA1 mma cuBLAS\n");
    assert_int_equal(found->n_checks[VOLTAIC_CHECK_PASSED], N_CHECKS + 3);
    expect_phrase(found->checks[VOLTAIC_CHECK_PASSED],
                  "CUDA1,CUDA1 model, prefill\nCUDA1,CUDA1 model, decode\n");
    expect_phrase(found->checks[VOLTAIC_CHECK_PASSED], "CUDA1 bridge: CUDA1\n");
}

CASE(ON_CPU | LENGTHY, doctor_blames_no_card_for_a_capture_that_another_thread_spoilt)
{
    const struct findings *found = examine(&CARDS(1, INTERRUPTED).base, NULL);
    assert_string_equal(found->faults, "");
    assert_int_equal(found->n_checks[VOLTAIC_CHECK_PASSED], N_CHECKS);
}

CASE(ON_CPU | LENGTHY, doctor_fails_every_check_of_wrong_kernels)
{
    const struct findings *found =
        examine_with(&CARDS(1, WRONG_KERNELS).base, NULL, fixture_path("llama", ".gguf"));
    assert_string_equal(found->checks[VOLTAIC_CHECK_PASSED], "");
    assert_int_equal(found->status, ERR_DEVICE);
    assert_string_equal(found->faults,
                        text_of("results: CUDA0: wrong results in %d checks, first in embed F32 "
                                "rows=200\nmodel: the model's logits on CUDA0 are far from the CPU's\n",
                                N_CHECKS));
}

CASE(ON_CPU | LENGTHY, doctor_fails_a_model_whose_logits_are_nan)
{
    const struct findings *found =
        examine_with(&CARDS(1, THROTTLED | NAN_PRODUCTS).base, NULL, fixture_path("llama", ".gguf"));
    expect_phrase(found->faults, "model: running the model: the model produced NaN");
}

CASE(ON_CPU | LENGTHY, doctor_sees_one_wrong_code_and_says_what_it_could_not_check)
{
    const struct findings *found = examine(&CARDS(1, THROTTLED | NO_GEMM | WRONG_WEIGHT).base, NULL);
    assert_string_equal(found->cards, "CUDA0\n");
    assert_string_equal(
        found->checks[VOLTAIC_CHECK_FAILED],
        "CUDA0 matvec_dp4a Q8_0 rows=1\nCUDA0 matvec_dp4a Q8_0 rows=2\nCUDA0 matvec_dp4a Q8_0 rows=4\n"
        "CUDA0 matvec_dp4a Q8_0 rows=8\nCUDA0 mixed matvec_dp4a Q8_0 rows=1\n"
        "CUDA0 matmul_dp4a Q8_0 rows=500\n");
    const char *skipped = found->checks[VOLTAIC_CHECK_SKIPPED];
    expect_phrase(skipped, "matmul_dp4a Q4_K rows=500: this card runs another kernel");
    expect_phrase(skipped, "matmul_tensor Q4_K rows=500: the tensor cores are throttled");
    assert_null(strstr(found->faults, "cublas"));
}

CASE(ON_CPU | LENGTHY, doctor_goes_on_after_a_fault_and_names_each)
{
    struct sick_provider provider = CARDS(3, NO_MEMORY, NO_CUBLAS, THROTTLED | LOST_BYTES);
    const struct findings *found = examine(&provider.base, "CUDA0,CUDA1,CUDA2,CUDA3");
    assert_string_equal(found->faults, "card: there is no simulated CUDA3\n"
                                       "memory: the card is full\n"
                                       "cublas: CUDA1: no cuBLAS\n"
                                       "bridge: 8 words changed on their way between CUDA1 and CUDA2\n");
    assert_string_equal(found->checks[VOLTAIC_CHECK_FAILED], "CUDA1 bridge: CUDA2\n");
    assert_int_equal(found->n_checks[VOLTAIC_CHECK_SKIPPED], 2 * N_TENSOR_CHECKS);
}

CASE(ON_CPU | LENGTHY, doctor_finds_a_link_slower_than_a_cmps)
{
    struct sick_provider provider = CARDS(1, THROTTLED);
    provider.simulated.bytes_per_second = 0.09e9;
    const struct findings *found = examine(&provider.base, NULL);
    expect_phrase(found->faults, "link: CUDA0: its link carries 0.0");
    assert_int_equal(found->n_checks[VOLTAIC_CHECK_FAILED], 0);
}

CASE(ON_CARD | OWN_ROUTE, doctor_finds_the_cards_kernels_and_bridge_right)
{
    const struct findings *found =
        examine_with(&installed_cards, "CUDA0,CUDA0", fixture_path("qwen35", ".gguf"));
    assert_string_equal(found->checks[VOLTAIC_CHECK_FAILED], "");
    assert_int_equal(found->n_checks[VOLTAIC_CHECK_PASSED],
                     N_CHECKS + 3 - (strstr(found->cards, "cuBLAS") ? 0 : N_TENSOR_CHECKS));
}

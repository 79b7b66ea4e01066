/* Runs each trial on a card and on the CPU back end, and compares the two. */
#include "engine/doctor/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An error is the worst in a row, over the row's RMS. Each bound is at least twice what its rounding makes.
 */
#define EXACT 0
#define ROUNDED_ONCE 3e-5 /* FP32, with a card's quick sine and reciprocal */
#define FP32_SUMS 1e-4    /* of 1,024 terms; one Q8_0 code that is off by one makes more */
#define RECURRENCE 5e-4   /* some hundred roundings of the state, which is larger than the output */
#define FP16_INPUTS 5e-3  /* both operands rounded: 4e-4 at random, and the worst of 500,000 */
#define FP16_SCORES 1e-2  /* queries and probabilities rounded: 2e-3 in a simulation */
#define FP16_SUMS 5e-2    /* runs of up to 64 terms summed in FP16: 0.018 in a simulation */
#define INT8_INPUTS 0.12  /* steps of 1/127 of a block's greatest value: 0.044 in a simulation */
#define INT8_HIDDEN 0.3   /* the same, of products of two values, with longer tails: 0.13 in a simulation */

#define BIT(type) (1ULL << TYPE_##type)
#define OR_BIT(name, id, values, bytes) | BIT(name)
#define FLOATS (0 FLOAT_TYPES(OR_BIT))
#define QUANTIZED (0 QUANTIZED_TYPES(OR_BIT))
#define QUANTIZED_CACHES (BIT(Q4_0) | BIT(Q8_0))
#define CACHES (BIT(F16) | QUANTIZED_CACHES)
#define EVERY_TYPE (QUANTIZED FLOAT_TYPES(OR_BIT))

#define COUNTED(kernel) #kernel, TALLY_##kernel
#define UNCOUNTED(name) name, N_TALLIES

/* Sizes and tails. From 512 on, a card takes them in strips. */
static const int32_t heads[][2] = {{64, 0}, {128, 0}, {256, 0}, {512, 0}, {256, 64}, {512, 64}};
enum { NO_HEADS = 0, DELTA_HEADS = 2, PLAIN_HEADS = 4, ALL_HEADS = COUNT(heads) };

/* One check for each type, and for each of the first n_heads kinds of head. */
static const struct family {
    const char *name;
    enum tally tally; /* that must rise, or the trial ran some other kernel */
    trial_fn *run;
    uint64_t types;
    int32_t n_rows;
    double bound;
    int n_heads;
} families[] = {
    {UNCOUNTED("embed"), try_embed, EVERY_TYPE, 200, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("form_input"), try_form_input, BIT(F32), 9, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("long form_input"), try_long_row, BIT(F32), 3, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("long form_input"), try_long_row, BIT(F32), 9, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("rescale"), try_rescale, BIT(F32), 9, ROUNDED_ONCE, NO_HEADS},
    {COUNTED(matvec_dp4a), try_matmul, QUANTIZED, 1, FP32_SUMS, NO_HEADS},
    {COUNTED(matvec_dp4a), try_matmul, QUANTIZED, 2, FP32_SUMS, NO_HEADS},
    {COUNTED(matvec_dp4a), try_matmul, QUANTIZED, 4, FP32_SUMS, NO_HEADS},
    {COUNTED(matvec_dp4a), try_matmul, QUANTIZED, 8, FP32_SUMS, NO_HEADS},
    {"small matvec_dp4a", TALLY_matvec_dp4a, try_small_matmul, BIT(Q1_0) | BIT(Q2_0), 1, FP32_SUMS, NO_HEADS},
    {"mixed matvec_dp4a", TALLY_matvec_dp4a, try_mixed_matmul, QUANTIZED, 1, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_dp4a), try_matmul, QUANTIZED, 500, FP32_SUMS, NO_HEADS},
    {"gated matvec_dp4a", TALLY_matvec_dp4a, try_gated_matmul, BIT(Q8_0) | BIT(Q4_K), 1, INT8_INPUTS,
     NO_HEADS},
    {"gated matvec_dp4a", TALLY_matvec_dp4a, try_gated_matmul, BIT(Q8_0) | BIT(Q4_K), 7, INT8_INPUTS,
     NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 1, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 4, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 8, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 12, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 100, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_float), try_matmul, FLOATS, 600, FP32_SUMS, NO_HEADS},
    {"long matmul_float", TALLY_matmul_float, try_long_matmul, FLOATS, 2, FP32_SUMS, NO_HEADS},
    {"ragged matmul_float", TALLY_matmul_float, try_ragged_matmul, FLOATS, 1, FP32_SUMS, NO_HEADS},
    {"ragged matmul_float", TALLY_matmul_float, try_ragged_matmul, FLOATS, 12, FP32_SUMS, NO_HEADS},
    {COUNTED(matmul_tensor), try_matmul, FLOATS & ~BIT(F32), 100, FP16_INPUTS, NO_HEADS},
    {COUNTED(matmul_tensor), try_matmul, QUANTIZED, 500, FP16_INPUTS, NO_HEADS},
    {"matvec_dp4a by heads", TALLY_matvec_dp4a, try_heads, BIT(Q5_0) | BIT(Q4_K), 3, FP32_SUMS, NO_HEADS},
    {"matmul_dp4a by heads", TALLY_matmul_dp4a, try_heads, BIT(Q5_0) | BIT(Q4_K), 100, FP32_SUMS, NO_HEADS},
    {"matmul_float by heads", TALLY_matmul_float, try_heads, BIT(F16), 3, FP32_SUMS, NO_HEADS},
    {"matmul_float by heads", TALLY_matmul_float, try_heads, BIT(F16), 500, FP32_SUMS, NO_HEADS},
    {COUNTED(experts), try_experts, QUANTIZED, 1, INT8_HIDDEN, NO_HEADS},
    {COUNTED(experts), try_experts, QUANTIZED, 12, INT8_HIDDEN, NO_HEADS},
    {COUNTED(experts), try_experts, QUANTIZED, 40, INT8_HIDDEN, NO_HEADS},
    {COUNTED(experts), try_experts, BIT(F16), 1, FP32_SUMS, NO_HEADS},
    {COUNTED(experts), try_experts, BIT(F16), 40, FP32_SUMS, NO_HEADS},
    {"biased experts", TALLY_experts, try_biased_experts, BIT(MXFP4), 1, INT8_HIDDEN, NO_HEADS},
    {"biased experts", TALLY_experts, try_biased_experts, BIT(MXFP4), 40, INT8_HIDDEN, NO_HEADS},
    {"biased experts", TALLY_experts, try_biased_experts, BIT(F16), 1, FP32_SUMS, NO_HEADS},
    {"biased experts", TALLY_experts, try_biased_experts, BIT(F16), 40, FP32_SUMS, NO_HEADS},
    {"pooled experts", TALLY_experts, try_expert_cache, BIT(F16), 1, FP32_SUMS, NO_HEADS},
    {"pooled experts", TALLY_experts, try_expert_cache, BIT(F16), 40, FP32_SUMS, NO_HEADS},
    {"guessed experts", TALLY_experts, try_guess, BIT(F16), 1, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("rope_store"), try_rope_store, BIT(F16), 9, ROUNDED_ONCE, ALL_HEADS},
    {COUNTED(attention_decode), try_attention, BIT(F16), 1, FP16_SUMS, ALL_HEADS},
    {COUNTED(attention_decode), try_attention, QUANTIZED_CACHES, 1, INT8_INPUTS, ALL_HEADS},
    {COUNTED(attention_prefill), try_attention, BIT(F16), 70, FP16_SUMS, ALL_HEADS},
    {COUNTED(attention_prefill), try_attention, QUANTIZED_CACHES, 70, INT8_INPUTS, ALL_HEADS},
    {COUNTED(attention_mma), try_attention, BIT(F16), 70, FP16_SCORES, ALL_HEADS},
    {COUNTED(attention_mma), try_attention, QUANTIZED_CACHES, 70, INT8_INPUTS, ALL_HEADS},
    {"mixed attention_decode", TALLY_attention_decode, try_mixed_cache, CACHES, 1, INT8_INPUTS, PLAIN_HEADS},
    {"mixed attention_prefill", TALLY_attention_prefill, try_mixed_cache, CACHES, 70, INT8_INPUTS,
     PLAIN_HEADS},
    {"mixed attention_mma", TALLY_attention_mma, try_mixed_cache, CACHES, 70, INT8_INPUTS, PLAIN_HEADS},
    {"windowed attention_decode", TALLY_attention_decode, try_window, BIT(F16), 1, FP16_SUMS, ALL_HEADS},
    {"windowed attention_prefill", TALLY_attention_prefill, try_window, BIT(F16), 70, FP16_SUMS, ALL_HEADS},
    {"windowed attention_mma", TALLY_attention_mma, try_window, BIT(F16), 70, FP16_SCORES, ALL_HEADS},
    {"attention_decode with sinks", TALLY_attention_decode, try_sinks, BIT(F16), 1, FP16_SUMS, PLAIN_HEADS},
    {"attention_prefill with sinks", TALLY_attention_prefill, try_sinks, BIT(F16), 70, FP16_SUMS,
     PLAIN_HEADS},
    {"attention_mma with sinks", TALLY_attention_mma, try_sinks, BIT(F16), 70, FP16_SCORES, PLAIN_HEADS},
    {UNCOUNTED("index"), try_index, BIT(F16), 9, EXACT, NO_HEADS},
    {"sparse attention_decode", TALLY_attention_decode, try_sparse_attention, BIT(F16), 9, FP16_SUMS,
     NO_HEADS},
    {"sparse attention_decode", TALLY_attention_decode, try_sparse_attention, QUANTIZED_CACHES, 9,
     INT8_INPUTS, NO_HEADS},
    {COUNTED(delta_net), try_delta_net, BIT(F32), 70, RECURRENCE, DELTA_HEADS},
    {UNCOUNTED("sample"), try_sample, BIT(F32), 1, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("alternatives"), try_top_logprobs, BIT(F32), 1, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("join"), try_join, BIT(F32), 3, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("join of streams"), try_joined_streams, BIT(F32), 3, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("inject"), try_inject, BIT(F32), 9, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("blend"), try_blend, BIT(F32), 9, ROUNDED_ONCE, NO_HEADS},
    {UNCOUNTED("ngram"), try_ngram, BIT(F32), 12, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("sum_rows"), try_sum_rows, BIT(F32), 70, FP32_SUMS, NO_HEADS},
    {UNCOUNTED("graph"), try_graph, BIT(F16), 3, FP32_SUMS, NO_HEADS},
};

struct reference {
    struct reference *next;
    trial_fn *run;
    struct trial trial;
    float values[];
};

static size_t output_bytes(const struct output *output)
{
    return sizeof(float) * output->n_rows * output->width;
}

/* Leaves the values in the site's staging memory. */
static enum status run_trial(struct site *site, trial_fn *run, struct trial trial, struct output *output,
                             struct error *err)
{
    const struct device_api *api = site->device->api;
    site->staging.used = site->n_random = 0;
    size_t kept_bytes = site->memory.used;
    *output = run(site, trial);
    site->memory.used = kept_bytes;
    api->download(site->queue, site->staging.base, output->values, output_bytes(output));
    output->values = (const float *)site->staging.base;
    if (api->queue_wait(site->queue, err))
        return err->status;
    if (output->failure.status)
        *err = output->failure;
    return output->failure.status;
}

/* Both routes, and all cards, share a reference. NULL on failure. */
static const float *find_reference(struct references *references, trial_fn *run, struct trial trial,
                                   struct error *err)
{
    for (const struct reference *r = references->first; r; r = r->next)
        if (r->run == run && r->trial.type == trial.type && r->trial.n_rows == trial.n_rows &&
            r->trial.head_size == trial.head_size && r->trial.tail_size == trial.tail_size)
            return r->values;
    struct output output;
    if (run_trial(&references->site, run, trial, &output, err))
        return NULL;
    struct reference *made = malloc(sizeof *made + output_bytes(&output));
    if (!made) {
        error_set(err, ERR_MEMORY, "out of host memory for a reference");
        return NULL;
    }
    *made = (struct reference){references->first, run, trial};
    memcpy(made->values, output.values, output_bytes(&output));
    references->first = made;
    return made->values;
}

void references_forget(struct references *references)
{
    for (struct reference *r; (r = references->first); free(r))
        references->first = r->next;
}

static double row_error(const float *got, const float *want, const struct output *shape)
{
    if (shape->has_tokens && memcmp((const char *)got, (const char *)want, sizeof(int32_t)) != 0)
        return INFINITY;
    double worst = 0, squares = 0;
    for (int i = shape->has_tokens; i < shape->width; i++) {
        double error = fabs((double)got[i] - want[i]);
        if (isnan(error))
            return INFINITY;
        worst = error > worst ? error : worst;
        squares += (double)want[i] * want[i];
    }
    return worst / sqrt(squares / (shape->width - shape->has_tokens));
}

static enum status run_check(struct site *card, struct references *references, const struct family *family,
                             struct trial trial, voltaic_check *check, struct error *err)
{
    check->outcome = VOLTAIC_CHECK_SKIPPED;
    if (family->tally == TALLY_matmul_tensor && !card->blas) {
        check->reason = card->why_no_blas;
        return STATUS_OK;
    }
    const uint64_t *launches = family->tally < N_TALLIES ? &card->queue->tallies[family->tally] : NULL;
    uint64_t before = launches ? *launches : 0;
    const float *want = find_reference(references, family->run, trial, err);
    struct output got;
    if (!want || run_trial(card, family->run, trial, &got, err))
        return err->status;

    for (size_t at = 0; at < (size_t)got.n_rows * got.width; at += got.width)
        check->error = fmax(check->error, row_error(got.values + at, want + at, &got));
    if (check->error > check->bound)
        check->outcome = VOLTAIC_CHECK_FAILED;
    else if (launches && *launches == before)
        check->reason = "this card runs another kernel for the shape";
    else
        check->outcome = VOLTAIC_CHECK_PASSED;
    return STATUS_OK;
}

enum status check_kernels(struct site *card, struct references *references, voltaic_check_fn on_check,
                          void *user, struct error *err)
{
    for (const struct family *family = families; family < families + COUNT(families); family++) {
        bool on_tensor_cores = family->tally == TALLY_matmul_tensor || family->tally == TALLY_attention_mma;
        for (uint64_t left = family->types; left; left &= left - 1) {
            for (int h = 0; h == 0 || h < family->n_heads; h++) {
                struct trial trial = {__builtin_ctzll(left), family->n_rows, heads[h][0], heads[h][1],
                                      on_tensor_cores};
                char name[64];
                snprintf(name, sizeof name, "%s %s %s=%d%s", family->name, type_info(trial.type)->name,
                         family->n_heads ? "D" : "rows", family->n_heads ? trial.head_size : trial.n_rows,
                         trial.tail_size ? " latent" : "");
                voltaic_check check = {sizeof check, name, card->device->name, .bound = family->bound};
                struct error why;
                if (run_check(card, references, family, trial, &check, &why))
                    return fail(err, why.status, "checking %s: %s", name, why.message);
                on_check(user, &check);
            }
        }
    }
    return STATUS_OK;
}

/* LoRA adapters. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>
#include <unistd.h>

#define QUERY "blk.0.attn_q.weight"
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

enum { ALPHA = 6 };

static float *add_floats(struct edit *edit, const char *name, int64_t n_in, int64_t n_out, int64_t n_stacked)
{
    size_t bytes = n_in * n_out * n_stacked * sizeof(float);
    float *values = temporary(bytes);
    edit->tensors[edit->n_tensors++] =
        (struct tensor){{name, strlen(name)},        TYPE_F32,          n_stacked > 1 ? 3 : 2,
                        {n_in, n_out, n_stacked, 1}, (uint8_t *)values, bytes};
    return values;
}

static float root_mean_square(const float *values, int64_t count)
{
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sqrtf(sum / (float)count);
}

/* Random, and the same for the same arguments. Each row changes in proportion to its size, so the rows that a
 * fixture keeps empty for its router stay so. */
static struct edit *make_adapter(const struct fixture *fixture, int rank, const char *const *names)
{
    struct edit *adapter = temporary(sizeof *adapter), *base = edit_fixture(fixture->name);
    set_string(adapter, "general.type", "adapter");
    set_string(adapter, "general.architecture", fixture->name);
    set_string(adapter, "adapter.type", "lora");
    set_real(adapter, "adapter.lora.alpha", ALPHA);
    for (unsigned short seed[3] = {1, 2, rank}; *names; names++) {
        const int64_t *shape = tensor_named(base, *names)->shape;
        const float *weights = floats_of(base, *names, &(size_t){0});
        /* The embedding's A has a row for each token, and so the place of another matrix's B. */
        bool is_table = !strcmp(*names, "token_embd.weight");
        float *by_input = add_floats(adapter, text_of("%s.lora_%c", *names, is_table ? 'b' : 'a'),
                                     is_table ? rank : shape[0], is_table ? shape[0] : rank, shape[2]);
        float *by_row = add_floats(adapter, text_of("%s.lora_%c", *names, is_table ? 'a' : 'b'), rank,
                                   shape[1], shape[2]);
        for (int64_t i = 0; i < shape[0] * rank * shape[2]; i++)
            by_input[i] = (float)erand48(seed) - 0.5F;
        for (int64_t i = 0; i < rank * shape[1] * shape[2]; i++)
            by_row[i] =
                (2 * (float)erand48(seed) - 1) * root_mean_square(weights + i / rank * shape[0], shape[0]);
    }
    abandon_edit(base);
    return adapter;
}

static voltaic_status add(voltaic_model *model, struct edit *adapter, float strength)
{
    const char *folder = make_folder(), *path = text_of("%s/adapter.gguf", folder);
    save_edited(path, adapter);
    voltaic_status status = voltaic_model_add_adapter(model, path, strength, &error);
    unlink(path);
    rmdir(folder);
    return status;
}

static struct edit *plain_adapter(int rank)
{
    return make_adapter(QWEN3, rank, NAMES(QUERY));
}

static voltaic_model *adapted(voltaic_model *model, struct edit *adapter, float strength)
{
    OK(add(model, adapter, strength));
    return model;
}

/* Closes the model. */
static uint64_t last_digest(voltaic_model *model)
{
    uint64_t digest = 0;
    OK(voltaic_model_digest(model, &digest, &error));
    voltaic_model_close(model);
    return digest;
}

CASE(ON_HOST, what_is_no_plain_lora_of_the_architecture_is_refused_and_changes_nothing)
{
    static const struct {
        const char *key, *value, *phrase;
        voltaic_status status;
    } cases[] = {
        {"general.type", "model", "adapter.gguf: this is no adapter", VOLTAIC_ERROR_FORMAT},
        {"adapter.type", "control_vector", "\"control_vector\"", VOLTAIC_ERROR_UNSUPPORTED},
        {"general.architecture", "llama", "\"llama\", but the model's is \"qwen3\"", VOLTAIC_ERROR_FORMAT},
        {"adapter.lora.alpha", "six", "adapter.lora.alpha", VOLTAIC_ERROR_FORMAT},
        {"adapter.alora.invocation_tokens", "any", "aLoRA", VOLTAIC_ERROR_UNSUPPORTED},
    };
    voltaic_model *model = open_fixture(QWEN3);
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct edit *adapter = plain_adapter(4);
        set_string(adapter, cases[i].key, cases[i].value);
        REFUSED(add(model, adapter, 1), cases[i].status, cases[i].phrase);
    }
    struct edit *adapter = plain_adapter(4);
    set_real(adapter, "adapter.lora.alpha", NAN);
    REFUSED(add(model, adapter, 1), VOLTAIC_ERROR_FORMAT, "alpha is nan");
    REFUSED(add(model, make_adapter(QWEN3, 4, NAMES(NULL)), 1), VOLTAIC_ERROR_FORMAT, "no tensors");
    REFUSED(add(model, plain_adapter(4), INFINITY), VOLTAIC_ERROR_ARGUMENT, "strength");
    REFUSED(voltaic_model_add_adapter(model, "absent.gguf", 1, &error), VOLTAIC_ERROR_IO, "absent.gguf");
    REFUSED(voltaic_model_add_adapter(model, NULL, 1, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
    assert_int_equal(last_digest(model), last_digest(open_fixture(QWEN3)));

    struct session session = START(QWEN3, "CPU", 0);
    REFUSED(add(session.model, plain_adapter(4), 1), VOLTAIC_ERROR_ARGUMENT, "before the load");
    stop(&session);
}

CASE(ON_HOST, a_digest_covers_each_adapter_and_its_strength_but_not_their_order)
{
    struct edit *other_alpha = plain_adapter(4), *other_weights = plain_adapter(4),
                *renamed = plain_adapter(4);
    set_real(other_alpha, "adapter.lora.alpha", 1);
    scale_as_floats(other_weights, QUERY ".lora_b", 2);
    set_string(renamed, "general.name", "another");
    const uint64_t digests[] = {
        last_digest(open_fixture(QWEN3)),
        last_digest(adapted(open_fixture(QWEN3), plain_adapter(4), 1)),
        last_digest(adapted(open_fixture(QWEN3), plain_adapter(4), 0.5F)),
        last_digest(adapted(open_fixture(QWEN3), other_alpha, 1)),
        last_digest(adapted(open_fixture(QWEN3), other_weights, 1)),
        last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(4), 1), plain_adapter(4), 1)),
        last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(4), 1), plain_adapter(8), 2)),
    };
    for (size_t i = 0; i < COUNT(digests); i++)
        for (size_t j = 0; j < i; j++)
            assert_int_not_equal(digests[i], digests[j]);
    assert_int_equal(last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(8), 2), renamed, 1)),
                     digests[COUNT(digests) - 1]);
}

CASE(ON_CPU, a_state_needs_the_adapters_that_it_was_saved_with)
{
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    struct session session =
        start(adapted(open_fixture(QWEN3), plain_adapter(4), 1), device, (struct setup){0});
    OK(voltaic_state_save(session.context, run_one(&session, fixture_tokens(20), 20, keeping())->request,
                          path, &error));
    stop(&session);

    voltaic_state_info info = {.size = sizeof info};
    session = START(QWEN3, device, 0);
    REFUSED(voltaic_state_load(session.context, path, NULL, &error), VOLTAIC_ERROR_FORMAT, "other adapters");
    stop(&session);
    for (int strength = 1; strength <= 2; strength++) {
        voltaic_model *model = open_fixture(QWEN3);
        REFUSED(voltaic_state_describe(model, path, &info, &error), VOLTAIC_ERROR_FORMAT, "other adapters");
        OK(add(model, plain_adapter(4), (float)strength));
        assert_int_equal(voltaic_state_describe(model, path, &info, NULL),
                         strength == 1 ? VOLTAIC_OK : VOLTAIC_ERROR_FORMAT);
        voltaic_model_close(model);
    }
    unlink(path);
    rmdir(folder);
}

/* ---- What they compute ---- */

/* Adds an adapter's products to the weights. */
static struct edit *merged(struct edit *base, struct edit *adapter, float strength)
{
    for (const struct tensor *a = adapter->tensors; a < adapter->tensors + adapter->n_tensors; a++) {
        if (a->name.bytes[a->name.length - 1] != 'a')
            continue;
        const char *name = text_of("%.*s", (int)(a->name.length - strlen(".lora_a")), a->name.bytes);
        const struct tensor *b = tensor_named(adapter, text_of("%s.lora_b", name));
        const float *as = (const float *)a->data, *bs = (const float *)b->data;
        const int64_t *shape = tensor_named(base, name)->shape, rank = b->shape[0], n_in = shape[0];
        float *weights = floats_of(base, name, &(size_t){0}), factor = strength * ALPHA / (float)rank;
        bool is_table = !strcmp(name, "token_embd.weight");
        for (int64_t row = 0; row < shape[1] * shape[2]; row++)
            for (int64_t k = 0; k < rank; k++)
                for (int64_t i = 0; i < n_in; i++)
                    weights[row * n_in + i] +=
                        factor * (is_table ? as[row * rank + k] * bs[i * rank + k]
                                           : bs[row * rank + k] * as[(row / shape[1] * rank + k) * n_in + i]);
    }
    return base;
}

static void expect_llama_cpps_results(voltaic_model *model, const char *device, struct setup setup)
{
    enum { N_VOCAB = 512 };
    /* An F16 cache moves these logits by up to 3e-3, and a log-probability is a difference of two. */
    double bound = is_card(device) ? tolerance(QWEN3, device).mean_logprob : 3e-3;
    const double *ids = read_numbers(outside_path("next/tokens", ".txt"), N_REFERENCE_TOKENS);
    const double *logits = read_numbers(outside_path("next/qwen3.lora", ".logits.txt"), N_VOCAB);
    const double *pairs =
        read_numbers(outside_path("next/qwen3.lora", ".logprobs.txt"), 2 * (size_t)(N_REFERENCE_TOKENS - 1));
    voltaic_token tokens[N_REFERENCE_TOKENS];
    for (size_t i = 0; i < COUNT(tokens); i++)
        tokens[i] = (voltaic_token)ids[i];
    struct session session = start(model, device, setup);
    const float *got = last_logits(&session, tokens, COUNT(tokens), 1);
    for (size_t i = 0; i < N_VOCAB; i++)
        expect_within("a logit", fabs(got[i] - logits[i]), bound);
    got = score(&session, tokens, COUNT(tokens));
    for (size_t i = 0; i + 1 < COUNT(tokens); i++)
        expect_within("a log-probability", fabs(got[i] - pairs[2 * i + 1]), 2 * bound);
    stop(&session);
}

static struct edit *outside(const char *stem)
{
    return edit_file(outside_path(stem, ".gguf"));
}

CASE(ON_HOST, the_merging_that_judges_adapters_matches_llama_cpp)
{
    struct edit *adapter = outside("next/qwen3.lora");
    expect_llama_cpps_results(edited(merged(outside("synthetic/qwen3"), adapter, 0.75F)), "CPU",
                              (struct setup){0});
    abandon_edit(adapter);
}

CASE(ON_BOTH, an_adapter_matches_llama_cpp)
{
    const struct setup setups[] = {
        {0}, {.chunk_rows = 1}, {.n_stages = 2, .chunk_rows = 43}, {.selectors = "fusion=off"}};
    for (size_t i = 0; i < COUNT(setups); i++)
        expect_llama_cpps_results(
            adapted(edited(outside("synthetic/qwen3")), outside("next/qwen3.lora"), 0.75F), device,
            setups[i]);
}

enum { N_TOKENS = 40 };

/* The model must score as the merged one does on the CPU, in a chunk and token by token. */
static void expect_as_merged(const struct fixture *fixture, voltaic_model *model, struct edit *whole,
                             const char *device, struct setup setup)
{
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    struct session session = start(edited(whole), "CPU", (struct setup){0});
    const float *want = score(&session, tokens, N_TOKENS);
    stop(&session);
    assert_true(mean_difference(want, reference_logprobs(fixture), N_TOKENS - 1) >
                2 * tolerance(fixture, "CUDA0").mean_logprob); /* or ignoring the adapter could pass */

    session = start(model, device, setup);
    expect_logprobs(fixture, device, score(&session, tokens, N_TOKENS), want, N_TOKENS - 1);
    setup.chunk_rows = 1;
    restart(&session, setup);
    expect_logprobs(fixture, device, score(&session, tokens, N_TOKENS), want, N_TOKENS - 1);
    stop(&session);
}

/* `base` is the fixture in any spelling. */
static void expect_applied(const struct fixture *fixture, struct edit *base, const char *const *names,
                           const char *device, struct setup setup)
{
    struct edit *adapter = make_adapter(fixture, 4, names),
                *whole = merged(edit_fixture(fixture->name), adapter, 1);
    expect_as_merged(fixture, adapted(edited(base), adapter, 1), whole, device, setup);
}

CASE(ON_BOTH, adapters_of_different_ranks_add_up)
{
    struct edit *first = make_adapter(QWEN3, 3, NAMES("token_embd.weight", QUERY, "blk.1.ffn_down.weight"));
    struct edit *second = make_adapter(QWEN3, 16, NAMES("token_embd.weight", QUERY, "blk.0.ffn_up.weight"));
    struct edit *whole = merged(merged(edit_fixture("qwen3"), first, 0.5F), second, -1);
    drop_keys(second, "adapter.lora.alpha"); /* so the strength is the whole factor */
    expect_as_merged(QWEN3, adapted(adapted(open_fixture(QWEN3), first, 0.5F), second, -ALPHA / 16.0F), whole,
                     device, (struct setup){0});
}

CASE(ON_BOTH, an_adapter_changes_the_output_matrix)
{
    expect_applied(QWEN3, edit_fixture("qwen3"), NAMES("output.weight"), device,
                   (struct setup){.n_stages = 2});
}

static struct edit *joined(const struct fixture *fixture, const char *name, const char *const *parts)
{
    struct edit *edit = edit_fixture(fixture->name);
    for (const char *const *part = parts; *part; part++)
        scale_as_floats(edit, *part, 1);
    join_tensors(edit, name, parts);
    return edit;
}

CASE(ON_BOTH, an_adapter_may_name_the_parts_of_a_joined_matrix)
{
    const char *const *parts = NAMES("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight");
    expect_applied(QWEN35, joined(QWEN35, "blk.0.attn_qkv_gate.weight", parts), NAMES(parts[0]), device,
                   (struct setup){0});
    expect_applied(QWEN35, joined(QWEN35, "blk.0.attn_qkv_gate.weight", parts), parts, device,
                   (struct setup){0});
    parts = NAMES(QUERY, "blk.0.attn_k.weight", "blk.0.attn_v.weight");
    expect_applied(QWEN3, joined(QWEN3, "blk.0.attn_qkv.weight", parts), NAMES(QUERY, parts[2]), device,
                   (struct setup){0});
}

CASE(ON_BOTH, an_adapter_changes_experts_wherever_they_lie)
{
    const char *const *names =
        NAMES("blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_down_exps.weight", "blk.1.ffn_gate_exps.weight",
              "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight", "blk.1.ffn_up_shexp.weight",
              "blk.1.ffn_down_shexp.weight");
    for (int32_t n_offloaded = 0; n_offloaded <= 2; n_offloaded += 2)
        expect_applied(QWEN35MOE, edit_fixture("qwen35moe"), names, device,
                       (struct setup){.n_offloaded = n_offloaded});
}

static void expect_misfit(const char *base, struct edit *adapter, const char *tensor)
{
    voltaic_model *model = adapted(edited(edit_fixture(base)), adapter, 1);
    voltaic_load_options load = load_options("CPU", (struct setup){0});
    assert_int_not_equal(voltaic_model_plan(model, &load, NULL, NULL, NULL, &error), VOLTAIC_OK);
    expect_phrase(error.message, tensor);
    REFUSED(voltaic_model_load(model, &load, NULL, &error), error.status, tensor);
    voltaic_model_close(model);
}

CASE(ON_HOST, an_adapter_for_another_model_is_refused_with_the_tensors_name)
{
    struct edit *adapter = plain_adapter(4);
    set_string(adapter, "general.architecture", "qwen2"); /* which has half as many queries */
    expect_misfit("qwen2", adapter, QUERY ".lora_b");

    adapter = plain_adapter(4);
    copy_tensor(adapter, QUERY ".lora_a", "blk.7.attn_q.weight.lora_a");
    copy_tensor(adapter, QUERY ".lora_b", "blk.7.attn_q.weight.lora_b");
    expect_misfit("qwen3", adapter, "blk.7.attn_q.weight.lora_");

    adapter = plain_adapter(4);
    drop_tensor(adapter, QUERY ".lora_b");
    expect_misfit("qwen3", adapter, QUERY ".lora_");

    adapter = plain_adapter(4);
    tensor_named(adapter, QUERY ".lora_a")->shape[1] = 2;
    expect_misfit("qwen3", adapter, QUERY ".lora_");
}

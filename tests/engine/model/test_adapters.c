/* LoRA adapters. */
#include "tests/support/merged.h"
#include "tests/support/mtp.h"
#include "tests/support/session.h"

#include <math.h>
#include <unistd.h>

#define QUERY "blk.0.attn_q.weight"
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

enum { ALPHA = 6 };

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
    voltaic_model *model = open_fixture(fixture);
    voltaic_model_info info = {.size = sizeof info};
    OK(voltaic_model_describe(model, &info, &error));
    set_string(adapter, "general.architecture", info.architecture);
    voltaic_model_close(model);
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

/* Adds an adapter's products to the weights. A scale tensor does not apply to them, so they undo it. */
static struct edit *merged(struct edit *base, struct edit *adapter, float strength)
{
    for (const struct tensor *a = adapter->tensors; a < adapter->tensors + adapter->n_tensors; a++) {
        if (a->name.bytes[a->name.length - 1] != 'a')
            continue;
        const char *name = text_of("%.*s", (int)(a->name.length - strlen(".lora_a")), a->name.bytes);
        const struct tensor *b = tensor_named(adapter, text_of("%s.lora_b", name));
        const float *as = (const float *)a->data, *bs = (const float *)b->data;
        const int64_t *shape = tensor_named(base, name)->shape, rank = b->shape[0], n_in = shape[0];
        float *weights = floats_of(base, name, &(size_t){0});
        const char *of_scales = text_of("%.*s.scale", (int)(strlen(name) - strlen(".weight")), name);
        const float *scales = find_tensor(base, of_scales) ? floats_of(base, of_scales, &(size_t){0}) : NULL;
        bool is_table = !strcmp(name, "token_embd.weight");
        for (int64_t row = 0; row < shape[1] * shape[2]; row++) {
            float factor = strength * ALPHA / (float)rank / (scales ? scales[row / shape[1]] : 1);
            for (int64_t k = 0; k < rank; k++)
                for (int64_t i = 0; i < n_in; i++)
                    weights[row * n_in + i] +=
                        factor * (is_table ? as[row * rank + k] * bs[i * rank + k]
                                           : bs[row * rank + k] * as[(row / shape[1] * rank + k) * n_in + i]);
        }
    }
    return base;
}

static void expect_llama_cpps_results(voltaic_model *model, const char *device, struct setup setup)
{
    const struct fixture lora = {"next/qwen3.lora", .n_vocab = 512};
    /* An F16 cache moves these logits by up to 3e-3, and a log-probability is a difference of two. */
    double bound = is_card(device) ? tolerance(QWEN3, device).mean_logprob : 3e-3;
    const voltaic_token *tokens = reference_tokens(&lora);
    struct session session = start(model, device, setup);
    const float *got = last_logits(&session, tokens, N_REFERENCE_TOKENS, 1);
    expect_within("a logit", worst_difference(got, reference_logits(&lora), lora.n_vocab), bound);
    got = score(&session, tokens, N_REFERENCE_TOKENS);
    expect_within("a log-probability",
                  worst_difference(got, reference_logprobs(&lora), N_REFERENCE_TOKENS - 1), 2 * bound);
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

/* Converters never join an adapter's tensors. Here the second layer's experts are joined too. */
CASE(ON_BOTH, an_adapter_may_name_the_halves_of_joined_experts)
{
    struct edit *base = edit_fixture("qwen35moe");
    const char *gate = "blk.1.ffn_gate_exps.weight", *up = "blk.1.ffn_up_exps.weight";
    const int64_t *shape = tensor_named(base, gate)->shape, n_values = shape[0] * shape[1];
    const float *halves[] = {floats_of(base, gate, &(size_t){0}), floats_of(base, up, &(size_t){0})};
    float *both = add_floats(base, "blk.1.ffn_gate_up_exps.weight", shape[0], 2 * shape[1], shape[2]);
    for (int64_t i = 0; i < 2 * shape[2]; i++)
        memcpy(both + i * n_values, halves[i % 2] + i / 2 * n_values, n_values * sizeof *both);
    drop_tensor(base, gate);
    drop_tensor(base, up);
    expect_applied(QWEN35MOE, base, NAMES(gate, up), device, (struct setup){0});
}

/* As in llama.cpp, the output keeps the table that the file has. */
CASE(ON_BOTH, an_adapted_embedding_leaves_a_tied_output_alone)
{
    for (int n_stages = 1; n_stages <= 2; n_stages++) {
        struct edit *adapter = make_adapter(LLAMA, 4, NAMES("token_embd.weight")),
                    *whole = edit_fixture("llama");
        copy_tensor(whole, "token_embd.weight", "output.weight");
        merged(whole, adapter, 1);
        expect_as_merged(LLAMA, adapted(open_fixture(LLAMA), adapter, 1), whole, device,
                         (struct setup){.n_stages = n_stages});
    }
}

/* These matrices are cut by rows, have a bias or a scale, or serve twice. */
CASE(ON_BOTH | HEAVY, adapters_reach_the_matrices_that_only_some_families_have)
{
    const struct {
        const struct fixture *fixture;
        const char *const *names;
    } cases[] = {
        {GEMMA4_MOE,
         NAMES("blk.1.attn_k.weight", "blk.0.ffn_gate_up_exps.weight", "blk.1.ffn_down_exps.weight")},
        {GEMMA4_E, NAMES("per_layer_model_proj.weight", "blk.1.inp_gate.weight", "blk.4.proj.weight")},
        {GPT_OSS_FIXTURE, NAMES(QUERY, "blk.0.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight")},
        {DEEPSEEK2, NAMES("blk.0.attn_q_a.weight", "blk.1.attn_q_b.weight", "blk.1.attn_kv_a_mqa.weight")},
        {QWEN3NEXT, NAMES("blk.0.ssm_ba.weight", "blk.2.ssm_in.weight")},
        {MUSE_GLIMMER, NAMES("token_embd.weight", "blk.1.attn_gate.weight")},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_applied(cases[i].fixture, edit_fixture(cases[i].fixture->name), cases[i].names, device,
                       (struct setup){0});
}

CASE(ON_BOTH | HEAVY, drafts_change_no_reply_of_an_adapted_model)
{
    const char *const *names =
        NAMES("token_embd.weight", "blk.1.attn_q.weight", "blk.1.ffn_up_exps.weight", "output.weight");
    voltaic_model *model =
        adapted(edited(with_mtp(QWEN35MOE, MTP_GOOD)), make_adapter(QWEN35MOE, 4, names), 0.25F);
    struct session session = start(model, device, (struct setup){.draft_depth = 3});
    const struct outcome *got = run_one(&session, fixture_tokens(20), 20, sampled(40, 1));
    assert_true(got->n_accepted_drafts > 0);
    restart(&session, (struct setup){.drafters = "none"});
    expect_same_outcome(got, run_one(&session, fixture_tokens(20), 20, sampled(40, 1)));
    stop(&session);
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

CASE(ON_HOST, an_adapter_on_a_tensor_that_takes_none_is_unsupported)
{
    const struct {
        const struct fixture *fixture;
        const char *name;
    } cases[] = {{DEEPSEEK2, "blk.1.attn_k_b.weight"},
                 {DEEPSEEK2, "blk.1.attn_v_b.weight"},
                 {GEMMA4_E, "per_layer_token_embd.weight"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        const struct fixture *fixture = cases[i].fixture;
        voltaic_model *model =
            adapted(open_fixture(fixture), make_adapter(fixture, 4, NAMES(cases[i].name)), 1);
        voltaic_load_options load = load_options("CPU", (struct setup){0});
        REFUSED(voltaic_model_load(model, &load, NULL, &error), VOLTAIC_ERROR_UNSUPPORTED,
                text_of("%s, and adapters on that tensor are not supported", cases[i].name));
        voltaic_model_close(model);
    }
}

CASE(ON_CPU, a_layer_without_a_cache_passes_over_all_that_makes_keys_and_values)
{
    const char *const *names = NAMES("blk.3.attn_k.weight", "blk.3.attn_v.weight");
    struct edit *base = edit_fixture("gemma4-e"), *adapter = make_adapter(GEMMA4_E, 4, names),
                *whole = merged(edit_fixture("gemma4-e"), adapter, 1);
    copy_tensor(base, "blk.2.attn_k_norm.weight", "blk.4.attn_k_norm.weight");
    for (const char *kind = "kv"; *kind; kind++) {
        copy_tensor(base, text_of("blk.2.attn_%c.weight", *kind), text_of("blk.4.attn_%c.weight", *kind));
        *add_floats(base, text_of("blk.4.attn_%c.scale", *kind), 1, 1, 1) = 2;
        for (const char *factor = "ab"; *factor; factor++)
            copy_tensor(adapter, text_of("blk.3.attn_%c.weight.lora_%c", *kind, *factor),
                        text_of("blk.5.attn_%c.weight.lora_%c", *kind, *factor));
    }
    expect_as_merged(GEMMA4_E, adapted(edited(base), adapter, 1), whole, device, (struct setup){0});
}

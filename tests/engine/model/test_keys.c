/* Keys that are wrong, or that ask for what voltaic lacks, are refused by name. */
#include "tests/support/refusal.h"
#include "tests/support/session.h"

#include <fnmatch.h>
#include <math.h>

CASE(ON_HOST, a_bad_number_names_its_key)
{
    static const struct {
        const char *key;
        int64_t value;
        voltaic_status status;
    } cases[] = {
        {"block_count", 0, VOLTAIC_ERROR_FORMAT},
        {"block_count", 513, VOLTAIC_ERROR_LIMIT},
        {"nextn_predict_layers", 4, VOLTAIC_ERROR_LIMIT},
        {"context_length", 1LL << 31, VOLTAIC_ERROR_LIMIT},
        {"embedding_length", (1 << 18) + 1, VOLTAIC_ERROR_LIMIT},
        {"embedding_length", (1LL << 32) + 256, VOLTAIC_ERROR_LIMIT},
        {"feed_forward_length", -1, VOLTAIC_ERROR_FORMAT},
        {"attention.head_count", 0, VOLTAIC_ERROR_FORMAT},
        {"attention.head_count", 1025, VOLTAIC_ERROR_LIMIT},
        {"attention.head_count", 3, VOLTAIC_ERROR_FORMAT},
        {"attention.head_count_kv", 0, VOLTAIC_ERROR_FORMAT},
        {"attention.key_length", 1025, VOLTAIC_ERROR_LIMIT},
        {"attention.value_length", 128, VOLTAIC_ERROR_UNSUPPORTED},
        {"attention.layer_norm_rms_epsilon", -1, VOLTAIC_ERROR_FORMAT},
        {"attention.recurrent_layers", 1, VOLTAIC_ERROR_FORMAT},
        {"expert_count", 8, VOLTAIC_ERROR_UNSUPPORTED},
        {"full_attention_interval", 0, VOLTAIC_ERROR_FORMAT},
        {"rope.dimension_count", 258, VOLTAIC_ERROR_LIMIT},
        {"rope.dimension_count", 63, VOLTAIC_ERROR_FORMAT},
        {"rope.freq_base", 0, VOLTAIC_ERROR_FORMAT},
        {"rope.scaling.attn_factor", 2, VOLTAIC_ERROR_UNSUPPORTED},
        {"rope.scaling.type", 1, VOLTAIC_ERROR_FORMAT},
        {"ssm.conv_kernel", 3, VOLTAIC_ERROR_UNSUPPORTED},
        {"ssm.group_count", 0, VOLTAIC_ERROR_FORMAT},
        {"ssm.state_size", INT64_MAX, VOLTAIC_ERROR_LIMIT},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct edit *edit = edit_fixture("qwen35");
        set_integer(edit, text_of("qwen35.%s", cases[i].key), cases[i].value);
        expect_refusal(edit, cases[i].status, cases[i].key);
    }
}

CASE(ON_HOST, a_key_that_is_missing_or_of_another_kind_is_named)
{
    struct edit *edit = edit_fixture("qwen3");
    drop_keys(edit, "qwen3.embedding_length");
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "the key qwen3.embedding_length is missing");
    edit = edit_fixture("qwen3");
    set_string(edit, "qwen3.block_count", "2");
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "qwen3.block_count is not a whole number");
    edit = edit_fixture("qwen3");
    set_real(edit, "qwen3.rope.scaling.factor", NAN);
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "qwen3.rope.scaling.factor");
    edit = edit_fixture("qwen3");
    set_string(edit, "qwen3.rope.scaling.type", "longrope");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED,
                   "\"longrope\" is not supported; supported: none, linear, yarn");
    edit = edit_fixture("qwen3");
    set_integers(edit, "qwen3.feed_forward_length", (int32_t[]){512, 256}, 2);
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "differs between layers");
}

CASE(ON_HOST, a_bad_number_that_only_some_families_read_names_its_key)
{
    static const struct {
        const char *fixture, *key;
        int64_t value;
        voltaic_status status;
    } cases[] = {
        {"qwen35moe", "qwen35moe.expert_count", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen35moe", "qwen35moe.expert_count", 1025, VOLTAIC_ERROR_LIMIT},
        {"qwen35moe", "qwen35moe.expert_used_count", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen35moe", "qwen35moe.expert_used_count", 9, VOLTAIC_ERROR_LIMIT},
        {"qwen35moe", "qwen35moe.expert_feed_forward_length", 1 << 19, VOLTAIC_ERROR_LIMIT},
        {"qwen35moe", "qwen35moe.expert_shared_feed_forward_length", 0, VOLTAIC_ERROR_FORMAT},
        {"gemma3", "gemma3.attention.sliding_window", -1, VOLTAIC_ERROR_FORMAT},
        {"gemma3", "gemma3.attention.sliding_window_pattern", 0, VOLTAIC_ERROR_FORMAT},
        {"gemma3", "gemma3.final_logit_softcapping", -1, VOLTAIC_ERROR_FORMAT},
        {"gemma3", "gemma3.rope.freq_base_swa", 0, VOLTAIC_ERROR_FORMAT},
        {"mistral3", "mistral3.attention.temperature_scale", -1, VOLTAIC_ERROR_FORMAT},
        {"gemma4-e", "gemma4.attention.key_length_swa", 1024, VOLTAIC_ERROR_LIMIT},
        {"gemma4-e", "gemma4.attention.value_length_swa", 128, VOLTAIC_ERROR_FORMAT},
        {"gemma4-e", "gemma4.attention.shared_kv_layers", 1, VOLTAIC_ERROR_FORMAT},
        {"gemma4-e", "gemma4.attention.shared_kv_layers", 5, VOLTAIC_ERROR_LIMIT},
        {"gemma4-e", "gemma4.rope.dimension_count_swa", 255, VOLTAIC_ERROR_FORMAT},
        {"gemma4-e", "gemma4.embedding_length_per_layer_input", 30, VOLTAIC_ERROR_UNSUPPORTED},
        {"gpt-oss", "gpt-oss.expert_gating_func", 2, VOLTAIC_ERROR_UNSUPPORTED},
        {"gpt-oss", "gpt-oss.attention.sliding_window", 0, VOLTAIC_ERROR_FORMAT},
        {"deepseek2", "deepseek2.attention.kv_lora_rank", 0, VOLTAIC_ERROR_FORMAT},
        {"deepseek2", "deepseek2.attention.key_length_mla", 64, VOLTAIC_ERROR_FORMAT},
        {"deepseek2", "deepseek2.expert_gating_func", 3, VOLTAIC_ERROR_LIMIT},
        {"deepseek2", "deepseek2.expert_shared_count", 1 << 30, VOLTAIC_ERROR_LIMIT},
        {"deepseek2", "deepseek2.attention.indexer.top_k", 2048, VOLTAIC_ERROR_UNSUPPORTED},
        {"qwen3next", "qwen3next.ssm.time_step_rank", 3, VOLTAIC_ERROR_FORMAT},
        {"muse-glimmer", "muse-glimmer.logit_scale", -1, VOLTAIC_ERROR_FORMAT},
        {"muse-glimmer", "muse-glimmer.attention.sliding_window", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.hyper_connection.count", 17, VOLTAIC_ERROR_LIMIT},
        {"qwen4exp", "qwen4exp.hyper_connection.low_rank", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.attention.compress_ratios", 3, VOLTAIC_ERROR_UNSUPPORTED},
        {"qwen4exp", "qwen4exp.attention.indexer.head_count", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.attention.indexer.key_length", 32, VOLTAIC_ERROR_UNSUPPORTED},
        {"qwen4exp", "qwen4exp.attention.indexer.top_k", 3, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.ple.layers", 4, VOLTAIC_ERROR_LIMIT},
        {"qwen4exp", "qwen4exp.ple.ngram_size", 1, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.ple.ngram_size", 100, VOLTAIC_ERROR_LIMIT},
        {"qwen4exp", "qwen4exp.ple.conv_kernel", 3, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.ple.eos_token_id", -1, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.ple.layer_multipliers", 7, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.ple.head_offsets", 0, VOLTAIC_ERROR_FORMAT},
        {"qwen4exp", "qwen4exp.embedding_length_per_layer_input", 64, VOLTAIC_ERROR_FORMAT},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct edit *edit = edit_fixture(cases[i].fixture);
        set_integer(edit, cases[i].key, cases[i].value);
        expect_refusal(edit, cases[i].status, cases[i].key);
    }

    struct edit *edit = edit_fixture("qwen3moe");
    set_integer(edit, "qwen3moe.expert_count", 64);
    set_integer(edit, "qwen3moe.expert_used_count", 33);
    expect_refusal(edit, VOLTAIC_ERROR_LIMIT, "expert_used_count is 33, but must be from 1 to 32");
    edit = edit_fixture("gemma3");
    set_integers(edit, "gemma3.attention.sliding_window_pattern", (int32_t[]){1, 0}, 2);
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "sliding_window_pattern has no flag for layer 2");
}

/* Either a refusal names a key or a tensor, or the model runs. */
static void expect_clear_end(struct edit *edit)
{
    struct setup setup = {.n_context = 64};
    voltaic_model *model = edited(edit);
    voltaic_load_options load = load_options("CPU", setup);
    voltaic_context_options options = context_options(setup);
    voltaic_status status = voltaic_model_plan(model, &load, &options, NULL, NULL, &error);
    if (status) {
        const char *cause = strstr(error.message, ".gguf: ");
        if (fnmatch("*[a-z0-9][._][a-z]*", cause ? cause + strlen(".gguf") : error.message, 0))
            fail_msg("\"%s\" names nothing", error.message);
        voltaic_model_close(model);
        return;
    }
    struct session session = start(model, "CPU", setup);
    assert_int_equal(run_one(&session, fixture_tokens(2), 2, greedy(1))->n_generated, 1);
    stop(&session);
}

CASE(ON_HOST | HEAVY, no_value_of_a_familys_key_ends_in_a_crash)
{
    static const int64_t numbers[] = {-1, 0, 1, 3, INT32_MAX};
    for (const struct fixture *fixture = GEMMA4_MOE; fixture < fixtures + N_FIXTURES; fixture++) {
        struct edit *original = edit_fixture(fixture->name);
        for (size_t k = 0; k < original->n_values; k++) {
            const char *key = text_of("%.*s", GGUF_PRINT(original->values[k].key));
            for (size_t i = 0;
                 !strstr(key, "general.") && !strstr(key, "tokenizer.") && i < COUNT(numbers) + 2; i++) {
                struct edit *edit = edit_fixture(fixture->name);
                if (i < COUNT(numbers))
                    set_integer(edit, key, numbers[i]);
                else if (i == COUNT(numbers))
                    set_integers(edit, key, (int32_t[]){2, 0}, 2);
                else
                    edit->values[k] = edit->values[--edit->n_values];
                expect_clear_end(edit);
            }
        }
        abandon_edit(original);
    }
}

CASE(ON_HOST, a_key_that_asks_for_other_mathematics_is_refused_unless_it_is_neutral)
{
    static const struct {
        const char *key;
        float neutral, active;
    } cases[] = {
        {"attention.indexer.head_count", 0, 4},
        {"attention.indexer.top_k", 0, 2048},
        {"attention.compress_ratios", 0, 4},
        {"attention.max_alibi_bias", 0, 8},
        {"attention.scale", 0, 0.125F},
        {"attention.temperature_scale", 0, 0.1F},
        {"attn_logit_softcapping", 0, 50},
        {"rope.scaling.yarn_log_multiplier", 0, 1},
        {"rope.scaling.yarn_attn_factor", 1, 1.2F},
        {"attention.rope_pattern", 1, 0},
        {"attention.sliding_window", 1 << 30, 16},
        {"attention.key_length_swa", 256, 128},
        {"attention.qk_clip", 0, 22},
        {"attention.kv_source_map", 0, 1},
        {"ssm.norm_epsilon", 0, 1e-5F},
        {"swiglu_clamp", 0, 7},
        {"loop.count", 1, 3},
        {"embedding_length_out", 256, 64},
        {"vocab_size_unpadded", 301, 300},
        {"realtime_delay_tokens", 0, 6},
        {"hyper_connection.count", 0, 4},
        {"ple.ngram_size", 0, 3},
        {"logit_scale", 1, NAN},
        {"expert_gating_func", 1, 2},
        {"expert_weights_scale", 1, 2.5F},
        {"expert_weights_norm", 1, 0},
        {"expert_group_count", 1, 2},
        {"leading_dense_block_count", 0, 1},
        {"interleave_moe_layer_step", 1, 2},
    };
    struct edit *neutral = edit_fixture("qwen35moe");
    for (size_t i = 0; i < COUNT(cases); i++) {
        const char *key = text_of("qwen35moe.%s", cases[i].key);
        struct edit *edit = edit_fixture("qwen35moe");
        set_real(edit, key, cases[i].active);
        expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, key);
        set_real(neutral, key, cases[i].neutral);
    }
    voltaic_model *model = edited(neutral);
    voltaic_load_options load = load_options(device, (struct setup){0});
    OK(voltaic_model_plan(model, &load, NULL, NULL, NULL, &error));
    voltaic_model_close(model);

    struct edit *edit = edit_fixture("qwen35");
    set_integers(edit, "qwen35.attention.compress_ratios", (int32_t[]){0, 0, 0, 4}, 4);
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "compress_ratios asks for sparse attention");
    edit = edit_fixture("qwen35");
    set_flag(edit, "qwen35.ssm.v_head_reordered", false);
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "qwen35.ssm.v_head_reordered");
    edit = edit_fixture("qwen35");
    set_string(edit, "qwen35.hidden_activation", "relu");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "qwen35.hidden_activation asks for another activation");
    edit = edit_fixture("qwen35");
    set_integer(edit, "prism.hadamard.version", 1);
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED,
                   "prism.hadamard.version asks for weights that are folded");
}

static const float *scores_of(struct edit *edit)
{
    struct session session = start(edited(edit), "CPU", (struct setup){0});
    const float *scores = score(&session, fixture_tokens(41), 41);
    stop(&session);
    return scores;
}

CASE(ON_HOST, harmless_keys_change_nothing)
{
    const float *want = scores_of(edit_fixture("qwen3"));
    struct edit *edit = edit_fixture("qwen3");
    set_string(edit, "qwen3.tensor_data_layout", "Meta AI original pth");
    set_real(edit, "qwen3.attention.layer_norm_epsilon", 1e-5F);
    set_integer(edit, "qwen3.attention.head_dim", 64); /* only Ollama writes it */
    set_integer(edit, "qwen3.expert_gating_func", 2);
    set_integer(edit, "qwen3.vision.attention.scale", 2);
    set_integer(edit, "llama.attention.scale", 2);
    set_flag(edit, "qwen3.rope.scaling.yarn_truncate", true);
    assert_memory_equal(scores_of(edit), want, 40 * sizeof *want);

    const float magnitude = 1 + 0.1F * logf(4), factors[] = {magnitude, 1 / magnitude};
    for (size_t i = 0; i < COUNT(factors); i++) {
        edit = edit_fixture("qwen3");
        set_real(edit, "qwen3.rope.scaling.yarn_attn_factor", factors[i]);
        assert_memory_equal(scores_of(edit), want, 40 * sizeof *want);
    }
    edit = edit_fixture("qwen3");
    set_real(edit, "qwen3.rope.scaling.yarn_attn_factor",
             1); /* as `attention_factor`, it takes the magnitude away */
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "yarn_attn_factor is 1, and the file does not say");
}

CASE(ON_HOST, gpt_oss_follows_yarn_truncate)
{
    const float *usual = scores_of(edit_fixture("gpt-oss"));
    struct edit *edit = edit_fixture("gpt-oss");
    set_flag(edit, "gpt-oss.rope.scaling.yarn_truncate", true);
    assert_memory_equal(scores_of(edit), usual, 40 * sizeof *usual);
    edit = edit_fixture("gpt-oss");
    set_flag(edit, "gpt-oss.rope.scaling.yarn_truncate", false);
    assert_true(worst_difference(scores_of(edit), usual, 40) > 1e-3);
}

CASE(ON_HOST, experts_count_for_nothing_if_all_layers_are_dense)
{
    for (int n_dense = 3; n_dense <= 4; n_dense++) {
        struct edit *edit = edit_fixture("deepseek2");
        set_integer(edit, "deepseek2.leading_dense_block_count", n_dense);
        expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "the tensor blk.1.ffn_gate.weight is missing");
    }
    struct edit *edit = edit_fixture("deepseek2");
    set_integer(edit, "deepseek2.block_count", 1);
    for (size_t t = edit->n_tensors; t-- > 0;) {
        const char *name = text_of("%.*s", GGUF_PRINT(edit->tensors[t].name));
        if (!fnmatch("blk.[12].*", name, 0))
            drop_tensor(edit, name);
    }
    assert_true(isfinite(*scores_of(edit)));
}

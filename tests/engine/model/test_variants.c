/* The other ways in which converters write a model. */
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/refusal.h"
#include "tests/support/session.h"

#include <math.h>

static void expect_as_original_on(const char *device, const struct fixture *fixture, struct edit *edit)
{
    enum { N_TOKENS = 60 };
    struct session session = start(edited(edit), device, (struct setup){0});
    expect_logprobs(fixture, device, score(&session, fixture_tokens(N_TOKENS), N_TOKENS),
                    reference_logprobs(fixture), N_TOKENS - 1);
    stop(&session);
}

static void expect_as_original(const struct fixture *fixture, struct edit *edit)
{
    expect_as_original_on("CPU", fixture, edit);
}

CASE(ON_HOST, other_spellings_of_a_model_give_its_results)
{
    /* As Ollama writes it, and with a block for multi-token prediction. */
    struct edit *edit = edit_fixture("qwen35");
    set_integers(edit, "qwen35.attention.head_count_kv", (int32_t[]){0, 0, 0, 2, 2}, 5);
    set_integers(edit, "qwen35.attention.recurrent_layers", (int32_t[]){1, 1, 1, 0, 0}, 5);
    set_integer(edit, "qwen35.full_attention_interval", 2);
    set_integer(edit, "qwen35.block_count", 5);
    set_integer(edit, "qwen35.nextn_predict_layers", 1);
    set_integer(edit, "split.count", 0);
    copy_tensor(edit, "output_norm.weight", "blk.4.nextn.enorm.weight");
    copy_tensor(edit, "output.weight", "blk.4.nextn.eh_proj.weight");
    tensor_named(edit, "blk.4.nextn.eh_proj.weight")->type = TYPE_ID_TQ1_0;
    copy_tensor(edit, "output_norm.weight", "v.post_ln.weight");
    tensor_named(edit, "v.post_ln.weight")->type = TYPE_ID_TQ1_0;
    copy_tensor(edit, "blk.0.ssm_dt.bias", "blk.0.ssm_dt");
    drop_tensor(edit, "blk.0.ssm_dt.bias");
    expect_as_original(QWEN35, edit);

    edit = edit_fixture("qwen2");
    drop_keys(edit, "qwen2.rope.scaling.");
    drop_keys(edit, "qwen2.attention.key_length");
    drop_keys(edit, "tokenizer.");
    set_real(edit, "qwen2.rope.scale_linear", 4);
    expect_as_original(QWEN2, edit);

    edit = edit_fixture("llama");
    drop_keys(edit, "llama.rope.");
    set_string(edit, "llama.rope.scaling.type", "none");
    set_real(edit, "llama.rope.scaling.factor", 8);
    copy_tensor(edit, "token_embd.weight", "output.weight");
    expect_as_original(LLAMA, edit);
}

CASE(ON_HOST, ollamas_mixture_gives_the_originals_results)
{
    struct edit *edit = edit_fixture("qwen35moe");
    set_integers(edit, "qwen35moe.attention.head_count_kv", (int32_t[]){0, 1}, 2);
    set_integers(edit, "qwen35moe.rope.dimension_sections", (int32_t[]){11, 11, 10}, 3);
    set_integer(edit, "qwen35moe.feed_forward_length", 0);
    set_flag(edit, "qwen35moe.norm_top_k_prob", true);
    set_flag(edit, "qwen35moe.ssm.v_head_reordered", true);
    tensor_named(edit, "blk.0.ffn_gate_inp_shexp.weight")->rank = 2;
    copy_tensor(edit, "blk.0.ssm_dt.bias", "blk.0.ssm_dt");
    drop_tensor(edit, "blk.0.ssm_dt.bias");
    copy_tensor(edit, "output.weight", "mtp.fc.weight");
    copy_tensor(edit, "output.weight", "mm.0.weight");
    expect_as_original(QWEN35MOE, edit);
}

static struct edit *renamed(const struct fixture *fixture, const char *architecture)
{
    struct edit *edit = edit_fixture(fixture->name);
    size_t length = strlen(fixture->name);
    for (struct gguf_value *value = edit->values; value < edit->values + edit->n_values; value++) {
        const char *key = text_of("%.*s", GGUF_PRINT(value->key));
        key = strncmp(key, fixture->name, length) ? key : text_of("%s%s", architecture, key + length);
        value->key = (struct gguf_string){key, strlen(key)};
    }
    set_string(edit, "general.architecture", architecture);
    return edit;
}

CASE(ON_HOST, qwen3_vl_is_qwen3_for_text)
{
    for (int has_experts = 0; has_experts < 2; has_experts++) {
        const struct fixture *fixture = has_experts ? QWEN3MOE : QWEN3;
        const char *architecture = has_experts ? "qwen3vlmoe" : "qwen3vl";
        struct edit *edit = renamed(fixture, architecture);
        set_integers(edit, text_of("%s.rope.dimension_sections", architecture), (int32_t[]){24, 20, 20, 0},
                     4);
        set_integer(edit, text_of("%s.n_deepstack_layers", architecture), 3);
        expect_as_original(fixture, edit);
    }
}

/* Such files have one matrix for both ways through the cache's space, and their keys describe the heads. */
CASE(ON_BOTH, an_old_deepseek_file_gives_the_new_ones_results)
{
    enum { N_HEADS = 2, KEY = 192, VALUE = 256, LATENT = 512 };
    struct edit *edit = edit_fixture("deepseek2");
    drop_keys(edit, "deepseek2.attention.key_length_mla");
    drop_keys(edit, "deepseek2.attention.value_length_mla");
    set_integer(edit, "deepseek2.attention.key_length", KEY + 64);
    set_integer(edit, "deepseek2.attention.value_length", VALUE);
    set_integer(edit, "deepseek2.attention.head_count_kv", N_HEADS);
    for (int layer = 0; layer < 3; layer++) {
        const char *k = text_of("blk.%d.attn_k_b.weight", layer),
                   *v = text_of("blk.%d.attn_v_b.weight", layer);
        const float *keys = floats_of(edit, k, &(size_t){0}), *values = floats_of(edit, v, &(size_t){0});
        float *both = add_floats(edit, text_of("blk.%d.attn_kv_b.weight", layer), LATENT,
                                 (int64_t)N_HEADS * (KEY + VALUE), 1);
        for (int head = 0; head < N_HEADS; head++)
            for (int row = 0; row < KEY + VALUE; row++)
                for (int i = 0; i < LATENT; i++)
                    *both++ = row < KEY ? keys[(head * LATENT + i) * KEY + row]
                                        : values[(head * VALUE + row - KEY) * LATENT + i];
        drop_tensor(edit, k);
        drop_tensor(edit, v);
    }
    expect_as_original_on(device, DEEPSEEK2, edit);
}

/* As floats, since the fixtures mix their types. */
static void join(struct edit *edit, int layer, const char *suffix, const char *joined,
                 const char *const *stems)
{
    const char *names[4] = {0};
    for (int i = 0; stems[i]; i++) {
        names[i] = text_of("blk.%d.%s.%s", layer, stems[i], suffix);
        scale_as_floats(edit, names[i], 1);
    }
    join_tensors(edit, text_of("blk.%d.%s.%s", layer, joined, suffix), names);
}

CASE(ON_HOST, matrices_may_be_joined_or_apart_in_any_mixture)
{
    static const char *const qkv[] = {"attn_q", "attn_k", "attn_v", NULL};
    static const char *const qkv_gate[] = {"attn_qkv", "attn_gate", NULL};
    static const char *const beta_alpha[] = {"ssm_beta", "ssm_alpha", NULL};
    struct edit *edit = edit_fixture("qwen35");
    join(edit, 0, "weight", "attn_qkv_gate", qkv_gate);
    join(edit, 0, "weight", "ssm_beta_alpha", beta_alpha);
    join(edit, 1, "weight", "attn_qkv_gate", qkv_gate);
    join(edit, 2, "weight", "ssm_beta_alpha", beta_alpha);
    join(edit, 3, "weight", "attn_qkv", qkv);
    expect_as_original(QWEN35, edit);

    edit = edit_fixture("qwen35moe");
    join(edit, 0, "weight", "attn_qkv_gate", qkv_gate);
    expect_as_original(QWEN35MOE, edit);

    edit = edit_fixture("qwen2");
    join(edit, 0, "weight", "attn_qkv", qkv);
    join(edit, 0, "bias", "attn_qkv", qkv);
    join(edit, 1, "weight", "attn_qkv", qkv);
    expect_as_original(QWEN2, edit);

    edit = edit_fixture("qwen2");
    join(edit, 0, "weight", "attn_qkv", qkv);
    copy_tensor(edit, "blk.1.attn_k.weight", "blk.0.attn_k.weight");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "blk.0.attn_k.weight");
}

static void unstack(struct edit *edit, const char *stem)
{
    const char *stacked = text_of("%s_exps.weight", stem);
    int n_experts = (int)tensor_named(edit, stacked)->shape[2];
    for (int expert = 0; expert < n_experts; expert++) {
        const char *name = text_of("%s.%d.weight", stem, expert);
        copy_tensor(edit, stacked, name);
        struct tensor *tensor = tensor_named(edit, name);
        tensor->rank = 2;
        tensor->shape[2] = 1;
        tensor->bytes /= n_experts;
        tensor->data += expert * tensor->bytes;
    }
    drop_tensor(edit, stacked);
}

static struct edit *early_mixtral(void)
{
    struct edit *edit = edit_fixture("llama-moe");
    for (int layer = 0; layer < 2; layer++) {
        unstack(edit, text_of("blk.%d.ffn_gate", layer));
        unstack(edit, text_of("blk.%d.ffn_up", layer));
        unstack(edit, text_of("blk.%d.ffn_down", layer));
    }
    return edit;
}

CASE(ON_BOTH, a_tensor_for_each_expert_gives_the_stacks_results)
{
    enum { N_TOKENS = 60 };
    struct session early = start(edited(early_mixtral()), device, (struct setup){.n_offloaded = 1});
    struct session stacked = START(LLAMA_MOE, device, 0);
    const voltaic_token *tokens = fixture_tokens(N_TOKENS);
    assert_memory_equal(score(&early, tokens, N_TOKENS), score(&stacked, tokens, N_TOKENS),
                        (N_TOKENS - 1) * sizeof(float));
    stop(&early);
    stop(&stacked);
}

CASE(ON_HOST, an_expert_that_is_missing_or_of_another_type_is_named)
{
    struct edit *edit = early_mixtral();
    drop_tensor(edit, "blk.1.ffn_up.2.weight");
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "the tensor blk.1.ffn_up.2.weight is missing");
    edit = early_mixtral();
    make_bf16(edit, "blk.1.ffn_down.2.weight");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "blk.1.ffn_down.2.weight is BF16, but the first");
}

CASE(ON_HOST, ollamas_mistral_gives_the_originals_results)
{
    struct edit *edit = edit_fixture("mistral3");
    drop_keys(edit, "mistral3.rope.scaling.yarn_");
    drop_keys(edit, "mistral3.attention.temperature_scale");
    set_real(edit, "mistral3.rope.scaling.beta_fast", 2);
    set_real(edit, "mistral3.rope.scaling.beta_slow", 0.25F);
    set_real(edit, "mistral3.rope.scaling.mscale", 1);
    set_real(edit, "mistral3.rope.scaling.mscale_all_dim", 0.7F);
    set_real(edit, "mistral3.rope.scaling_beta", 0.3F);
    expect_as_original(MISTRAL3, edit);
}

CASE(ON_HOST, only_ollamas_mistral_may_leave_its_pre_tokenizer_unnamed)
{
    struct edit *edit = edit_fixture("qwen2");
    set_string(edit, "tokenizer.ggml.pre", "default");
    voltaic_model *model;
    REFUSED(open_edited(&model, edit), VOLTAIC_ERROR_UNSUPPORTED, "\"default\" is not supported");

    edit = edit_fixture("qwen2");
    set_string(edit, "tokenizer.ggml.pre", "default");
    set_string(edit, "general.architecture", "mistral3");
    model = edited(edit);
    expect_phrase(tokenizer_facts(model->tokenizer)->name, "tekken");
    voltaic_model_close(model);
}

static struct edit *ollamas_gemma(void)
{
    struct edit *edit = edit_fixture("gemma3");
    drop_keys(edit, "gemma3.rope.");
    drop_keys(edit, "gemma3.attention.layer_norm_rms_epsilon");
    return edit;
}

CASE(ON_HOST, ollamas_gemma_gives_the_originals_results)
{
    struct edit *edit = ollamas_gemma();
    set_integer(edit, "gemma3.context_length", 131072); /* which implies the scaling */
    set_integers(edit, "gemma3.attention.sliding_window_pattern", (int32_t[]){1, 0, 1}, 3);
    tensor_named(edit, "token_embd.weight")->shape[1] = 300; /* fewer rows than the tokenizer has tokens */
    voltaic_model *model = edited(edit), *original = open_fixture(GEMMA3);
    assert_int_equal(model->unrunnable.status, STATUS_OK);
    assert_memory_equal(model->config.ropes->frequencies, original->config.ropes->frequencies,
                        sizeof model->config.ropes->frequencies);
    voltaic_model_close(original);
    voltaic_model_close(model);

    edit = ollamas_gemma();
    set_real(edit, "gemma3.rope.global.freq_base", 1e6F);
    set_real(edit, "gemma3.rope.local.freq_base", 1e4F);
    set_real(edit, "gemma3.rope.scaling.factor", 8);
    set_integers(edit, "gemma3.attention.sliding_window_pattern", (int32_t[]){1, 0, 1}, 3);
    expect_as_original(GEMMA3, edit);
}

static struct config config_with_layers(struct edit *edit, int32_t n_layers)
{
    set_integer(edit, "gemma3.block_count", n_layers);
    drop_keys(edit, "gemma3.attention.sliding_window_pattern");
    voltaic_model *model = edited(edit);
    assert_int_equal(model->unrunnable.status, STATUS_OK);
    struct config config = model->config;
    voltaic_model_close(model);
    return config;
}

CASE(ON_HOST, gemmas_sizes_are_told_by_their_layers)
{
    struct config of_27b = config_with_layers(edit_fixture("gemma3"), 62);
    assert_true(of_27b.layers->attention.score_scale == 1 / sqrtf(128.0F / 2));
    for (int32_t l = 0; l < 62; l++)
        assert_int_equal(of_27b.layers[l].attention.window, l % 6 == 5 ? 0 : 40);
    assert_true(config_with_layers(edit_fixture("gemma3"), 48).layers->attention.score_scale ==
                1 / sqrtf(256));

    assert_true(config_with_layers(edit_fixture("gemma3"), 26).logit_cap == 8);
    assert_true(config_with_layers(ollamas_gemma(), 26).logit_cap == 0);

    struct edit *edit = edit_fixture("gemma3");
    set_integer(edit, "gemma3.attention.sliding_window", 0);
    assert_int_equal(config_with_layers(edit, 26).layers->attention.window, 0);
}

/* Scale tensors, which multiply a matrix's product. */
#include "tests/support/merged.h"
#include "tests/support/refusal.h"

#include <fnmatch.h>

/* Gives each matrix whose stem matches a scale, and `whole` the same within its weights. */
static void add_scales(struct edit *edit, struct edit *whole, const char *stems)
{
    unsigned short seed[3] = {1, 2, 3};
    for (size_t t = 0, n_tensors = edit->n_tensors; t < n_tensors; t++) {
        const struct tensor *tensor = &edit->tensors[t];
        const char *name = text_of("%.*s", GGUF_PRINT(tensor->name));
        if (tensor->shape[1] == 1 || fnmatch(text_of("?(blk.?.)@(%s).weight", stems), name, FNM_EXTMATCH))
            continue;
        const char *stem = text_of("%.*s", (int)(strlen(name) - strlen(".weight")), name);
        float *scales = add_floats(edit, text_of("%s.scale", stem), tensor->shape[2], 1, 1);
        for (int64_t i = 0; i < tensor->shape[2]; i++)
            scales[i] = 0.4F + 0.4F * (float)erand48(seed);
        size_t n_values;
        float *weights = floats_of(whole, name, &n_values);
        for (size_t i = 0; i < n_values; i++)
            weights[i] *= scales[i / (n_values / tensor->shape[2])];
    }
}

static void expect_scaled(const struct fixture *fixture, const char *stems, const char *device,
                          struct setup setup)
{
    struct edit *edit = edit_fixture(fixture->name), *whole = edit_fixture(fixture->name);
    add_scales(edit, whole, stems);
    expect_as_merged(fixture, edited(edit), whole, device, setup);
}

CASE(ON_BOTH | HEAVY, scales_on_dense_matrices_equal_the_merged_weights)
{
    expect_scaled(QWEN2, "attn_*|ffn_*|output", device, (struct setup){0}); /* which has biases */
    expect_scaled(QWEN3, "attn_*|ffn_*", device, (struct setup){.selectors = "fusion=off"});
    expect_scaled(QWEN3NEXT, "attn_*|ssm_@(in|ba|out)", device, (struct setup){0});
    expect_scaled(DEEPSEEK2, "attn_@(q_?|kv_a_mqa|output)", device, (struct setup){0});
}

CASE(ON_BOTH | HEAVY, scales_on_embeddings_equal_the_merged_weights)
{
    for (int n_stages = 1; n_stages <= 2; n_stages++) /* the second has a copy for the tied output */
        expect_scaled(LLAMA, "token_embd", device, (struct setup){.n_stages = n_stages});
    expect_scaled(GEMMA4_E, "per_layer_token_embd", device, (struct setup){0});
}

CASE(ON_BOTH | HEAVY, scales_on_experts_equal_the_merged_weights)
{
    for (int32_t n_offloaded = 0; n_offloaded <= 2; n_offloaded += 2)
        expect_scaled(QWEN35MOE, "ffn_*", device, (struct setup){.n_offloaded = n_offloaded});
    expect_scaled(GPT_OSS_FIXTURE, "ffn_*_exps", device, (struct setup){0}); /* which has biases */
}

CASE(ON_HOST, a_scale_of_the_wrong_length_is_named_and_those_of_other_engines_are_passed_over)
{
    struct edit *edit = edit_fixture("qwen3moe");
    add_floats(edit, "blk.0.ffn_up_exps.scale", 3, 1, 1);
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT,
                   "blk.0.ffn_up_exps.scale has the shape [3, 1], expected [4, 1]");

    edit = edit_fixture("qwen3moe");
    add_floats(edit, "blk.0.attn_q.input_scale", 1, 1, 1);
    add_floats(edit, "blk.0.attn_k.k_scale", 1, 1, 1);
    add_floats(edit, "blk.0.attn_v.v_scale", 1, 1, 1);
    struct session session = start(edited(edit), device, (struct setup){0});
    expect_logprobs(QWEN3MOE, device, score(&session, fixture_tokens(9), 9), reference_logprobs(QWEN3MOE), 8);
    stop(&session);
}

#include "tests/allocation/tiny_model.h"

#include "tests/engine/text/tokenizer/vocabulary.h"

/* One head of each kind, as wide as the model. */
enum { W = TINY_WIDTH, TAPS = 4, ALIGNMENT = 32 };

static const struct {
    const char *name;
    uint32_t value;
} keys[] = {
    {"qwen35.block_count", 2},         {"qwen35.full_attention_interval", 2},
    {"qwen35.context_length", 512},    {"qwen35.embedding_length", W},
    {"qwen35.feed_forward_length", W}, {"qwen35.attention.head_count", 1},
    {"qwen35.ssm.conv_kernel", TAPS},  {"qwen35.ssm.state_size", W},
    {"qwen35.ssm.inner_size", W},      {"qwen35.ssm.group_count", 1},
    {"qwen35.ssm.time_step_rank", 1},
};

static const struct {
    const char *name;
    int row_length, n_rows;
} tensors[] = {
    {"token_embd.weight", W, BPE_COUNT},
    {"output_norm.weight", W, 1},

    {"blk.0.attn_norm.weight", W, 1},
    {"blk.0.attn_qkv.weight", W, 3 * W},
    {"blk.0.attn_gate.weight", W, W},
    {"blk.0.ssm_alpha.weight", W, 1},
    {"blk.0.ssm_beta.weight", W, 1},
    {"blk.0.ssm_conv1d.weight", TAPS, 3 * W},
    {"blk.0.ssm_a", 1, 1},
    {"blk.0.ssm_dt.bias", 1, 1},
    {"blk.0.ssm_norm.weight", W, 1},
    {"blk.0.ssm_out.weight", W, W},
    {"blk.0.post_attention_norm.weight", W, 1},
    {"blk.0.ffn_gate.weight", W, W},
    {"blk.0.ffn_up.weight", W, W},
    {"blk.0.ffn_down.weight", W, W},

    {"blk.1.attn_norm.weight", W, 1},
    {"blk.1.attn_q.weight", W, 2 * W},
    {"blk.1.attn_k.weight", W, W},
    {"blk.1.attn_v.weight", W, W},
    {"blk.1.attn_q_norm.weight", W, 1},
    {"blk.1.attn_k_norm.weight", W, 1},
    {"blk.1.attn_output.weight", W, W},
    {"blk.1.post_attention_norm.weight", W, 1},
    {"blk.1.ffn_gate.weight", W, W},
    {"blk.1.ffn_up.weight", W, W},
    {"blk.1.ffn_down.weight", W, W},
};

void write_tiny_model(const char *path)
{
    struct builder b;
    build_bpe(&b, "qwen2");
    put_string_key(&b, "general.architecture", "qwen35");
    for (size_t i = 0; i < COUNT(keys); i++)
        put_u32_key(&b, keys[i].name, keys[i].value);
    put_key(&b, "qwen35.attention.layer_norm_rms_epsilon", GGUF_F32);
    put_bytes(&b, &(float){1e-6F}, sizeof(float));

    size_t n_weight_bytes = 0;
    for (size_t i = 0; i < COUNT(tensors); i++) {
        put_tensor(&b, tensors[i].name, TYPE_F32, tensors[i].row_length, tensors[i].n_rows, n_weight_bytes);
        size_t n_bytes = sizeof(float) * tensors[i].row_length * tensors[i].n_rows;
        n_weight_bytes += (n_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    put_data(&b, ALIGNMENT, 0);

    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    fwrite(b.bytes, 1, b.n_bytes, file);
    uint64_t seed = 1;
    for (size_t i = 0; i < n_weight_bytes / sizeof(float); i++)
        fwrite(&(float){(float)random_below(&seed, 2001) / 1000 - 1}, sizeof(float), 1, file);
    assert_int_equal(fclose(file), 0);
}

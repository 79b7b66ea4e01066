#include "engine/model/reader.h"

#include <inttypes.h>
#include <math.h>

enum { MAX_HEADS = 1024, GEMMA_PERIOD = 6, GEMMA_1B_LAYERS = 26, GEMMA_27B_LAYERS = 62 };

const struct architecture architectures[] = {
    {"gemma3", .rotates_halves = true, .has_head_norms = true, .is_gemma = true},
    {"llama", .experts = OPTIONAL_EXPERTS},
    {"mistral3", .experts = OPTIONAL_EXPERTS, .is_mistral = true},
    {"qwen2", .rotates_halves = true, .has_qkv_bias = true},
    {"qwen3", .rotates_halves = true, .has_head_norms = true},
    {"qwen3moe", .experts = ROUTED_EXPERTS, .rotates_halves = true, .has_head_norms = true},
    {"qwen35", .rotates_halves = true, .has_head_norms = true, .is_hybrid = true},
    {"qwen35moe", .experts = ROUTED_AND_SHARED_EXPERTS, .rotates_halves = true, .has_head_norms = true,
     .is_hybrid = true},
    {0},
};

const struct architecture *find_architecture(struct gguf_string name)
{
    for (const struct architecture *architecture = architectures; architecture->name; architecture++)
        if (gguf_string_is(name, architecture->name))
            return architecture;
    return NULL;
}

static void read_vocabulary_size(struct reader *reader, struct config *config)
{
    const struct gguf_tensor *table = gguf_find_tensor(reader->file, "token_embd.weight");
    if (!table)
        refuse(reader, ERR_FORMAT, "the tensor token_embd.weight is missing");
    else if (table->shape[1] > MAX_VOCAB)
        refuse(reader, ERR_LIMIT, "token_embd.weight has %" PRId64 " rows; the limit is %d", table->shape[1],
               MAX_VOCAB);
    else
        config->n_vocab = (int32_t)table->shape[1];
}

static void read_sizes(struct reader *reader, struct config *config)
{
    config->n_blocks = read_count(reader, "block_count", REQUIRED, 1, MAX_LAYERS);
    config->n_layers =
        config->n_blocks - read_count(reader, "nextn_predict_layers", 0, 0, config->n_blocks - 1);
    config->n_context = read_count(reader, "context_length", REQUIRED, 1, INT32_MAX);
    config->n_embedding = read_count(reader, "embedding_length", REQUIRED, 1, MAX_WIDTH);
    config->n_heads = read_count(reader, "attention.head_count", REQUIRED, 1, MAX_HEADS);
    config->n_kv_heads = read_count(reader, "attention.head_count_kv", config->n_heads, 1, MAX_HEADS);
    int32_t even_share = config->n_heads ? config->n_embedding / config->n_heads : 0;
    config->head_size = read_count(reader, "attention.key_length", even_share, 1, MAX_HEAD_SIZE);
    if (read_count(reader, "attention.value_length", config->head_size, 1, MAX_HEAD_SIZE) !=
        config->head_size)
        refuse(reader, ERR_UNSUPPORTED, "%s differs from the keys' length, which is not supported",
               reader->key);
    config->pooling = read_count(reader, "pooling_type", 0, 0, INT32_MAX);

    if (config->n_kv_heads && config->n_heads % config->n_kv_heads)
        refuse(reader, ERR_FORMAT, "attention.head_count is %d, which is no multiple of head_count_kv, %d",
               config->n_heads, config->n_kv_heads);
    if (attention_width(config) > MAX_WIDTH)
        refuse(reader, ERR_LIMIT, "attention.head_count times key_length passes the limit of %d", MAX_WIDTH);
}

static void read_feed_forward(struct reader *reader, struct config *config)
{
    enum experts_kind kind = config->architecture ? config->architecture->experts : OPTIONAL_EXPERTS;
    struct experts_shape *experts = &config->experts;
    bool needs_experts = kind == ROUTED_EXPERTS || kind == ROUTED_AND_SHARED_EXPERTS;
    experts->n_experts =
        read_count(reader, "expert_count", needs_experts ? REQUIRED : 0, needs_experts, MAX_EXPERTS);
    if (!experts->n_experts) {
        config->n_feed_forward = read_count(reader, "feed_forward_length", REQUIRED, 1, MAX_WIDTH);
        return;
    }
    if (kind == NO_EXPERTS)
        refuse(reader, ERR_UNSUPPORTED, "%s is set, but this architecture has no experts", reader->key);
    experts->n_used =
        read_count(reader, "expert_used_count", REQUIRED, 1,
                   experts->n_experts < MAX_USED_EXPERTS ? experts->n_experts : MAX_USED_EXPERTS);
    experts->width = config->n_embedding;
    experts->n_hidden = read_count(
        reader, needs_experts ? "expert_feed_forward_length" : "feed_forward_length", REQUIRED, 1, MAX_WIDTH);
    if (kind == ROUTED_AND_SHARED_EXPERTS)
        config->n_feed_forward =
            read_count(reader, "expert_shared_feed_forward_length", REQUIRED, 1, MAX_WIDTH);
}

static void read_scales(struct reader *reader, struct config *config)
{
    bool is_gemma = config->architecture->is_gemma;
    config->epsilon =
        (float)read_real(reader, "attention.layer_norm_rms_epsilon", is_gemma ? 1e-6 : REQUIRED, 0, 1);
    config->logit_cap = (float)read_real(reader, "final_logit_softcapping", 0, 0, 1e9);
    /* Ollama's Gemma 3 1B names a cap that the model does not have, and that Ollama ignores. */
    if (is_ollamas_gemma(reader, config) && config->n_layers == GEMMA_1B_LAYERS)
        config->logit_cap = 0;
    /* No key says that the 27B differs. */
    bool is_27b = is_gemma && config->n_layers == GEMMA_27B_LAYERS;
    config->score_scale =
        1 / sqrtf(is_27b ? (float)config->n_embedding / (float)config->n_heads : (float)config->head_size);
}

/* Marks all layers but each period's last, unless the file has a flag for each. Returns how many it marked.
 */
static int32_t mark_layers(struct reader *reader, bool *is_marked, int32_t n_layers, int32_t period,
                           const struct gguf_value *flags)
{
    int32_t n_marked = 0;
    for (int32_t l = 0; period && l < n_layers; l++) {
        int64_t mark = (l + 1) % period;
        if (flags && ((size_t)l >= flags->count || !gguf_integer_at(flags, l, &mark)))
            refuse(reader, ERR_FORMAT, "%.*s has no flag for layer %d", GGUF_PRINT(flags->key), l);
        is_marked[l] = mark;
        n_marked += mark != 0;
    }
    return n_marked;
}

static void read_window(struct reader *reader, struct config *config)
{
    int32_t window = read_count(reader, "attention.sliding_window", 0, 0, INT32_MAX);
    const char *name = "attention.sliding_window_pattern";
    const struct gguf_value *pattern = find_key(reader, name, false);
    const struct gguf_value *flags = pattern && pattern->is_array ? pattern : NULL;
    int32_t period = flags ? GEMMA_PERIOD : read_count(reader, name, GEMMA_PERIOD, 1, INT32_MAX);
    if (window)
        config->n_local_layers = mark_layers(reader, config->is_local, config->n_layers, period, flags);
    config->window = config->n_local_layers ? window : 0;
}

static void read_delta_net(struct reader *reader, struct config *config)
{
    struct delta_shape *delta = &config->delta;
    delta->head_size = read_count(reader, "ssm.state_size", REQUIRED, 1, MAX_HEAD_SIZE);
    delta->n_key_heads = read_count(reader, "ssm.group_count", REQUIRED, 1, MAX_HEADS);
    delta->n_value_heads = read_count(reader, "ssm.time_step_rank", REQUIRED, 1, MAX_HEADS);
    if (delta_channels(delta) > MAX_WIDTH)
        refuse(reader, ERR_LIMIT, "the ssm keys make more than %d channels, which is the limit", MAX_WIDTH);
    if (read_count(reader, "ssm.conv_kernel", REQUIRED, 1, INT32_MAX) != CONV_TAPS)
        refuse(reader, ERR_UNSUPPORTED, "%s is not %d, the only size that is supported", reader->key,
               CONV_TAPS);

    int32_t interval = read_count(reader, "full_attention_interval", 4, 1, INT32_MAX);
    const struct gguf_value *flags = find_key(reader, "attention.recurrent_layers", false);
    config->n_recurrent_layers = mark_layers(reader, config->is_recurrent, config->n_layers, interval, flags);
}

static void read_mathematics(struct reader *reader, struct config *config)
{
    read_scales(reader, config);
    if (config->architecture->is_hybrid)
        read_delta_net(reader, config);
    if (config->architecture->is_gemma)
        read_window(reader, config);
    read_positions(reader, config);
    refuse_unread_keys(reader, config);
}

enum status config_read(struct config *config, const struct gguf *file, struct error *err)
{
    *config = (struct config){0};
    struct reader reader = {.file = file, .prefix = {"", 0}};
    gguf_get_string(file, "general.architecture", &reader.prefix, &reader.failure);
    config->architecture = find_architecture(reader.prefix);
    read_sizes(&reader, config);
    read_feed_forward(&reader, config);
    read_vocabulary_size(&reader, config);
    if (!config->architecture)
        refuse(&reader, ERR_UNSUPPORTED, "the architecture \"%.*s\" is not supported",
               GGUF_PRINT(reader.prefix));
    else
        read_mathematics(&reader, config);
    if (reader.failure.status)
        *err = reader.failure;
    return reader.failure.status;
}

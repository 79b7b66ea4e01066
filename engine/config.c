#include "engine/config.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_HEADS = 1024, REQUIRED = -1 };

const struct architecture architectures[] = {
    {"llama", "ffn_norm.weight", .rotates_halves = false},
    {"qwen2", "ffn_norm.weight", .rotates_halves = true, .has_qkv_bias = true},
    {"qwen3", "ffn_norm.weight", .rotates_halves = true, .has_head_norms = true},
    {"qwen35", "post_attention_norm.weight", .rotates_halves = true, .has_head_norms = true,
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

/* Reads the keys under an architecture's prefix. It keeps its first failure, after which all reads give 0. */
struct reader {
    const struct gguf *file;
    struct gguf_string prefix;
    char key[192]; /* the latest */
    struct error failure;
};

#define refuse(reader, ...) ((reader)->failure.status ? (void)0 : error_set(&(reader)->failure, __VA_ARGS__))

static const struct gguf_value *find(struct reader *reader, const char *name, bool required)
{
    snprintf(reader->key, sizeof reader->key, "%.*s.%s", GGUF_PRINT(reader->prefix), name);
    const struct gguf_value *value = gguf_find_value(reader->file, reader->key);
    if (!value && required)
        refuse(reader, ERR_FORMAT, "the key %s is missing", reader->key);
    return reader->failure.status ? NULL : value;
}

/* Some files give a number for each layer, with 0 where it does not apply. */
static int32_t read_count(struct reader *reader, const char *name, int32_t absent, int32_t least,
                          int32_t most)
{
    const struct gguf_value *value = find(reader, name, absent == REQUIRED);
    int64_t count = value ? 0 : absent;
    for (size_t i = 0; value && i < value->count && !reader->failure.status; i++) {
        int64_t element = 0;
        if (!gguf_integer_at(value, i, &element))
            refuse(reader, ERR_FORMAT, "%s is not a whole number", reader->key);
        if (element && count && element != count)
            refuse(reader, ERR_UNSUPPORTED, "%s differs between layers, which is not supported", reader->key);
        count = element ? element : count;
    }
    if (count < least || count > most)
        refuse(reader, count < least ? ERR_FORMAT : ERR_LIMIT, "%s is %" PRId64 ", but must be from %d to %d",
               reader->key, count, least, most);
    return reader->failure.status ? 0 : (int32_t)count;
}

static double read_real(struct reader *reader, const char *name, double absent, double least, double most)
{
    double real = absent;
    if (find(reader, name, absent == REQUIRED))
        gguf_get_real(reader->file, reader->key, &real, &reader->failure);
    if (!(real >= least && real <= most))
        refuse(reader, ERR_FORMAT, "%s is %g, but must be from %g to %g", reader->key, real, least, most);
    return reader->failure.status ? 0 : real;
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
    if (read_count(reader, "expert_count", 0, 0, INT32_MAX))
        refuse(reader, ERR_UNSUPPORTED, "%s is set, and mixtures of experts are not supported", reader->key);
    config->n_feed_forward = read_count(reader, "feed_forward_length", REQUIRED, 1, MAX_WIDTH);
    config->epsilon = (float)read_real(reader, "attention.layer_norm_rms_epsilon", REQUIRED, 0, 1);
    config->pooling = read_count(reader, "pooling_type", 0, 0, INT32_MAX);
    if (!read_count(reader, "attention.causal", 1, 0, 1))
        refuse(reader, ERR_UNSUPPORTED, "%s is false, and only causal attention is supported", reader->key);

    if (config->n_kv_heads && config->n_heads % config->n_kv_heads)
        refuse(reader, ERR_FORMAT, "attention.head_count is %d, which is no multiple of head_count_kv, %d",
               config->n_heads, config->n_kv_heads);
    if (attention_width(config) > MAX_WIDTH)
        refuse(reader, ERR_LIMIT, "attention.head_count times key_length passes the limit of %d", MAX_WIDTH);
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
    const struct gguf_value *flags = find(reader, "attention.recurrent_layers", false);
    for (int32_t l = 0; interval && l < config->n_layers; l++) {
        int64_t recurrent = (l + 1) % interval;
        if (flags && ((size_t)l >= flags->count || !gguf_integer_at(flags, l, &recurrent)))
            refuse(reader, ERR_FORMAT, "%s has no flag for layer %d", reader->key, l);
        config->is_recurrent[l] = recurrent;
        config->n_recurrent_layers += recurrent != 0;
    }
}

/* Llama 3.1 bakes its scaling into a tensor. */
static void read_rope_divisors(struct reader *reader, float *divisors, int32_t n_pairs)
{
    const struct gguf_tensor *tensor = gguf_find_tensor(reader->file, "rope_freqs.weight");
    for (int32_t i = 0; i < n_pairs; i++)
        divisors[i] = 1;
    if (!tensor)
        return;
    if (tensor->type != TYPE_F32 || tensor->bytes != n_pairs * sizeof(float))
        refuse(reader, ERR_FORMAT, "rope_freqs.weight must hold %d F32 values", n_pairs);
    else
        memcpy(divisors, tensor->data, tensor->bytes);
    for (int32_t i = 0; i < n_pairs; i++)
        if (!(divisors[i] > 0))
            refuse(reader, ERR_FORMAT, "rope_freqs.weight holds %g, but must be positive", divisors[i]);
}

/* The pair, as a real number, that turns n_circles times over the original context. */
static long double yarn_pair(int32_t n_pairs, long double base, int32_t n_original, int n_circles)
{
    return n_pairs * logl(n_original / (2 * M_PIl * n_circles)) / logl(base);
}

static void read_rope(struct reader *reader, struct config *config)
{
    int32_t n_rotated = read_count(reader, "rope.dimension_count", config->head_size, 2, config->head_size);
    if (n_rotated % 2)
        refuse(reader, ERR_FORMAT, "%s is %d, but must be even", reader->key, n_rotated);
    long double base = read_real(reader, "rope.freq_base", 10000, 2, 1e30);
    double old_factor = read_real(reader, "rope.scale_linear", 1, 0, 1e9);
    long double factor = read_real(reader, "rope.scaling.factor", old_factor, 0, 1e9);
    int32_t n_original =
        read_count(reader, "rope.scaling.original_context_length", config->n_context, 1, INT32_MAX);
    if (read_real(reader, "rope.scaling.attn_factor", 1, 0, 1e9) != 1 ||
        read_real(reader, "rope.scaling.yarn_log_multiplier", 0, 0, 1e9) != 0)
        refuse(reader, ERR_UNSUPPORTED, "%s is not supported", reader->key);

    struct gguf_string type = {"linear", strlen("linear")};
    if (find(reader, "rope.scaling.type", false))
        gguf_get_string(reader->file, reader->key, &type, &reader->failure);
    bool is_yarn = gguf_string_is(type, "yarn");
    if (factor == 0 || gguf_string_is(type, "none"))
        factor = 1;
    if (!is_yarn && !gguf_string_is(type, "linear") && !gguf_string_is(type, "none"))
        refuse(reader, ERR_UNSUPPORTED, "%s \"%.*s\" is not supported; supported: none, linear, yarn",
               reader->key, GGUF_PRINT(type));

    int32_t n_pairs = n_rotated / 2;
    float divisors[MAX_HEAD_SIZE / 2];
    read_rope_divisors(reader, divisors, n_pairs);
    if (reader->failure.status)
        return;

    /* YaRN leaves the fast pairs alone, scales the slow ones, and blends those in between. */
    long double low = fmaxl(0, floorl(yarn_pair(n_pairs, base, n_original, 32)));
    long double high = fminl(n_rotated - 1, ceill(yarn_pair(n_pairs, base, n_original, 1)));
    for (int32_t i = 0; i < n_pairs; i++) {
        long double scaled = is_yarn ? fminl(1, fmaxl(0, (i - low) / fmaxl(0.001L, high - low))) : 1;
        long double angle =
            powl(base, -(long double)i / n_pairs) / divisors[i] * (1 - scaled + scaled / factor);
        config->rope_turns[i] = (uint64_t)ldexpl(fmodl(angle / (2 * M_PIl), 1), 64);
    }
    config->n_rope_pairs = n_pairs;
    config->rope_magnitude = is_yarn ? (float)(1 + 0.1L * logl(factor)) : 1;
}

enum status config_read(struct config *config, const struct gguf *file, struct error *err)
{
    *config = (struct config){0};
    struct reader reader = {.file = file, .prefix = {"", 0}};
    gguf_get_string(file, "general.architecture", &reader.prefix, &reader.failure);
    config->architecture = find_architecture(reader.prefix);
    read_sizes(&reader, config);
    read_vocabulary_size(&reader, config);
    if (!config->architecture)
        refuse(&reader, ERR_UNSUPPORTED, "the architecture \"%.*s\" is not supported",
               GGUF_PRINT(reader.prefix));
    else if (config->architecture->is_hybrid)
        read_delta_net(&reader, config);
    read_rope(&reader, config);
    if (reader.failure.status)
        *err = reader.failure;
    return reader.failure.status;
}

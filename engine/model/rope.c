/* How positions enter attention: RoPE with its kinds of scaling, and the temperature. */
#include "engine/model/reader.h"

#include <math.h>
#include <string.h>

enum { SCALED_GEMMA_CONTEXT = 131072, GEMMA_SCALING = 8 };

struct scaling {
    long double factor;
    bool is_yarn;
    bool blends_whole_pairs;                /* the ends of YaRN's blend are rounded outwards */
    int32_t n_original;                     /* the context before scaling */
    long double fast_circles, slow_circles; /* YaRN blends the pairs that turn between so often in that */
    long double log_multiplier;
};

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
    else if (!reader->failure.status)
        gguf_read(divisors, tensor, 0, tensor->bytes, &reader->failure);
    for (int32_t i = 0; i < n_pairs; i++)
        if (!(divisors[i] > 0))
            refuse(reader, ERR_FORMAT, "rope_freqs.weight holds %g, but must be positive", divisors[i]);
}

/* Ollama has its own name for these, and writes 0 for the default. */
static double read_circles(struct reader *reader, const char *name, const char *ollamas_name, double usual)
{
    double n_circles = read_real(reader, either_key(reader, name, ollamas_name), 0, 0, 1e9);
    return n_circles > 0 ? n_circles : usual;
}

/* Only Mistral defines these. */
static double read_mistrals(struct reader *reader, const struct config *config, const char *name,
                            const char *ollamas_name)
{
    return config->architecture->is_mistral
               ? read_real(reader, either_key(reader, name, ollamas_name), 0, 0, 1e9)
               : 0;
}

static long double yarn_growth(struct scaling scaling)
{
    return scaling.is_yarn ? 0.1L * logl(scaling.factor) : 0;
}

/* The converter writes this key for `attention_factor`, which replaces YaRN's magnitude in transformers, and
 * for `attn_factor`, which transformers passes over. So it is ambiguous, unless it is the usual magnitude, 1,
 * or that magnitude's inverse, with which DeepSeek's `attn_factor` undoes it for other engines. */
static void check_attention_factor(struct reader *reader, struct scaling scaling)
{
    long double factor = read_real(reader, "rope.scaling.yarn_attn_factor", 1, 0, 1e9);
    long double usual = 1 + yarn_growth(scaling), rounding = 1e-4L;
    if (factor != 1 && fabsl(factor / usual - 1) > rounding && fabsl(factor * usual - 1) > rounding)
        refuse(
            reader, ERR_UNSUPPORTED,
            "%s is %Lg, and the file does not say whether that replaces YaRN's magnitude of %Lg or is to be "
            "passed over",
            reader->key, factor, usual);
}

static struct scaling read_scaling(struct reader *reader, const struct config *config)
{
    struct scaling scaling;
    bool is_implied = is_ollamas_gemma(reader, config) && config->n_context >= SCALED_GEMMA_CONTEXT;
    scaling.factor = read_real(reader, either_key(reader, "rope.scaling.factor", "rope.scale_linear"),
                               is_implied ? GEMMA_SCALING : 1, 0, 1e9);
    scaling.n_original =
        read_count(reader, "rope.scaling.original_context_length", config->n_context, 1, INT32_MAX);
    scaling.fast_circles = read_circles(reader, "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 32);
    scaling.slow_circles = read_circles(reader, "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 1);
    scaling.blends_whole_pairs = read_count(reader, "rope.scaling.yarn_truncate", 1, 0, 1);
    scaling.log_multiplier =
        read_mistrals(reader, config, "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim");

    struct gguf_string type = {"linear", strlen("linear")};
    if (find_key(reader, "rope.scaling.type", false))
        gguf_get_string(reader->file, reader->key, &type, &reader->failure);
    bool is_none = gguf_string_is(type, "none") || gguf_string_is(type, "default") || !type.length;
    scaling.is_yarn = gguf_string_is(type, "yarn");
    if (scaling.factor == 0 || is_none)
        scaling.factor = 1;
    if (!is_none && !scaling.is_yarn && !gguf_string_is(type, "linear"))
        refuse(reader, ERR_UNSUPPORTED, "%s \"%.*s\" is not supported; supported: none, linear, yarn",
               reader->key, GGUF_PRINT(type));
    check_attention_factor(reader, scaling);
    return scaling;
}

/* The pair, as a real number, that turns n_circles times over the original context. */
static long double yarn_pair(int32_t n_pairs, long double base, int32_t n_original, long double n_circles)
{
    return n_pairs * logl(n_original / (2 * M_PIl * n_circles)) / logl(base);
}

/* YaRN leaves the fast pairs alone, scales the slow ones, and blends those in between. */
static void make_rope(struct rope *rope, int32_t n_pairs, long double base, const float *divisors,
                      struct scaling scaling)
{
    long double low = yarn_pair(n_pairs, base, scaling.n_original, scaling.fast_circles);
    long double high = yarn_pair(n_pairs, base, scaling.n_original, scaling.slow_circles);
    low = fmaxl(0, scaling.blends_whole_pairs ? floorl(low) : low);
    high = fminl(2 * n_pairs - 1, scaling.blends_whole_pairs ? ceill(high) : high);
    for (int32_t i = 0; i < n_pairs; i++) {
        long double scaled = scaling.is_yarn ? fminl(1, fmaxl(0, (i - low) / fmaxl(0.001L, high - low))) : 1;
        long double angle =
            powl(base, -(long double)i / n_pairs) / divisors[i] * (1 - scaled + scaled / scaling.factor);
        rope->frequencies[i] = (uint64_t)ldexpl(fmodl(angle / (2 * M_PIl), 1), 64);
    }
    long double growth = yarn_growth(scaling);
    rope->magnitude = (float)((1 + growth) / (1 + scaling.log_multiplier * growth));
}

void read_positions(struct reader *reader, struct config *config)
{
    int32_t n_rotated = read_count(reader, "rope.dimension_count", config->head_size, 2, config->head_size);
    if (n_rotated % 2)
        refuse(reader, ERR_FORMAT, "%s is %d, but must be even", reader->key, n_rotated);
    double base = read_real(reader, either_key(reader, "rope.freq_base", "rope.global.freq_base"),
                            config->architecture->is_gemma ? 1e6 : 1e4, 2, 1e30);
    double local_base =
        read_real(reader, either_key(reader, "rope.freq_base_swa", "rope.local.freq_base"), 1e4, 2, 1e30);
    struct scaling scaling = read_scaling(reader, config);
    config->temperature =
        (float)read_mistrals(reader, config, "attention.temperature_scale", "rope.scaling_beta");
    config->temperature_period = scaling.n_original;
    config->n_rope_pairs = n_rotated / 2;
    float divisors[MAX_HEAD_SIZE / 2];
    read_rope_divisors(reader, divisors, config->n_rope_pairs);
    if (reader->failure.status)
        return;

    make_rope(&config->rope, config->n_rope_pairs, base, divisors, scaling);
    scaling.factor = 1;
    make_rope(&config->local_rope, config->n_rope_pairs, local_base, divisors, scaling);
}

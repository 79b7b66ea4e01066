#include "engine/model/rope.h"

#include <math.h>
#include <string.h>

/* Some models bake their scaling into a tensor. */
static void read_rope_divisors(struct reader *reader, float *divisors, const struct rope_recipe *recipe)
{
    int32_t n_pairs = recipe->n_pairs;
    const struct gguf_tensor *tensor = gguf_find_tensor(reader->file, "rope_freqs.weight");
    for (int32_t i = 0; i < n_pairs; i++)
        divisors[i] = 1;
    if (!tensor || recipe->skips_divisors)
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

static long double yarn_growth(const struct rope_recipe *rope)
{
    return rope->is_yarn ? 0.1L * logl(rope->factor) : 0;
}

/* The converter writes this key for `attention_factor`, which replaces YaRN's magnitude in transformers, and
 * for `attn_factor`, which transformers passes over. So it is ambiguous, unless it is the usual magnitude, or
 * the inverse with which some files' `attn_factor` undoes that for other engines. */
static void check_attention_factor(struct reader *reader, const struct rope_recipe *rope)
{
    long double usual = 1 + yarn_growth(rope), rounding = 1e-4L;
    long double factor = read_real(reader, "rope.scaling.yarn_attn_factor", (double)usual, -1e9, 1e9);
    if (fabsl(factor / usual - 1) > rounding && fabsl(factor * usual - 1) > rounding)
        refuse(
            reader, ERR_UNSUPPORTED,
            "%s is %Lg, and the file does not say whether that replaces YaRN's magnitude of %Lg or is to be "
            "passed over",
            reader->key, factor, usual);
}

static void read_scaling(struct reader *reader, const struct config *config, struct rope_recipe *rope)
{
    rope->factor = read_real(reader, either_key(reader, "rope.scaling.factor", "rope.scale_linear"),
                             rope->factor, 0, 1e9);
    rope->n_original =
        read_count(reader, "rope.scaling.original_context_length", config->n_context, 1, INT32_MAX);
    rope->fast_circles = read_circles(reader, "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 32);
    rope->slow_circles = read_circles(reader, "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 1);
    rope->blends_whole_pairs = read_count(reader, "rope.scaling.yarn_truncate", 1, 0, 1);

    struct gguf_string type = {"linear", strlen("linear")};
    if (find_key(reader, "rope.scaling.type", false))
        gguf_get_string(reader->file, reader->key, &type, &reader->failure);
    bool is_none = gguf_string_is(type, "none") || gguf_string_is(type, "default") || !type.length;
    rope->is_yarn = gguf_string_is(type, "yarn");
    if (rope->factor == 0 || is_none)
        rope->factor = 1;
    if (!is_none && !rope->is_yarn && !gguf_string_is(type, "linear"))
        refuse(reader, ERR_UNSUPPORTED, "%s \"%.*s\" is not supported; supported: none, linear, yarn",
               reader->key, GGUF_PRINT(type));
    check_attention_factor(reader, rope);
}

int32_t read_pairs(struct reader *reader, const char *name, int32_t head_size)
{
    int32_t n_rotated = read_count(reader, name, head_size, 2, head_size);
    if (n_rotated % 2)
        refuse(reader, ERR_FORMAT, "%s is %d, but must be even", reader->key, n_rotated);
    return n_rotated / 2;
}

struct rope_recipe read_rope(struct reader *reader, const struct config *config,
                             const struct layer_config *layer, struct rope_recipe defaults)
{
    struct rope_recipe rope = defaults;
    rope.n_pairs = read_pairs(reader, "rope.dimension_count", layer->attention.head_size);
    rope.base = read_real(reader, "rope.freq_base", rope.base, 2, 1e30);
    read_scaling(reader, config, &rope);
    return rope;
}

/* The pair, as a real number, that turns n_circles times over the original context. */
static long double yarn_pair(const struct rope_recipe *rope, long double n_circles)
{
    return rope->n_pairs * logl(rope->n_original / (2 * M_PIl * n_circles)) / logl(rope->base);
}

/* YaRN leaves the fast pairs alone, scales the slow ones, and blends those in between. */
int32_t add_rope(struct reader *reader, struct config *config, struct rope_recipe recipe)
{
    float divisors[MAX_HEAD_SIZE / 2];
    read_rope_divisors(reader, divisors, &recipe);
    if (reader->failure.status)
        return 0;
    long double growth = yarn_growth(&recipe);
    struct rope *rope = &config->ropes[config->n_ropes];
    *rope = (struct rope){.n_pairs = recipe.n_pairs,
                          .halves = recipe.halves,
                          .magnitude = (float)((1 + growth) / (1 + recipe.log_multiplier * growth)),
                          .attention_temperature = recipe.attention_temperature,
                          .temperature_period = recipe.n_original};
    long double low = yarn_pair(&recipe, recipe.fast_circles), high = yarn_pair(&recipe, recipe.slow_circles);
    low = fmaxl(0, recipe.blends_whole_pairs ? floorl(low) : low);
    high = fminl(2 * recipe.n_pairs - 1, recipe.blends_whole_pairs ? ceill(high) : high);
    for (int32_t i = 0; i < recipe.n_pairs; i++) {
        long double scaled = recipe.is_yarn ? fminl(1, fmaxl(0, (i - low) / fmaxl(0.001L, high - low))) : 1;
        long double angle = powl(recipe.base, -(long double)i / recipe.n_pairs) / divisors[i] *
                            (1 - scaled + scaled / recipe.factor);
        rope->frequencies[i] = (uint64_t)ldexpl(fmodl(angle / (2 * M_PIl), 1), 64);
    }
    return config->n_ropes++;
}

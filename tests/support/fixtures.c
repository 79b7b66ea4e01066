#include "tests/support/fixtures.h"

#include <math.h>

enum { N_SHARED_IDS = 256, ENOUGH_FOR_A_MEAN = 32 };

const struct fixture fixtures[N_FIXTURES] = {
    {"llama", 328, {0.0014, 0.0073, 0.0082}, {0.0583, 0.2387, 0.2562}},
    {"qwen2", 301, {0.0038, 0.0124, 0.0160}, {0.0248, 0.0992, 0.0804}},
    {"qwen3", 301, {0.0018, 0.0082, 0.0095}, {0.0711, 0.3615, 0.3345}},
    {"qwen35", 301, {0.0004, 0.0018, 0.0018}, {0.0555, 0.1843, 0.1639}},
    {"qwen35moe", 301, {0.0004, 0.0020, 0.0011}, {0.0494, 0.1960, 0.1616}},
    {"qwen3moe", 301, {0.0006, 0.0026, 0.0027}, {0.0394, 0.1623, 0.1290}},
    {"llama-moe", 328, {0.0005, 0.0013, 0.0018}, {0.0275, 0.1039, 0.0737}},
    {"mistral3", 328, {0.0014, 0.0076, 0.0091}, {0.0523, 0.1933, 0.4726}},
    {"gemma3", 328, {0.0006, 0.0025, 0.0019}, {0.0219, 0.0809, 0.0620}},
    {"gemma4-moe", 328, {0.0005, 0.0024, 0.0020}, {0.0233, 0.0923, 0.1231}},
    {"gemma4-e", 328, {0.0012, 0.0057, 0.0025}, {0.0389, 0.1324, 0.0741}},
    {"gpt-oss", 301, {0.0004, 0.0016, 0.0015}, {0.0259, 0.0802, 0.0871}},
    {"deepseek2", 301, {0.0008, 0.0039, 0.0015}, {0.0397, 0.1961, 0.1018}},
    {"qwen3next", 301, {0.0004, 0.0019, 0.0013}, {0.0407, 0.2042, 0.1583}},
    {"muse-glimmer", 301, {0.0007, 0.0027, 0.0028}, {0.0342, 0.1342, 0.1039}},
    {"qwen4exp", 301, {0.0003, 0.0008, 0.0012}, {0.0212, 0.0997, 0.0767}},
};

const struct fixture outside_models[N_OUTSIDE_MODELS] = {
    {"next/gemma4", 512, .with_f16_cache = {0.0011, 0.0044, 0.0031}},
    {"next/gemma4-moe", 512, .with_f16_cache = {0.0006, 0.0024, 0.0023}},
    {"next/gemma4-e", 512, .with_f16_cache = {0.0017, 0.0113, 0.0065}},
    {"next/gpt-oss", 512, .with_f16_cache = {0.0003, 0.0021, 0.0015}},
    {"next/deepseek2", 512, .with_f16_cache = {0.0004, 0.0021, 0.0011}},
    {"next/deepseek2-lite", 512, .with_f16_cache = {0.0003, 0.0016, 0.0010}},
    {"next/qwen3next", 512, .with_f16_cache = {0.0001, 0.0004, 0.0002}},
    {"next/qwen3vl", 512, .with_f16_cache = {0.0003, 0.0016, 0.0010}},
    {"next/muse-glimmer", 512, .with_f16_cache = {0.0006, 0.0034, 0.0029}},
    {"next/qwen35-merged", 512, .with_f16_cache = {0.0001, 0.0006, 0.0002}},
    {"next/qwen4exp", 512, .with_f16_cache = {0.0002, 0.0022, 0.0009}},
};

static bool is_outside(const struct fixture *fixture)
{
    return strchr(fixture->name, '/');
}

static const char *path_of(const struct fixture *fixture, const char *suffix)
{
    return (is_outside(fixture) ? outside_path : fixture_path)(fixture->name, suffix);
}

voltaic_model *open_fixture(const struct fixture *fixture)
{
    voltaic_model *model;
    OK(voltaic_model_open(&model, path_of(fixture, ".gguf"), &error));
    return model;
}

static voltaic_token *read_tokens(const char *path, size_t n_tokens)
{
    const double *ids = read_numbers(path, N_REFERENCE_TOKENS);
    voltaic_token *tokens = temporary(n_tokens * sizeof *tokens);
    unsigned short seed[3] = {1, 2, 3};
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] =
            i < N_REFERENCE_TOKENS ? (voltaic_token)ids[i] : (voltaic_token)(nrand48(seed) % N_SHARED_IDS);
    return tokens;
}

voltaic_token *fixture_tokens(size_t n_tokens)
{
    return read_tokens(fixture_path("tokens", ".txt"), n_tokens);
}

const voltaic_token *reference_tokens(const struct fixture *fixture)
{
    return is_outside(fixture) ? read_tokens(outside_path("next/tokens", ".txt"), N_REFERENCE_TOKENS)
                               : fixture_tokens(N_REFERENCE_TOKENS);
}

/* The last of each line's n_columns numbers. */
static const float *read_column(const char *path, size_t n_lines, size_t n_columns)
{
    const double *numbers = read_numbers(path, n_lines * n_columns);
    float *column = temporary(n_lines * sizeof *column);
    for (size_t i = 0; i < n_lines; i++)
        column[i] = (float)numbers[(i + 1) * n_columns - 1];
    return column;
}

const float *reference_logprobs(const struct fixture *fixture)
{
    return read_column(path_of(fixture, ".logprobs.txt"), N_REFERENCE_TOKENS - 1, 2);
}

const float *reference_logits(const struct fixture *fixture)
{
    return read_column(path_of(fixture, ".logits.txt"), fixture->n_vocab, 1);
}

struct distance tolerance(const struct fixture *fixture, const char *device)
{
    struct distance theirs = is_card(device) ? fixture->with_quantized_kernels : fixture->with_f16_cache;
    return (struct distance){2 * theirs.mean_logprob, 2 * theirs.worst_logprob, 2 * theirs.worst_logit};
}

double mean_difference(const float *a, const float *b, size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += fabsf(a[i] - b[i]);
    return sum / (double)n;
}

double worst_difference(const float *a, const float *b, size_t n)
{
    double worst = 0;
    for (size_t i = 0; i < n && !isnan(worst); i++)
        worst = fabsf(a[i] - b[i]) <= worst ? worst : fabsf(a[i] - b[i]);
    return worst;
}

void expect_within(const char *what, double distance, double bound)
{
    if (!(distance <= bound))
        fail_msg("%s: off by %g, and the bound is %g", what, distance, bound);
}

void expect_logprobs(const struct fixture *fixture, const char *device, const float *got, const float *want,
                     size_t n)
{
    struct distance bound = tolerance(fixture, device);
    assert_true(n > 0);
    expect_within(text_of("%s, worst log-probability", fixture->name), worst_difference(got, want, n),
                  bound.worst_logprob);
    if (n >= ENOUGH_FOR_A_MEAN)
        expect_within(text_of("%s, mean log-probability", fixture->name), mean_difference(got, want, n),
                      bound.mean_logprob);
}

float log_softmax_at(const float *logits, int32_t n_vocab, voltaic_token token)
{
    double sum = 0;
    for (int32_t i = 0; i < n_vocab; i++)
        sum += exp((double)logits[i] - logits[token]);
    return (float)-log(sum);
}

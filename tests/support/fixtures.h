/* The test models, llama.cpp's results for them, and how far a back end may be from those. */
#pragma once

#include "tests/support/harness.h"

/* The basic fixtures come first, and between them take every path of plain attention and of the matmuls. */
enum { N_REFERENCE_TOKENS = 130, N_FIXTURES = 16, N_BASIC_FIXTURES = 4, N_OUTSIDE_MODELS = 11 };

/* Absolute differences, in nats. */
struct distance {
    double mean_logprob, worst_logprob, worst_logit;
};

struct fixture {
    const char *name; /* with a folder, it is in the outside data, and a case that reads it may be skipped */
    int32_t n_vocab;
    /* How far llama.cpp moves from its own FP32 results, as tools/models/make_fixtures.py prints it. */
    struct distance with_f16_cache, with_quantized_kernels;
};

extern const struct fixture fixtures[N_FIXTURES];
#define LLAMA (&fixtures[0])
#define QWEN2 (&fixtures[1])
#define QWEN3 (&fixtures[2])
#define QWEN35 (&fixtures[3])
#define QWEN35MOE (&fixtures[4])
#define QWEN3MOE (&fixtures[5])
#define LLAMA_MOE (&fixtures[6])
#define MISTRAL3 (&fixtures[7])
#define GEMMA3 (&fixtures[8])
#define GEMMA4_MOE (&fixtures[9])
#define GEMMA4_E (&fixtures[10])
#define GPT_OSS_FIXTURE (&fixtures[11])
#define DEEPSEEK2 (&fixtures[12])
#define QWEN3NEXT (&fixtures[13])
#define MUSE_GLIMMER (&fixtures[14])
#define QWEN4EXP (&fixtures[15])

/* In F32, from another generator. Their routers are random, so a card's rounding may change a choice. */
extern const struct fixture outside_models[N_OUTSIDE_MODELS];
#define OUTSIDE_QWEN35 (&outside_models[9])
#define OUTSIDE_QWEN4EXP (&outside_models[10])

voltaic_model *open_fixture(const struct fixture *fixture);

/* The fixtures' reference tokens, followed by seeded random ones. */
voltaic_token *fixture_tokens(size_t n_tokens);
const voltaic_token *reference_tokens(const struct fixture *fixture); /* N_REFERENCE_TOKENS */
const float *reference_logprobs(const struct fixture *fixture);       /* N_REFERENCE_TOKENS - 1 */
const float *reference_logits(const struct fixture *fixture);

/* The CPU rounds what llama.cpp does with an F16 cache, and a card also what its quantized kernels do. The
 * roundings themselves differ, so each gets twice llama.cpp's distance. */
struct distance tolerance(const struct fixture *fixture, const char *device);

/* NaN if any value is. */
double mean_difference(const float *a, const float *b, size_t n);
double worst_difference(const float *a, const float *b, size_t n);
void expect_within(const char *what, double distance, double bound);
/* The mean is judged only where there are enough values for it to be steady. */
void expect_logprobs(const struct fixture *fixture, const char *device, const float *got, const float *want,
                     size_t n);

float log_softmax_at(const float *logits, int32_t n_vocab, voltaic_token token);

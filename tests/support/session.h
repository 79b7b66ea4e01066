/* A loaded model with one context, driven through the public header. Every call must succeed. */
#pragma once

#include "tests/support/fixtures.h"

enum { MAX_OUTCOME_TOKENS = 600 };

struct session {
    voltaic_model *model;
    voltaic_context *context;
    int32_t n_vocab;
};

/* Zeros stand for the defaults. */
struct setup {
    int n_stages; /* all on the one device */
    int32_t n_context, chunk_rows, n_parallel;
    const char *selectors, *cache_type;
    /* Unless this is set, prefix-reuse is off, so that a case which repeats a prompt also repeats its work.
     */
    bool reuses;
    int32_t n_prefixes; /* -1: none */
    int32_t n_offloaded;
    uint64_t expert_cache_bytes;
    const char *drafters, *mtp_path;
    int32_t draft_depth;
    const float *split; /* NULL, or a share for each stage */
};

voltaic_load_options load_options(const char *device, struct setup setup);
voltaic_context_options context_options(struct setup setup);

/* Takes over the model. */
struct session start(voltaic_model *model, const char *device, struct setup setup);
#define START(fixture, device, ...) start(open_fixture(fixture), device, (struct setup){__VA_ARGS__})
/* Replaces the context. */
void restart(struct session *session, struct setup setup);
void stop(struct session *session);

float *score(const struct session *session, const voltaic_token *tokens, size_t n_tokens);
float *last_logits(const struct session *session, const voltaic_token *tokens, size_t n_tokens,
                   size_t n_rows);

/* All that a request's events have said. */
struct outcome {
    voltaic_request request;
    bool is_kept;
    int32_t finish, n_prompt, n_cached, n_generated, n_scores, n_rounds, n_accepted_drafts;
    voltaic_token tokens[MAX_OUTCOME_TOKENS];
    float logprobs[MAX_OUTCOME_TOKENS], scores[MAX_OUTCOME_TOKENS];
    /* Of each score and then each token: the likeliest, and the last that was listed. */
    voltaic_alternative alternatives[2 * MAX_OUTCOME_TOKENS][2];
    char text[16 * MAX_OUTCOME_TOKENS];
    size_t n_text_bytes;
    voltaic_error failure;
};

/* With the usual sampling, and no end but max_tokens. */
voltaic_request_options sampled(int32_t max_tokens, uint64_t seed);
voltaic_request_options greedy(int32_t max_tokens);
voltaic_request_options keeping(void);

void submit(const struct session *session, struct outcome *outcome, const voltaic_token *prompt,
            size_t n_prompt, voltaic_request_options options);
/* Polls once, and adds the event to the outcome that it belongs to. Returns its kind. */
int32_t advance(const struct session *session, struct outcome *outcomes, size_t n_outcomes);
/* Until the context is idle. */
void run_all(const struct session *session, struct outcome *outcomes, size_t n_outcomes);
struct outcome *run_one(const struct session *session, const voltaic_token *prompt, size_t n_prompt,
                        voltaic_request_options options);

/* The same tokens and log-probabilities, to the bit. */
void expect_same_outcome(const struct outcome *got, const struct outcome *want);
/* The generated tokens have the log-probabilities that scoring the whole text on `judge` gives them. */
void expect_consistent(const struct fixture *fixture, const char *device, const struct session *judge,
                       const voltaic_token *prompt, const struct outcome *outcome);

uint64_t reported(const struct session *session, int64_t section, const char *name);

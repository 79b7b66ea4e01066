/* The step descriptor: all that varies between two replays of a graph. It lives in device memory.
 *
 * A step is a flat array of rows (tokens), cut into spans, one a sequence. A sequence owns a slot, which
 * selects its page table and its recurrent state. Outputs are the rows whose logits are wanted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 64,
    MAX_TOP_LOGPROBS = 20,
    TOKEN_LAST_SAMPLED = -1, /* a row's token that the host has not read yet: last_sampled[slot] */
    TARGET_SAMPLE = -1,      /* an output whose token is to be sampled */
};

struct step_counts {
    int32_t n_rows, n_spans, n_outputs;
    int32_t n_decodes; /* spans of one row; they come first, so they are also the first rows */
};

struct step_row {
    int32_t token, position, slot;
};

struct sampling {
    uint64_t seed;
    float temperature, top_p, min_p;
    float repeat_penalty, presence_penalty, frequency_penalty;
    int32_t top_k;
    int32_t penalty_window; /* 0: no penalties */
    int32_t ban_stop_tokens;
    int32_t n_top_logprobs; /* to list for each output; at most the vocabulary's size */
};

struct step_span {
    int32_t first_row, n_rows;
    int32_t position; /* of the first row */
    int32_t slot;
    int32_t parity; /* which half of the convolution history is current; flips with each span of a slot */
    int32_t first_summed, n_summed; /* the rows that go into an embedding, counted from the span's first */
    struct sampling sampling;
};

struct step_output {
    int32_t row, span;
    int32_t target; /* the token to score, or TARGET_SAMPLE, which only a span's last row may ask */
};

struct step_result {
    int32_t token;
    float logprob; /* NaN if any logit was NaN or infinite */
};

/* Upper bounds on the counts. A graph is captured for one shape; rows past the counts are padding. */
struct step_shape {
    int32_t max_rows, max_spans, max_outputs;
    bool has_decodes, has_chunks;    /* spans of one row; longer ones */
    bool has_top_logprobs, has_sums; /* some span asks for them */
};

/* A descriptor's parts, which are contiguous, so that one short copy uploads a step. */
struct step {
    struct step_shape shape;
    struct step_counts *counts;
    struct step_span *spans;
    struct step_row *rows;
    struct step_output *outputs;
};

static inline size_t step_bytes(struct step_shape shape)
{
    return sizeof(struct step_counts) + shape.max_spans * sizeof(struct step_span) +
           shape.max_rows * sizeof(struct step_row) + shape.max_outputs * sizeof(struct step_output);
}

static inline struct step step_at(void *memory, struct step_shape shape)
{
    struct step step;
    step.shape = shape;
    step.counts = (struct step_counts *)memory;
    step.spans = (struct step_span *)(step.counts + 1);
    step.rows = (struct step_row *)(step.spans + shape.max_spans);
    step.outputs = (struct step_output *)(step.rows + shape.max_rows);
    return step;
}

/* Position p of a slot is in page entries[slot * pages_per_slot + p / PAGE_TOKENS]. */
struct page_table {
    const int32_t *entries;
    int32_t pages_per_slot;
};

/* What a stage copies between steps, so that one slot can go on from another's prefix. */
struct prefix_copy {
    int32_t to_slot, from_slot; /* the recurrent state and the rings, unless from_slot is -1 */
    int32_t to_page, from_page; /* a partly filled page, unless from_page is -1 */
};

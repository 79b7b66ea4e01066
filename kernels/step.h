/* The step descriptor: all that varies between two replays of a graph. It lives in device memory.
 *
 * A step is a flat array of rows (tokens), cut into spans, one a sequence. A sequence owns a slot, which
 * selects its page table and its recurrent state. Outputs are the rows whose logits are wanted. A row
 * of logits is large, so the outputs take turns at one buffer, a piece at a time.
 *
 * A step of up to NARROW_ROWS rows is narrow. If it has one span, a row's bits do not depend on how many rows
 * there are, so a round that checks drafts gives the very tokens of plain decoding. */
#pragma once

#include "kernels/filter.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 64,
    MAX_TOP_LOGPROBS = 20,
    NARROW_ROWS = 8,
    MAX_DRAFTS = NARROW_ROWS - 1,
    MAX_HISTORY = 3, /* the tokens before a span that the host may need, to look up its rows */
    /* A row's token may be one that the host has not read. TOKEN_LAST_SAMPLED − i is next_tokens[slot][i],
     * where the token that was last sampled is followed by the drafts after it. */
    TOKEN_LAST_SAMPLED = -1,
    TARGET_SAMPLE = -1,  /* an output whose token is to be sampled */
    TOKEN_REJECTED = -1, /* the result of a draft's row, if that draft or one before it was wrong */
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
    int32_t penalty_window; /* the last positions, which the penalties see; 0: none */
    int32_t reply_start;    /* unless 0, presence and frequency see the positions from this one instead */
    int32_t ban_stop_tokens;
    int32_t n_top_logprobs; /* to list for each output; at most the vocabulary's size */
};

struct step_span {
    int32_t first_row, n_rows;
    int32_t position; /* of the first row */
    int32_t slot;
    int32_t parity;   /* which half of a slot's logs is current; flips with each span of the slot */
    int32_t n_drafts; /* its last rows, whose tokens are guesses. Only a narrow step has any */
    /* Recurrent state cannot go back. So the last n_logged rows, which may yet be undone, go into a log in
     * place of the state. The first n_pending rows of the last span's log have stood, and join it now. */
    int32_t n_logged, n_pending;
    int32_t first_summed, n_summed; /* the rows that go into an embedding, counted from the span's first */
    struct sampling sampling;
};

struct step_output {
    int32_t row, span;
    int32_t target; /* the token to score, or TARGET_SAMPLE for a span's drafts and the row before them */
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
    int32_t max_logit_rows;          /* the outputs of a piece; 0: one piece holds them all */
    bool has_drafts, has_filters;
    bool defers_sampling; /* to a pass of its own, since the filters come later. There is then one piece */
    /* For the pass that drafts after a step: the drafts for each span, and whether only common tokens do. */
    bool drafts_common_tokens;
    int32_t draft_depth;
};

static inline bool is_narrow(struct step_shape shape)
{
    return shape.max_rows <= NARROW_ROWS;
}

/* A descriptor's parts, which are contiguous, so that one short copy uploads a step. */
struct step {
    struct step_shape shape;
    struct step_counts *counts;
    struct step_span *spans;
    struct step_row *rows;
    struct step_output *outputs;
    int32_t *piece_counts; /* the outputs in each piece; a lone piece's count is counts->n_outputs itself */
};

/* At least one, even with no outputs. */
static inline int32_t count_pieces(struct step_shape shape)
{
    return shape.max_logit_rows && shape.max_outputs ? (shape.max_outputs - 1) / shape.max_logit_rows + 1 : 1;
}

static inline size_t step_bytes(struct step_shape shape)
{
    int32_t n_piece_counts = count_pieces(shape) > 1 ? count_pieces(shape) : 0;
    return sizeof(struct step_counts) + shape.max_spans * sizeof(struct step_span) +
           shape.max_rows * sizeof(struct step_row) + shape.max_outputs * sizeof(struct step_output) +
           n_piece_counts * sizeof(int32_t);
}

static inline struct step step_at(void *memory, struct step_shape shape)
{
    struct step step;
    step.shape = shape;
    step.counts = (struct step_counts *)memory;
    step.spans = (struct step_span *)(step.counts + 1);
    step.rows = (struct step_row *)(step.spans + shape.max_spans);
    step.outputs = (struct step_output *)(step.rows + shape.max_rows);
    step.piece_counts =
        count_pieces(shape) > 1 ? (int32_t *)(step.outputs + shape.max_outputs) : &step.counts->n_outputs;
    return step;
}

/* How many of the first n_outputs outputs fall into a piece. */
static inline int32_t outputs_in_piece(struct step_shape shape, int32_t piece, int32_t n_outputs)
{
    int32_t n_left = n_outputs - piece * shape.max_logit_rows;
    if (shape.max_logit_rows && n_left > shape.max_logit_rows)
        return shape.max_logit_rows;
    return n_left > 0 ? n_left : 0;
}

/* Completes a descriptor whose counts are written. */
static inline void write_piece_counts(struct step step)
{
    for (int32_t piece = 0; piece < count_pieces(step.shape); piece++)
        step.piece_counts[piece] = outputs_in_piece(step.shape, piece, step.counts->n_outputs);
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

/* The bookkeeping of drafts that is done on the device, the same on every back end. */
#pragma once

#include "kernels/ops.h"

SEAM_FUNCTION int32_t token_of_row(struct step_row row, const int32_t *next_tokens)
{
    return row.token >= 0 ? row.token : next_tokens[row.slot * NARROW_ROWS + TOKEN_LAST_SAMPLED - row.token];
}

/* Ends a sample_op that has drafts, for one span. Every row of such a step has an output, in order. */
SEAM_FUNCTION void accept_drafts(const struct sample_op *op, struct step_span *span)
{
    int32_t end = span->first_row + span->n_rows, last = end - 1 - span->n_drafts;
    while (last + 1 < end &&
           op->results[last].token == token_of_row(op->step.rows[last + 1], op->next_tokens))
        last++;
    op->next_tokens[(size_t)span->slot * NARROW_ROWS] = op->results[last].token;
    for (int32_t row = last + 1; row < end; row++)
        op->results[row].token = TOKEN_REJECTED;
    span->n_rows -= end - 1 - last;
    span->n_logged -= end - 1 - last;
}

/* Does a follow_op for one span. */
SEAM_FUNCTION void follow_span(const struct follow_op *op, int32_t index)
{
    struct step_span span = op->from.spans[index];
    span.first_row = index;
    span.position += span.n_rows + op->n_skipped;
    span.n_rows = 1;
    span.parity ^= 1;
    span.n_pending = span.n_logged;
    span.n_drafts = span.n_logged = span.sampling.n_top_logprobs = 0;
    struct step_row row = {TOKEN_LAST_SAMPLED - op->n_skipped, span.position, span.slot};
    struct step_output output = {index, index, TARGET_SAMPLE};
    int32_t n_spans = op->from.counts->n_spans;
    struct step_counts counts = {n_spans, n_spans, n_spans, n_spans};
    op->to.spans[index] = span;
    op->to.rows[index] = row;
    op->to.outputs[index] = output;
    if (index == 0)
        *op->to.counts = counts;
}

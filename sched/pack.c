#include "sched/pack.h"

/* Returns one past the last row with an output. In scoring, the prompt's last row has no token to score. */
static int32_t end_of_outputs(const struct sequence *sequence)
{
    return sequence->max_tokens || sequence->logits ? sequence_rows(sequence) : sequence->n_prompt - 1;
}

static int32_t count_outputs(const struct sequence *sequence, int32_t n_rows)
{
    int32_t first = max(sequence->position, sequence->first_output);
    return max(0, min(sequence->position + n_rows, end_of_outputs(sequence)) - first);
}

static bool next_token_is_known(const struct sequence *sequence)
{
    return sequence->position < sequence->n_prompt + sequence->n_sampled;
}

/* A snapshot can only be taken between steps, so a chunk ends at the next checkpoint. */
static int32_t end_of_chunk(const struct sequence *sequence, const struct capacity *capacity)
{
    int32_t end = sequence->n_prompt;
    for (int32_t i = 0; takes_snapshots(capacity) && i < sequence->n_checkpoints; i++)
        if (sequence->checkpoints[i].n_tokens > sequence->position)
            end = min(end, sequence->checkpoints[i].n_tokens);
    return end;
}

static int32_t rows_on_offer(const struct sequence *sequence, bool run_ahead, const struct capacity *capacity)
{
    if (sequence->ended || sequence->position == sequence_rows(sequence))
        return 0;
    if (sequence->position < sequence->n_prompt)
        return min(end_of_chunk(sequence, capacity) - sequence->position, longest_span(capacity));
    return run_ahead || next_token_is_known(sequence);
}

/* The kernels need spans of one row to come first, and a prompt's last chunk can be one of them. */
static void add_share(struct share *shares, struct step_counts *counts, struct share share)
{
    int32_t span = counts->n_spans++;
    if (share.n_rows == 1) {
        for (; span > counts->n_decodes; span--)
            shares[span] = shares[span - 1];
        counts->n_decodes++;
    }
    shares[span] = share;
    counts->n_rows += share.n_rows;
    counts->n_outputs += count_outputs(share.sequence, share.n_rows);
}

static int32_t micro_batch_size(const struct sequence_list *running, int32_t n_micro_batches)
{
    int32_t n_decoding = 0;
    for (const struct sequence *sequence = TAILQ_FIRST(running); sequence;
         sequence = TAILQ_NEXT(sequence, link))
        n_decoding += !sequence->ended && sequence->position >= sequence->n_prompt;
    return (n_decoding + n_micro_batches - 1) / n_micro_batches;
}

struct step_counts choose_shares(struct share *shares, const struct sequence_list *running,
                                 const struct capacity *capacity, struct packing packing)
{
    struct step_counts counts = {0};
    for (int prompts = 0; prompts <= 1; prompts++) {
        int32_t max_rows = capacity->max_rows;
        if (!prompts)
            max_rows = min(max_rows, micro_batch_size(running, packing.n_micro_batches));
        for (struct sequence *sequence = TAILQ_FIRST(running); sequence;
             sequence = TAILQ_NEXT(sequence, link)) {
            if ((sequence->position < sequence->n_prompt) != prompts)
                continue;
            int32_t n_rows =
                min(rows_on_offer(sequence, packing.run_ahead, capacity), max_rows - counts.n_rows);
            int32_t outputs_left = capacity->max_outputs - counts.n_outputs;
            if (count_outputs(sequence, n_rows) > outputs_left)
                n_rows = max(0, sequence->first_output - sequence->position) + outputs_left;
            if (n_rows)
                add_share(shares, &counts, (struct share){sequence, n_rows, NO_SLOT});
        }
    }
    return counts;
}

/* The buckets are 0, 1, 2, 4, … 32, and then also lie halfway between powers of two: 48, 64, 96, 128, … */
static int32_t bucket(int32_t count, int32_t most)
{
    int32_t power = 1;
    while (power < count)
        power *= 2;
    if (power > 32 && count <= power / 4 * 3)
        return min(power / 4 * 3, most);
    return count ? min(power, most) : 0;
}

struct step_shape largest_shape(const struct capacity *capacity)
{
    return (struct step_shape){.max_rows = capacity->max_rows,
                               .max_spans = min(capacity->max_running, capacity->max_rows),
                               .max_outputs = capacity->max_outputs,
                               .has_decodes = true,
                               .has_chunks = true};
}

static int32_t count_summed(struct share share)
{
    const struct sequence *sequence = share.sequence;
    int32_t first = max(sequence->position, sequence->first_summed);
    return max(0, min(sequence->position + share.n_rows, sequence->end_of_summed) - first);
}

struct step_shape shape_for(struct step_counts counts, const struct share *shares,
                            const struct capacity *capacity)
{
    struct step_shape most = largest_shape(capacity);
    struct step_shape shape = {.max_rows = bucket(counts.n_rows, most.max_rows),
                               .max_spans = bucket(counts.n_spans, most.max_spans),
                               .max_outputs = bucket(counts.n_outputs, most.max_outputs),
                               .has_decodes = counts.n_decodes > 0,
                               .has_chunks = counts.n_spans > counts.n_decodes};
    for (const struct share *share = shares; share < shares + counts.n_spans; share++) {
        shape.has_top_logprobs |= share->sequence->sampling.n_top_logprobs && counts.n_outputs;
        shape.has_sums |= count_summed(*share) > 0;
    }
    return shape;
}

static int32_t next_token(const struct sequence *sequence)
{
    if (sequence->position < sequence->n_prompt)
        return sequence->prompt[sequence->position];
    return next_token_is_known(sequence) ? sequence->last_token : TOKEN_LAST_SAMPLED;
}

static int32_t next_target(const struct sequence *sequence)
{
    if (sequence->logits)
        return 0; /* any token will do: its score tells whether the logits are finite */
    int32_t following = sequence->position + 1;
    return following < sequence->n_prompt ? sequence->prompt[following] : TARGET_SAMPLE;
}

void write_step(struct step step, struct step_counts counts, const struct share *shares)
{
    *step.counts = counts;
    int32_t row = 0, output = 0;
    for (int32_t span = 0; span < counts.n_spans; span++) {
        struct sequence *sequence = shares[span].sequence;
        int32_t n_summed = count_summed(shares[span]);
        step.spans[span] = (struct step_span){
            .first_row = row,
            .n_rows = shares[span].n_rows,
            .position = sequence->position,
            .slot = sequence->slot,
            .parity = sequence->parity,
            .first_summed = n_summed ? max(0, sequence->first_summed - sequence->position) : 0,
            .n_summed = n_summed,
            .sampling = sequence->sampling};
        sequence->parity ^= 1;
        for (int32_t i = 0; i < shares[span].n_rows; i++, row++, sequence->position++) {
            step.rows[row] = (struct step_row){next_token(sequence), sequence->position, sequence->slot};
            if (count_outputs(sequence, 1))
                step.outputs[output++] = (struct step_output){row, span, next_target(sequence)};
        }
    }
}

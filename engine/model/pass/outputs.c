/* What a step gives back: logits, the tokens sampled from them, and sums for embeddings. */
#include "engine/model/pass/parts.h"

/* Those rows of an input that are the outputs of one piece. */
static struct input outputs_of(const struct pass *p, int32_t piece, struct input input)
{
    struct step_shape shape = p->step.shape;
    input.picks = p->step.outputs + (size_t)piece * shape.max_logit_rows;
    input.max_rows = outputs_in_piece(shape, piece, shape.max_outputs);
    input.n_rows = &p->step.piece_counts[piece];
    return input;
}

static void scale_logits(const struct pass *p, float *logits, struct input outputs)
{
    float gain = p->config->logit_gain != 0 ? p->config->logit_gain : 1;
    if (gain == 1 && p->config->logit_cap == 0)
        return;
    p->ops->rescale(p->queue, &(struct rescale_op){logits, gain, p->config->logit_cap, p->config->n_vocab,
                                                   outputs.max_rows, .n_rows = outputs.n_rows});
    book_time(p, OPERATION_matmul_logits);
}

void sample_outputs(const struct pass *p, int32_t piece, const float *logits)
{
    const struct tables *tables = &p->program->tables;
    struct sample_op op = {p->results,
                           p->scratch->top_logprobs,
                           logits,
                           p->config->n_vocab,
                           .tokens = tables->tokens,
                           .pages = {tables->page_table, p->program->dims->pages_per_slot},
                           .next_tokens = tables->next_tokens,
                           .stop_tokens = tables->stop_tokens,
                           .n_stop_tokens = p->program->dims->n_stop_tokens,
                           .filters = tables->filters,
                           .bases = tables->bases,
                           .step = p->step,
                           .scratch = p->scratch->workspace,
                           .piece = piece,
                           .draft = p->draft};
    p->ops->sample(p->queue, &op);
    book_time(p, OPERATION_sample);
}

static void sum_spans(const struct pass *p, float *sums, float *spare, struct input input)
{
    p->ops->form_input(p->queue, spare, &input);
    p->ops->sum_rows(p->queue, &(struct sum_rows_op){sums, spare, input.width, p->step});
    book_time(p, OPERATION_pool);
}

void finish_model(const struct pass *p, const struct end_weights *w)
{
    float *logits = p->scratch->end.logits; /* [output of a piece][n_vocab] */
    float *hidden = p->scratch->end.normed; /* [row][n_embedding] */
    float *sums = p->scratch->end.sums;     /* [span][n_embedding], for embeddings */

    if (p->step.shape.max_outputs || p->step.shape.has_sums)
        connect_streams(p, &w->connection, false);
    for (int32_t piece = 0; piece < count_pieces(p->step.shape); piece++) {
        struct input outputs = outputs_of(p, piece, normed_residual(p, w->output_norm));
        if (outputs.max_rows) {
            MULTIPLY(p, matmul_logits, outputs, {logits, &w->output});
            scale_logits(p, logits, outputs);
        }
        /* Sampling runs even without outputs, since it notes the tokens for later penalties. */
        if (!p->step.shape.defers_sampling)
            sample_outputs(p, piece, logits);
    }
    if (p->step.shape.has_sums)
        sum_spans(p, sums, hidden, normed_residual(p, w->output_norm));
}

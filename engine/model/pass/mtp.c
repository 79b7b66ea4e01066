/* The ends of an MTP block. Between them it is a layer like any other. */
#include "engine/model/pass/parts.h"

struct pass start_draft(const struct pass *step, int32_t draft)
{
    struct pass p = *step;
    p.step = step_at(p.scratch->draft_descriptor, step->step.shape);
    p.draft = draft + 1;
    p.results = p.scratch->drafts + (size_t)draft * p.step.shape.max_spans;
    p.is_mtp = true;
    p.ops->follow(p.queue, &(struct follow_op){p.step, step->step, draft});
    return p;
}

/* Puts each row's embedding and the hidden state before it side by side. */
static struct input join_hidden(const struct pass *p, float *out, const float *embedded, const float *x,
                                const float *norm, bool has_log)
{
    const struct mtp_weights *w = p->program->mtp;
    struct join_op op = {out,
                         embedded,
                         x,
                         norm,
                         w->embedding_norm,
                         w->hidden_norm,
                         p->config->epsilon,
                         p->config->n_embedding,
                         .log = has_log ? log_of(p, &w->layer) : NULL,
                         .max_logged = p->program->dims->max_logged,
                         .step = p->step,
                         .n_streams = p->config->n_streams,
                         .n_out = p->scratch->n_joined};
    p->ops->join(p->queue, &op);
    book_time(p, OPERATION_mtp);
    struct input joined = rows_of(p, out, 2 * p->config->n_embedding);
    joined.max_rows *= p->config->residual_width / p->config->n_embedding;
    joined.n_rows = op.n_out;
    return joined;
}

void begin_mtp(const struct pass *p, const float *x, const float *norm, bool has_log)
{
    const struct mtp_weights *w = p->program->mtp;
    float *embedded = p->scratch->mtp.embedded; /* [row][n_embedding] */
    float *joined = p->scratch->mtp.joined;     /* [row][stream][2][n_embedding] */

    embed_tokens(p, embedded, &w->ends);
    MULTIPLY(p, mtp, join_hidden(p, joined, embedded, x, norm, has_log), {p->residual, &w->projection});
}

/* The logits of a lone row, for all but the rare tokens. */
static void multiply_common(const struct pass *p, float *logits, const struct linear *output,
                            struct input input)
{
    struct rare_tokens rare = rare_tokens_of(p->config);
    const struct product *all = &output->product;
    struct linear common = {
        .product = {NULL, matrix_rows(all->weight, 0, rare.first), all->bias, .scale = all->scale}};
    struct linear control = {.product = {NULL,
                                         matrix_rows(all->weight, rare.end, p->config->n_vocab - rare.end),
                                         all->bias ? all->bias + rare.end : NULL, .scale = all->scale}};
    MULTIPLY(p, matmul_logits, input, {logits, &common}, {logits + rare.end, &control});
}

void finish_draft(const struct pass *p)
{
    const struct end_weights *w = &p->program->mtp->ends;
    bool is_common = p->step.shape.drafts_common_tokens;
    float *logits = is_common ? p->program->tables.common_logits : p->scratch->end.logits;

    connect_streams(p, &w->connection, true);
    if (is_common)
        multiply_common(p, logits, &w->output, normed_residual(p, w->output_norm));
    else
        MULTIPLY(p, mtp, normed_residual(p, w->output_norm), {logits, &w->output});
    sample_outputs(p, 0, logits);
}

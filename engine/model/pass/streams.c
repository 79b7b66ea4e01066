/* Several residual streams, and the n-grams that join them. */
#include "engine/model/pass/parts.h"

static struct streams streams_at(const struct pass *p, float *values)
{
    return (struct streams){values, p->config->n_streams, p->config->n_embedding, p->config->epsilon,
                            p->step};
}

/* The streams take in `result`, unless it is NULL: by their scores, or else in place of what they hold. Then,
 * with a norm, they go through that. */
static void inject(const struct pass *p, const float *result, const float *scores, float *normed,
                   const float *norm)
{
    p->ops->inject(p->queue, &(struct inject_op){streams_at(p, p->residual), result, result ? scores : NULL,
                                                 normed, norm});
    book_time(p, OPERATION_connections);
}

static void blend(const struct pass *p, float *out, float *normed, const float *gates)
{
    p->ops->blend(p->queue, &(struct blend_op){out, streams_at(p, normed), gates});
    book_time(p, OPERATION_connections);
}

void fill_streams(const struct pass *p)
{
    if (p->config->n_streams)
        inject(p, p->scratch->block.written, NULL, NULL, NULL);
}

void connect_streams(const struct pass *p, const struct connection_weights *w, bool is_pending)
{
    float *streams = p->scratch->connection.normed; /* [row][n_streams][n_embedding] */
    float *down = p->scratch->connection.down;      /* [row][blend_rank] */
    float *gates = p->scratch->connection.gates;    /* [row][n_streams][n_embedding] */
    float *scores = p->scratch->block.scores;       /* [row][n_streams] */
    if (!p->config->n_streams)
        return;

    inject(p, is_pending ? p->scratch->block.written : NULL, scores, streams, w->norm);
    MULTIPLY(p, connections, rows_of(p, streams, p->config->residual_width), {down, &w->down},
             {scores, &w->inject});
    MULTIPLY(p, connections, gated(rows_of(p, down, p->config->blend_rank), down, ACTIVATION_SIGMOID),
             {gates, &w->up});
    blend(p, p->scratch->block.read, streams, gates);
}

void settle_streams(const struct pass *p)
{
    if (p->config->n_streams)
        inject(p, p->scratch->block.written, p->scratch->block.scores, NULL, NULL);
}

static void add_ngrams(const struct pass *p, const struct layer *l, float *keys, const float *values)
{
    const struct ngram_weights *w = &l->ngrams;
    struct ngram_op op = {streams_at(p, p->residual),
                          keys,
                          values,
                          w->key_norm,
                          w->query_norm,
                          w->conv_norm,
                          w->conv,
                          .dilation = p->config->ngrams.longest,
                          .log = log_of(p, l),
                          .max_logged = p->program->dims->max_logged};
    p->ops->ngram(p->queue, &op);
    book_time(p, OPERATION_ngrams);
}

void add_ngram_embedding(const struct pass *p, const struct layer *l)
{
    const struct ngram_weights *w = &l->ngrams;
    float *keys = p->scratch->ngram.keys;     /* [row][n_streams][n_embedding] */
    float *values = p->scratch->ngram.values; /* [row][n_embedding] */

    rescale_rows(p, p->scratch->ngrams, p->config->n_embedding, 1, w->table_scale);
    MULTIPLY(p, ngrams, rows_of(p, p->scratch->ngrams, p->config->n_embedding), {keys, &w->keys},
             {values, &w->values});
    add_ngrams(p, l, keys, values);
}

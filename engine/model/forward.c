/* The model's mathematics, whose parts are in pass/. A layer has two halves, a mixer and an FFN. Each reads
 * the residual through a norm, and adds its result to the residual. Outputs come before inputs. */
#include "engine/model/pass/parts.h"

/* `is_pending` says that a layer has run, whose last result the streams lack. */
static void enter_layer(const struct pass *p, const struct layer *l, bool is_pending)
{
    if (l->config->has_ngrams) {
        if (is_pending)
            settle_streams(p);
        add_ngram_embedding(p, l);
    }
    connect_streams(p, &l->mixer_connection, is_pending && !l->config->has_ngrams);
}

static void add_layer(const struct pass *p, const struct layer *l)
{
    bool has_embedding = p->config->layer_embedding_size;
    struct addition to = after_block(p, l->post_ffn_norm, p->scratch->ffn.out);
    to.scale = has_embedding ? NULL : l->output_scale;

    add_mixer(p, l);
    connect_streams(p, &l->ffn_connection, true);
    add_ffn(p, l, to);
    if (has_embedding)
        add_layer_embedding(p, l);
}

/* The model's rows need only an MTP block's keys and values, for later drafts to attend to. */
static void store_mtp_keys(struct pass p)
{
    const float *hidden = p.residual;
    p.is_mtp = true;
    p.residual = p.scratch->mtp.x;
    begin_mtp(&p, hidden, p.program->ends->output_norm, true);
    enter_layer(&p, &p.program->mtp->layer, false);
    store_keys(&p, &p.program->mtp->layer, false);
}

/* Most steps of a long prompt have no outputs. Only its cache then needs the last layer that has one, and
 * nothing needs the layers after it. Offloaded experts are on their way by then, and must be waited for. */
static int32_t count_whole_layers(const struct pass *p)
{
    int32_t last = p->config->n_layers - 1;
    while (p->config->layers[last].attention.kv_distance)
        last--;
    const struct layer_config *layer = &p->config->layers[last];
    bool is_unread = layer->mixer == MIXER_ATTENTION && !layer->attention.tail_size &&
                     !p->step.shape.max_outputs && !p->step.shape.has_sums && !p->program->dims->has_mtp &&
                     !p->program->layers[last].experts.gate.weight.is_on_host;
    return is_unread ? last : p->config->n_layers;
}

void forward_pass(const void *program, struct queue *queue, struct step step)
{
    const struct program *stage = program;
    const struct pass p = start_pass(stage, queue, step);
    fetch_ahead(&p, stage->range.first_layer);
    if (stage->range.is_first)
        begin_model(&p, stage->ends);
    int32_t n_whole = count_whole_layers(&p);
    bool is_pending = false;
    for (int32_t i = stage->range.first_layer; i < stage->range.end_layer && i <= n_whole; i++) {
        enter_layer(&p, &stage->layers[i], is_pending);
        is_pending = i < n_whole;
        if (is_pending)
            add_layer(&p, &stage->layers[i]);
        else /* with q, since the keys' bits depend on what they are multiplied beside */
            store_keys(&p, &stage->layers[i], true);
    }
    if (is_pending)
        settle_streams(&p);
    if (stage->mtp)
        store_mtp_keys(p);
    if (stage->range.is_last)
        finish_model(&p, stage->ends);
}

void sample_pass(const void *program, struct queue *queue, struct step step)
{
    const struct pass p = start_pass(program, queue, step);
    sample_outputs(&p, 0, p.scratch->end.logits);
}

/* The first draft starts from the model's hidden state, and each later one from the block's own. A draft is
 * sampled with the noise that the model's row will have, so the two agree as often as they can. */
void draft_pass(const void *program, struct queue *queue, struct step step)
{
    const struct pass after = start_pass(program, queue, step);
    const struct mtp_weights *w = after.program->mtp;
    for (int32_t draft = 0; draft < step.shape.draft_depth; draft++) {
        const struct pass p = start_draft(&after, draft);
        begin_mtp(&p, draft ? p.residual : NULL, w->ends.output_norm, !draft);
        enter_layer(&p, &w->layer, false);
        add_layer(&p, &w->layer);
        finish_draft(&p);
    }
}

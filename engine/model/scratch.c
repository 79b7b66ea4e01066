#include "engine/model/scratch.h"

/* The most values that any layer has in a row of each buffer. */
struct widths {
    size_t q, kv, attended, channels, delta, delta_heads, mixer_out, hidden, shared_score, ffn_out, joined;
    size_t index_q, index_k, chosen, gate, q_down, heads, q_tails, both;
    size_t by_head; /* the width whose scratch a matmul by heads needs */
};

static size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static struct widths measure_widths(const struct config *config, bool has_mtp)
{
    struct widths w = {.joined = has_mtp ? 2 * config->residual_width : 0,
                       .hidden = config->layer_embedding_size};
    for (const struct layer_config *layer = config->layers;
         layer < config->layers + config->n_layers + has_mtp; layer++) {
        const struct attention_config *a = &layer->attention;
        bool is_shared = has_shared_expert(layer);
        w.index_q = larger(w.index_q, (size_t)a->indexer.n_heads * a->indexer.head_size);
        w.index_k = larger(w.index_k, a->indexer.head_size);
        w.chosen = larger(w.chosen, a->indexer.n_heads ? a->indexer.sparsity.n_chosen + 1 : 0);
        w.gate = larger(w.gate, a->has_gate_matrix ? attention_width(layer) : 0);
        w.q_down = larger(w.q_down, a->latent.query_rank);
        w.heads = larger(w.heads, a->n_heads * larger(a->latent.key_size, a->latent.value_size));
        w.q_tails = larger(w.q_tails, (size_t)a->n_heads * a->tail_size);
        w.by_head = larger(
            w.by_head, a->tail_size ? a->n_heads * stack_pitch(larger(a->latent.key_size, a->head_size)) : 0);
        w.both =
            larger(w.both, layer->has_experts && layer->sharing == SHARED_APART ? config->n_embedding : 0);
        w.q = larger(w.q, query_width(layer));
        w.kv = larger(w.kv, kv_width(layer));
        w.attended = larger(w.attended, attention_width(layer));
        w.channels = larger(w.channels, delta_channels(&layer->delta));
        w.delta = larger(w.delta, delta_width(layer));
        w.delta_heads = larger(w.delta_heads, layer->delta.n_value_heads);
        w.mixer_out = larger(w.mixer_out, layer->post_mixer_norm ? config->n_embedding : 0);
        w.hidden = larger(w.hidden, layer->n_hidden);
        w.shared_score = larger(w.shared_score, is_shared);
        w.ffn_out = larger(w.ffn_out, layer->post_ffn_norm || is_shared ? config->n_embedding : 0);
    }
    return w;
}

static float *take_rows(struct arena *arena, size_t n_rows, size_t width)
{
    return arena_take(arena, n_rows * width * sizeof(float));
}

static void lay_out_activations(struct arena *arena, struct scratch *s, const struct dimensions *dims,
                                struct widths w, bool is_last)
{
    const struct config *config = dims->config;
    size_t n_rows = dims->largest_step.max_rows;
    struct arena attention = *arena, delta_net = *arena, ffn = *arena, end = *arena;
    struct arena connection = *arena, ngram = *arena, mtp = *arena;

    s->attention.q = take_rows(&attention, n_rows, w.q);
    s->attention.k = take_rows(&attention, n_rows, w.kv);
    s->attention.v = take_rows(&attention, n_rows, w.kv);
    s->attention.gate = take_rows(&attention, n_rows, w.gate);
    s->attention.q_down = take_rows(&attention, n_rows, w.q_down);
    s->attention.heads = take_rows(&attention, n_rows, w.heads);
    s->attention.q_tails = take_rows(&attention, n_rows, w.q_tails);
    s->attention.mixed = take_rows(&attention, n_rows, w.attended);
    s->attention.out = take_rows(&attention, n_rows, w.mixer_out);
    s->attention.index_q = take_rows(&attention, n_rows, w.index_q);
    s->attention.index_k = take_rows(&attention, n_rows, w.index_k);
    s->attention.chosen = arena_take(&attention, n_rows * w.chosen * sizeof(int32_t));

    size_t streams_width = config->n_streams ? config->residual_width : 0;
    s->connection.normed = take_rows(&connection, n_rows, streams_width);
    s->connection.down = take_rows(&connection, n_rows, config->blend_rank);
    s->connection.gates = take_rows(&connection, n_rows, streams_width);
    s->ngram.keys = take_rows(&ngram, n_rows, streams_width);
    s->ngram.values = take_rows(&ngram, n_rows, streams_width ? config->n_embedding : 0);

    s->mtp.embedded = take_rows(&mtp, n_rows, w.joined ? config->n_embedding : 0);
    s->mtp.joined = take_rows(&mtp, n_rows, w.joined);
    mtp.used = larger(larger(mtp.used, attention.used), connection.used);
    s->mtp.x = take_rows(&mtp, n_rows, w.joined / 2);

    s->delta_net.qkv = take_rows(&delta_net, n_rows, w.channels);
    s->delta_net.z = take_rows(&delta_net, n_rows, w.delta);
    s->delta_net.alpha = take_rows(&delta_net, n_rows, w.delta_heads);
    s->delta_net.beta = take_rows(&delta_net, n_rows, w.delta_heads);
    s->delta_net.mixed = take_rows(&delta_net, n_rows, w.delta);
    s->delta_net.out = take_rows(&delta_net, n_rows, w.mixer_out);

    s->ffn.gate = take_rows(&ffn, n_rows, w.hidden);
    s->ffn.up = take_rows(&ffn, n_rows, w.hidden);
    s->ffn.scores = take_rows(&ffn, n_rows, config->experts.n_experts);
    s->ffn.guessed_scores = take_rows(&ffn, NARROW_ROWS, config->experts.n_experts);
    s->ffn.shared_scores = take_rows(&ffn, n_rows, w.shared_score);
    s->ffn.out = take_rows(&ffn, n_rows, w.ffn_out);
    s->ffn.both = take_rows(&ffn, n_rows, w.both);

    s->end.to_layers = take_rows(arena, n_rows, layer_embeddings_width(config));
    if (is_last) {
        s->end.logits = take_rows(&end, dims->largest_step.max_logit_rows, config->n_vocab);
        s->end.normed = take_rows(&end, n_rows, config->n_embedding);
        s->end.sums = take_rows(&end, dims->largest_step.max_spans, config->n_embedding);
    }
    arena->used = larger(larger(larger(mtp.used, delta_net.used), larger(ffn.used, end.used)), arena->used);
}

static size_t workspace_bytes(const struct dimensions *dims, const struct device *device, size_t widest_input,
                              bool is_last)
{
    const struct op_table *ops = device->ops;
    const struct config *config = dims->config;
    struct step_shape most = dims->largest_step;
    size_t bytes = ops->matmul_scratch_bytes(most.max_rows, (int32_t)widest_input);
    for (const struct cache_entry *e = dims->caches.entries;
         e < dims->caches.entries + dims->caches.n_entries; e++)
        if (e->is_plain) {
            int32_t block_size = config->layers[e->layer].attention.indexer.sparsity.block_size;
            bytes = larger(bytes, ops->index_scratch_bytes(most.max_rows, dims->pages_per_slot *
                                                                              (PAGE_TOKENS / block_size)));
        } else if (e->kind != CACHE_STATE)
            bytes = larger(bytes, ops->attention_scratch_bytes(device, &e->shape, most.max_rows));
    if (config->experts.n_experts)
        bytes = larger(bytes, ops->experts_scratch_bytes(&config->experts, most.max_rows));
    return larger(
        bytes, is_last ? ops->sample_scratch_bytes(most.max_spans, most.max_logit_rows, config->n_vocab) : 0);
}

void lay_out_scratch(struct arena *arena, struct scratch *s, const struct dimensions *dims,
                     const struct device *device, struct stage_range range, struct route route)
{
    const struct config *config = dims->config;
    struct step_shape most = dims->largest_step;
    struct widths w = measure_widths(config, dims->has_mtp && range.is_last);
    size_t widest_input = larger(larger(larger(larger(config->residual_width, config->blend_rank), w.joined),
                                        larger(w.hidden, w.q_down)),
                                 larger(larger(w.attended, w.heads), w.delta));
    size_t crossing_width = config->residual_width + layer_embeddings_width(config);

    s->descriptor = arena_take(arena, step_bytes(most));
    s->descriptor_inbox = arena_take(arena, step_bytes(most));
    s->results = arena_take(arena, most.max_outputs * sizeof *s->results);
    s->top_logprobs = arena_take(arena, sizeof *s->results * most.max_outputs * MAX_TOP_LOGPROBS);
    if (config->n_streams) {
        s->block.read = take_rows(arena, most.max_rows, config->n_embedding);
        s->block.written = take_rows(arena, most.max_rows, config->n_embedding);
        s->block.scores = take_rows(arena, most.max_rows, config->n_streams);
    }
    if (config->ngrams.longest) {
        s->ngrams = take_rows(arena, most.max_rows, config->n_embedding);
        s->ngrams_inbox =
            range.is_first && range.is_last ? NULL : take_rows(arena, most.max_rows, config->n_embedding);
    }
    if (w.joined) {
        s->n_joined = arena_take(arena, sizeof *s->n_joined);
        s->drafts = arena_take(arena, MAX_DRAFTS * sizeof *s->drafts);
        s->draft_descriptor = arena_take(
            arena, step_bytes((struct step_shape){NARROW_ROWS, NARROW_ROWS, .max_outputs = NARROW_ROWS}));
    }
    s->residual = take_rows(arena, most.max_rows, crossing_width);
    s->inbox = range.is_first ? NULL : take_rows(arena, most.max_rows, crossing_width);
    s->outbox = range.is_last ? NULL : take_rows(arena, most.max_rows, crossing_width);
    s->reduced = take_rows(arena,
                           most.max_rows * larger(1, config->experts.n_used) +
                               (size_t)config->experts.n_experts * MAX_FILLERS,
                           dims->max_rank);
    s->formed = dims->fuses ? NULL : take_rows(arena, most.max_rows, widest_input);
    if (config->experts.n_experts)
        s->choices = arena_take(arena, device->ops->choices_bytes(&config->experts, most.max_rows));
    s->workspace =
        arena_take(arena, workspace_bytes(dims, device, larger(widest_input, w.by_head), range.is_last));
    /* Every matrix has the embedding on one side. The output matrix goes in pieces. */
    size_t widest = larger(widest_input, larger(w.q, w.channels));
    bool uses_blas = route.tensor_rows && most.max_rows >= F16_TENSOR_ROWS;
    s->blas_bytes = uses_blas ? device->ops->card->blas_memory_bytes(widest * config->n_embedding) : 0;
    s->blas_memory = arena_take(arena, s->blas_bytes);
    lay_out_activations(arena, s, dims, w, range.is_last);
}

#include "engine/plan/costs.h"

#include "engine/plan/offload.h"

#include <math.h>

/* For each position that a token sees, in layer_work's unit. */
static double attention_work(const struct layer_config *layer)
{
    return 2 * (2.0 * attention_width(layer) + layer->attention.n_heads * layer->attention.tail_size);
}

/* Sparse attention sees only so many positions, but its indexer all. Both are in FP32. */
static double position_work(const struct layer_config *layer)
{
    const struct indexer_config *indexer = &layer->attention.indexer;
    return indexer->n_heads ? 4.0 * indexer->n_heads * indexer->head_size / indexer->sparsity.block_size
                            : attention_work(layer);
}

static double attention_weights(const struct layer_config *layer, double width)
{
    const struct attention_config *a = &layer->attention;
    if (!a->tail_size)
        return width * (query_width(layer) + (a->kv_distance ? 0 : 2.0 * kv_width(layer)) +
                        (1.0 + a->has_gate_matrix) * attention_width(layer));
    double rank = a->latent.query_rank, n_keys = a->latent.key_size, n_values = a->latent.value_size;
    return width * (rank + kv_width(layer)) +
           a->n_heads * ((rank > 0 ? rank : width) * (n_keys + a->tail_size) +
                         (n_keys + n_values) * a->head_size + n_values * width);
}

double layer_work(const struct config *config, const struct layer_config *layer, int32_t n_context)
{
    struct experts_shape experts = layer->has_experts ? config->experts : (struct experts_shape){0};
    double n_hidden = layer->n_hidden + (double)experts.n_used * experts.n_hidden;
    double n_matrix_rows = 3 * n_hidden + 4.0 * experts.n_experts + 2.0 * config->layer_embedding_size,
           mixing;
    if (layer->mixer == MIXER_DELTA_NET) {
        n_matrix_rows += (double)delta_channels(&layer->delta) + 2.0 * delta_width(layer);
        mixing = 4 * 4.0 * delta_width(layer) * layer->delta.head_size;
    } else {
        double n_tokens = fmin(n_context, TYPICAL_PROMPT);
        double most_seen = layer->attention.window ? fmin(layer->attention.window, n_tokens) : n_tokens;
        mixing = attention_weights(layer, config->n_embedding) +
                 position_work(layer) * most_seen * (1 - most_seen / n_tokens / 2);
    }
    struct sparsity sparsity = layer->attention.indexer.sparsity;
    mixing += 2 * attention_work(layer) * sparsity.n_chosen * sparsity.block_size;
    n_matrix_rows += 4.0 * config->n_streams * config->blend_rank;
    return n_matrix_rows * config->n_embedding + mixing;
}

struct row_cost measure_row_cost(const struct plan *plan, const struct config *config)
{
    /* In layer_work's unit, for each SM. It takes an H200 about 0.2 s; unmeasured on Volta. */
    const double short_step = 6.7e10;
    struct row_cost cost = {0};
    /* Any step with many rows fetches all the offloaded experts, so a shorter one would take no less time. */
    if (plan->n_offloaded || !is_on(&plan->settings.selection, SELECT_SHORT_STEPS))
        return cost;
    for (const struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++) {
        double budget = short_step * stage->device->n_cores;
        for (int32_t l = stage->range.first_layer; l < stage->range.end_layer; l++) {
            const struct layer_config *layer = &config->layers[l];
            bool sees_all = layer->mixer == MIXER_ATTENTION && !layer->attention.window;
            cost.fixed += layer_work(config, layer, sees_all ? 1 : TYPICAL_PROMPT) / budget;
            cost.per_position += sees_all ? position_work(layer) / budget : 0;
        }
    }
    return cost;
}

/* A decode's step takes as long as reading its weights and keys does. */
struct drafters measure_drafters(const struct plan *plan, const struct dimensions *dims)
{
    /* Of a further row in a narrow step, on an H200. In a mixture it also reads experts of its own. */
    const double dense_row = 0.1, mixture_row = 0.16, bytes_a_weight = 0.6;
    const struct config *config = dims->config;
    struct rare_tokens rare = rare_tokens_of(config);
    double n_weights = (double)config->n_vocab * config->n_embedding, key_bytes = 0;
    for (int32_t l = 0; l < config->n_layers; l++)
        n_weights += layer_work(config, &config->layers[l], 1);
    for (const struct cache_entry *e = dims->caches.entries;
         e < dims->caches.entries + dims->caches.n_entries; e++) {
        int32_t block_size = config->layers[e->layer].attention.indexer.sparsity.block_size;
        if (e->kind == CACHE_PAGED && !e->window && (e->is_plain || !block_size))
            key_bytes += (double)e->item_bytes / PAGE_TOKENS / max(1, block_size);
    }
    double n_mtp_weights =
        layer_work(config, &config->layers[config->n_layers], 1) +
        (2.0 * config->n_embedding + config->n_vocab - (rare.end - rare.first)) * config->n_embedding;

    /* Experts that a row must fetch from the host take the same time in any step. They are about a third of a
     * decode's bytes, and the best link is 70 times slower than a V100's memory. */
    double row = config->experts.n_experts ? mixture_row : dense_row;
    if (plan->n_offloaded) {
        double fetch =
            70.0 / 3 * count_missing_experts(plan, config) / config->experts.n_experts / config->n_layers;
        row = (row + fetch) / (1 + fetch);
    }
    return (struct drafters){.uses_mtp = plan->settings.uses_mtp,
                             .looks_up = plan->settings.looks_up,
                             .is_fixed = plan->settings.draft_depth > 0,
                             .row_cost = (float)row,
                             .draft_cost = (float)(n_mtp_weights / n_weights),
                             .position_cost = (float)(key_bytes / bytes_a_weight / n_weights),
                             .first_rare = rare.first,
                             .end_of_rare = rare.end};
}

bool is_bound_by_links(const struct plan *plan, const struct config *config)
{
    const double sm_rate = 2.2e11; /* in layer_work's unit a second, projected for a Volta */
    double work = 0, n_sms = 0;
    for (int32_t l = 0; l < config->n_layers; l++)
        work += layer_work(config, &config->layers[l], TYPICAL_PROMPT);
    for (int s = 0; s < plan->n_stages; s++)
        n_sms += plan->stages[s].device->n_cores;
    /* A residual comes in and goes out on the link of a stage that has two neighbours. */
    double bytes = (double)min(plan->n_stages - 1, 2) * config->residual_width * sizeof(float);
    return !plan->stages[0].route.tensor_rows && bytes / CMP_LINK > 2 * work / (n_sms * sm_rate);
}

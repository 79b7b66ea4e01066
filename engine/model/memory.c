#include "engine/model/memory.h"

enum {
    USUAL_OUTPUTS = 128,
    USUAL_PREFIXES = 128,
    USUAL_SNAPSHOTS = 8, /* each has a recurrent state, of 50 MiB in a 9B, or windows */
    MIN_SNAPSHOTS = 2,   /* what a conversation uses */
    USUAL_WINDOWS_BYTES = 1 << 30,
    MAX_LOGITS_BYTES = 256 << 20, /* past this, decodes take turns */
};

static size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static int32_t usual_prefixes(const struct config *config)
{
    if (!config->window)
        return config->n_recurrent_layers ? USUAL_SNAPSHOTS : USUAL_PREFIXES;
    size_t token_bytes = 2 * type_bytes(TYPE_F16, kv_width(config)) * config->n_local_layers;
    size_t n_fitting = USUAL_WINDOWS_BYTES / token_bytes / config->window;
    return (int32_t)larger(MIN_SNAPSHOTS, smaller(USUAL_SNAPSHOTS, n_fitting));
}

/* 0 in a short context, where the pool's pages, which slots share, take less memory than a ring for each. */
static int32_t choose_ring_pages(const struct capacity *capacity)
{
    int32_t even_share = capacity->max_rows / capacity->max_running;
    int32_t span = min(capacity->max_rows, max(MIN_RING_SPAN, even_share));
    int32_t n_pages = pages_for(capacity->window) + pages_for(span);
    bool is_smaller =
        n_pages < capacity->pages_per_slot && (int64_t)n_pages * capacity->n_slots < capacity->n_pages;
    return capacity->window && is_smaller ? n_pages : 0;
}

struct dimensions dimensions_of(const struct config *config, const struct context_settings *settings,
                                int32_t n_stop_tokens)
{
    size_t n_outputs = larger(USUAL_OUTPUTS, settings->n_parallel);
    n_outputs = smaller(n_outputs, MAX_LOGITS_BYTES / (config->n_vocab * sizeof(float)));
    bool is_recurrent = config->n_recurrent_layers > 0;
    int32_t n_prefixes = settings->n_prefixes < 0 ? usual_prefixes(config) : settings->n_prefixes;
    /* Each further sequence may leave one more page partly empty. So may a snapshot's prefix, which
     * should survive a sequence that reserves the whole context. */
    int32_t n_partial_pages = settings->n_parallel - 1 + (is_recurrent || config->window ? n_prefixes : 0);
    struct capacity capacity = {.n_slots = settings->n_parallel + n_prefixes,
                                .n_pages = pages_for(settings->n_context) + n_partial_pages,
                                .pages_per_slot = pages_for(settings->n_context),
                                .max_rows = settings->chunk_rows,
                                .max_outputs = (int32_t)smaller(n_outputs, settings->chunk_rows),
                                .max_running = settings->n_parallel,
                                .is_recurrent = is_recurrent,
                                .window = config->window};
    capacity.ring_pages = choose_ring_pages(&capacity);
    return (struct dimensions){config, *settings, capacity,
                               config_attention(config, settings->key_type, settings->value_type),
                               n_stop_tokens};
}

int32_t min_frames(const struct experts_shape *shape, int32_t n_layers, int32_t chunk_rows)
{
    if (fetches_ahead(shape, chunk_rows))
        return min(n_layers, 2) * shape->n_experts;
    return min(n_layers, 1) * min(shape->n_experts, chunk_rows * shape->n_used);
}

void lay_out_expert_cache(struct arena *arena, struct expert_cache *expert_cache,
                          const struct experts_shape *experts, struct expert_cache_shape shape)
{
    *expert_cache = (struct expert_cache){.frame_bytes = shape.frame_bytes, .n_frames = shape.n_frames};
    if (!shape.n_layers)
        return;
    size_t max_frames = (size_t)shape.n_layers * experts->n_experts; /* so that a slot costs only its bytes */
    expert_cache->state = arena_take(arena, sizeof *expert_cache->state);
    expert_cache->frame_of = arena_take(arena, max_frames * sizeof *expert_cache->frame_of);
    expert_cache->holders = arena_take(arena, max_frames * sizeof *expert_cache->holders);
    expert_cache->ranks = arena_take(arena, max_frames * sizeof *expert_cache->ranks);
    expert_cache->frames = arena_take(arena, shape.n_frames * shape.frame_bytes);
}

void lay_out_cache(struct arena *arena, struct layer_cache *cache, const struct dimensions *dims,
                   int32_t layer)
{
    const struct attention_shape *shape = &dims->attention;
    size_t n_slots = dims->capacity.n_slots;
    size_t n_pages =
        has_rings(dims, layer) ? n_slots * dims->capacity.ring_pages : (size_t)dims->capacity.n_pages;
    *cache = (struct layer_cache){0};
    if (dims->config->is_recurrent[layer]) {
        cache->state = arena_take(arena, n_slots * delta_state_floats(&dims->config->delta) * sizeof(float));
    } else {
        cache->keys = arena_take(arena, n_pages * kv_page_bytes(shape, shape->key_type));
        cache->values = arena_take(arena, n_pages * kv_page_bytes(shape, shape->value_type));
    }
}

void lay_out_tables(struct arena *arena, struct tables *tables, const struct dimensions *dims, bool is_last)
{
    size_t n_pages = dims->capacity.n_pages, n_slots = dims->capacity.n_slots;
    *tables = (struct tables){0};
    tables->counters = arena_take(arena, sizeof *tables->counters);
    tables->rope_turns = arena_take(arena, dims->config->n_rope_pairs * sizeof(uint64_t));
    tables->page_table = arena_take(arena, n_slots * dims->capacity.pages_per_slot * sizeof(int32_t));
    if (dims->config->window)
        tables->local_rope_turns = arena_take(arena, dims->config->n_rope_pairs * sizeof(uint64_t));
    if (dims->capacity.ring_pages)
        tables->ring_table = arena_take(arena, n_slots * dims->capacity.pages_per_slot * sizeof(int32_t));
    tables->last_sampled = arena_take(arena, n_slots * sizeof(int32_t));
    if (is_last) {
        tables->stop_tokens = arena_take(arena, dims->n_stop_tokens * sizeof(int32_t));
        tables->tokens = arena_take(arena, n_pages * PAGE_TOKENS * sizeof(int32_t));
    }
}

static float *take_rows(struct arena *arena, size_t n_rows, size_t width)
{
    return arena_take(arena, n_rows * width * sizeof(float));
}

static void lay_out_activations(struct arena *arena, struct scratch *scratch, const struct dimensions *dims,
                                bool is_last)
{
    const struct config *config = dims->config;
    size_t n_rows = dims->capacity.max_rows;
    struct arena attention = *arena, delta_net = *arena, ffn = *arena, end = *arena;

    scratch->attention.q = take_rows(&attention, n_rows, query_width(config));
    scratch->attention.k = take_rows(&attention, n_rows, kv_width(config));
    scratch->attention.v = take_rows(&attention, n_rows, kv_width(config));
    scratch->attention.mixed = take_rows(&attention, n_rows, attention_width(config));
    if (config->architecture->is_gemma)
        scratch->attention.out = take_rows(&attention, n_rows, config->n_embedding);

    scratch->delta_net.qkv = take_rows(&delta_net, n_rows, delta_channels(&config->delta));
    scratch->delta_net.z = take_rows(&delta_net, n_rows, delta_width(config));
    scratch->delta_net.alpha = take_rows(&delta_net, n_rows, config->delta.n_value_heads);
    scratch->delta_net.beta = take_rows(&delta_net, n_rows, config->delta.n_value_heads);
    scratch->delta_net.mixed = take_rows(&delta_net, n_rows, delta_width(config));

    scratch->ffn.gate = take_rows(&ffn, n_rows, config->n_feed_forward);
    scratch->ffn.up = take_rows(&ffn, n_rows, config->n_feed_forward);
    scratch->ffn.scores = take_rows(&ffn, n_rows, config->experts.n_experts);
    if (has_shared_expert(config))
        scratch->ffn.shared_scores = take_rows(&ffn, n_rows, 1);
    if (has_shared_expert(config) || config->architecture->is_gemma)
        scratch->ffn.out = take_rows(&ffn, n_rows, config->n_embedding);

    if (is_last) {
        scratch->end.logits = take_rows(&end, dims->capacity.max_outputs, config->n_vocab);
        scratch->end.normed = take_rows(&end, n_rows, config->n_embedding);
        scratch->end.sums = take_rows(&end, largest_shape(&dims->capacity).max_spans, config->n_embedding);
    }
    arena->used = larger(larger(attention.used, delta_net.used), larger(ffn.used, end.used));
}

void lay_out_scratch(struct arena *arena, struct scratch *scratch, const struct dimensions *dims,
                     const struct device *device, struct stage_range range, struct route route)
{
    const struct config *config = dims->config;
    const struct op_table *ops = device->ops;
    struct step_shape most = largest_shape(&dims->capacity);
    size_t widest_input = larger(larger(config->n_embedding, config->n_feed_forward),
                                 larger(attention_width(config), delta_width(config)));
    size_t workspace_bytes = ops->matmul_scratch_bytes(most.max_rows, (int32_t)widest_input);
    workspace_bytes =
        larger(workspace_bytes, ops->attention_scratch_bytes(device, &dims->attention, most.max_rows));
    if (config->experts.n_experts)
        workspace_bytes =
            larger(workspace_bytes, ops->experts_scratch_bytes(&config->experts, most.max_rows));
    if (range.is_last)
        workspace_bytes = larger(
            workspace_bytes, ops->sample_scratch_bytes(most.max_spans, most.max_outputs, config->n_vocab));

    scratch->descriptor = arena_take(arena, step_bytes(most));
    scratch->descriptor_inbox = arena_take(arena, step_bytes(most));
    scratch->results = arena_take(arena, most.max_outputs * sizeof *scratch->results);
    scratch->top_logprobs =
        arena_take(arena, (size_t)most.max_outputs * MAX_TOP_LOGPROBS * sizeof *scratch->results);
    scratch->residual = take_rows(arena, most.max_rows, config->n_embedding);
    scratch->inbox = range.is_first ? NULL : take_rows(arena, most.max_rows, config->n_embedding);
    scratch->outbox = range.is_last ? NULL : take_rows(arena, most.max_rows, config->n_embedding);
    scratch->formed = is_on(&dims->settings.selection, SELECT_FUSION)
                          ? NULL
                          : take_rows(arena, most.max_rows, widest_input);
    if (config->experts.n_experts)
        scratch->ffn.choices = arena_take(arena, ops->choices_bytes(&config->experts, most.max_rows));
    scratch->workspace = arena_take(arena, workspace_bytes);
    /* Every matrix has the embedding on one side. The output matrix goes in pieces. */
    size_t widest = larger(widest_input, larger(query_width(config), delta_channels(&config->delta)));
    bool uses_blas = route.tensor_rows && most.max_rows >= route.tensor_rows;
    scratch->blas_bytes = uses_blas ? ops->card->blas_memory_bytes(widest * config->n_embedding) : 0;
    scratch->blas_memory = arena_take(arena, scratch->blas_bytes);
    lay_out_activations(arena, scratch, dims, range.is_last);
}

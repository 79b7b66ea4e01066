#include "engine/model/caches.h"

/* A state that is only a log, of rows as wide as the residual. */
static void list_log(struct cache_list *list, const struct config *config, int32_t l, int32_t n_settled,
                     struct cache_options options)
{
    size_t row_bytes = config->residual_width * sizeof(float),
           half_bytes = (n_settled + options.max_logged) * row_bytes;
    list->entries[list->n_entries++] = (struct cache_entry){
        l, CACHE_STATE, 2 * half_bytes, .half_bytes = half_bytes, .settled_bytes = n_settled * row_bytes};
}

static void list_layer(struct cache_list *list, const struct config *config, int32_t l,
                       struct cache_options options)
{
    const struct layer_config *layer = &config->layers[l];
    if (layer->mixer == MIXER_DELTA_NET) {
        list->entries[list->n_entries++] = (struct cache_entry){
            l, CACHE_STATE, delta_state_floats(&layer->delta, options.max_logged) * sizeof(float),
            .half_bytes = delta_log_floats(&layer->delta, options.max_logged) * sizeof(float),
            .settled_bytes = delta_log_floats(&layer->delta, 0) * sizeof(float)};
        list->has_state = true;
    } else if (!layer->attention.kv_distance) {
        struct cache_entry entry = {
            l, CACHE_PAGED,
            .shape = attention_shape_of(&layer->attention, options.key_type, options.value_type),
            .window = layer->attention.window};
        for (int i = 0; i < (entry.shape.tail_size ? 1 : 2); i++) {
            entry.holds_values = i;
            entry.item_bytes = kv_page_bytes(&entry.shape, i ? options.value_type : options.key_type);
            list->entries[list->n_entries++] = entry;
        }
        entry = (struct cache_entry){l, CACHE_PAGED, .shape = indexer_shape_of(&layer->attention.indexer),
                                     .is_plain = true};
        entry.item_bytes = kv_page_bytes(&entry.shape, TYPE_F16);
        if (entry.item_bytes)
            list->entries[list->n_entries++] = entry;
    }
    if (layer->has_ngrams) {
        list_log(list, config, l, (CONV_TAPS - 1) * config->ngrams.longest, options);
        list->has_state = true;
    }
}

void list_caches(struct cache_list *list, const struct config *config, struct cache_options options)
{
    *list = (struct cache_list){0};
    for (int32_t l = 0; l < config->n_layers; list->first[++l] = list->n_entries)
        list_layer(list, config, l, options);
    if (options.has_mtp) { /* beside its keys and values, it keeps the model's last hidden states */
        list_layer(list, config, config->n_layers, options);
        list_log(list, config, config->n_layers, 1, options);
    }
    list->first[config->n_layers + 1] = list->n_entries;
}

void lay_out_caches(struct arena *arena, struct dimensions *dims, int32_t layer)
{
    const size_t n_items[] = {[CACHE_PAGED] = dims->n_pages,
                              [CACHE_RING] = (size_t)dims->n_slots * dims->ring_pages,
                              [CACHE_STATE] = dims->n_slots};
    for (int32_t i = dims->caches.first[layer]; i < dims->caches.first[layer + 1]; i++) {
        struct cache_entry *entry = &dims->caches.entries[i];
        entry->data = arena_take(arena, n_items[entry->kind] * entry->item_bytes);
    }
}

void lay_out_tables(struct arena *arena, struct tables *tables, const struct dimensions *dims, bool is_last)
{
    size_t page_table_bytes = sizeof(int32_t) * dims->n_slots * dims->pages_per_slot;
    *tables = (struct tables){0};
    tables->counters = arena_take(arena, sizeof *tables->counters);
    for (int32_t r = 0; r < dims->config->n_ropes; r++)
        tables->frequencies[r] = arena_take(arena, dims->config->ropes[r].n_pairs * sizeof(uint64_t));
    tables->page_table = arena_take(arena, page_table_bytes);
    if (dims->ring_pages)
        tables->ring_table = arena_take(arena, page_table_bytes);
    tables->next_tokens = arena_take(arena, sizeof(int32_t) * dims->n_slots * NARROW_ROWS);
    if (is_last) {
        tables->stop_tokens = arena_take(arena, dims->n_stop_tokens * sizeof(int32_t));
        tables->filters = arena_take(arena, dims->filters_bytes);
        tables->bases =
            arena_take(arena, sizeof(uint32_t) * dims->n_bases * mask_words(dims->config->n_vocab));
        tables->tokens = arena_take(arena, sizeof(int32_t) * dims->n_pages * PAGE_TOKENS);
    }
    struct rare_tokens rare = rare_tokens_of(dims->config);
    if (is_last && dims->has_mtp && rare.first < rare.end)
        tables->common_logits = arena_take(arena, dims->config->n_vocab * sizeof(float));
}

struct rare_tokens rare_tokens_of(const struct config *config)
{
    enum { N_COMMON = 98304, N_CONTROL = 512 };
    if (config->n_vocab < N_COMMON * 3 / 2)
        return (struct rare_tokens){0};
    return (struct rare_tokens){N_COMMON, (config->n_vocab - N_CONTROL) / MATRIX_CUT_ROWS * MATRIX_CUT_ROWS};
}

void lay_out_expert_cache(struct arena *arena, struct expert_cache *cache,
                          const struct experts_shape *experts, struct expert_cache_shape shape)
{
    *cache = (struct expert_cache){.frame_bytes = shape.frame_bytes, .n_frames = shape.n_frames};
    if (!shape.n_layers)
        return;
    size_t max_frames =
        (size_t)shape.n_layers * experts->n_experts; /* so that a frame costs only its bytes */
    cache->state = arena_take(arena, sizeof *cache->state);
    cache->frame_of = arena_take(arena, max_frames * sizeof *cache->frame_of);
    cache->holders = arena_take(arena, max_frames * sizeof *cache->holders);
    cache->ranks = arena_take(arena, max_frames * sizeof *cache->ranks);
    cache->frames = arena_take(arena, shape.n_frames * shape.frame_bytes);
}

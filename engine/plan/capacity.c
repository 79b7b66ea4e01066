#include "engine/plan/capacity.h"

#include "sched/filters.h"

enum {
    USUAL_LOGIT_ROWS = 128,
    USUAL_PREFIXES = 128,
    USUAL_SNAPSHOTS = 8, /* each has a recurrent state, of 50 MiB in a 9B, or windows */
    MIN_SNAPSHOTS = 2,   /* what a conversation uses */
    USUAL_WINDOWS_BYTES = 1 << 30,
    MAX_LOGITS_BYTES = 256 << 20, /* past this, even a step's decodes go in several pieces */
};

/* A prefix of shared pages costs nothing of its own, but one with states or windows does. */
static int32_t usual_prefixes(const struct cache_list *list)
{
    size_t window_bytes = 0;
    for (const struct cache_entry *entry = list->entries; entry < list->entries + list->n_entries; entry++)
        window_bytes += kv_page_bytes(&entry->shape, TYPE_F16) / PAGE_TOKENS * entry->window;
    if (!window_bytes)
        return list->has_state ? USUAL_SNAPSHOTS : USUAL_PREFIXES;
    return max(MIN_SNAPSHOTS, min(USUAL_SNAPSHOTS, (int32_t)(USUAL_WINDOWS_BYTES / window_bytes)));
}

int32_t count_prefixes(const struct config *config, const struct context_settings *settings)
{
    struct cache_list list;
    list_caches(&list, config,
                (struct cache_options){settings->key_type, .value_type = settings->value_type});
    return settings->n_prefixes < 0 ? usual_prefixes(&list) : settings->n_prefixes;
}

/* 0 in a short context, where pages that the slots share take less memory than a ring for each. */
static int32_t choose_ring_pages(const struct capacity *capacity)
{
    int32_t even_share = capacity->max_rows / capacity->max_running;
    int32_t span = min(capacity->max_rows, max(MIN_RING_SPAN, even_share));
    int32_t n_pages = pages_for(capacity->window) + pages_for(span);
    bool is_smaller =
        n_pages < capacity->pages_per_slot && (int64_t)n_pages * capacity->n_slots < capacity->n_pages;
    return capacity->window && is_smaller ? n_pages : 0;
}

struct capacity size_capacity(struct dimensions *dims, const struct blueprint *model,
                              const struct context_settings *settings)
{
    const struct config *config = model->config;
    int32_t max_drafts = settings->draft_depth ? min(settings->draft_depth, MAX_DRAFTS) : MAX_DRAFTS;
    max_drafts = settings->uses_mtp || settings->looks_up ? max_drafts : 0;
    dims->max_logged = max(1, max_drafts); /* a row that runs ahead is logged too */
    dims->has_mtp = settings->uses_mtp;
    dims->max_rank = model->adapters.greatest_rank;
    list_caches(
        &dims->caches, config,
        (struct cache_options){settings->key_type, settings->value_type, dims->max_logged, dims->has_mtp});
    int32_t logit_rows = min(max(USUAL_LOGIT_ROWS, settings->n_parallel),
                             MAX_LOGITS_BYTES / (int32_t)sizeof(float) / config->n_vocab);
    int32_t n_prefixes = settings->n_prefixes < 0 ? usual_prefixes(&dims->caches) : settings->n_prefixes;
    struct capacity capacity = {.n_slots = settings->n_parallel + n_prefixes,
                                .pages_per_slot = pages_for(settings->n_context),
                                .max_rows = settings->chunk_rows,
                                .max_logit_rows = min(logit_rows, settings->chunk_rows),
                                .max_running = settings->n_parallel,
                                .is_recurrent = dims->caches.has_state,
                                .window = widest_window(config),
                                .max_drafts = max_drafts};
    /* Each further sequence may leave one more page partly empty. So may a snapshot's prefix, which should
     * survive a sequence that fills the whole context. */
    capacity.n_pages = capacity.pages_per_slot + settings->n_parallel - 1 +
                       (capacity.is_recurrent || capacity.window ? n_prefixes : 0);
    capacity.ring_pages = choose_ring_pages(&capacity);
    for (int32_t i = 0; capacity.ring_pages && i < dims->caches.n_entries; i++)
        if (dims->caches.entries[i].window)
            dims->caches.entries[i].kind = CACHE_RING;

    dims->config = config;
    dims->n_slots = capacity.n_slots;
    dims->n_pages = capacity.n_pages;
    dims->pages_per_slot = capacity.pages_per_slot;
    dims->ring_pages = capacity.ring_pages;
    dims->largest_step = largest_shape(&capacity);
    dims->n_stop_tokens = model->n_stop_tokens;
    dims->n_bases = count_bases(&capacity);
    dims->filters_bytes = filters_bytes(&capacity);
    dims->guesses_experts = is_on(&settings->selection, SELECT_GUESS_EXPERTS);
    dims->fuses = is_on(&settings->selection, SELECT_FUSION);
    dims->skips_unit_rescale = is_on(&settings->selection, SELECT_UNIT_RESCALE);
    dims->times_operations = settings->time_operations;
    return capacity;
}

/* Moves a prefix between the stages' caches and a state file, which knows neither stages nor back ends. */
#include "engine/model/digest.h"
#include "engine/runtime/context.h"
#include "engine/runtime/options.h"
#include "engine/runtime/state_file.h"
#include "kernels/kv_blocks.h"

#include <stdlib.h>

static enum status find_fingerprint(uint64_t *fingerprint, const voltaic_model *model, struct error *err)
{
    /* Threads that race here store the same value. */
    _Atomic uint64_t *known = (_Atomic uint64_t *)&model->fingerprint;
    *fingerprint = *known;
    if (*fingerprint)
        return STATUS_OK;
    if (model_fingerprint(fingerprint, &model->file, model->architecture, err))
        return blame_file(model->path, err);
    if (hash_adapters(fingerprint, &model->blueprint.adapters, err))
        return err->status;
    *known = *fingerprint;
    return STATUS_OK;
}

/* The first position that the file has of an entry: with a window, the first that the last token saw. */
static int32_t first_saved(int32_t window, int32_t n_tokens)
{
    return window ? max(0, n_tokens - window) : 0;
}

static uint64_t expected_bytes(const struct config *config, const struct state_header *header)
{
    struct cache_list list;
    list_caches(&list, config,
                (struct cache_options){header->key_type, header->value_type,
                                       .has_mtp = header->version == STATE_WITH_MTP && config->may_have_mtp});
    int32_t n_tokens = (int32_t)header->n_tokens;
    uint64_t bytes = n_tokens * sizeof(int32_t);
    for (const struct cache_entry *entry = list.entries; entry < list.entries + list.n_entries; entry++)
        bytes += entry->kind == CACHE_STATE
                     ? entry->item_bytes - 2 * entry->half_bytes + entry->settled_bytes
                     : entry->item_bytes / PAGE_TOKENS * (n_tokens - first_saved(entry->window, n_tokens));
    return state_file_bytes(bytes);
}

static void open_for_model(struct state_file *file, const char *path, const voltaic_model *model)
{
    state_file_open(file, path);
    const struct state_header *header = &file->header;
    uint64_t fingerprint = 0;
    if (file->failure.status || find_fingerprint(&fingerprint, model, &file->failure))
        return;
    if (model->unrunnable.status || header->fingerprint != fingerprint)
        error_set(&file->failure, ERR_FORMAT,
                  "the state is from another model, or another quantization of it, or had other adapters");
    else if (!header->n_tokens || header->n_tokens > INT32_MAX || !cache_type_name(header->key_type) ||
             !cache_type_name(header->value_type) ||
             header->file_bytes != expected_bytes(&model->config, header))
        error_set(&file->failure, ERR_FORMAT, "the state file is damaged: its header does not fit the model");
}

/* ---- One walk over the caches, in the file's order, serves both directions ---- */

struct transfer {
    struct state_file *file;
    bool is_saving;
    const voltaic_context *context;
    const struct slots *slots;
    int32_t slot;
    struct queue *queue; /* of the stage at hand */
    void *native, *plain;
};

static void cross_link(const struct transfer *t, void *on_device, void *host, size_t n_bytes)
{
    const struct device_api *api = t->queue->device->api;
    if (t->file->failure.status)
        return;
    if (t->is_saving)
        api->download(t->queue, host, on_device, n_bytes);
    else
        api->upload(t->queue, on_device, host, n_bytes);
    api->queue_wait(t->queue, &t->file->failure);
}

static void move_bytes(const struct transfer *t, char *on_device, size_t n_bytes)
{
    if (!t->is_saving)
        state_file_read(t->file, t->plain, n_bytes);
    cross_link(t, on_device, t->plain, n_bytes);
    if (t->is_saving)
        state_file_write(t->file, t->plain, n_bytes);
}

/* The file has only the start of the log's current half, since a kept prefix has no pending row. */
static void move_state(const struct transfer *t, const struct cache_entry *entry)
{
    char *state = entry->data + t->slot * entry->item_bytes;
    size_t first_half = entry->item_bytes - 2 * entry->half_bytes;
    if (first_half)
        move_bytes(t, state, first_half);
    move_bytes(t, state + first_half + t->slots->at[t->slot].parity * entry->half_bytes,
               entry->settled_bytes);
}

/* Version 1 has quantized heads that were not spread. The native page is free to decode them into. */
static void spread_heads(const struct transfer *t, const struct cache_entry *entry, char *heads,
                         size_t n_bytes)
{
    enum tensor_type type = entry->holds_values ? entry->shape.value_type : entry->shape.key_type;
    size_t size = key_size(&entry->shape);
    for (size_t at = 0; is_spread(type) && at < n_bytes; at += type_bytes(type, size)) {
        decode_blocks(t->native, type, heads + at, size);
        hadamard(t->native, size);
        encode_head(heads + at, type, t->native, size);
    }
}

static void move_pages(const struct transfer *t, const struct cache_entry *entry)
{
    struct page_conversion conversion = {entry->is_plain ? t->plain : t->native, t->plain, entry->shape,
                                         entry->holds_values, t->is_saving};
    size_t page_bytes = entry->item_bytes;
    int32_t n_tokens = (int32_t)t->file->header.n_tokens, first = first_saved(entry->window, n_tokens);
    for (int32_t i = first / PAGE_TOKENS; i < pages_for(n_tokens) && !t->file->failure.status; i++) {
        int32_t index = entry->kind == CACHE_RING ? ring_page(&t->context->capacity, t->slot, i)
                                                  : pages_of(t->slots, t->slot)[i];
        int32_t start = max(0, first - i * PAGE_TOKENS), end = min(PAGE_TOKENS, n_tokens - i * PAGE_TOKENS);
        char *page = entry->data + index * page_bytes,
             *used = (char *)t->plain + page_bytes / PAGE_TOKENS * start;
        size_t n_used = page_bytes / PAGE_TOKENS * (end - start);
        if (t->is_saving)
            cross_link(t, page, conversion.native, page_bytes);
        else
            state_file_read(t->file, used, n_used);
        if (!t->is_saving && t->file->header.version == STATE_UNSPREAD)
            spread_heads(t, entry, used, n_used);
        if (!entry->is_plain)
            t->queue->device->ops->convert_page(&conversion);
        if (t->is_saving)
            state_file_write(t->file, used, n_used);
        else
            cross_link(t, page, conversion.native, page_bytes);
    }
}

/* What a file lacks of the MTP block's caches becomes zeros, which only make its drafts worse. */
static void clear_entry(const struct transfer *t, const struct cache_entry *entry)
{
    int32_t n_items = entry->kind == CACHE_STATE ? 1 : t->slots->at[t->slot].n_pages;
    for (int32_t i = 0; i < n_items; i++) {
        int32_t index = entry->kind == CACHE_STATE ? t->slot : pages_of(t->slots, t->slot)[i];
        t->queue->device->api->zero(t->queue, entry->data + index * entry->item_bytes, entry->item_bytes);
    }
}

static void move_stage(const struct transfer *t, const struct program *stage)
{
    const struct cache_list *list = &stage->dims->caches;
    for (int32_t i = list->first[stage->range.first_layer]; i < list->first[end_block(stage->range)]; i++) {
        const struct cache_entry *entry = &list->entries[i];
        if (entry->layer == stage->dims->config->n_layers && t->file->header.version != STATE_WITH_MTP)
            clear_entry(t, entry);
        else
            (entry->kind == CACHE_STATE ? move_state : move_pages)(t, entry);
    }
    /* The penalties read the tokens there. */
    for (int32_t i = 0; !t->is_saving && stage->range.is_last && i < t->slots->at[t->slot].n_pages; i++) {
        size_t first = (size_t)pages_of(t->slots, t->slot)[i] * PAGE_TOKENS;
        cross_link(t, stage->tables.tokens + first, t->slots->tokens + first, PAGE_TOKENS * sizeof(int32_t));
    }
}

static void move_caches(struct transfer t)
{
    const voltaic_model *model = t.context->model;
    const struct cache_list *list = &t.context->dims.caches;
    size_t n_bytes = 1;
    for (const struct cache_entry *entry = list->entries; entry < list->entries + list->n_entries; entry++)
        n_bytes = entry->item_bytes > n_bytes ? entry->item_bytes : n_bytes;
    t.native = calloc(1, n_bytes);
    t.plain = calloc(1, n_bytes);
    struct error *failure = &t.file->failure;
    if (!failure->status && (!t.native || !t.plain))
        error_set(failure, ERR_MEMORY, "out of memory for a layer's state");
    for (int s = 0; s < model->plan.n_stages && !failure->status; s++) {
        struct device *device = model->plan.stages[s].device;
        if (device->api->queue_open(device, &t.queue, failure))
            break;
        move_stage(&t, &t.context->programs[s]);
        device->api->queue_close(t.queue);
    }
    free(t.native);
    free(t.plain);
}

/* NULL if a device has failed. */
static struct slots *pause_context(voltaic_context *context, struct error *err)
{
    struct slots *slots = NULL;
    if (!context->failure.status)
        scheduler_pause(context->scheduler, &slots, &context->failure);
    return check_device(context, err) ? NULL : slots;
}

/* ---- Saving ---- */

static uint32_t earliest_version(const voltaic_context *context)
{
    if (context->dims.has_mtp)
        return STATE_WITH_MTP;
    return is_spread(context->settings.key_type) || is_spread(context->settings.value_type) ? STATE_SPREAD
                                                                                            : STATE_UNSPREAD;
}

voltaic_status voltaic_state_save(voltaic_context *context, voltaic_request kept, const char *path,
                                  voltaic_error *error)
{
    if (!context || !path)
        return refuse_null(error, __func__);
    struct error err;
    struct kept *found;
    struct slots *slots = find_kept(context, &found, kept, &err) ? NULL : pause_context(context, &err);
    if (!slots)
        return publish(error, err.status, &err);

    int32_t n_tokens = slots->at[found->slot].n_tokens;
    struct state_header header = {.version = earliest_version(context),
                                  .n_tokens = n_tokens,
                                  .key_type = context->settings.key_type,
                                  .value_type = context->settings.value_type};
    if (find_fingerprint(&header.fingerprint, context->model, &err))
        return publish(error, err.status, &err);
    header.file_bytes = expected_bytes(&context->model->config, &header);
    struct state_file file;
    state_file_create(&file, path, header);
    for (int32_t position = 0; position < n_tokens; position++)
        state_file_write(&file, &slots->tokens[row_index(slots, found->slot, position)], sizeof(int32_t));
    move_caches((struct transfer){&file, true, context, slots, .slot = found->slot});
    return publish(error, state_file_close(&file, &err), &err);
}

/* ---- Loading ---- */

static void check_room(struct state_file *file, const voltaic_context *context, const struct slots *slots)
{
    const struct state_header *header = &file->header;
    const struct context_settings *settings = &context->settings;
    if (header->key_type != settings->key_type || header->value_type != settings->value_type)
        error_set(&file->failure, ERR_FORMAT,
                  "the state needs `key_type` %s `value_type` %s, but the KV cache has %s and %s",
                  cache_type_name(header->key_type), cache_type_name(header->value_type),
                  cache_type_name(settings->key_type), cache_type_name(settings->value_type));
    else if ((int32_t)header->n_tokens > settings->n_context)
        error_set(&file->failure, ERR_LIMIT,
                  "a state of %u tokens does not fit a context of %d; raise `n_context`", header->n_tokens,
                  settings->n_context);
    else if (!slots->n_spare_slots || pages_for((int32_t)header->n_tokens) > slots->n_spare_pages)
        error_set(&file->failure, ERR_LIMIT,
                  "running requests and kept state leave no room for a state of %u tokens", header->n_tokens);
}

static int32_t shortest_saved_cut(const struct cache_list *list, int32_t n_tokens)
{
    int32_t n_kept = list->has_state ? n_tokens : 0;
    for (const struct cache_entry *entry = list->entries; entry < list->entries + list->n_entries; entry++)
        n_kept = max(n_kept, first_saved(entry->window, n_tokens) ? n_tokens - 1 : 0);
    return n_kept;
}

/* Returns a held slot, which is a prefix unless the file has failed. */
static int32_t load_prefix(struct state_file *file, const voltaic_context *context, struct slots *slots)
{
    int32_t slot = slot_take(slots), n_tokens = (int32_t)file->header.n_tokens;
    slot_grow(slots, slot, pages_for(n_tokens));
    for (int32_t position = 0, token = 0; position < n_tokens; position++) {
        state_file_read(file, &token, sizeof token);
        note_tokens(slots, slot, position, &token, 1);
    }
    move_caches((struct transfer){file, false, context, slots, .slot = slot});
    slots->at[slot].n_tokens = file->failure.status ? 0 : n_tokens;
    slots->at[slot].min_tokens = shortest_saved_cut(&context->dims.caches, n_tokens);
    slots->at[slot].is_explicit = slots->at[slot].is_loaded = true;
    slot_touch(slots, slot, true);
    return slot;
}

voltaic_status voltaic_state_load(voltaic_context *context, const char *path, voltaic_request *kept,
                                  voltaic_error *error)
{
    if (!context || !path)
        return refuse_null(error, __func__);
    struct error err;
    struct slots *slots = pause_context(context, &err);
    if (!slots)
        return publish(error, err.status, &err);
    struct kept *hold = calloc(1, sizeof *hold);
    if (!hold)
        return publish(error, fail(&err, ERR_MEMORY, "out of memory for a state"), &err);

    struct state_file file;
    open_for_model(&file, path, context->model);
    if (!file.failure.status)
        check_room(&file, context, slots);
    hold->slot = file.failure.status ? NO_SLOT : load_prefix(&file, context, slots);
    enum status status = state_file_close(&file, &err);
    if (!status && kept) {
        *kept = hold->id = ++context->last_id;
        LIST_INSERT_HEAD(&context->kept, hold, link);
        return VOLTAIC_OK;
    }
    if (hold->slot != NO_SLOT)
        slot_release(slots, hold->slot);
    free(hold);
    return publish(error, status, &err);
}

voltaic_status voltaic_state_describe(const voltaic_model *model, const char *path, voltaic_state_info *info,
                                      voltaic_error *error)
{
    if (!model || !path || !info)
        return refuse_null(error, __func__);
    struct error err;
    struct state_file file;
    open_for_model(&file, path, model);
    voltaic_state_info ours = {sizeof ours, cache_type_name(file.header.key_type),
                               cache_type_name(file.header.value_type), file.header.n_tokens};
    if (state_file_close(&file, &err) || write_result(info, &ours, &err))
        return publish(error, err.status, &err);
    return VOLTAIC_OK;
}

/* Copies what a stage's caches hold of a prefix. */
#include "engine/model/forward.h"

static void copy_item(struct queue *queue, void *items, size_t item_bytes, int32_t to, int32_t from)
{
    if (items && from >= 0)
        queue->device->api->copy(queue, (char *)items + to * item_bytes, (char *)items + from * item_bytes,
                                 item_bytes);
}

void copy_prefix(const void *program, struct queue *queue, struct prefix_copy copy)
{
    const struct program *stage = program;
    const struct cache_list *list = &stage->dims->caches;
    for (int32_t i = list->first[stage->range.first_layer]; i < list->first[end_block(stage->range)]; i++) {
        const struct cache_entry *entry = &list->entries[i];
        size_t items_a_slot = entry->kind == CACHE_RING ? stage->dims->ring_pages : 1;
        if (entry->kind == CACHE_PAGED)
            copy_item(queue, entry->data, entry->item_bytes, copy.to_page, copy.from_page);
        else
            copy_item(queue, entry->data, items_a_slot * entry->item_bytes, copy.to_slot, copy.from_slot);
    }
    copy_item(queue, stage->tables.tokens, PAGE_TOKENS * sizeof(int32_t), copy.to_page, copy.from_page);
}

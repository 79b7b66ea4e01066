#include "sched/graphs.h"

#include <string.h>

static bool holds(const struct cached_graph *entry, struct step_shape shape)
{
    return entry->graph && entry->shape.max_rows == shape.max_rows &&
           entry->shape.max_spans == shape.max_spans && entry->shape.max_outputs == shape.max_outputs &&
           entry->shape.has_decodes == shape.has_decodes && entry->shape.has_chunks == shape.has_chunks;
}

/* The entry that holds the shape, or else the one to replace. */
static struct cached_graph *find_entry(struct graph_cache *cache, struct step_shape shape)
{
    struct cached_graph *oldest = cache->entries;
    for (struct cached_graph *entry = cache->entries; entry < cache->entries + MAX_GRAPHS; entry++) {
        if (holds(entry, shape))
            return entry;
        if (entry->last_replay < oldest->last_replay)
            oldest = entry;
    }
    return oldest;
}

enum status graph_cache_replay(struct graph_cache *cache, pass_function *pass, const void *program,
                               struct queue *queue, struct step step, struct error *err)
{
    const struct device_api *api = queue->device->api;
    struct cached_graph *entry = find_entry(cache, step.shape);
    if (holds(entry, step.shape)) {
        for (int i = 0; i < N_TALLIES; i++)
            queue->tallies[i] += entry->tallies[i];
    } else {
        api->graph_close(queue->device, entry->graph);
        *entry = (struct cached_graph){.shape = step.shape};
        memcpy(entry->tallies, queue->tallies, sizeof entry->tallies);
        api->capture_begin(queue);
        pass(program, queue, step);
        if (api->capture_end(queue, &entry->graph, err))
            return err->status;
        for (int i = 0; i < N_TALLIES; i++)
            entry->tallies[i] = queue->tallies[i] - entry->tallies[i];
        cache->n_captures++;
    }
    api->graph_replay(queue, entry->graph);
    entry->last_replay = ++cache->n_replays;
    return STATUS_OK;
}

void graph_cache_close(struct graph_cache *cache, struct device *device)
{
    for (int i = 0; i < MAX_GRAPHS; i++)
        device->api->graph_close(device, cache->entries[i].graph);
}

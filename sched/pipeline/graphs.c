#include "sched/pipeline/graphs.h"

#include "kernels/capture.h"

#include <string.h>

static bool holds(const struct cached_graph *entry, struct step_shape shape)
{
    return entry->graph && entry->shape.max_rows == shape.max_rows &&
           entry->shape.max_spans == shape.max_spans && entry->shape.max_outputs == shape.max_outputs &&
           entry->shape.has_decodes == shape.has_decodes && entry->shape.has_chunks == shape.has_chunks &&
           entry->shape.has_top_logprobs == shape.has_top_logprobs && entry->shape.has_sums == shape.has_sums;
}

/* Returns the entry that holds the shape, or else the one to replace. */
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

struct recording {
    struct cached_graph *entry;
    pass_function *pass;
    const void *program;
    struct step step;
};

/* A capture runs nothing, so the pass's tallies go to the entry, and each replay adds them to the queue's. */
static void record(struct queue *queue, const void *context)
{
    const struct recording *recording = context;
    uint64_t before[N_TALLIES];
    memcpy(before, queue->tallies, sizeof before);
    recording->pass(recording->program, queue, recording->step);
    recording->entry->shape = recording->step.shape;
    for (int i = 0; i < N_TALLIES; i++)
        recording->entry->tallies[i] = queue->tallies[i] - before[i];
    memcpy(queue->tallies, before, sizeof before);
}

enum status graph_cache_replay(struct graph_cache *cache, pass_function *pass, const void *program,
                               struct queue *queue, struct step step, struct error *err)
{
    const struct device_api *api = queue->device->api;
    struct cached_graph *entry = find_entry(cache, step.shape);
    if (!holds(entry, step.shape)) {
        api->graph_close(queue->device, entry->graph);
        struct recording recording = {entry, pass, program, step};
        struct error cause;
        enum status status = capture_work(queue, record, &recording, &entry->graph, &cause);
        /* Graphs take the driver's memory, of which a full card has little, so dropping them all may help. */
        if (status == ERR_MEMORY && !api->queue_wait(queue, &cause)) {
            graph_cache_close(cache, queue->device);
            status = capture_work(queue, record, &recording, &entry->graph, &cause);
        }
        if (status) {
            *err = cause;
            return err->status;
        }
        cache->n_captures++;
    }
    for (int i = 0; i < N_TALLIES; i++)
        queue->tallies[i] += entry->tallies[i];
    api->graph_replay(queue, entry->graph);
    entry->last_replay = ++cache->n_replays;
    return STATUS_OK;
}

void graph_cache_close(struct graph_cache *cache, struct device *device)
{
    for (int i = 0; i < MAX_GRAPHS; i++) {
        device->api->graph_close(device, cache->entries[i].graph);
        cache->entries[i] = (struct cached_graph){0};
    }
}

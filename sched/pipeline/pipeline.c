/* The scheduler's thread launches, awaits and retires batches here. submitter.c takes them through a
 * stage. */
#include "sched/pipeline/internal.h"

#include <stdlib.h>
#include <string.h>

static struct batch *batch_at(struct pipeline *pipeline, uint64_t number)
{
    return &pipeline->batches[number % pipeline->n_batches];
}

void announce(struct pipeline *pipeline, int stage)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->n_arrived[stage]++;
    pthread_cond_signal(&pipeline->arrival[stage]);
    pthread_mutex_unlock(&pipeline->lock);
}

struct batch *await_batch(struct pipeline *pipeline, int stage, uint64_t number)
{
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->n_arrived[stage] <= number && !pipeline->closing)
        pthread_cond_wait(&pipeline->arrival[stage], &pipeline->lock);
    bool closing = pipeline->closing;
    pthread_mutex_unlock(&pipeline->lock);
    if (closing)
        return NULL;

    struct batch *batch = batch_at(pipeline, number);
    if (stage > 0 && !batch->failure.status) {
        struct device *producer = pipeline->submitters[stage - 1].stage.device;
        producer->api->event_wait(producer, batch->done[stage - 1], &batch->failure);
    }
    return batch;
}

bool await_release(struct pipeline *pipeline, uint64_t number)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->n_stopped = number + 1;
    pthread_cond_signal(&pipeline->arrival[1]);
    while (pipeline->n_released <= number && !pipeline->closing)
        pthread_cond_wait(&pipeline->arrival[0], &pipeline->lock);
    bool closing = pipeline->closing;
    pthread_mutex_unlock(&pipeline->lock);
    return !closing;
}

int32_t *pipeline_page_table(const struct pipeline *pipeline)
{
    return pipeline->page_table;
}

struct bases *pipeline_bases(struct pipeline *pipeline)
{
    return &pipeline->bases;
}

struct queue *pipeline_last_queue(const struct pipeline *pipeline)
{
    return pipeline->submitters[pipeline->n_stages - 1].queue;
}

/* Queuing behind a long step would save a millisecond, and make a cancellation wait for two. It saves more
 * where the host has rows to look up. */
static bool is_on_long_step(struct pipeline *pipeline)
{
    enum { CARD_ROWS = 512, CPU_ROWS = 64 };
    if (pipeline->n_stages > 1 || pipeline->settings.needs_tokens ||
        pipeline->n_launched == pipeline->n_retired)
        return false;
    int32_t n_rows = batch_at(pipeline, pipeline->n_launched - 1)->step.counts->n_rows;
    return n_rows > (pipeline->submitters->stage.device->is_card ? CARD_ROWS : CPU_ROWS);
}

struct batch *pipeline_vacant(struct pipeline *pipeline)
{
    if (pipeline->n_launched - pipeline->n_retired == (uint64_t)pipeline->n_batches ||
        is_on_long_step(pipeline))
        return NULL;
    return batch_at(pipeline, pipeline->n_launched);
}

void pipeline_launch(struct pipeline *pipeline)
{
    pipeline->n_launched++;
    announce(pipeline, 0);
}

struct batch *pipeline_held(struct pipeline *pipeline)
{
    struct batch *latest = batch_at(pipeline, pipeline->n_launched - 1);
    return latest->is_held && pipeline->n_released < pipeline->n_launched ? latest : NULL;
}

void pipeline_release(struct pipeline *pipeline)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->n_released = pipeline->n_launched;
    pthread_cond_signal(&pipeline->arrival[0]);
    pthread_mutex_unlock(&pipeline->lock);
}

/* Waits until the held batch has stopped for its filters, or has failed before that. */
static void await_stop(struct pipeline *pipeline)
{
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->n_stopped < pipeline->n_launched && pipeline->n_arrived[1] < pipeline->n_launched)
        pthread_cond_wait(&pipeline->arrival[1], &pipeline->lock);
    pthread_mutex_unlock(&pipeline->lock);
}

/* Of several failures the oldest is returned, since it may have caused the others. */
enum status pipeline_drain(struct pipeline *pipeline, struct error *err)
{
    enum status status = STATUS_OK;
    bool holds = pipeline_held(pipeline);
    if (holds)
        await_stop(pipeline);
    for (uint64_t number = pipeline->n_retired; number < pipeline->n_launched - holds; number++) {
        const struct batch *batch = await_batch(pipeline, pipeline->n_stages, number);
        if (!status && batch->failure.status) {
            *err = batch->failure;
            status = err->status;
        }
    }
    const struct submitter *first = pipeline->submitters;
    return status ? status : first->stage.device->api->event_wait(first->stage.device, first->settled, err);
}

enum status pipeline_await(struct pipeline *pipeline, struct batch **batch, struct error *err)
{
    *batch = NULL;
    if (pipeline->n_retired == pipeline->n_launched)
        return STATUS_OK;
    struct batch *oldest = await_batch(pipeline, pipeline->n_stages, pipeline->n_retired);
    if (oldest->failure.status)
        return pipeline_drain(pipeline, err);
    *batch = oldest;
    return STATUS_OK;
}

void pipeline_retire(struct pipeline *pipeline)
{
    pipeline->n_retired++;
}

enum status pipeline_count(struct pipeline *pipeline, struct pipeline_counts *counts, struct error *err)
{
    if (pipeline_drain(pipeline, err))
        return err->status;
    *counts = (struct pipeline_counts){.rows = pipeline->submitters[pipeline->n_stages - 1].n_rows};
    for (int s = 0; s < pipeline->n_stages; s++) {
        const struct submitter *submitter = &pipeline->submitters[s];
        counts->graph_captures += submitter->graphs.n_captures;
        counts->graph_replays += submitter->graphs.n_replays;
        counts->bridge_transfers += submitter->bridge_transfers;
        counts->link_bytes += submitter->link_bytes;
        for (int i = 0; i < N_TALLIES; i++)
            counts->tallies[i] += submitter->queue->tallies[i];
    }
    return STATUS_OK;
}

/* ---- Opening and closing ---- */

/* Returns NULL on failure. Pinned memory serves every device, so the first stage's device allocates it
 * all. */
static void *pin(const struct pipeline *pipeline, size_t bytes, struct error *err)
{
    struct device *device = pipeline->submitters[0].stage.device;
    void *memory;
    return device->api->allocate_pinned(device, &memory, bytes, err) ? NULL : memory;
}

static enum status open_batch(const struct pipeline *pipeline, struct batch *batch, struct error *err)
{
    const struct pipeline_settings *settings = &pipeline->settings;
    struct step_shape most = largest_shape(&settings->capacity);
    batch->shares = calloc(settings->capacity.max_running, sizeof *batch->shares);
    /* A sequence may have a copy to start from, pages to map and a snapshot to leave. */
    batch->commands = calloc((size_t)3 * settings->capacity.max_running, sizeof *batch->commands);
    batch->filters.new_bases = calloc(max_filters(&settings->capacity), sizeof(int32_t));
    batch->earlier = calloc(settings->capacity.max_running, MAX_HISTORY * sizeof *batch->earlier);
    if (!batch->shares || !batch->earlier || !batch->commands || !batch->filters.new_bases)
        return fail(err, ERR_MEMORY, "out of memory for a step");
    batch->step.counts = pin(pipeline, step_bytes(most), err);
    batch->results = pin(pipeline, most.max_outputs * sizeof *batch->results, err);
    batch->top_logprobs = pin(pipeline, most.max_outputs * sizeof *batch->top_logprobs, err);
    batch->sums = pin(pipeline, embedding_bytes(pipeline, most.max_spans), err);
    batch->drafts = pin(pipeline, MAX_DRAFTS * sizeof *batch->drafts, err);
    batch->filters.words = pin(pipeline, filters_bytes(&settings->capacity), err);
    if (!batch->step.counts || !batch->results || !batch->drafts || !batch->top_logprobs || !batch->sums ||
        !batch->filters.words)
        return err->status;
    memset(batch->step.counts, 0, step_bytes(most)); /* padding is uploaded too */

    /* A lone stage whose decodes cannot run ahead idles while the host wakes. */
    bool is_busy = settings->needs_tokens && pipeline->n_stages == 1;
    for (int s = 0; s < pipeline->n_stages; s++) {
        struct device *device = pipeline->submitters[s].stage.device;
        if ((is_busy ? device->api->busy_event_open : device->api->event_open)(device, &batch->done[s], err))
            return err->status;
    }
    if (settings->needs_tokens) {
        batch->looked_up = pin(pipeline, embedding_bytes(pipeline, most.max_rows), err);
        if (!batch->looked_up)
            return err->status;
    }
    if (pipeline->n_stages > 1) {
        batch->residual = pin(pipeline, residual_bytes(pipeline, most, most.max_rows), err);
        if (!batch->residual)
            return err->status;
    }
    return STATUS_OK;
}

static enum status start(struct pipeline *pipeline, struct error *err)
{
    const struct capacity *capacity = &pipeline->settings.capacity;
    pipeline->page_table =
        pin(pipeline, (size_t)capacity->n_slots * capacity->pages_per_slot * sizeof(int32_t), err);
    struct bases *bases = &pipeline->bases;
    *bases = (struct bases){.n_vocab = pipeline->settings.n_vocab, .n_bases = count_bases(capacity)};
    bases->masks = pin(pipeline, sizeof(uint32_t) * bases->n_bases * mask_words(bases->n_vocab), err);
    if (!pipeline->page_table || !bases->masks)
        return err->status;
    bases->order = calloc(bases->n_bases, sizeof *bases->order);
    if (!bases->order)
        return fail(err, ERR_MEMORY, "out of memory for the pipeline");
    for (int i = 0; i < pipeline->n_batches; i++)
        if (open_batch(pipeline, &pipeline->batches[i], err))
            return err->status;
    for (int s = 0; s < pipeline->n_stages; s++) {
        struct submitter *submitter = &pipeline->submitters[s];
        struct device *device = submitter->stage.device;
        if (device->api->queue_open(device, &submitter->queue, err) ||
            device->api->event_open(device, &submitter->settled, err) ||
            (pipeline->overlaps &&
             port_open(&submitter->port, submitter->queue, submitter->stage.buffers, err)))
            return err->status;
        submitter->has_thread = !pthread_create(&submitter->thread, NULL, submit_batches, submitter);
        if (!submitter->has_thread)
            return fail(err, ERR_MEMORY, "cannot start the thread of stage %d", s);
    }
    return STATUS_OK;
}

/* One step queued behind the running one keeps a single device busy, and more would only delay a stop.
 * Several stages need two steps each: one that runs, and one that crosses the link meanwhile, which takes up
 * to half as long as a pass. */
static int count_batches(int n_stages, bool use_bridge)
{
    if (n_stages == 1)
        return 2;
    return use_bridge ? 2 * n_stages : 1;
}

enum status pipeline_open(struct pipeline **out, const struct stage *stages, int n_stages,
                          const struct pipeline_settings *settings, struct error *err)
{
    struct pipeline *pipeline = calloc(1, sizeof *pipeline);
    struct submitter *submitters = calloc(n_stages, sizeof *submitters);
    if (!pipeline || !submitters) {
        free(pipeline);
        free(submitters);
        return fail(err, ERR_MEMORY, "out of memory for the pipeline");
    }
    pipeline->settings = *settings;
    pipeline->n_stages = n_stages;
    pipeline->n_batches = count_batches(n_stages, settings->use_bridge);
    pipeline->overlaps = n_stages > 1 && settings->use_bridge;
    pipeline->submitters = submitters;
    pthread_mutex_init(&pipeline->lock, NULL);
    for (int s = 0; s <= n_stages; s++)
        pthread_cond_init(&pipeline->arrival[s], NULL);
    for (int s = 0; s < n_stages; s++)
        submitters[s] = (struct submitter){.pipeline = pipeline, .stage = stages[s], .index = s};

    if (start(pipeline, err)) {
        pipeline_close(pipeline);
        return err->status;
    }
    *out = pipeline;
    return STATUS_OK;
}

static void close_batch(const struct pipeline *pipeline, struct batch *batch)
{
    struct device *first = pipeline->submitters[0].stage.device;
    free(batch->shares);
    free(batch->earlier);
    free(batch->commands);
    free(batch->filters.new_bases);
    first->api->release_pinned(first, batch->filters.words);
    first->api->release_pinned(first, batch->step.counts);
    first->api->release_pinned(first, batch->results);
    first->api->release_pinned(first, batch->top_logprobs);
    first->api->release_pinned(first, batch->sums);
    first->api->release_pinned(first, batch->drafts);
    first->api->release_pinned(first, batch->residual);
    first->api->release_pinned(first, batch->looked_up);
    for (int s = 0; s < pipeline->n_stages; s++) {
        struct device *device = pipeline->submitters[s].stage.device;
        device->api->event_close(device, batch->done[s]);
    }
}

void pipeline_close(struct pipeline *pipeline)
{
    if (!pipeline)
        return;
    pthread_mutex_lock(&pipeline->lock);
    pipeline->closing = true;
    for (int s = 0; s < pipeline->n_stages; s++)
        pthread_cond_signal(&pipeline->arrival[s]);
    pthread_mutex_unlock(&pipeline->lock);

    for (int s = 0; s < pipeline->n_stages; s++) {
        struct submitter *submitter = &pipeline->submitters[s];
        if (submitter->has_thread)
            pthread_join(submitter->thread, NULL);
        port_close(&submitter->port);
        if (submitter->queue)
            submitter->stage.device->api->queue_close(submitter->queue);
        submitter->stage.device->api->event_close(submitter->stage.device, submitter->settled);
        graph_cache_close(&submitter->graphs, submitter->stage.device);
    }
    for (int i = 0; i < pipeline->n_batches; i++)
        close_batch(pipeline, &pipeline->batches[i]);
    struct device *first = pipeline->submitters[0].stage.device;
    first->api->release_pinned(first, pipeline->page_table);
    first->api->release_pinned(first, pipeline->bases.masks);
    free(pipeline->bases.order);

    for (int s = 0; s <= pipeline->n_stages; s++)
        pthread_cond_destroy(&pipeline->arrival[s]);
    pthread_mutex_destroy(&pipeline->lock);
    free(pipeline->submitters);
    free(pipeline);
}

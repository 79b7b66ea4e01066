/* Each stage has a thread that submits to its queues, since a full queue blocks its caller. Between two
 * stages the residual goes down to the flight's pinned slot and up again. The consuming thread waits for the
 * producer's event on the host, because a wait between the devices' queues has been seen to let stale data
 * through on CMPs. A flight is reused only after its last stage has finished. */
#include "sched/pipeline.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FLIGHTS = 2 * MAX_STAGES };

struct ring_slot {
    struct flight flight;
    float *residual; /* pinned; a flight is at one boundary at a time, so this serves them all */
    struct event *done[MAX_STAGES]; /* [s] follows all that stage s does for this flight */
    struct error failure;           /* later stages leave a failed flight alone */
    atomic_bool is_abandoned;
};

struct submitter {
    struct pipeline *pipeline;
    struct stage stage;
    int index;
    struct queue *queue;
    struct port port; /* zeroed unless steps overlap across stages */
    pthread_t thread;
    bool has_thread;
    struct graph_cache graphs;
    uint64_t n_rows, bridge_transfers, link_bytes;
};

struct pipeline {
    struct pipeline_settings settings;
    int n_stages, n_flights;
    bool overlaps;
    struct submitter *submitters;
    struct ring_slot ring[MAX_FLIGHTS];
    int32_t *page_table;
    uint64_t n_launched, n_retired;

    pthread_mutex_t lock; /* of what follows */
    /* Flights that have reached stage s; the last entry counts those that every stage has submitted. */
    uint64_t n_arrived[MAX_STAGES + 1];
    pthread_cond_t arrival[MAX_STAGES + 1];
    bool closing;
};

static struct ring_slot *slot_of(struct pipeline *pipeline, uint64_t number)
{
    return &pipeline->ring[number % pipeline->n_flights];
}

static void announce(struct pipeline *pipeline, int stage)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->n_arrived[stage]++;
    pthread_cond_signal(&pipeline->arrival[stage]);
    pthread_mutex_unlock(&pipeline->lock);
}

/* Waits until the stages before `stage` have finished with a flight. NULL if the pipeline is closing. */
static struct ring_slot *await_flight(struct pipeline *pipeline, int stage, uint64_t number)
{
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->n_arrived[stage] <= number && !pipeline->closing)
        pthread_cond_wait(&pipeline->arrival[stage], &pipeline->lock);
    bool closing = pipeline->closing;
    pthread_mutex_unlock(&pipeline->lock);
    if (closing)
        return NULL;

    struct ring_slot *slot = slot_of(pipeline, number);
    if (stage > 0 && !slot->failure.status) {
        struct device *producer = pipeline->submitters[stage - 1].stage.device;
        producer->api->event_wait(producer, slot->done[stage - 1], &slot->failure);
    }
    return slot;
}

/* ---- A stage's thread ---- */

static void upload(struct submitter *submitter, void *to, const void *host, size_t bytes)
{
    submitter->stage.device->api->upload(submitter->queue, to, host, bytes);
    submitter->link_bytes += bytes;
}

static void download(struct submitter *submitter, void *host, const void *from, size_t bytes)
{
    if (bytes)
        submitter->stage.device->api->download(submitter->queue, host, from, bytes);
    submitter->link_bytes += bytes;
}

static void submit_admission(struct submitter *submitter, const struct admission *admission)
{
    const struct pipeline *pipeline = submitter->pipeline;
    const struct stage *stage = &submitter->stage;
    size_t first = (size_t)admission->slot * pipeline->settings.capacity.pages_per_slot;
    upload(submitter, stage->page_table + first, pipeline->page_table + first,
           admission->n_pages * sizeof(int32_t));
    if (admission->from_slot != NO_SLOT || admission->from_page >= 0)
        stage->copy_prefix(stage->program, submitter->queue, admission);
}

static void submit_snapshots(struct submitter *submitter, const struct flight *flight)
{
    const struct stage *stage = &submitter->stage;
    for (int32_t span = 0; span < flight->step.counts->n_spans; span++) {
        struct admission copy = {flight->shares[span].snapshot_slot, 0, flight->step.spans[span].slot, -1,
                                 -1};
        if (copy.slot != NO_SLOT)
            stage->copy_prefix(stage->program, submitter->queue, &copy);
    }
}

static size_t residual_bytes(const struct pipeline *pipeline, int32_t n_rows)
{
    return (size_t)n_rows * pipeline->settings.n_embedding * sizeof(float);
}

static enum status take_over(struct submitter *submitter, const struct ring_slot *slot, struct error *err)
{
    const struct stage *stage = &submitter->stage;
    const struct step *step = &slot->flight.step;
    size_t bytes = submitter->index > 0 ? residual_bytes(submitter->pipeline, step->counts->n_rows) : 0;
    submitter->bridge_transfers += submitter->index > 0;
    if (submitter->pipeline->overlaps) {
        port_receive(&submitter->port,
                     (struct delivery){step->counts, slot->residual, step_bytes(step->shape), bytes});
        submitter->link_bytes += step_bytes(step->shape) + bytes;
        return STATUS_OK;
    }
    upload(submitter, stage->buffers.descriptor, step->counts, step_bytes(step->shape));
    if (!bytes)
        return STATUS_OK;
    upload(submitter, stage->buffers.residual, slot->residual, bytes);
    return stage->device->api->queue_wait(submitter->queue, err);
}

static void hand_on(struct submitter *submitter, struct ring_slot *slot)
{
    const struct pipeline *pipeline = submitter->pipeline;
    const struct stage *stage = &submitter->stage;
    const struct flight *flight = &slot->flight;
    const struct step_counts *counts = flight->step.counts;
    size_t bytes = residual_bytes(pipeline, counts->n_rows);
    if (submitter->port.outbound) {
        port_send(&submitter->port, slot->residual, bytes, slot->done[submitter->index]);
        submitter->link_bytes += bytes;
        return;
    }
    if (submitter->index < pipeline->n_stages - 1) {
        download(submitter, slot->residual, stage->buffers.residual, bytes);
    } else {
        download(submitter, flight->results, stage->results, counts->n_outputs * sizeof *flight->results);
        if (flight->step.shape.has_alternatives)
            download(submitter, flight->alternatives, stage->alternatives,
                     counts->n_outputs * sizeof *flight->alternatives);
        if (flight->step.shape.has_sums)
            download(submitter, flight->sums, stage->sums, residual_bytes(pipeline, counts->n_spans));
        if (flight->logits)
            download(submitter, flight->logits, stage->logits,
                     (size_t)counts->n_outputs * pipeline->settings.n_vocab * sizeof(float));
    }
    stage->device->api->event_record(submitter->queue, slot->done[submitter->index]);
}

static enum status submit_flight(struct submitter *submitter, struct ring_slot *slot, struct error *err)
{
    const struct stage *stage = &submitter->stage;
    const struct flight *flight = &slot->flight;
    if (submitter->pipeline->overlaps && port_await_turn(&submitter->port, err))
        return err->status;
    /* These may be for sequences that have no row here, so even an abandoned flight delivers them. */
    for (int32_t i = 0; i < flight->n_admissions; i++)
        submit_admission(submitter, &flight->admissions[i]);
    if (slot->is_abandoned) {
        stage->device->api->event_record(submitter->queue, slot->done[submitter->index]);
        return STATUS_OK;
    }

    if (take_over(submitter, slot, err))
        return err->status;
    struct step step = step_at(stage->buffers.descriptor, flight->step.shape);
    if (!submitter->pipeline->settings.use_graphs)
        stage->pass(stage->program, submitter->queue, step);
    else if (graph_cache_replay(&submitter->graphs, stage->pass, stage->program, submitter->queue, step, err))
        return err->status;
    submitter->n_rows += flight->step.counts->n_rows;
    submit_snapshots(submitter, flight);
    hand_on(submitter, slot);
    return STATUS_OK;
}

static void *submit_flights(void *argument)
{
    struct submitter *submitter = argument;
    struct ring_slot *slot;
    for (uint64_t number = 0; (slot = await_flight(submitter->pipeline, submitter->index, number));
         number++) {
        if (!slot->failure.status)
            submit_flight(submitter, slot, &slot->failure);
        announce(submitter->pipeline, submitter->index + 1);
    }
    return NULL;
}

/* ---- The caller's thread ---- */

int32_t *pipeline_page_table(const struct pipeline *pipeline)
{
    return pipeline->page_table;
}

struct flight *pipeline_vacant(struct pipeline *pipeline)
{
    if (pipeline->n_launched - pipeline->n_retired == (uint64_t)pipeline->n_flights)
        return NULL;
    return &slot_of(pipeline, pipeline->n_launched)->flight;
}

void pipeline_launch(struct pipeline *pipeline)
{
    slot_of(pipeline, pipeline->n_launched++)->is_abandoned = false;
    announce(pipeline, 0);
}

void pipeline_abandon_ended(struct pipeline *pipeline)
{
    for (uint64_t number = pipeline->n_retired; pipeline->overlaps && number < pipeline->n_launched;
         number++) {
        struct ring_slot *slot = slot_of(pipeline, number);
        bool is_wanted = false;
        for (int32_t span = 0; span < slot->flight.step.counts->n_spans && !is_wanted; span++)
            is_wanted = !slot->flight.shares[span].sequence->ended;
        slot->is_abandoned = !is_wanted;
    }
}

/* Returns the oldest failure. */
enum status pipeline_drain(struct pipeline *pipeline, struct error *err)
{
    enum status status = STATUS_OK;
    for (uint64_t number = pipeline->n_retired; number < pipeline->n_launched; number++) {
        const struct ring_slot *slot = await_flight(pipeline, pipeline->n_stages, number);
        if (!status && slot->failure.status) {
            *err = slot->failure;
            status = err->status;
        }
    }
    return status;
}

enum status pipeline_land(struct pipeline *pipeline, struct flight **flight, struct error *err)
{
    *flight = NULL;
    if (pipeline->n_retired == pipeline->n_launched)
        return STATUS_OK;
    struct ring_slot *slot = await_flight(pipeline, pipeline->n_stages, pipeline->n_retired);
    if (slot->failure.status)
        return pipeline_drain(pipeline, err);
    *flight = &slot->flight;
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

/* NULL on failure. Pinned memory serves every device, so the first stage's holds it all. */
static void *pin(const struct pipeline *pipeline, size_t bytes, struct error *err)
{
    struct device *device = pipeline->submitters[0].stage.device;
    void *memory;
    return device->api->allocate_pinned(device, &memory, bytes, err) ? NULL : memory;
}

static enum status open_slot(const struct pipeline *pipeline, struct ring_slot *slot, struct error *err)
{
    const struct pipeline_settings *settings = &pipeline->settings;
    struct step_shape most = largest_shape(&settings->capacity);
    struct flight *flight = &slot->flight;
    flight->shares = calloc(most.max_spans, sizeof *flight->shares);
    flight->admissions = calloc(settings->capacity.max_running, sizeof *flight->admissions);
    if (!flight->shares || !flight->admissions)
        return fail(err, ERR_MEMORY, "out of memory for a step");
    flight->step.counts = pin(pipeline, step_bytes(most), err);
    flight->results = pin(pipeline, most.max_outputs * sizeof *flight->results, err);
    flight->alternatives = pin(pipeline, most.max_outputs * sizeof *flight->alternatives, err);
    flight->sums = pin(pipeline, residual_bytes(pipeline, most.max_spans), err);
    if (!flight->step.counts || !flight->results || !flight->alternatives || !flight->sums)
        return err->status;
    memset(flight->step.counts, 0, step_bytes(most)); /* padding is uploaded too */

    for (int s = 0; s < pipeline->n_stages; s++) {
        struct device *device = pipeline->submitters[s].stage.device;
        if (device->api->event_open(device, &slot->done[s], err))
            return err->status;
    }
    if (pipeline->n_stages > 1) {
        slot->residual = pin(pipeline, residual_bytes(pipeline, most.max_rows), err);
        if (!slot->residual)
            return err->status;
    }
    return STATUS_OK;
}

static enum status start(struct pipeline *pipeline, struct error *err)
{
    const struct capacity *capacity = &pipeline->settings.capacity;
    pipeline->page_table =
        pin(pipeline, (size_t)capacity->n_slots * capacity->pages_per_slot * sizeof(int32_t), err);
    if (!pipeline->page_table)
        return err->status;
    for (int i = 0; i < pipeline->n_flights; i++)
        if (open_slot(pipeline, &pipeline->ring[i], err))
            return err->status;
    for (int s = 0; s < pipeline->n_stages; s++) {
        struct submitter *submitter = &pipeline->submitters[s];
        struct device *device = submitter->stage.device;
        if (device->api->queue_open(device, &submitter->queue, err) ||
            (pipeline->overlaps &&
             port_open(&submitter->port, submitter->queue, submitter->stage.buffers, err)))
            return err->status;
        submitter->has_thread = !pthread_create(&submitter->thread, NULL, submit_flights, submitter);
        if (!submitter->has_thread)
            return fail(err, ERR_MEMORY, "cannot start the thread of stage %d", s);
    }
    return STATUS_OK;
}

/* One step queued behind the running one keeps a single device busy, and more would only delay a stop.
 * Several need a step each, and one on each link while crossing takes up to half as long as a pass. */
static int ring_length(int n_stages, bool use_bridge)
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
    pipeline->n_flights = ring_length(n_stages, settings->use_bridge);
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

static void close_slot(const struct pipeline *pipeline, struct ring_slot *slot)
{
    struct device *first = pipeline->submitters[0].stage.device;
    free(slot->flight.shares);
    free(slot->flight.admissions);
    first->api->release_pinned(first, slot->flight.step.counts);
    first->api->release_pinned(first, slot->flight.results);
    first->api->release_pinned(first, slot->flight.alternatives);
    first->api->release_pinned(first, slot->flight.sums);
    first->api->release_pinned(first, slot->residual);
    for (int s = 0; s < pipeline->n_stages; s++) {
        struct device *device = pipeline->submitters[s].stage.device;
        device->api->event_close(device, slot->done[s]);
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
        graph_cache_close(&submitter->graphs, submitter->stage.device);
    }
    for (int i = 0; i < pipeline->n_flights; i++)
        close_slot(pipeline, &pipeline->ring[i]);
    struct device *first = pipeline->submitters[0].stage.device;
    first->api->release_pinned(first, pipeline->page_table);

    for (int s = 0; s <= pipeline->n_stages; s++)
        pthread_cond_destroy(&pipeline->arrival[s]);
    pthread_mutex_destroy(&pipeline->lock);
    free(pipeline->submitters);
    free(pipeline);
}

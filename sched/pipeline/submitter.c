/* Each stage has a thread that submits to its queues, since a full queue blocks its caller. Between two
 * stages the residual goes down to the flight's pinned slot and up again. The consuming thread waits for the
 * producer's event on the host, because a wait between the devices' queues has been seen to let stale data
 * through on CMPs. A flight is reused only after its last stage has finished. */
#include "sched/pipeline/internal.h"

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

static bool is_abandoned(const struct flight *flight)
{
    for (int32_t span = 0; span < flight->step.counts->n_spans; span++)
        if (!was_cancelled(flight->shares[span].sequence))
            return false;
    return true;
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
    if (submitter->pipeline->n_stages > 1 && is_abandoned(flight)) {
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

void *submit_flights(void *argument)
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

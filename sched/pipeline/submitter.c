/* Each stage has a thread that submits to its queues, since a full queue blocks its caller. Between two
 * stages the residual goes down to the batch's pinned buffer and up again. The consuming thread waits for the
 * producer's event on the host, because a wait between the devices' queues has been reported to let stale
 * data through on CMPs. A batch is reused only after its last stage has finished. */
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

static void submit_commands(struct submitter *submitter, const struct batch *batch, int32_t first,
                            int32_t end)
{
    const struct pipeline *pipeline = submitter->pipeline;
    const struct stage *stage = &submitter->stage;
    for (const struct command *command = batch->commands + first; command < batch->commands + end;
         command++) {
        if (command->kind == COMMAND_COPY) {
            stage->copy_prefix(stage->program, submitter->queue, command->copy);
        } else {
            size_t at =
                (size_t)command->map.slot * pipeline->settings.capacity.pages_per_slot + command->map.first;
            upload(submitter, stage->page_table + at, pipeline->page_table + at,
                   command->map.n_pages * sizeof(int32_t));
        }
    }
}

/* Returns false if the pipeline closes while the batch is held. */
static bool upload_filters(struct submitter *submitter, const struct batch *batch, uint64_t number)
{
    if (batch->is_held) {
        submitter->stage.device->api->event_record(submitter->queue, submitter->settled);
        if (!await_release(submitter->pipeline, number))
            return false;
    }
    const struct filters *filters = &batch->filters;
    const struct bases *bases = &submitter->pipeline->bases;
    size_t n_words = mask_words(bases->n_vocab);
    for (const int32_t *base = filters->new_bases; base < filters->new_bases + filters->n_new_bases; base++)
        upload(submitter, submitter->stage.bases + *base * n_words, bases->masks + *base * n_words,
               n_words * sizeof(uint32_t));
    if (filters->n_words)
        upload(submitter, submitter->stage.filters, filters->words, filters->n_words * sizeof(int32_t));
    return true;
}

static enum status take_over(struct submitter *submitter, const struct batch *batch, struct error *err)
{
    const struct stage *stage = &submitter->stage;
    const struct step *step = &batch->step;
    size_t n_rows = step->counts->n_rows,
           bytes = submitter->index > 0 ? residual_bytes(submitter->pipeline, step->shape, n_rows) : 0;
    struct delivery delivery = {
        {step->counts, batch->residual, batch->looked_up},
        {step_bytes(step->shape), bytes, stage->look_up ? embedding_bytes(submitter->pipeline, n_rows) : 0}};
    submitter->bridge_transfers += submitter->index > 0;
    for (int i = 0; i < N_PARCELS; i++) {
        if (delivery.bytes[i] && !submitter->pipeline->overlaps)
            stage->device->api->upload(submitter->queue, stage->buffers.places[i], delivery.parcels[i],
                                       delivery.bytes[i]);
        submitter->link_bytes += delivery.bytes[i];
    }
    if (submitter->pipeline->overlaps)
        port_receive(&submitter->port, delivery);
    else if (bytes)
        return stage->device->api->queue_wait(submitter->queue, err);
    return STATUS_OK;
}

static enum status run_pass(struct submitter *submitter, pass_function *pass, struct step_shape shape,
                            struct error *err)
{
    const struct stage *stage = &submitter->stage;
    struct step step = step_at(stage->buffers.places[PARCEL_DESCRIPTOR], shape);
    if (submitter->pipeline->settings.use_graphs)
        return graph_cache_replay(&submitter->graphs, pass, stage->program, submitter->queue, step, err);
    pass(stage->program, submitter->queue, step);
    return STATUS_OK;
}

static void hand_on(struct submitter *submitter, struct batch *batch)
{
    const struct stage *stage = &submitter->stage;
    size_t bytes = residual_bytes(submitter->pipeline, batch->step.shape, batch->step.counts->n_rows);
    if (submitter->port.outbound) {
        port_send(&submitter->port, batch->residual, bytes, batch->done[submitter->index]);
        submitter->link_bytes += bytes;
        return;
    }
    download(submitter, batch->residual, stage->buffers.places[PARCEL_RESIDUAL], bytes);
    stage->device->api->event_record(submitter->queue, batch->done[submitter->index]);
}

static void download_results(struct submitter *submitter, struct batch *batch)
{
    const struct pipeline *pipeline = submitter->pipeline;
    const struct stage *stage = &submitter->stage;
    const struct step_counts *counts = batch->step.counts;
    download(submitter, batch->results, stage->results, counts->n_outputs * sizeof *batch->results);
    if (batch->step.shape.has_top_logprobs)
        download(submitter, batch->top_logprobs, stage->top_logprobs,
                 counts->n_outputs * sizeof *batch->top_logprobs);
    if (batch->step.shape.has_sums)
        download(submitter, batch->sums, stage->sums, embedding_bytes(pipeline, counts->n_spans));
    size_t logits_bytes = batch->logits ? sizeof(float) * counts->n_outputs * pipeline->settings.n_vocab : 0;
    if (logits_bytes && batch->has_device_logits)
        stage->device->api->copy(submitter->queue, batch->logits, stage->logits, logits_bytes);
    else
        download(submitter, batch->logits, stage->logits, logits_bytes);
}

/* If the drafts stay on the device, the batch completes before they are made, and the host packs the next
 * round meanwhile. */
static enum status finish_batch(struct submitter *submitter, struct batch *batch, struct error *err)
{
    const struct stage *stage = &submitter->stage;
    const struct device_api *api = stage->device->api;
    struct step_shape shape = batch->draft_shape;
    bool keeps_drafts = !batch->downloads_drafts;
    download_results(submitter, batch);
    if (keeps_drafts || !shape.draft_depth)
        api->event_record(submitter->queue, batch->done[submitter->index]);
    if (!shape.draft_depth)
        return STATUS_OK;
    if (run_pass(submitter, stage->draft, shape, err))
        return err->status;
    if (!keeps_drafts)
        download(submitter, batch->drafts, stage->drafts,
                 sizeof *batch->drafts * shape.draft_depth * shape.max_spans);
    api->event_record(submitter->queue, keeps_drafts ? submitter->settled : batch->done[submitter->index]);
    return STATUS_OK;
}

static bool is_abandoned(const struct batch *batch)
{
    for (int32_t span = 0; span < batch->step.counts->n_spans; span++)
        if (!was_cancelled(batch->shares[span].sequence))
            return false;
    return true;
}

static enum status submit_batch(struct submitter *submitter, struct batch *batch, uint64_t number,
                                struct error *err)
{
    const struct stage *stage = &submitter->stage;
    /* The device is still busy with the step before. */
    if (stage->look_up && stage->look_up(stage->program, batch->looked_up, batch->step, batch->earlier, err))
        return err->status;
    if (submitter->pipeline->overlaps && port_await_inbox(&submitter->port, err))
        return err->status;
    /* Copies and bases may serve sequences that have no row here, so even an abandoned batch delivers them.
     */
    bool is_last = submitter->index == submitter->pipeline->n_stages - 1;
    submit_commands(submitter, batch, 0, batch->n_before);
    if (is_last && !batch->step.shape.defers_sampling && !upload_filters(submitter, batch, number))
        return STATUS_OK;
    if (submitter->pipeline->n_stages > 1 && is_abandoned(batch)) {
        stage->device->api->event_record(submitter->queue, batch->done[submitter->index]);
        return STATUS_OK;
    }

    if (take_over(submitter, batch, err) || run_pass(submitter, stage->pass, batch->step.shape, err))
        return err->status;
    submitter->n_rows += batch->step.counts->n_rows;
    if (batch->step.shape.defers_sampling && upload_filters(submitter, batch, number) &&
        run_pass(submitter, stage->sample, batch->step.shape, err))
        return err->status;
    submit_commands(submitter, batch, batch->n_before, batch->n_commands);
    if (is_last)
        return finish_batch(submitter, batch, err);
    hand_on(submitter, batch);
    return STATUS_OK;
}

void *submit_batches(void *argument)
{
    struct submitter *submitter = argument;
    struct batch *batch;
    for (uint64_t number = 0; (batch = await_batch(submitter->pipeline, submitter->index, number));
         number++) {
        if (!batch->failure.status)
            submit_batch(submitter, batch, number, &batch->failure);
        announce(submitter->pipeline, submitter->index + 1);
    }
    return NULL;
}

/* Opens and closes a context: its memory on each stage, and the scheduler over them. */
#include "engine/runtime/context.h"

#include "engine/model/ngrams.h"
#include "engine/plan/costs.h"
#include "engine/plan/devices.h"
#include "engine/plan/drafters.h"
#include "engine/plan/routes.h"

#include <stdlib.h>

static bool need_same_memory(const struct context_settings *a, const struct context_settings *b)
{
    return a->n_context == b->n_context && a->chunk_rows == b->chunk_rows &&
           a->min_context == b->min_context && a->n_parallel == b->n_parallel &&
           a->n_prefixes == b->n_prefixes && a->expert_cache_bytes == b->expert_cache_bytes &&
           a->preferred_context == b->preferred_context && a->min_parallel == b->min_parallel &&
           a->max_prefixes == b->max_prefixes && a->key_type == b->key_type &&
           a->value_type == b->value_type && a->uses_mtp == b->uses_mtp && a->looks_up == b->looks_up &&
           a->draft_depth == b->draft_depth &&
           a->selection.values[SELECT_ROUTE] == b->selection.values[SELECT_ROUTE] &&
           is_on(&a->selection, SELECT_FUSION) == is_on(&b->selection, SELECT_FUSION);
}

static enum status fill_tables(const voltaic_context *context, struct device *device,
                               const struct program *program, struct error *err)
{
    const struct device_api *api = device->api;
    const struct tables *tables = &program->tables;
    const struct capacity *capacity = &context->capacity;
    const struct config *config = &context->model->config;
    size_t n_entries = tables->ring_table ? (size_t)capacity->n_slots * capacity->pages_per_slot : 0;
    size_t n_logits = tables->common_logits ? config->n_vocab : 0;
    int32_t *ring_table = n_entries ? calloc(n_entries, sizeof *ring_table) : NULL;
    float *logits = n_logits ? calloc(n_logits, sizeof *logits) : NULL;
    struct queue *queue = NULL;
    if ((n_entries && !ring_table) || (n_logits && !logits))
        error_set(err, ERR_MEMORY, "out of memory for the context");
    else if (api->queue_open(device, &queue, err))
        queue = NULL;
    if (!queue) {
        free(ring_table);
        free(logits);
        return err->status;
    }
    for (size_t i = 0; i < n_entries; i++)
        ring_table[i] = ring_page(capacity, (int32_t)(i / capacity->pages_per_slot),
                                  (int32_t)(i % capacity->pages_per_slot));
    for (size_t i = 0; i < n_logits; i++)
        logits[i] = -1e30F; /* and not −∞, which sampling takes for a fault */
    if (logits)
        api->upload(queue, tables->common_logits, logits, n_logits * sizeof *logits);
    if (program->mtp) { /* a prefix without a snapshot has no hidden state of its own */
        const struct cache_entry *hidden =
            &program->dims->caches.entries[program->dims->caches.n_entries - 1];
        api->zero(queue, hidden->data, hidden->item_bytes * capacity->n_slots);
    }
    api->zero(queue, tables->counters, sizeof *tables->counters);
    if (program->expert_cache.frames)
        api->zero(queue, program->expert_cache.state,
                  program->expert_cache.frames - (char *)program->expert_cache.state);
    for (int32_t r = 0; r < config->n_ropes; r++)
        if (config->ropes[r].n_pairs)
            api->upload(queue, tables->frequencies[r], config->ropes[r].frequencies,
                        config->ropes[r].n_pairs * sizeof(uint64_t));
    if (ring_table)
        api->upload(queue, tables->ring_table, ring_table, n_entries * sizeof *ring_table);
    if (program->range.is_last && program->dims->n_stop_tokens)
        api->upload(queue, tables->stop_tokens, context->model->stop_tokens,
                    program->dims->n_stop_tokens * sizeof(int32_t));
    enum status status = api->queue_wait(queue, err);
    api->queue_close(queue);
    free(ring_table);
    free(logits);
    return status;
}

static enum status open_stage(voltaic_context *context, int s, const struct stage_plan *plan,
                              struct stage *stage, struct error *err)
{
    const voltaic_model *model = context->model;
    struct device *device = plan->device;
    struct stage_range range = plan->range;
    if (device->api->allocate(device, &context->memory[s], context->memory_bytes[s], err))
        return err->status;

    struct program *program = &context->programs[s];
    *program = (struct program){.dims = &context->dims,
                                .range = range,
                                .route = plan->route,
                                .ends = &model->ends[s],
                                .mtp = range.is_last && context->dims.has_mtp ? &model->mtp : NULL,
                                .layers = model->layers};
    struct arena arena = {.base = context->memory[s]};
    lay_out_tables(&arena, &program->tables, &context->dims, range.is_last);
    for (int32_t l = range.first_layer; l < end_block(range); l++)
        lay_out_caches(&arena, &context->dims, l);
    lay_out_expert_cache(&arena, &program->expert_cache, &model->config.experts, plan->expert_cache);
    program->expert_cache.counts = &program->tables.counters->experts;
    lay_out_scratch(&arena, &program->scratch, &context->dims, device, range, plan->route);

    const struct scratch *scratch = &program->scratch;
    if (scratch->blas_bytes &&
        device->ops->card->blas_open(device, &program->blas, scratch->blas_memory, scratch->blas_bytes, err))
        return err->status;
    *stage = (struct stage){.device = device,
                            .program = program,
                            .pass = forward_pass,
                            .copy_prefix = copy_prefix,
                            .page_table = program->tables.page_table,
                            .look_up = find_ngram_layer(program) ? look_up_ngrams : NULL,
                            .buffers = {{scratch->descriptor_inbox, scratch->inbox, scratch->ngrams_inbox},
                                        {scratch->descriptor, scratch->residual, scratch->ngrams},
                                        scratch->outbox},
                            .filters = program->tables.filters,
                            .bases = program->tables.bases,
                            .sample = sample_pass,
                            .draft = draft_pass,
                            .drafts = scratch->drafts,
                            .results = scratch->results,
                            .top_logprobs = scratch->top_logprobs,
                            .logits = scratch->end.logits,
                            .sums = scratch->end.sums};
    return fill_tables(context, device, program, err);
}

/* Takes the load's plan, which serves as it is if it was made for these very settings. */
static enum status size_context(struct plan *plan, const voltaic_model *model,
                                const struct context_settings *wanted, struct error *err)
{
    struct context_settings possible = *wanted, plain = without_drafters(wanted);
    possible.uses_mtp &= plan->settings.uses_mtp; /* or the block was not loaded */
    plan->settings.selection = wanted->selection;
    plan->settings.time_operations = wanted->time_operations;
    if (need_same_memory(wanted, &model->planned_for) && keep_plan(plan, &model->blueprint))
        return STATUS_OK;
    if (plan_context(plan, &model->blueprint, &plain, err))
        return err->status;
    add_drafters(plan, &model->blueprint, &possible, LAYERS_ARE_LOADED);
    return STATUS_OK;
}

/* Sizes the context, and charges it to the model's budget. */
static enum status claim_memory(voltaic_context *context, struct plan *plan,
                                const struct context_settings *wanted, struct error *err)
{
    voltaic_model *model = context->model;
    pthread_mutex_lock(&model->budget_lock);
    for (int s = 0; s < plan->n_stages; s++)
        plan->stages[s].held_bytes = plan->stages[s].weight_bytes + model->context_bytes[s];
    enum status status = size_context(plan, model, wanted, err);
    for (int s = 0; !status && s < plan->n_stages; s++) {
        context->memory_bytes[s] = plan->stages[s].cache_bytes + plan->stages[s].scratch_bytes;
        model->context_bytes[s] += context->memory_bytes[s];
    }
    pthread_mutex_unlock(&model->budget_lock);
    return status;
}

static void release_memory(voltaic_context *context, int s)
{
    voltaic_model *model = context->model;
    struct device *device = model->plan.stages[s].device;
    device->api->release(device, context->memory[s]);
    pthread_mutex_lock(&model->budget_lock);
    model->context_bytes[s] -= context->memory_bytes[s];
    pthread_mutex_unlock(&model->budget_lock);
}

static enum status open_stages(voltaic_context *context, const voltaic_context_options *options,
                               struct error *err)
{
    const voltaic_model *model = context->model;
    if (!model->plan.n_stages)
        return fail(err, ERR_ARGUMENT, "the model is not loaded; call voltaic_model_load first");
    struct context_settings wanted;
    struct plan plan = model->plan;
    if (read_context_options(&wanted, options, err) || route_stages(&plan, &wanted.selection, err) ||
        devices_measure(&plan, err) || claim_memory(context, &plan, &wanted, err))
        return err->status;
    context->settings = plan.settings;
    context->capacity = size_capacity(&context->dims, &model->blueprint, &plan.settings);

    struct stage stages[MAX_STAGES];
    for (int s = 0; s < plan.n_stages; s++)
        if (open_stage(context, s, &plan.stages[s], &stages[s], err))
            return err->status;
    struct pipeline_settings settings = {.capacity = context->capacity,
                                         .n_embedding = model->config.n_embedding,
                                         .residual_width = model->config.residual_width,
                                         .side_width = layer_embeddings_width(&model->config),
                                         .n_vocab = model->config.n_vocab,
                                         .row_cost = measure_row_cost(&plan, &model->config),
                                         .drafters = measure_drafters(&plan, &context->dims),
                                         .needs_tokens = model->config.ngrams.longest,
                                         .use_graphs = is_on(&wanted.selection, SELECT_GRAPHS),
                                         .use_bridge = is_on(&wanted.selection, SELECT_BRIDGE)};
    return scheduler_open(&context->scheduler, stages, plan.n_stages, &settings,
                          is_on(&wanted.selection, SELECT_PREFIX_REUSE), err);
}

voltaic_status voltaic_context_open(voltaic_context **context, voltaic_model *model,
                                    const voltaic_context_options *options, voltaic_error *error)
{
    if (context)
        *context = NULL;
    if (!context || !model)
        return refuse_null(error, __func__);
    struct error err;
    voltaic_context *opened = calloc(1, sizeof *opened);
    if (!opened)
        return publish(error, fail(&err, ERR_MEMORY, "out of memory for the context"), &err);
    opened->model = model;
    pthread_mutex_init(&opened->lock, NULL);
    TAILQ_INIT(&opened->unfinished);
    LIST_INIT(&opened->kept);
    if (open_stages(opened, options, &err)) {
        voltaic_context_close(opened);
        return publish(error, err.status, &err);
    }
    *context = opened;
    return VOLTAIC_OK;
}

void voltaic_context_close(voltaic_context *context)
{
    if (!context)
        return;
    scheduler_close(context->scheduler);
    for (int s = 0; s < context->model->plan.n_stages; s++) {
        struct device *device = context->model->plan.stages[s].device;
        if (context->programs[s].blas)
            device->ops->card->blas_close(device, context->programs[s].blas);
        release_memory(context, s);
    }
    requests_close(context);
    pthread_mutex_destroy(&context->lock);
    free(context);
}

static const char *route_name(const voltaic_context *context)
{
    const struct plan *plan = &context->model->plan;
    for (int s = 0; s < plan->n_stages; s++)
        if (context->programs[s].route.tensor_rows || context->programs[s].route.tensor_attention)
            return "tensor";
    return plan->stages[0].device->is_card ? "dp4a" : "cpu";
}

voltaic_status voltaic_context_describe(const voltaic_context *context, voltaic_context_info *info,
                                        voltaic_error *error)
{
    if (!context || !info)
        return refuse_null(error, __func__);
    const struct plan *plan = &context->model->plan;
    const struct context_settings *settings = &context->settings;
    voltaic_context_info ours = {.size = sizeof ours,
                                 .route = route_name(context),
                                 .n_context = settings->n_context,
                                 .chunk_rows = settings->chunk_rows,
                                 .n_parallel = settings->n_parallel,
                                 .n_stages = plan->n_stages,
                                 .n_prefixes = context->capacity.n_slots - settings->n_parallel,
                                 .drafters = drafters_name(settings)};
    struct error err;
    return publish(error, write_result(info, &ours, &err), &err);
}

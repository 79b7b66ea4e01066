/* Gathers what a context has done, from the scheduler and from counters on the devices. */
#include "engine/runtime/context.h"

#define X(name) #name,
static const char *const kernel_names[] = {KERNELS(X)};
static const char *const operation_names[] = {OPERATIONS(X)};
#undef X

struct reporter {
    voltaic_report_fn on_line;
    void *user;
    struct scheduler_counts counts;
    struct counters counters; /* summed over the stages */
};

static enum status add_counters(struct counters *total, struct device *device,
                                const struct counters *on_device, struct error *err)
{
    struct counters counters;
    struct queue *queue;
    if (device->api->queue_open(device, &queue, err))
        return err->status;
    device->api->download(queue, &counters, on_device, sizeof counters);
    enum status status = device->api->queue_wait(queue, err);
    device->api->queue_close(queue);
    if (status)
        return status;
    total->rescales_skipped += counters.rescales_skipped;
    total->experts.hits += counters.experts.hits;
    total->experts.misses += counters.experts.misses;
    total->experts.evictions += counters.experts.evictions;
    total->experts.guesses += counters.experts.guesses;
    total->experts.right_guesses += counters.experts.right_guesses;
    total->experts.bytes += counters.experts.bytes;
    for (int i = 0; i < N_OPERATIONS; i++)
        total->nanoseconds[i] += counters.nanoseconds[i];
    return STATUS_OK;
}

static enum status gather(struct reporter *reporter, voltaic_context *context, struct error *err)
{
    if (check_device(context, err) || scheduler_count(context->scheduler, &reporter->counts, err))
        return err->status;
    const struct plan *plan = &context->model->plan;
    for (int s = 0; s < plan->n_stages; s++)
        if (add_counters(&reporter->counters, plan->stages[s].device, context->programs[s].tables.counters,
                         err))
            return err->status;
    return STATUS_OK;
}

static void emit(const struct reporter *reporter, int64_t section, voltaic_report_line line)
{
    line.size = sizeof line;
    line.section = section;
    reporter->on_line(reporter->user, &line);
}

static void report_counts(const struct reporter *reporter)
{
    const struct scheduler_counts *counts = &reporter->counts;
    const struct expert_counts *experts = &reporter->counters.experts;
    const voltaic_report_line lines[] = {
        {.name = "tokens_computed",
         .count = counts->pipeline.rows - (counts->drafts_made - counts->drafts_accepted)},
        {.name = "tokens_cached", .count = counts->tokens_cached},
        {.name = "steps", .count = counts->steps},
        {.name = "preemptions", .count = counts->preemptions},
        {.name = "draft_rounds", .count = counts->draft_rounds},
        {.name = "drafts_made", .count = counts->drafts_made},
        {.name = "drafts_accepted", .count = counts->drafts_accepted},
        {.name = "graph_captures", .count = counts->pipeline.graph_captures},
        {.name = "graph_replays", .count = counts->pipeline.graph_replays},
        {.name = "bridge_transfers", .count = counts->pipeline.bridge_transfers},
        {.name = "link_bytes", .count = counts->pipeline.link_bytes + experts->bytes},
        {.name = "expert_hits", .count = experts->hits},
        {.name = "expert_misses", .count = experts->misses},
        {.name = "expert_evictions", .count = experts->evictions},
        {.name = "expert_guesses", .count = experts->guesses},
        {.name = "expert_guesses_right", .count = experts->right_guesses},
        {.name = "expert_bytes", .count = experts->bytes},
    };
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        emit(reporter, VOLTAIC_REPORT_COUNT, lines[i]);
}

static void report_selectors(const struct reporter *reporter, const voltaic_context *context)
{
    const struct pipeline_counts *counts = &reporter->counts.pipeline;
    struct selection selection = context->settings.selection;
    selection.values[SELECT_PARALLEL_LOAD] = context->model->selection.values[SELECT_PARALLEL_LOAD];
    const uint64_t uses[N_SELECTORS] = {
        [SELECT_ROUTE] = counts->tallies[TALLY_matmul_dp4a] + counts->tallies[TALLY_matvec_dp4a] +
                         counts->tallies[TALLY_matmul_tensor],
        [SELECT_GRAPHS] = counts->graph_replays,
        [SELECT_PARALLEL_LOAD] = is_on(&selection, SELECT_PARALLEL_LOAD) ? context->model->n_uploads : 0,
        [SELECT_BRIDGE] = is_on(&selection, SELECT_BRIDGE) ? counts->bridge_transfers : 0,
        [SELECT_UNIT_RESCALE] = reporter->counters.rescales_skipped,
        [SELECT_FUSION] = counts->tallies[TALLY_FUSED],
        [SELECT_PREFIX_REUSE] = is_on(&selection, SELECT_PREFIX_REUSE) ? reporter->counts.prefixes_reused : 0,
        [SELECT_SHORT_STEPS] = reporter->counts.short_steps,
        [SELECT_GUESS_EXPERTS] = reporter->counters.experts.guesses,
    };
    for (int i = 0; i < N_SELECTORS; i++)
        emit(reporter, VOLTAIC_REPORT_SELECTOR,
             (voltaic_report_line){.name = voltaic_selector_at(i)->name,
                                   .value = selection_value(&selection, (enum selector)i),
                                   .count = uses[i]});
}

voltaic_status voltaic_context_report(voltaic_context *context, voltaic_report_fn on_line, void *user,
                                      voltaic_error *error)
{
    if (!context || !on_line)
        return refuse_null(error, __func__);
    struct error err;
    struct reporter reporter = {.on_line = on_line, .user = user};
    if (gather(&reporter, context, &err))
        return publish(error, err.status, &err);

    report_counts(&reporter);
    report_selectors(&reporter, context);
    for (size_t i = 0; i < sizeof kernel_names / sizeof *kernel_names; i++)
        emit(&reporter, VOLTAIC_REPORT_KERNEL,
             (voltaic_report_line){.name = kernel_names[i], .count = reporter.counts.pipeline.tallies[i]});
    for (int i = 0; context->settings.time_operations && i < N_OPERATIONS; i++)
        emit(&reporter, VOLTAIC_REPORT_OPERATION,
             (voltaic_report_line){.name = operation_names[i],
                                   .seconds = (double)reporter.counters.nanoseconds[i] * 1e-9});
    return VOLTAIC_OK;
}

#include "engine/plan/offload.h"

#include "engine/plan/costs.h"
#include "kernels/stopwatch.h"

#include <math.h>
#include <stdio.h>

static const double SLOW_LINK = 1e9; /* bytes a second */

static size_t other_host_bytes(const struct plan *plan)
{
    size_t bytes = HOST_RESERVE_BYTES;
    for (const struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++)
        bytes += stage->device->is_card ? 0 : needed_bytes(stage);
    return bytes;
}

static bool suits_host(const struct plan *plan)
{
    return offloaded_bytes(plan) + other_host_bytes(plan) <= plan->host_free_bytes;
}

/* The share of a stage's offloaded experts that its cache cannot hold. */
static double missing_share(const struct stage_plan *stage, const struct config *config)
{
    double n_experts = (double)stage->expert_cache.n_layers * config->experts.n_experts;
    return stage->expert_cache.n_layers ? 1 - stage->expert_cache.n_frames / n_experts : 0;
}

static bool has_ample_expert_caches(const struct plan *plan, const struct config *config)
{
    for (int s = 0; s < plan->n_stages; s++)
        if (missing_share(&plan->stages[s], config) > 0.5)
            return false;
    return true;
}

int32_t count_missing_experts(const struct plan *plan, const struct config *config)
{
    int32_t n_missing = count_offloaded(plan, config) * config->experts.n_experts;
    for (int s = 0; s < plan->n_stages; s++)
        n_missing -= plan->stages[s].expert_cache.n_frames;
    return n_missing;
}

/* Improves a plan that offloads every layer. The expert caches take all the memory that resident layers
 * leave, so the cards hold as many experts either way. More offloaded layers let the caches choose which, at
 * the price of host memory. So this offloads the fewest layers whose caches hold half of their experts, or
 * the most that suit the host. */
static void offload_fewer(struct plan *plan, const struct blueprint *model, const float *split)
{
    struct context_settings settings = plan->settings;
    settings.preferred_context = 0; /* no more slots yield */
    struct plan trial = *plan;
    bool has_choice = false;
    for (trial.n_offloaded = model->config->n_dense_layers + 1; trial.n_offloaded <= model->config->n_layers;
         trial.n_offloaded++) {
        if (plan_model(&trial, model, &settings, split, &(struct error){0}))
            continue;
        if (!has_choice || suits_host(&trial))
            *plan = trial;
        has_choice = true;
        if (!suits_host(&trial) || settings.expert_cache_bytes ||
            has_ample_expert_caches(&trial, model->config))
            return;
    }
}

enum status plan_or_offload(struct plan *plan, const struct blueprint *model,
                            const struct context_settings *wanted, const float *split, struct error *err)
{
    const struct config *config = model->config;
    enum status status = plan_model(plan, model, wanted, split, err);
    bool lacks_memory = status ? status == ERR_MEMORY : !has_useful_context(plan, config, wanted);
    bool has_own_memory = plan->stages[0].device->is_card || plan->budget_bytes;
    if (!lacks_memory || !plan->may_offload || !config->experts.n_experts || !has_own_memory)
        return status;

    struct plan offloaded = *plan;
    offloaded.n_offloaded = config->n_layers;
    if (plan_model(&offloaded, model, wanted, split, err))
        return status ? err->status : STATUS_OK;
    offload_fewer(&offloaded, model, split);
    if (status || (suits_host(&offloaded) && offloaded.settings.n_context > plan->settings.n_context))
        *plan = offloaded;
    return STATUS_OK;
}

/* How many cards like the plan's first would hold every expert. 0 if none would. */
static int count_holding_cards(const struct plan *plan, const struct blueprint *model,
                               const struct context_settings *wanted)
{
    struct device cards[MAX_STAGES];
    struct plan trial = {.budget_bytes = plan->budget_bytes};
    for (int s = 0; s < MAX_STAGES; s++) {
        cards[s] = *plan->stages[0].device;
        snprintf(cards[s].name, sizeof cards[s].name, "%d", s);
        trial.stages[trial.n_stages++] = (struct stage_plan){
            .device = &cards[s], .free_bytes = plan->stages[0].free_bytes, .route = plan->stages[0].route};
        struct error err;
        if (!plan_model(&trial, model, wanted, NULL, &err) &&
            has_useful_context(&trial, model->config, wanted))
            return trial.n_stages;
    }
    return 0;
}

/* Nothing is known of the routing, so every expert counts as equally likely. */
static enum status warn_of_slow_links(const struct plan *plan, const struct blueprint *model,
                                      const voltaic_load_options *load, const struct context_settings *wanted,
                                      struct error *err)
{
    const struct experts_shape *shape = &model->config->experts;
    double slowest = INFINITY, token_seconds = 0, chunk_seconds = 0;
    for (const struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++) {
        double missing_bytes = (double)stage->host_bytes * missing_share(stage, model->config);
        double rate = CMP_LINK;
        if (missing_bytes == 0)
            continue;
        if (!load->n_assumed_cards && time_link(stage->device, true, &rate, err))
            return err->status;
        slowest = fmin(slowest, rate);
        token_seconds += missing_bytes * shape->n_used / shape->n_experts / rate;
        chunk_seconds = fmax(chunk_seconds, missing_bytes / rate);
    }
    if (slowest >= SLOW_LINK)
        return STATUS_OK;
    log_line(load, VOLTAIC_LOG_WARNING,
             "%s link of %.2g GB/s, expect about %.1f tokens a second in decode if all experts are used "
             "evenly, and %.0f in prefill",
             load->n_assumed_cards ? "with a CMP 100-210's" : "with this", slowest * 1e-9, 1 / token_seconds,
             plan->settings.chunk_rows / chunk_seconds);
    int n_cards = count_holding_cards(plan, model, wanted);
    if (n_cards)
        log_line(load, VOLTAIC_LOG_WARNING, "%d card%s like %s would hold the whole model", n_cards,
                 n_cards == 1 ? "" : "s", plan->stages[0].device->name);
    return STATUS_OK;
}

enum status review_offload(const struct plan *plan, const struct blueprint *model,
                           const voltaic_load_options *load, const struct context_settings *wanted,
                           struct error *err)
{
    const struct config *config = model->config;
    if (!plan->n_offloaded) {
        if (load->n_offloaded_layers > 0)
            log_line(load, VOLTAIC_LOG_WARNING, "%s no experts to keep in host memory",
                     config->experts.n_experts ? "those layers have" : "the model has");
        else if (plan->settings.expert_cache_bytes)
            log_line(load, VOLTAIC_LOG_WARNING,
                     "no experts are in host memory (`n_offloaded_layers`), so there is no pool "
                     "(`expert_pool_bytes`)");
        return STATUS_OK;
    }
    const char *why = plan->may_offload ? "the model does not fit, so " : "";
    if (!suits_host(plan))
        return fail(
            err, ERR_MEMORY,
            "%sthe experts of %d layers need %zu MiB of host memory and the rest of voltaic %zu MiB, but "
            "the host has %zu MiB free; use more cards, or a smaller `n_context` or quantization",
            why, count_offloaded(plan, config), whole_mib(offloaded_bytes(plan)),
            whole_mib(other_host_bytes(plan)), plan->host_free_bytes >> 20);
    int32_t n_experts = count_offloaded(plan, config) * config->experts.n_experts;
    log_line(load, plan->may_offload ? VOLTAIC_LOG_WARNING : VOLTAIC_LOG_INFO,
             "%sthe experts of %d of %d layers take %zu MiB of host memory, and %d of those %d are cached",
             why, count_offloaded(plan, config), config->n_layers, whole_mib(offloaded_bytes(plan)),
             n_experts - count_missing_experts(plan, config), n_experts);
    return warn_of_slow_links(plan, model, load, wanted, err);
}

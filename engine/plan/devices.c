#include "engine/plan/devices.h"

#include "engine/plan/drafters.h"
#include "engine/plan/offload.h"
#include "engine/plan/routes.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static void close_stages(struct stage_plan *stages, int n_stages)
{
    for (int s = 0; s < n_stages; s++)
        stages[s].device->api->close(stages[s].device);
}

void devices_close(struct plan *plan)
{
    close_stages(plan->stages, plan->n_stages);
    plan->n_stages = 0;
}

static enum status measure(struct stage_plan *stage, struct error *err)
{
    size_t total_bytes;
    return stage->device->api->memory(stage->device, &stage->free_bytes, &total_bytes, err);
}

enum status devices_measure(struct plan *plan, struct error *err)
{
    for (int s = 0; s < plan->n_stages; s++)
        if (measure(&plan->stages[s], err))
            return err->status;
    return STATUS_OK;
}

static void warn_of_compiling(const struct device *device, const voltaic_load_options *load)
{
    if (device->needs_compiling)
        log_line(load, VOLTAIC_LOG_WARNING,
                 "%s is an sm_%d, for which the driver must compile the kernels. The first time, that takes "
                 "a while",
                 device->name, device->compute_capability);
}

/* ---- By name ---- */

enum status device_open_named(struct device **device, const struct device_provider *provider,
                              const char *name, size_t length, int n_threads, struct error *err)
{
    if (length == strlen("CPU") && strncasecmp(name, "CPU", length) == 0)
        return cpu_open(device, n_threads, err);
    size_t n_letters = strlen("CUDA");
    if (strncasecmp(name, "CUDA", n_letters) == 0 && isdigit((unsigned char)name[n_letters])) {
        char *end;
        long index = strtol(name + n_letters, &end, 10);
        if (end == name + length && index <= INT32_MAX)
            return provider->open(provider, device, (int)index, err);
    }
    return fail(err, ERR_ARGUMENT, "there is no device \"%.*s\"; the names are CPU, CUDA0, CUDA1 and so on",
                (int)length, name);
}

static int count_names(const char *names)
{
    int n_names = 1;
    for (; *names; names++)
        n_names += *names == ',';
    return n_names;
}

static enum status plan_named(struct plan *plan, const struct device_provider *provider, const char *names,
                              const struct blueprint *model, const voltaic_load_options *load,
                              const struct context_settings *wanted, struct error *err)
{
    int n_names = count_names(names);
    if (n_names > MAX_STAGES)
        return fail(err, ERR_LIMIT, "more than %d devices are named, which is the limit", MAX_STAGES);
    if (load->n_split && load->n_split != (size_t)n_names)
        return fail(err, ERR_ARGUMENT, "`split` has %zu share%s, but `devices` makes %d stage%s",
                    load->n_split, load->n_split == 1 ? "" : "s", n_names, n_names == 1 ? "" : "s");
    float shares[MAX_STAGES];
    for (int i = 0; i < n_names; i++, names += strcspn(names, ",") + 1) {
        shares[plan->n_stages] = load->n_split ? load->split[i] : 1;
        if (shares[plan->n_stages] == 0) /* such a device is not even opened, so it may be unusable */
            continue;
        struct device **device = &plan->stages[plan->n_stages].device;
        if (device_open_named(device, provider, names, strcspn(names, ","), (int)load->n_threads, err))
            return err->status;
        plan->n_stages++;
        if ((*device)->is_card != plan->stages[0].device->is_card)
            return fail(err, ERR_UNSUPPORTED, "a model runs on cards or on the CPU, not on both");
        warn_of_compiling(*device, load);
    }
    if (route_stages(plan, &wanted->selection, err) || devices_measure(plan, err))
        return err->status;
    classify_speeds(plan);
    return plan_or_offload(plan, model, wanted, load->n_split ? shares : NULL, err);
}

/* Without names, share i is for CUDAi. */
static enum status plan_numbered(struct plan *plan, const struct device_provider *provider, int n_cards,
                                 const struct blueprint *model, const voltaic_load_options *load,
                                 const struct context_settings *wanted, struct error *err)
{
    if (load->n_split > (size_t)min(n_cards, MAX_STAGES))
        return fail(err, ERR_ARGUMENT, "`split` has %zu shares, but only %d card%s can be used",
                    load->n_split, min(n_cards, MAX_STAGES), n_cards == 1 ? "" : "s");
    char names[MAX_STAGES * sizeof ",CUDA15"], *end = names;
    for (int index = 0; index < (int)load->n_split; index++)
        end += sprintf(end, "%sCUDA%d", index ? "," : "", index);
    return plan_named(plan, provider, names, model, load, wanted, err);
}

/* ---- By choice ---- */

/* A lone card will be used, so it needs no survey. */
static bool surveys(const struct device_provider *provider, int n_cards)
{
    return n_cards > 1 && provider->survey;
}

static enum status add_card(struct plan *plan, struct device *card, const voltaic_load_options *load,
                            const struct selection *selection, struct error *err)
{
    struct stage_plan *stage = &plan->stages[plan->n_stages];
    *stage = (struct stage_plan){.device = card};
    warn_of_compiling(card, load);
    if (route_stage(plan, plan->n_stages, selection, err) || measure(stage, err)) {
        close_stages(stage, 1);
        return err->status;
    }
    plan->n_stages++;
    return STATUS_OK;
}

/* Opens every card that can be used. If there is none, `why_none` says why. */
static void open_cards(struct plan *plan, const struct device_provider *provider, int n_cards,
                       const voltaic_load_options *load, const struct selection *selection,
                       struct error *why_none)
{
    for (int index = 0; index < n_cards && plan->n_stages < MAX_STAGES; index++) {
        struct device *card;
        bool has_failed = (surveys(provider, n_cards) ? provider->survey : provider->open)(provider, &card,
                                                                                           index, why_none) ||
                          add_card(plan, card, load, selection, why_none);
        if (has_failed && n_cards > 1)
            log_line(load, VOLTAIC_LOG_WARNING, "leaving out CUDA%d: %s", index, why_none->message);
    }
    classify_speeds(plan);
}

/* Opens the surveyed cards for use. The survey ends first, since a card may lack room for two contexts. */
static enum status reopen_cards(struct plan *plan, const struct device_provider *provider, struct error *err)
{
    for (struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++) {
        int index = stage->device->index;
        close_stages(stage, 1);
        if (provider->open(provider, &stage->device, index, err)) {
            *stage = plan->stages[--plan->n_stages]; /* so that the plan holds just those that are open */
            return err->status;
        }
    }
    return STATUS_OK;
}

static bool precedes(const struct stage_plan *a, const struct stage_plan *b, bool by_speed)
{
    if (by_speed && a->speed_class != b->speed_class)
        return a->speed_class > b->speed_class;
    return a->free_bytes > b->free_bytes;
}

/* Equal cards keep their order. */
static void sort_cards(struct plan *plan, bool by_speed)
{
    for (int i = 1; i < plan->n_stages; i++) {
        struct stage_plan stage = plan->stages[i];
        int at = i;
        for (; at > 0 && precedes(&stage, &plan->stages[at - 1], by_speed); at--)
            plan->stages[at] = plan->stages[at - 1];
        plan->stages[at] = stage;
    }
}

static bool is_better(const struct plan *a, const struct plan *b, const struct config *config)
{
    if (a->settings.n_parallel != b->settings.n_parallel)
        return a->settings.n_parallel > b->settings.n_parallel;
    if (a->settings.chunk_rows != b->settings.chunk_rows)
        return a->settings.chunk_rows > b->settings.chunk_rows;
    if (count_missing_experts(a, config) != count_missing_experts(b, config))
        return count_missing_experts(a, config) < count_missing_experts(b, config);
    return a->settings.n_context > b->settings.n_context;
}

/* Plans a mixture that even all the cards do not hold. It tries fewer too, since the last may be too full to
 * help. */
static enum status plan_best_offload(struct plan *plan, const struct blueprint *model,
                                     const struct context_settings *wanted, struct error *err)
{
    const struct plan all = *plan;
    bool has_choice = false;
    for (int n_cards = all.n_stages; n_cards > 0; n_cards--) {
        struct plan trial = all;
        trial.n_stages = n_cards;
        struct error cause;
        if (plan_or_offload(&trial, model, wanted, NULL, n_cards == all.n_stages ? err : &cause))
            continue;
        if (!has_choice || !is_better(plan, &trial, model->config))
            *plan = trial;
        has_choice = true;
    }
    return has_choice ? STATUS_OK : err->status;
}

static bool is_as_preferred(const struct plan *plan, const struct config *config,
                            const struct context_settings *wanted)
{
    return !has_fewer_slots(plan, config, wanted) &&
           (wanted->n_context ||
            plan->settings.n_context >= min(wanted->preferred_context, config->n_context));
}

static size_t total_cache_bytes(const struct plan *plan)
{
    size_t bytes = 0;
    for (int s = 0; s < plan->n_stages; s++)
        bytes += plan->stages[s].cache_bytes;
    return bytes;
}

/* Adds cards until the plan is as preferred. Failing that it takes those that leave the most for caches,
 * since the last may be too full to help. */
static enum status plan_enough_cards(struct plan *plan, const struct blueprint *model,
                                     const struct context_settings *wanted, struct error *err)
{
    const struct config *config = model->config;
    int n_cards = plan->n_stages;
    struct plan best = {0};
    enum status status = STATUS_OK;
    for (int n_taken = 1; n_taken <= n_cards; n_taken++) {
        plan->n_stages = n_taken;
        status = plan_model(plan, model, wanted, NULL, err);
        if (status && status != ERR_MEMORY)
            return status;
        if (status || !has_useful_context(plan, config, wanted) || count_missing_experts(plan, config))
            continue;
        if (is_as_preferred(plan, config, wanted))
            return STATUS_OK;
        if (total_cache_bytes(plan) > total_cache_bytes(&best))
            best = *plan;
    }
    if (!best.n_stages)
        return config->experts.n_experts ? plan_best_offload(plan, model, wanted, err) : status;
    *plan = best;
    return STATUS_OK;
}

/* The fastest cards come first, unless they are too full to hold the model whole. Then the emptiest do. */
static enum status plan_best_cards(struct plan *plan, const struct blueprint *model,
                                   const struct context_settings *wanted, struct error *err)
{
    struct plan fastest = *plan;
    sort_cards(&fastest, true);
    if (fastest.stages[0].speed_class != fastest.stages[plan->n_stages - 1].speed_class &&
        !plan_enough_cards(&fastest, model, wanted, err) && fastest.n_offloaded == plan->n_offloaded &&
        has_useful_context(&fastest, model->config, wanted)) {
        *plan = fastest;
        return STATUS_OK;
    }
    sort_cards(plan, false);
    return plan_enough_cards(plan, model, wanted, err);
}

/* Closes the cards that the plan does not need. With none that can be used, it plans for the CPU. */
static enum status plan_unnamed(struct plan *plan, const struct device_provider *provider,
                                const struct blueprint *model, const voltaic_load_options *load,
                                const struct context_settings *wanted, struct error *err)
{
    struct error why_none = {0};
    int n_cards = 0;
    if (!provider->count(provider, &n_cards, &why_none) && load->n_split)
        return plan_numbered(plan, provider, n_cards, model, load, wanted, err);
    open_cards(plan, provider, n_cards, load, &wanted->selection, &why_none);
    int n_open = plan->n_stages;
    if (!n_open) {
        log_line(load, VOLTAIC_LOG_WARNING, "running on the CPU, which is slow, because %s",
                 why_none.message);
        return plan_named(plan, provider, "CPU", model, load, wanted, err);
    }
    enum status status = plan_best_cards(plan, model, wanted, err);
    close_stages(plan->stages + plan->n_stages, n_open - plan->n_stages);
    return !status && surveys(provider, n_cards) ? reopen_cards(plan, provider, err) : status;
}

enum status devices_plan(struct plan *plan, const struct device_provider *provider,
                         const struct blueprint *model, const voltaic_load_options *load,
                         const struct context_settings *wanted, struct error *err)
{
    *plan = (struct plan){.budget_bytes = load->budget_bytes,
                          .host_free_bytes = provider->host_free_bytes(),
                          .may_offload = load->n_offloaded_layers < 0};
    if (model->config->experts.n_experts && !plan->may_offload)
        plan->n_offloaded = load->n_offloaded_layers > model->config->n_dense_layers
                                ? min((int32_t)load->n_offloaded_layers, model->config->n_layers)
                                : 0;
    struct context_settings plain = without_drafters(wanted);
    enum status status = load->devices ? plan_named(plan, provider, load->devices, model, load, &plain, err)
                                       : plan_unnamed(plan, provider, model, load, &plain, err);
    if (!status) {
        add_drafters(plan, model, wanted, load->n_split ? LAYERS_ARE_SPLIT : LAYERS_MAY_MOVE);
        status = review_offload(plan, model, load, &plain, err);
    }
    if (status)
        devices_close(plan);
    else
        log_routes(plan, load);
    return status;
}

enum status device_describe(struct device *card, voltaic_card_info *info, struct error *err)
{
    size_t free_bytes = 0, total_bytes = 0;
    enum status status = card->api->memory(card, &free_bytes, &total_bytes, err);
    *info = (voltaic_card_info){.size = sizeof *info,
                                .total_bytes = total_bytes,
                                .free_bytes = free_bytes,
                                .n_multiprocessors = card->n_cores,
                                .compute_capability = card->compute_capability};
    snprintf(info->name, sizeof info->name, "%s", card->name);
    snprintf(info->description, sizeof info->description, "%s", card->description);
    snprintf(info->pci_address, sizeof info->pci_address, "%s", card->pci_address);
    return status;
}

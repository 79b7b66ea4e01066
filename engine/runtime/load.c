/* Plans a model, and puts its weights on the devices. */
#include "engine/model/mtp.h"
#include "engine/plan/devices.h"
#include "engine/runtime/model.h"

#include <stdio.h>
#include <stdlib.h>

/* A model's blueprint for one load, with any file that was opened for its MTP block. */
struct source {
    struct blueprint blueprint;
    struct gguf mtp_file;
};

/* A file that was named must serve. A model's own block is left out if it cannot, since the model runs
 * without. */
static enum status find_mtp(struct source *source, const voltaic_model *model,
                            const voltaic_load_options *load, const struct context_settings *wanted,
                            struct error *err)
{
    struct error cause = {.message = "the model has no MTP block, and no file with one was given"};
    if (load->mtp_path) {
        if (gguf_open(&source->mtp_file, load->mtp_path, err))
            return err->status;
        if (check_mtp_file(&source->mtp_file, &model->file, &model->config, err) ||
            check_mtp_weights(&source->mtp_file, &model->config, err))
            return blame_file(load->mtp_path, err);
        source->blueprint.mtp_file = &source->mtp_file;
        if (!wanted->uses_mtp)
            log_line(load, VOLTAIC_LOG_WARNING,
                     "draft-mtp is not among the drafters, so `mtp_path` has no effect");
    } else if (wanted->uses_mtp && holds_mtp(&model->file, &model->config) &&
               !check_mtp_weights(&model->file, &model->config, &cause)) {
        source->blueprint.mtp_file = &model->file;
    } else if (wanted->names_mtp && !wanted->looks_up) {
        return fail(err, ERR_UNSUPPORTED, "draft-mtp cannot draft: %s", cause.message);
    } else if (wanted->names_mtp || cause.status) {
        log_line(load, VOLTAIC_LOG_WARNING, "running without draft-mtp: %s", cause.message);
    }
    return STATUS_OK;
}

/* The caller closes the source's file, even after a failure. */
static enum status make_plan(struct plan *plan, struct source *source, const voltaic_model *model,
                             const voltaic_load_options *load, const struct context_settings *wanted,
                             struct error *err)
{
    if (model->unrunnable.status) {
        *err = model->unrunnable;
        return blame_file(model->path, err);
    }
    struct assumed_provider assumed;
    if (find_mtp(source, model, load, wanted, err) ||
        (load->n_assumed_cards && assume_cards(&assumed, load, err)))
        return err->status;
    if (devices_plan(plan, load->n_assumed_cards ? &assumed.provider : model->provider, &source->blueprint,
                     load, wanted, err))
        return err->status == ERR_FORMAT ? blame_file(model->path, err) : err->status;
    if (plan->settings.n_context > model->config.n_context)
        log_line(load, VOLTAIC_LOG_WARNING,
                 "a context of %d tokens is more than the %d that the model was trained for",
                 plan->settings.n_context, model->config.n_context);
    if (plan->settings.uses_mtp < (wanted->uses_mtp && source->blueprint.mtp_file) ||
        plan->settings.looks_up < wanted->looks_up)
        log_line(load, VOLTAIC_LOG_WARNING, "memory is short, so the model runs without %s",
                 plan->settings.looks_up < wanted->looks_up ? "any drafts" : "its MTP block");
    if (has_fewer_slots(plan, &model->config, wanted))
        log_line(load, VOLTAIC_LOG_WARNING,
                 "memory is short, so a context of %d tokens comes with `n_parallel` %d `n_prefixes` %d",
                 plan->settings.n_context, plan->settings.n_parallel,
                 count_prefixes(&model->config, &plan->settings));
    return STATUS_OK;
}

static voltaic_stage_info describe_stage(const struct plan *plan, const struct stage_plan *stage,
                                         const struct config *config)
{
    voltaic_stage_info info = {.size = sizeof info,
                               .first_layer = stage->range.first_layer,
                               .n_layers = stage->range.end_layer - stage->range.first_layer,
                               .n_context = plan->settings.n_context,
                               .chunk_rows = plan->settings.chunk_rows,
                               .weight_bytes = stage->weight_bytes,
                               .cache_bytes = stage->cache_bytes,
                               .scratch_bytes = stage->scratch_bytes,
                               .free_bytes = stage->free_bytes,
                               .host_bytes = stage->host_bytes,
                               .expert_pool_bytes =
                                   stage->expert_cache.n_frames * stage->expert_cache.frame_bytes,
                               .n_offloaded_layers = stage->expert_cache.n_layers,
                               .n_expert_slots = stage->expert_cache.n_frames,
                               .n_parallel = plan->settings.n_parallel,
                               .n_prefixes = count_prefixes(config, &plan->settings),
                               .mtp_weight_bytes = stage->mtp_weight_bytes,
                               .mtp_cache_bytes = stage->mtp_cache_bytes};
    snprintf(info.device, sizeof info.device, "%s", stage->device->name);
    snprintf(info.description, sizeof info.description, "%s", stage->device->description);
    return info;
}

voltaic_status voltaic_model_plan(const voltaic_model *model, const voltaic_load_options *load,
                                  const voltaic_context_options *context, voltaic_stage_fn on_stage,
                                  void *user, voltaic_error *error)
{
    if (!model)
        return refuse_null(error, __func__);
    struct error err;
    voltaic_load_options options;
    struct context_settings wanted;
    struct plan plan = {0};
    if (read_load_options(&options, load, &err) || read_context_options(&wanted, context, &err))
        return publish(error, err.status, &err);
    struct source source = {.blueprint = model->blueprint};
    enum status status = make_plan(&plan, &source, model, &options, &wanted, &err);
    gguf_close(&source.mtp_file);
    if (status)
        return publish(error, status, &err);
    for (int s = 0; on_stage && s < plan.n_stages; s++) {
        voltaic_stage_info info = describe_stage(&plan, &plan.stages[s], &model->config);
        on_stage(user, &info);
    }
    devices_close(&plan);
    return VOLTAIC_OK;
}

/* The planner has run the same binding without fault. */
static void bind_stages(voltaic_model *model, struct binder *binder, const struct gguf *mtp_file)
{
    binder->n_uploads = binder->n_terms = 0;
    for (int s = 0; s < model->plan.n_stages; s++) {
        struct stage_range range = model->plan.stages[s].range;
        binder->device = model->plan.stages[s].device;
        binder->arena = (struct arena){.base = model->memory[s]};
        bind_ends(binder, &model->ends[s], range);
        for (int32_t l = range.first_layer; l < range.end_layer; l++) {
            binder->host = (struct arena){.base = model->experts[l].base};
            bind_layer(binder, &model->layers[l], l);
            model->experts[l] = binder->host;
        }
        if (range.is_last && model->plan.settings.uses_mtp)
            bind_mtp(binder, &model->mtp, mtp_file, &model->ends[s], range);
    }
}

static enum status explain_pinning(const struct plan *plan, struct error *err)
{
    const struct error cause = *err;
    return fail(
        err, ERR_MEMORY,
        "%s. The offloaded experts need %zu MiB pinned in all, and a system may allow less: WSL pins about "
        "1 GiB. Use Linux itself, more cards, or a smaller `n_context` or quantization",
        cause.message, whole_mib(offloaded_bytes(plan)));
}

/* Pinning is slow, so it goes a layer at a time, and can be cancelled in between. */
static enum status pin_experts(voltaic_model *model, const struct stage_plan *stage, uint64_t total_bytes,
                               const voltaic_load_options *options, struct error *err)
{
    for (int32_t l = stage->range.first_layer; l < stage->range.end_layer; l++) {
        struct arena *layer = &model->experts[l];
        if (!layer->used)
            continue;
        if (options->progress && options->progress(options->user, 0, total_bytes))
            return fail(err, ERR_CANCELLED, "the load was cancelled");
        void *memory = NULL;
        if (stage->device->api->allocate_pinned(stage->device, &memory, layer->used, err))
            return err->status == ERR_MEMORY ? explain_pinning(&model->plan, err) : err->status;
        layer->base = memory;
    }
    return STATUS_OK;
}

static enum status place_weights(voltaic_model *model, struct binder *binder, const struct gguf *mtp_file,
                                 const voltaic_load_options *options, struct error *err)
{
    bind_stages(model, binder, mtp_file); /* to count */
    binder->uploads = calloc(binder->n_uploads + 1, sizeof *binder->uploads);
    model->terms = binder->terms = calloc(binder->n_terms + 1, sizeof *binder->terms);
    if (!binder->uploads || !binder->terms)
        return fail(err, ERR_MEMORY, "out of memory for the load");
    bind_stages(model, binder, mtp_file); /* to measure */
    uint64_t total_bytes = count_file_bytes(binder->uploads, binder->n_uploads);
    for (int s = 0; s < model->plan.n_stages; s++) {
        const struct stage_plan *stage = &model->plan.stages[s];
        if ((stage->weight_bytes &&
             stage->device->api->allocate(stage->device, &model->memory[s], stage->weight_bytes, err)) ||
            pin_experts(model, stage, total_bytes, options, err))
            return err->status;
    }
    bind_stages(model, binder, mtp_file);
    return STATUS_OK;
}

static enum status upload_weights(voltaic_model *model, const struct source *source,
                                  const voltaic_load_options *options, struct error *err)
{
    model->layers = calloc(model->config.n_layers, sizeof *model->layers);
    struct binder binder = {&model->file, &model->config, .adapters = source->blueprint.adapters,
                            .n_offloaded = model->plan.n_offloaded};
    struct load_settings settings = {is_on(&model->selection, SELECT_PARALLEL_LOAD), options->progress,
                                     options->user};

    enum status status = model->layers
                             ? place_weights(model, &binder, source->blueprint.mtp_file, options, err)
                             : fail(err, ERR_MEMORY, "out of memory for the load");
    if (!status)
        status = load_tensors(binder.uploads, binder.n_uploads, &settings, err);
    model->n_uploads = binder.n_uploads;
    free(binder.uploads);
    if (status != ERR_IO)
        return status;
    if (binder.adapters.count)
        return blame_file("one of the model's files, or an adapter's", err);
    bool may_be_mtp_file = options->mtp_path && model->plan.settings.uses_mtp;
    return blame_file(may_be_mtp_file ? "the model's file or its MTP block's" : model->path, err);
}

voltaic_status voltaic_model_load(voltaic_model *model, const voltaic_load_options *load,
                                  const voltaic_context_options *context, voltaic_error *error)
{
    if (!model)
        return refuse_null(error, __func__);
    struct error err;
    if (model->plan.n_stages)
        return publish(error, fail(&err, ERR_ARGUMENT, "the model is loaded already"), &err);
    voltaic_load_options options;
    if (read_load_options(&options, load, &err))
        return publish(error, err.status, &err);
    if (options.n_assumed_cards)
        return publish(error, fail(&err, ERR_ARGUMENT, "assumed cards can be planned for, but not loaded"),
                       &err);
    struct source source = {.blueprint = model->blueprint};
    bool has_failed = selection_parse(&model->selection, options.selectors, &err) ||
                      read_context_options(&model->planned_for, context, &err) ||
                      make_plan(&model->plan, &source, model, &options, &model->planned_for, &err) ||
                      upload_weights(model, &source, &options, &err);
    gguf_close(&source.mtp_file);
    if (!has_failed)
        return VOLTAIC_OK;
    model_unload(model);
    return publish(error, err.status, &err);
}

void model_unload(voltaic_model *model)
{
    for (int s = 0; s < model->plan.n_stages; s++) {
        struct device *device = model->plan.stages[s].device;
        device->api->release(device, model->memory[s]);
        model->memory[s] = NULL;
        struct stage_range range = model->plan.stages[s].range;
        for (int32_t l = range.first_layer; l < range.end_layer; l++) {
            device->api->release_pinned(device, model->experts[l].base);
            model->experts[l].base = NULL;
        }
    }
    devices_close(&model->plan);
    free(model->layers);
    free(model->terms);
    model->layers = NULL;
    model->terms = NULL;
}

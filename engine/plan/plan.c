#include "engine/plan/plan.h"

#include "engine/plan/placement.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_SCRATCH_BYTES = 768 << 20,
    CPU_CHUNK = 128,     /* the CPU gains nothing from more, and stops sooner */
    CARD_CHUNK = 2048,   /* the last, partly filled wave of a matmul's tiles weighs less in a large step */
    SHORTER_CHUNK = 512, /* when memory is short, or when chunks must overlap across stages */
    /* A pipeline idles for a chunk a further stage while it fills and drains, so a long one takes less.
     * For 8,192 tokens of a hybrid 27B on four groups of an H100's SMs, 256 rows are 10 % faster than 512. */
    LONG_PIPELINE = 4,
    LONG_PIPELINE_CHUNK = 256,
    CONTEXT_BESIDE_EXPERTS = 32768,     /* a longer one would take the expert cache's memory */
    USEFUL_CONTEXT = 4096,              /* beyond min_context */
    SLOT_STEPS = 8,                     /* in which sequences and prefixes yield to the context */
    CPU_EXTRA_PREFIX_BYTES = 512 << 20, /* the host's memory is not ours alone */
};

static bool has_modest_scratch(const struct plan *plan)
{
    for (int s = 0; s < plan->n_stages; s++)
        if (plan->stages[s].scratch_bytes > MAX_SCRATCH_BYTES)
            return false;
    return true;
}

/* An expert gets few of a step's rows, and its tiles must fill, unless the cards wait for their links anyway.
 * Offloaded experts are fetched once a step. */
static int32_t best_chunk_of_mixture(const struct plan *plan, const struct config *config)
{
    if (plan->n_stages == 1 || plan->n_offloaded)
        return CARD_CHUNK;
    if (is_bound_by_links(plan, config))
        return LONG_PIPELINE_CHUNK;
    return plan->n_stages == 2 ? CARD_CHUNK / 2 : SHORTER_CHUNK;
}

static int32_t best_chunk(const struct plan *plan, const struct config *config)
{
    if (!plan->stages[0].device->is_card)
        return CPU_CHUNK;
    if (config->experts.n_experts)
        return best_chunk_of_mixture(plan, config);
    if (plan->n_stages > 1)
        return plan->n_stages >= LONG_PIPELINE ? LONG_PIPELINE_CHUNK : SHORTER_CHUNK;
    int32_t chunk_rows = CARD_CHUNK;
    while (widest_window(config) &&
           chunk_rows > max(SHORTER_CHUNK, plan->settings.n_parallel * MIN_RING_SPAN))
        chunk_rows /= 2;
    return chunk_rows;
}

/* Halves the best chunk while that helps a context of n_context to fit, or the scratch is too large. */
static int32_t choose_chunk(struct planner *planner, int32_t n_context)
{
    const struct plan *plan = planner->plan;
    int32_t chunk_rows = best_chunk(plan, planner->model->config), shortest = SHORTER_CHUNK;
    while (plan->n_offloaded && fetches_ahead(&planner->model->config->experts, shortest))
        shortest /= 2; /* which halves the smallest expert cache */
    for (; chunk_rows > 1; chunk_rows /= 2) {
        bool is_settled = place_layers(planner, n_context, chunk_rows) || chunk_rows <= shortest;
        if (is_settled && has_modest_scratch(plan))
            break;
    }
    return chunk_rows;
}

/* The largest context below too_large that fits, or 0. */
static int32_t largest_context(struct planner *planner, int32_t too_large, int32_t chunk_rows)
{
    int32_t fitting = 0;
    while (too_large - fitting > 1) {
        int32_t middle = fitting + (too_large - fitting) / 2;
        *(place_layers(planner, middle, chunk_rows) ? &fitting : &too_large) = middle;
    }
    return fitting;
}

/* Under a budget the figure counts all that the budget covers, so that the user can give it as one. */
static void describe_shortfall(char *text, size_t size, const struct planner *planner)
{
    const struct plan *plan = planner->plan;
    int s = max(0, overfull_stage(planner));
    const struct stage_plan *stage = &plan->stages[s];
    size_t needed = needed_on_device(planner, s);
    if (planner->room_bytes[s] < stage->free_bytes && needed <= stage->free_bytes)
        snprintf(text, size, "needs %zu MiB in all on %s, whose budget (`budget_bytes`) is %zu MiB",
                 whole_mib(needed + spent_on_device(plan, s)), stage->device->name, plan->budget_bytes >> 20);
    else
        snprintf(text, size, "needs %zu MiB on %s, which has %zu MiB free", whole_mib(needed),
                 stage->device->name, stage->free_bytes >> 20);
}

static const char *best_saving(const struct plan *plan, const struct config *config)
{
    if (config->experts.n_experts && !plan->may_offload && plan->n_offloaded < config->n_layers)
        return "more offloaded layers (`n_offloaded_layers`)";
    if (plan->n_offloaded &&
        plan->settings.expert_cache_bytes >= plan->stages[0].expert_cache.n_frames * plan->frame_bytes)
        return "a smaller pool (`expert_pool_bytes`)";
    return "a smaller quantization";
}

/* The context that is worth shorter chunks. A mixture loses too much by them to buy one that nobody asked
 * for. So does the tensor route, which expands every weight in each step. */
static int32_t context_before_chunk(const struct planner *planner, const struct context_settings *wanted)
{
    int32_t needed = max(wanted->min_context, TYPICAL_PROMPT);
    if (wanted->n_context)
        return wanted->n_context;
    if (planner->model->config->experts.n_experts)
        return needed;
    return planner->plan->stages[0].route.tensor_rows ? max(needed, wanted->preferred_context) : INT32_MAX;
}

static enum status size_context(struct planner *planner, const struct context_settings *wanted,
                                struct error *err)
{
    struct plan *plan = planner->plan;
    plan->settings = *wanted;
    int32_t n_context = wanted->n_context ? wanted->n_context : planner->model->config->n_context;
    if (!wanted->n_context && plan->n_offloaded && (plan->may_offload || !wanted->expert_cache_bytes))
        n_context = min(n_context, CONTEXT_BESIDE_EXPERTS);
    if (!wanted->n_context && n_context < wanted->min_context)
        n_context = wanted->min_context;
    int32_t min_context = min(n_context, context_before_chunk(planner, wanted));
    int32_t chunk_rows = wanted->chunk_rows ? wanted->chunk_rows : choose_chunk(planner, min_context);
    if (place_layers(planner, n_context, chunk_rows))
        return STATUS_OK;
    int32_t largest = largest_context(planner, n_context, chunk_rows);
    if (largest && largest >= wanted->min_context && !wanted->n_context &&
        place_layers(planner, largest, chunk_rows))
        return STATUS_OK;

    n_context = wanted->n_context ? n_context : wanted->min_context;
    place_layers(planner, largest ? n_context : 1, chunk_rows);
    char shortfall[128];
    describe_shortfall(shortfall, sizeof shortfall, planner);
    if (!largest)
        return fail(err, ERR_MEMORY,
                    "the model does not fit at any context: it %s; use more cards, fewer sequences "
                    "(`n_parallel`) or %s",
                    shortfall, best_saving(plan, planner->model->config));
    return fail(err, ERR_MEMORY, "a context of %d tokens %s; the largest that fits is `n_context` %d",
                n_context, shortfall, largest);
}

/* Keeps n_steps in SLOT_STEPS of the sequences and prefixes that may yield. One prefix stays, for state that
 * is kept or loaded. */
static enum status size_with_slots(struct planner *planner, const struct context_settings *wanted,
                                   int32_t n_steps, struct error *err)
{
    struct context_settings fewer = *wanted;
    if (wanted->min_parallel)
        fewer.n_parallel = max(wanted->min_parallel, wanted->n_parallel * n_steps / SLOT_STEPS);
    if (wanted->n_prefixes < 0)
        fewer.n_prefixes = max(1, count_prefixes(planner->model->config, wanted) * n_steps / SLOT_STEPS);
    return size_context(planner, &fewer, err);
}

/* As size_context, but slots yield to the preferred context. A context that few sequences can use is of
 * little worth too, so beyond a useful one they give it only half of the memory. */
static enum status size_slots_and_context(struct planner *planner, const struct context_settings *wanted,
                                          struct error *err)
{
    const struct plan *plan = planner->plan;
    if (!wanted->preferred_context)
        return size_context(planner, wanted, err);
    if (size_with_slots(planner, wanted, 0, err))
        return err->status;
    int32_t enough = plan->settings.n_context;
    enough = min(enough,
                 largest_context(planner, 2 * wanted->preferred_context + 1, plan->settings.chunk_rows) / 2);
    for (int32_t n_steps = SLOT_STEPS; n_steps > 0; n_steps--)
        if (!size_with_slots(planner, wanted, n_steps, err) && plan->settings.n_context >= enough &&
            has_useful_context(plan, planner->model->config, wanted))
            return STATUS_OK;
    return size_with_slots(planner, wanted, 0, err);
}

static size_t spare_bytes(const struct planner *planner, int s)
{
    const struct stage_plan *stage = &planner->plan->stages[s];
    double room = (double)planner->room_bytes[s];
    if (!stage->device->is_card) /* then its memory is the host's */
        room = fmin(room, (double)stage->free_bytes -
                              (double)(offloaded_bytes(planner->plan) + HOST_RESERVE_BYTES));
    return (size_t)fmax(0, room - (double)needed_on_device(planner, s));
}

/* Gives a fitting plan's spare memory to more prefixes, unless an expert cache has a better use for it. The
 * layers stay where they are. */
static void add_prefixes(struct planner *planner, const struct context_settings *wanted)
{
    struct plan *plan = planner->plan;
    struct context_settings *settings = &plan->settings;
    if (wanted->n_prefixes >= 0 || plan->n_offloaded || has_fewer_slots(plan, planner->model->config, wanted))
        return;
    size_t spare = spare_bytes(planner, 0);
    if (!plan->stages[0].device->is_card && spare > CPU_EXTRA_PREFIX_BYTES)
        spare = CPU_EXTRA_PREFIX_BYTES;
    size_t most_bytes = needed_on_device(planner, 0) + spare;
    planner->places_layers = false;
    int32_t n_fitting = count_prefixes(planner->model->config, settings);
    for (; n_fitting < wanted->max_prefixes; n_fitting++) {
        settings->n_prefixes = n_fitting + 1;
        if (!place_layers(planner, settings->n_context, settings->chunk_rows) ||
            needed_on_device(planner, 0) > most_bytes)
            break;
    }
    settings->n_prefixes = n_fitting;
    place_layers(planner, settings->n_context, settings->chunk_rows);
}

/* Gives the expert caches a fitting plan's spare memory. Stages on one device share it by their offloaded
 * layers. */
static void fill_expert_caches(struct planner *planner)
{
    struct plan *plan = planner->plan;
    for (int s = 0; s < plan->n_stages; s++) {
        struct stage_plan *stage = &plan->stages[s];
        size_t spare = spare_bytes(planner, s), n_layers_left = stage->expert_cache.n_layers;
        if (!stage->expert_cache.n_layers)
            continue;
        for (int later = s + 1; later < plan->n_stages; later++)
            n_layers_left +=
                share_memory(stage, &plan->stages[later]) ? plan->stages[later].expert_cache.n_layers : 0;
        size_t share = spare * stage->expert_cache.n_layers / n_layers_left;
        size_t bytes = stage->expert_cache.n_frames * plan->frame_bytes;
        stage->expert_cache.n_frames = count_frames(planner, stage->expert_cache.n_layers, bytes + share);
        stage->cache_bytes += stage->expert_cache.n_frames * plan->frame_bytes - bytes;
    }
}

static enum status settle_expert_caches(struct planner *planner, struct error *err)
{
    const struct plan *plan = planner->plan;
    int32_t n_frames = 0;
    for (int s = 0; s < plan->n_stages; s++)
        n_frames = max(n_frames, plan->stages[s].expert_cache.n_frames);
    if (!plan->settings.expert_cache_bytes)
        fill_expert_caches(planner);
    else if (n_frames * plan->frame_bytes > plan->settings.expert_cache_bytes)
        return fail(err, ERR_LIMIT,
                    "the pool of experts is too small for a step of %d tokens (`chunk_rows`), which needs %d "
                    "slots of %zu "
                    "bytes: `expert_pool_bytes` %zu MiB",
                    plan->settings.chunk_rows, n_frames, plan->frame_bytes,
                    whole_mib(n_frames * plan->frame_bytes));
    return STATUS_OK;
}

static enum status check_shapes(const struct device *device, const struct config *config,
                                const struct context_settings *wanted, struct error *err)
{
    for (const struct layer_config *layer = config->layers; layer < config->layers + config->n_layers;
         layer++) {
        struct attention_shape attention =
            attention_shape_of(&layer->attention, wanted->key_type, wanted->value_type);
        struct error cause;
        if (device->is_card && layer->attention.latent.value_size % MATRIX_CUT_ROWS)
            return fail(err, ERR_UNSUPPORTED,
                        "latent attention with values of %d cannot run on a card, which needs a multiple of "
                        "%d; `devices` CPU runs any size",
                        layer->attention.latent.value_size, MATRIX_CUT_ROWS);
        struct attention_shape indexer = indexer_shape_of(&layer->attention.indexer);
        if (layer->mixer == MIXER_DELTA_NET
                ? device->ops->check_delta_net(&layer->delta, &cause)
                : device->ops->check_attention(&attention, &cause) ||
                      (indexer.n_heads &&
                       device->ops->check_sparsity(&attention, &indexer, layer->attention.indexer.sparsity,
                                                   &cause))) {
            error_set(err, cause.status, "%s%s", cause.message,
                      device->is_card ? "; `devices` CPU runs any size" : "");
            return err->status;
        }
    }
    return STATUS_OK;
}

static enum status planner_open(struct planner **out, struct plan *plan, const struct blueprint *model,
                                const struct context_settings *wanted, struct error *err)
{
    for (int s = 0; s < plan->n_stages; s++) {
        enum status status = check_shapes(plan->stages[s].device, model->config, wanted, err);
        if (status)
            return status;
    }
    struct planner *planner = *out = calloc(1, sizeof *planner);
    if (!planner)
        return fail(err, ERR_MEMORY, "out of memory for the planner");
    planner->plan = plan;
    planner->model = model;
    for (int32_t l = 0; l <= model->config->n_layers; l++)
        planner->may_cut[l] = may_cut_before(model->config, l);
    measure_room(planner, 0);
    for (int s = 0; s < plan->n_stages; s++)
        for (int other = 0; other < plan->n_stages; other++)
            planner->n_sharing[s] += share_memory(&plan->stages[s], &plan->stages[other]);
    return STATUS_OK;
}

static enum status size_plan(struct planner *planner, const struct context_settings *wanted,
                             struct error *err)
{
    if (size_slots_and_context(planner, wanted, err))
        return err->status;
    if (planner->places_layers)
        balance_time(planner);
    add_prefixes(planner, wanted);
    return settle_expert_caches(planner, err);
}

enum status plan_model(struct plan *plan, const struct blueprint *model,
                       const struct context_settings *wanted, const float *split, struct error *err)
{
    struct planner *planner = NULL;
    if (check_weights(
            (struct binder){model->file, model->config, plan->stages[0].device, .adapters = model->adapters},
            err) ||
        planner_open(&planner, plan, model, wanted, err))
        return err->status;
    for (int s = 0; s < plan->n_stages; s++)
        plan->stages[s].range = (struct stage_range){.is_first = s == 0, .is_last = s == plan->n_stages - 1};
    planner->places_layers = !split;
    if (split)
        split_layers(planner, split);
    struct context_settings possible = *wanted;
    possible.uses_mtp &= model->mtp_file != NULL;
    measure_weights(planner, possible.uses_mtp);
    enum status status = size_plan(planner, &possible, err);
    free(planner);
    return status;
}

bool has_useful_context(const struct plan *plan, const struct config *config,
                        const struct context_settings *wanted)
{
    int32_t most = wanted->n_context ? wanted->n_context : config->n_context;
    return plan->settings.n_context >= most ||
           plan->settings.n_context - wanted->min_context >= USEFUL_CONTEXT;
}

bool has_fewer_slots(const struct plan *plan, const struct config *config,
                     const struct context_settings *wanted)
{
    return plan->settings.n_parallel < wanted->n_parallel ||
           count_prefixes(config, &plan->settings) < count_prefixes(config, wanted);
}

enum status plan_context(struct plan *plan, const struct blueprint *model,
                         const struct context_settings *wanted, struct error *err)
{
    struct planner *planner = NULL;
    if (planner_open(&planner, plan, model, wanted, err))
        return err->status;
    enum status status = size_plan(planner, wanted, err);
    free(planner);
    return status;
}

bool keep_plan(struct plan *plan, const struct blueprint *model)
{
    struct planner *planner = NULL;
    struct error err;
    if (planner_open(&planner, plan, model, &plan->settings, &err))
        return false;
    /* The load has used some of the reserve, which must not undo what the plan promised. */
    measure_room(planner, RESERVE_BYTES / 2);
    bool fits = place_layers(planner, plan->settings.n_context, plan->settings.chunk_rows);
    measure_room(planner, 0);
    fits = fits && !settle_expert_caches(planner, &err);
    free(planner);
    return fits;
}

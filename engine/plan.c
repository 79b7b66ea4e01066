#include "engine/plan.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    RESERVE_BYTES = 256 << 20, /* of each device, for kernels' code, graphs and the load's staging */
    MAX_SCRATCH_BYTES = 768 << 20,
    CPU_CHUNK = 128,     /* the CPU gains nothing from more, and stops sooner */
    CARD_CHUNK = 2048,   /* the last, partly filled wave of a matmul's tiles weighs less in a large step */
    SHORTER_CHUNK = 512, /* when memory is short, or when chunks must overlap across stages */
    /* A pipeline idles for a chunk a further stage while it fills and drains, so a long one takes less.
     * For 8,192 tokens of qwen35-27b on four groups of an H100's SMs, 256 rows are 10 % faster than 512. */
    LONG_PIPELINE = 4,
    LONG_PIPELINE_CHUNK = 256,
    CONTEXT_BESIDE_POOL = 32768, /* a longer one would take the pool's memory unasked */
    USEFUL_CONTEXT = 4096,       /* beyond min_context */
    TYPICAL_PROMPT = 8192,       /* whose time the stages share evenly */
};

/* Of the stages so far. The sum settles ties in favour of the more even split. */
struct cost {
    double greatest, sum_of_squares;
};

struct planner {
    struct plan *plan;
    const struct blueprint *model;
    bool places_layers;            /* otherwise the ranges are given */
    int n_sharing[MAX_STAGES];     /* stages on the same device, itself included */
    size_t room_bytes[MAX_STAGES]; /* on the stage's device: what is free, as far as the budget allows */
    /* Sums over the layers before [l]. Weights that are on the devices already count as 0. */
    size_t weights_before[MAX_LAYERS + 1], caches_before[MAX_LAYERS + 1], host_before[MAX_LAYERS + 1];
    double work_before[MAX_LAYERS + 1];
    /* What a stage needs whichever layers it has. */
    size_t end_bytes[MAX_STAGES], table_bytes[MAX_STAGES];
    /* For the first l layers on stages up to s: the least cost, and where stage s then begins. */
    struct cost least_cost[MAX_STAGES][MAX_LAYERS + 1];
    int32_t best_start[MAX_STAGES][MAX_LAYERS + 1];
};

/* ---- Measuring ---- */

static void measure_weights(struct planner *planner)
{
    struct plan *plan = planner->plan;
    struct binder binder = {planner->model->file, planner->model->config, .device = plan->stages[0].device,
                            .n_offloaded = plan->n_offloaded};
    plan->slot_bytes = 0;
    for (int32_t l = 0; l < binder.config->n_layers; l++) {
        struct layer_weights weights;
        bind_layer(&binder, &weights, l);
        planner->weights_before[l + 1] = binder.arena.used;
        planner->host_before[l + 1] = binder.host.used;
        size_t layer_bytes = binder.host.used - planner->host_before[l];
        if (layer_bytes > plan->slot_bytes * binder.config->experts.n_experts)
            plan->slot_bytes = layer_bytes / binder.config->experts.n_experts;
    }
    for (int s = 0; s < plan->n_stages; s++) {
        struct end_weights ends;
        binder.arena.used = 0;
        bind_ends(&binder, &ends, plan->stages[s].range);
        planner->end_bytes[s] = binder.arena.used;
    }
}

static void measure_context(struct planner *planner)
{
    struct plan *plan = planner->plan;
    struct dimensions dims =
        dimensions_of(planner->model->config, &plan->settings, planner->model->n_stop_tokens);
    struct arena caches = {0};
    for (int32_t l = 0; l < dims.config->n_layers; l++) {
        lay_out_cache(&caches, &(struct layer_cache){0}, &dims, l);
        planner->caches_before[l + 1] = caches.used;
    }
    for (int s = 0; s < plan->n_stages; s++) {
        struct stage_plan *stage = &plan->stages[s];
        struct arena tables = {0}, scratch = {0};
        lay_out_tables(&tables, &(struct tables){0}, &dims, stage->range.is_last);
        lay_out_scratch(&scratch, &(struct scratch){0}, &dims, stage->device, stage->range, stage->route);
        planner->table_bytes[s] = tables.used;
        stage->scratch_bytes = scratch.used;
    }
}

/* To prefill one token, in DP4A's multiply-adds. On Volta those of attention, in FP16, take twice as long,
 * and those of the recurrence and the router, in FP32, four times. The output matrix is left out: a prompt
 * uses it once. */
static double layer_work(const struct config *config, int32_t layer, int32_t n_context)
{
    const struct experts_shape *experts = &config->experts;
    double n_hidden = config->n_feed_forward + (double)experts->n_used * experts->n_hidden;
    double n_matrix_rows = 3 * n_hidden + 4.0 * experts->n_experts, mixing;
    if (config->is_recurrent[layer]) {
        n_matrix_rows += (double)delta_channels(&config->delta) + 2.0 * delta_width(config);
        mixing = 4 * 4.0 * delta_width(config) * config->delta.head_size;
    } else {
        n_matrix_rows += query_width(config) + 2.0 * kv_width(config) + attention_width(config);
        double n_tokens = fmin(n_context, TYPICAL_PROMPT);
        double most_seen = config->is_local[layer] ? fmin(config->window, n_tokens) : n_tokens;
        mixing = 2 * 2.0 * attention_width(config) * most_seen * (1 - most_seen / n_tokens / 2);
    }
    return n_matrix_rows * config->n_embedding + mixing;
}

/* As many as `bytes` hold, if that is no more than there are experts and no fewer than a step needs. */
static int32_t count_slots(const struct planner *planner, int32_t n_layers, size_t bytes)
{
    const struct experts_shape *shape = &planner->model->config->experts;
    size_t n_fitting = n_layers ? bytes / planner->plan->slot_bytes : 0;
    int32_t n_experts = n_layers * shape->n_experts;
    return greatest(least_pool_slots(shape, n_layers, planner->plan->settings.chunk_rows),
                    n_fitting < (size_t)n_experts ? (int32_t)n_fitting : n_experts);
}

/* Gives stage s the layers from `first` up to `end`. */
static void assign(struct planner *planner, int s, int32_t first, int32_t end)
{
    const struct plan *plan = planner->plan;
    struct stage_plan *stage = &planner->plan->stages[s];
    stage->range.first_layer = first;
    stage->range.n_layers = end - first;
    int32_t n_offloaded = greatest(0, least(end, plan->n_offloaded) - first);
    stage->pool = (struct pool_shape){
        n_offloaded, count_slots(planner, n_offloaded, plan->settings.pool_bytes), plan->slot_bytes};
    struct arena pool = {0};
    lay_out_pool(&pool, &(struct expert_pool){0}, &planner->model->config->experts, stage->pool);
    stage->host_bytes = planner->host_before[end] - planner->host_before[first];
    stage->weight_bytes =
        planner->end_bytes[s] + planner->weights_before[end] - planner->weights_before[first];
    stage->cache_bytes =
        planner->table_bytes[s] + pool.used + planner->caches_before[end] - planner->caches_before[first];
}

static bool share_memory(const struct stage_plan *a, const struct stage_plan *b)
{
    return strcmp(a->device->name, b->device->name) == 0;
}

/* Of all the stages on the device of stage s, with the reserve. */
static size_t needed_on_device(const struct planner *planner, int s)
{
    const struct plan *plan = planner->plan;
    size_t bytes = RESERVE_BYTES;
    for (int other = 0; other < plan->n_stages; other++)
        if (share_memory(&plan->stages[s], &plan->stages[other]))
            bytes += needed_bytes(&plan->stages[other]);
    return bytes;
}

/* Of the budget for the device of stage s, before anything that is being planned. */
static size_t spent_on_device(const struct plan *plan, int s)
{
    size_t bytes = plan->stages[s].device->is_card ? DRIVER_BYTES : 0;
    for (int other = 0; other < plan->n_stages; other++)
        if (share_memory(&plan->stages[s], &plan->stages[other]))
            bytes += plan->stages[other].held_bytes;
    return bytes;
}

/* `used_reserve` is no longer free, but counts as if it were. The budget has not been charged for it. */
static void measure_room(struct planner *planner, size_t used_reserve)
{
    const struct plan *plan = planner->plan;
    for (int s = 0; s < plan->n_stages; s++) {
        size_t spent = spent_on_device(plan, s), free_bytes = plan->stages[s].free_bytes + used_reserve;
        size_t left = plan->budget_bytes > spent ? plan->budget_bytes - spent : 0;
        planner->room_bytes[s] = plan->budget_bytes && left < free_bytes ? left : free_bytes;
    }
}

/* The first whose device has too little memory, or -1. */
static int overfull_stage(const struct planner *planner)
{
    for (int s = 0; s < planner->plan->n_stages; s++)
        if (needed_on_device(planner, s) > planner->room_bytes[s])
            return s;
    return -1;
}

/* ---- Placing ---- */

/* Of stage s as it stands. INFINITY rules it out. */
typedef double burden_function(const struct planner *planner, int s);

static double fullness(const struct planner *planner, int s)
{
    const struct stage_plan *stage = &planner->plan->stages[s];
    double room = fmax(1, (double)planner->room_bytes[s] - (double)RESERVE_BYTES) / planner->n_sharing[s];
    return (double)needed_bytes(stage) / room;
}

static double prefill_time(const struct planner *planner, int s)
{
    const struct stage_plan *stage = &planner->plan->stages[s];
    const double *before = planner->work_before + stage->range.first_layer;
    if (fullness(planner, s) > 1)
        return INFINITY;
    return (before[stage->range.n_layers] - before[0]) * planner->n_sharing[s] / stage->device->n_cores;
}

static bool costs_less(struct cost a, struct cost b)
{
    return a.greatest < b.greatest || (a.greatest == b.greatest && a.sum_of_squares < b.sum_of_squares);
}

static void find_best_start(struct planner *planner, burden_function *burden_of, int s, int32_t end,
                            int32_t least_layers)
{
    struct cost *least = &planner->least_cost[s][end];
    *least = (struct cost){INFINITY, INFINITY};
    for (int32_t first = 0; first <= end - least_layers && (s > 0 || first == 0); first++) {
        assign(planner, s, first, end);
        double burden = burden_of(planner, s);
        struct cost before = s > 0 ? planner->least_cost[s - 1][first] : (struct cost){0, 0};
        struct cost cost = {fmax(before.greatest, burden), before.sum_of_squares + burden * burden};
        if (costs_less(cost, *least)) {
            *least = cost;
            planner->best_start[s][end] = first;
        }
    }
}

/* Of all contiguous splits, takes one whose greatest burden is least. True if there is one, and it fits. */
static bool balance_with(struct planner *planner, burden_function *burden_of, int32_t least_layers)
{
    int n_stages = planner->plan->n_stages;
    int32_t n_layers = planner->model->config->n_layers;
    for (int s = 0; s < n_stages; s++)
        for (int32_t end = 0; end <= n_layers; end++)
            find_best_start(planner, burden_of, s, end, least_layers);
    if (isinf(planner->least_cost[n_stages - 1][n_layers].greatest))
        return false;
    for (int32_t s = n_stages - 1, end = n_layers; s >= 0; end = planner->best_start[s--][end])
        assign(planner, s, planner->best_start[s][end], end);
    return overfull_stage(planner) < 0;
}

/* A stage goes without layers only if it must, as when the output matrix fills its card. */
static bool balance(struct planner *planner, burden_function *burden_of)
{
    return balance_with(planner, burden_of, 1) || balance_with(planner, burden_of, 0);
}

/* Takes a plan that fits. The slowest stage sets the pace of a prefill. */
static void balance_time(struct planner *planner)
{
    const struct config *config = planner->model->config;
    for (int32_t l = 0; l < config->n_layers; l++)
        planner->work_before[l + 1] =
            planner->work_before[l] + layer_work(config, l, planner->plan->settings.n_context);
    /* Stages on one device can fit together although one needs more than its even part of the memory. */
    if (!balance(planner, prefill_time))
        balance(planner, fullness);
}

static void split_layers(struct plan *plan, int32_t n_layers, const float *split)
{
    double total = 0, so_far = 0;
    for (int s = 0; s < plan->n_stages; s++)
        total += split[s];
    int32_t first = 0;
    for (int s = 0; s < plan->n_stages; s++) {
        so_far += split[s];
        int32_t end = (int32_t)lround(n_layers * so_far / total);
        plan->stages[s].range.first_layer = first;
        plan->stages[s].range.n_layers = end - first;
        first = end;
    }
}

/* Leaves the plan as it would be with that context and chunk, whether it fits or not. */
static bool fits(struct planner *planner, int32_t n_context, int32_t chunk_rows)
{
    struct plan *plan = planner->plan;
    plan->settings.n_context = n_context;
    plan->settings.chunk_rows = chunk_rows < n_context ? chunk_rows : n_context;
    measure_context(planner);
    if (!planner->places_layers) {
        for (int s = 0; s < plan->n_stages; s++) {
            struct stage_range range = plan->stages[s].range;
            assign(planner, s, range.first_layer, range.first_layer + range.n_layers);
        }
        return overfull_stage(planner) < 0;
    }
    return balance(planner, fullness);
}

/* ---- Sizing ---- */

static bool has_modest_scratch(const struct plan *plan)
{
    for (int s = 0; s < plan->n_stages; s++)
        if (plan->stages[s].scratch_bytes > MAX_SCRATCH_BYTES)
            return false;
    return true;
}

static int32_t best_chunk(const struct plan *plan, const struct config *config)
{
    if (!plan->stages[0].device->is_card)
        return CPU_CHUNK;
    if (config->experts.n_experts) /* an expert gets few of a step's rows, and its tiles must fill */
        return CARD_CHUNK;
    if (plan->n_stages > 1)
        return plan->n_stages >= LONG_PIPELINE ? LONG_PIPELINE_CHUNK : SHORTER_CHUNK;
    int32_t chunk_rows = CARD_CHUNK;
    while (config->window &&
           chunk_rows > greatest(SHORTER_CHUNK, plan->settings.n_parallel * LEAST_RING_SPAN))
        chunk_rows /= 2;
    return chunk_rows;
}

/* A shorter one leaves more memory for a context of n_context. */
static int32_t choose_chunk(struct planner *planner, int32_t n_context)
{
    const struct plan *plan = planner->plan;
    int32_t chunk_rows = best_chunk(plan, planner->model->config), shortest = SHORTER_CHUNK;
    while (plan->n_offloaded && fetches_ahead(&planner->model->config->experts, shortest))
        shortest /= 2; /* which halves the smallest pool */
    for (; chunk_rows > 1; chunk_rows /= 2) {
        bool is_settled = fits(planner, n_context, chunk_rows) || chunk_rows <= shortest;
        if (is_settled && has_modest_scratch(plan))
            break;
    }
    return chunk_rows;
}

/* Below one that does not fit. 0 if none does. */
static int32_t largest_context(struct planner *planner, int32_t too_large, int32_t chunk_rows)
{
    int32_t fitting = 0;
    while (too_large - fitting > 1) {
        int32_t middle = fitting + (too_large - fitting) / 2;
        *(fits(planner, middle, chunk_rows) ? &fitting : &too_large) = middle;
    }
    return fitting;
}

/* Against a budget it counts all that the budget covers, so that the figure can be given as one. */
static void describe_shortfall(char *text, size_t size, const struct planner *planner)
{
    const struct plan *plan = planner->plan;
    int s = greatest(0, overfull_stage(planner));
    const struct stage_plan *stage = &plan->stages[s];
    size_t needed = needed_on_device(planner, s);
    if (planner->room_bytes[s] < stage->free_bytes && needed <= stage->free_bytes)
        snprintf(text, size, "needs %zu MiB in all on %s, whose budget (--mem-budget-mb) is %zu MiB",
                 whole_mib(needed + spent_on_device(plan, s)), stage->device->name, plan->budget_bytes >> 20);
    else
        snprintf(text, size, "needs %zu MiB on %s, which has %zu MiB free", whole_mib(needed),
                 stage->device->name, stage->free_bytes >> 20);
}

static const char *best_saving(const struct plan *plan, const struct config *config)
{
    if (config->experts.n_experts && !plan->may_offload && plan->n_offloaded < config->n_layers)
        return "more offloaded layers (--n-cpu-moe)";
    if (plan->n_offloaded && plan->settings.pool_bytes >= plan->stages[0].pool.n_slots * plan->slot_bytes)
        return "a smaller pool (--moe-cache-mib)";
    return "a smaller quantization";
}

static enum status size_context(struct planner *planner, const struct context_settings *wanted,
                                struct error *err)
{
    struct plan *plan = planner->plan;
    plan->settings = *wanted;
    int32_t n_context = wanted->n_context ? wanted->n_context : planner->model->config->n_context;
    if (!wanted->n_context && plan->n_offloaded && (plan->may_offload || !wanted->pool_bytes))
        n_context = least(n_context, CONTEXT_BESIDE_POOL);
    if (!wanted->n_context && n_context < wanted->min_context)
        n_context = wanted->min_context;
    /* A mixture loses too much by short chunks to buy a context that nobody asked for with them. */
    bool prefers_chunk = planner->model->config->experts.n_experts && !wanted->n_context;
    int32_t n_needed =
        prefers_chunk ? least(n_context, greatest(wanted->min_context, TYPICAL_PROMPT)) : n_context;
    int32_t chunk_rows = wanted->chunk_rows ? wanted->chunk_rows : choose_chunk(planner, n_needed);
    if (fits(planner, n_context, chunk_rows))
        return STATUS_OK;
    int32_t largest = largest_context(planner, n_context, chunk_rows);
    if (largest && largest >= wanted->min_context && !wanted->n_context && fits(planner, largest, chunk_rows))
        return STATUS_OK;

    n_context = wanted->n_context ? n_context : wanted->min_context;
    fits(planner, largest ? n_context : 1, chunk_rows);
    char shortfall[128];
    describe_shortfall(shortfall, sizeof shortfall, planner);
    if (!largest)
        return fail(
            err, ERR_MEMORY,
            "the model does not fit at any context: it %s; use more cards, fewer sequences (-np) or %s",
            shortfall, best_saving(plan, planner->model->config));
    return fail(err, ERR_MEMORY, "a context of %d tokens %s; the largest that fits is -c %d", n_context,
                shortfall, largest);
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

/* Takes a plan that fits. Stages on one device share its spare memory by their offloaded layers. */
static void fill_pools(struct planner *planner)
{
    struct plan *plan = planner->plan;
    for (int s = 0; s < plan->n_stages; s++) {
        struct stage_plan *stage = &plan->stages[s];
        size_t spare = spare_bytes(planner, s), n_layers_left = 0;
        if (!stage->pool.n_layers)
            continue;
        for (int later = s; later < plan->n_stages; later++)
            n_layers_left +=
                share_memory(stage, &plan->stages[later]) ? plan->stages[later].pool.n_layers : 0;
        size_t share = spare * stage->pool.n_layers / n_layers_left;
        size_t bytes = stage->pool.n_slots * plan->slot_bytes;
        stage->pool.n_slots = count_slots(planner, stage->pool.n_layers, bytes + share);
        stage->cache_bytes += stage->pool.n_slots * plan->slot_bytes - bytes;
    }
}

static enum status settle_pools(struct planner *planner, struct error *err)
{
    const struct plan *plan = planner->plan;
    int32_t n_slots = 0;
    for (int s = 0; s < plan->n_stages; s++)
        n_slots = greatest(n_slots, plan->stages[s].pool.n_slots);
    if (!plan->settings.pool_bytes)
        fill_pools(planner);
    else if (n_slots * plan->slot_bytes > plan->settings.pool_bytes)
        return fail(
            err, ERR_LIMIT,
            "the pool of experts is too small for a step of %d tokens (-ub), which needs %d slots of %zu "
            "bytes: --moe-cache-mib %zu",
            plan->settings.chunk_rows, n_slots, plan->slot_bytes, whole_mib(n_slots * plan->slot_bytes));
    return STATUS_OK;
}

static enum status check_shapes(const struct device *device, const struct config *config,
                                const struct context_settings *wanted, struct error *err)
{
    struct attention_shape attention = config_attention(config, wanted->key_type, wanted->value_type);
    struct error cause;
    if (!device->ops->check_attention(&attention, &cause) &&
        !(config->n_recurrent_layers && device->ops->check_delta_net(&config->delta, &cause)))
        return STATUS_OK;
    error_set(err, cause.status, "%s%s", cause.message, device->is_card ? "; -dev CPU runs any size" : "");
    return err->status;
}

static enum status planner_open(struct planner **out, struct plan *plan, const struct blueprint *model,
                                const struct context_settings *wanted, struct error *err)
{
    for (int s = 0; s < plan->n_stages; s++)
        if (check_shapes(plan->stages[s].device, model->config, wanted, err))
            return err->status;
    struct planner *planner = *out = calloc(1, sizeof *planner);
    if (!planner)
        return fail(err, ERR_MEMORY, "out of memory for the planner");
    planner->plan = plan;
    planner->model = model;
    measure_room(planner, 0);
    for (int s = 0; s < plan->n_stages; s++)
        for (int other = 0; other < plan->n_stages; other++)
            planner->n_sharing[s] += share_memory(&plan->stages[s], &plan->stages[other]);
    return STATUS_OK;
}

enum status plan_model(struct plan *plan, const struct blueprint *model,
                       const struct context_settings *wanted, const float *split, struct error *err)
{
    struct planner *planner = NULL;
    if (check_weights(model->file, model->config, plan->stages[0].device, err) ||
        planner_open(&planner, plan, model, wanted, err))
        return err->status;
    for (int s = 0; s < plan->n_stages; s++)
        plan->stages[s].range = (struct stage_range){.is_first = s == 0, .is_last = s == plan->n_stages - 1};
    planner->places_layers = !split;
    if (split)
        split_layers(plan, model->config->n_layers, split);
    measure_weights(planner);
    enum status status = size_context(planner, wanted, err);
    if (!status && planner->places_layers)
        balance_time(planner);
    if (!status)
        status = settle_pools(planner, err);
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

enum status plan_context(struct plan *plan, const struct blueprint *model,
                         const struct context_settings *wanted, bool as_planned, struct error *err)
{
    struct planner *planner = NULL;
    if (planner_open(&planner, plan, model, wanted, err))
        return err->status;
    int32_t n_context = plan->settings.n_context, chunk_rows = plan->settings.chunk_rows;
    plan->settings = *wanted;
    /* The load has used some of the reserve, which must not undo what the plan promised. */
    measure_room(planner, RESERVE_BYTES / 2);
    bool keeps_promise = as_planned && fits(planner, n_context, chunk_rows);
    measure_room(planner, 0);
    enum status status = keeps_promise ? STATUS_OK : size_context(planner, wanted, err);
    if (!status)
        status = settle_pools(planner, err);
    free(planner);
    return status;
}

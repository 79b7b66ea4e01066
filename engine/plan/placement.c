#include "engine/plan/placement.h"

#include <math.h>
#include <string.h>

/* ---- Measuring ---- */

void measure_weights(struct planner *planner, bool has_mtp)
{
    struct plan *plan = planner->plan;
    struct binder binder = {planner->model->file, planner->model->config, .device = plan->stages[0].device,
                            .adapters = planner->model->adapters, .n_offloaded = plan->n_offloaded};
    plan->frame_bytes = 0;
    struct layer weights;
    for (int32_t l = 0; l < binder.config->n_layers; l++) {
        bind_layer(&binder, &weights, l);
        planner->weights_before[l + 1] = binder.arena.used;
        planner->host_before[l + 1] = binder.host.used;
        size_t layer_bytes = binder.host.used - planner->host_before[l];
        if (layer_bytes > plan->frame_bytes * binder.config->experts.n_experts)
            plan->frame_bytes = layer_bytes / binder.config->experts.n_experts;
    }
    for (int s = 0; s < plan->n_stages; s++) {
        struct end_weights ends;
        binder.arena.used = 0;
        bind_ends(&binder, &ends, plan->stages[s].range);
        size_t before = binder.arena.used;
        if (has_mtp && plan->stages[s].range.is_last)
            bind_mtp(&binder, &(struct mtp_weights){0}, planner->model->mtp_file, &ends,
                     plan->stages[s].range);
        binder.latest = NULL;
        plan->stages[s].mtp_weight_bytes = binder.arena.used - before;
        planner->end_bytes[s] = binder.arena.used;
    }
}

static void measure_context(struct planner *planner)
{
    struct plan *plan = planner->plan;
    struct dimensions *dims = &planner->dims;
    size_capacity(dims, planner->model, &plan->settings);
    struct arena caches = {0};
    for (int32_t l = 0; l < dims->config->n_layers; l++) {
        lay_out_caches(&caches, dims, l);
        planner->caches_before[l + 1] = caches.used;
    }
    for (int s = 0; s < plan->n_stages; s++) {
        struct stage_plan *stage = &plan->stages[s];
        struct arena tables = {0}, scratch = {0};
        if (stage->range.is_last)
            lay_out_caches(&tables, dims, dims->config->n_layers);
        stage->mtp_cache_bytes = tables.used;
        lay_out_tables(&tables, &(struct tables){0}, dims, stage->range.is_last);
        lay_out_scratch(&scratch, &(struct scratch){0}, dims, stage->device, stage->range, stage->route);
        planner->table_bytes[s] = tables.used;
        stage->scratch_bytes = scratch.used;
    }
}

/* The fewest with which a step of chunk_rows can run. */
static int32_t min_frames(const struct experts_shape *shape, int32_t n_layers, int32_t chunk_rows)
{
    if (fetches_ahead(shape, chunk_rows))
        return min(n_layers, 2) * shape->n_experts;
    return min(n_layers, 1) * min(shape->n_experts, chunk_rows * shape->n_used);
}

int32_t count_frames(const struct planner *planner, int32_t n_layers, size_t bytes)
{
    const struct experts_shape *shape = &planner->model->config->experts;
    size_t n_fitting = n_layers ? bytes / planner->plan->frame_bytes : 0;
    int32_t n_experts = n_layers * shape->n_experts;
    return max(min_frames(shape, n_layers, planner->plan->settings.chunk_rows),
               n_fitting < (size_t)n_experts ? (int32_t)n_fitting : n_experts);
}

/* Gives stage s the layers from `first` up to `end`. */
static void assign(struct planner *planner, int s, int32_t first, int32_t end)
{
    const struct plan *plan = planner->plan;
    struct stage_plan *stage = &planner->plan->stages[s];
    stage->range.first_layer = first;
    stage->range.end_layer = end;
    int32_t n_offloaded =
        max(0, min(end, plan->n_offloaded) - first_expert_layer(planner->model->config, first));
    stage->expert_cache = (struct expert_cache_shape){
        n_offloaded, count_frames(planner, n_offloaded, plan->settings.expert_cache_bytes),
        plan->frame_bytes};
    struct arena expert_cache = {0};
    lay_out_expert_cache(&expert_cache, &(struct expert_cache){0}, &planner->model->config->experts,
                         stage->expert_cache);
    stage->host_bytes = planner->host_before[end] - planner->host_before[first];
    stage->weight_bytes =
        planner->end_bytes[s] + planner->weights_before[end] - planner->weights_before[first];
    stage->cache_bytes = planner->table_bytes[s] + expert_cache.used + planner->caches_before[end] -
                         planner->caches_before[first];
}

bool share_memory(const struct stage_plan *a, const struct stage_plan *b)
{
    return strcmp(a->device->name, b->device->name) == 0;
}

static size_t reserve_bytes(const struct stage_plan *stage)
{
    return RESERVE_BYTES + (stage->device->has_large_graphs ? LARGE_GRAPHS_BYTES : 0);
}

size_t needed_on_device(const struct planner *planner, int s)
{
    const struct plan *plan = planner->plan;
    size_t bytes = reserve_bytes(&plan->stages[s]);
    for (int other = 0; other < plan->n_stages; other++)
        if (share_memory(&plan->stages[s], &plan->stages[other]))
            bytes += needed_bytes(&plan->stages[other]);
    return bytes;
}

size_t spent_on_device(const struct plan *plan, int s)
{
    size_t bytes = plan->stages[s].device->is_card ? DRIVER_BYTES : 0;
    for (int other = 0; other < plan->n_stages; other++)
        if (share_memory(&plan->stages[s], &plan->stages[other]))
            bytes += plan->stages[other].held_bytes;
    return bytes;
}

void measure_room(struct planner *planner, size_t used_reserve)
{
    const struct plan *plan = planner->plan;
    for (int s = 0; s < plan->n_stages; s++) {
        size_t spent = spent_on_device(plan, s), free_bytes = plan->stages[s].free_bytes + used_reserve;
        size_t left = plan->budget_bytes > spent ? plan->budget_bytes - spent : 0;
        planner->room_bytes[s] = plan->budget_bytes && left < free_bytes ? left : free_bytes;
    }
}

int overfull_stage(const struct planner *planner)
{
    for (int s = 0; s < planner->plan->n_stages; s++)
        if (needed_on_device(planner, s) > planner->room_bytes[s])
            return s;
    return -1;
}

/* ---- Placing ---- */

/* What stage s costs with the layers that it now has. INFINITY rules those out. */
typedef double burden_function(const struct planner *planner, int s);

static double fullness(const struct planner *planner, int s)
{
    const struct stage_plan *stage = &planner->plan->stages[s];
    double room =
        fmax(1, (double)planner->room_bytes[s] - (double)reserve_bytes(stage)) / planner->n_sharing[s];
    return (double)needed_bytes(stage) / room;
}

static double prefill_time(const struct planner *planner, int s)
{
    const struct stage_plan *stage = &planner->plan->stages[s];
    double work =
        planner->work_before[stage->range.end_layer] - planner->work_before[stage->range.first_layer];
    double speed = stage->device->n_cores * exp2(stage->speed_class / 2.0);
    return fullness(planner, s) > 1 ? INFINITY : work * planner->n_sharing[s] / speed;
}

static bool costs_less(struct cost a, struct cost b)
{
    return a.max < b.max || (a.max == b.max && a.sum_of_squares < b.sum_of_squares);
}

static void find_best_start(struct planner *planner, burden_function *burden_of, int s, int32_t end,
                            int32_t min_layers)
{
    struct cost *best = &planner->min_cost[s][end];
    *best = (struct cost){INFINITY, INFINITY};
    for (int32_t first = 0; first <= end - min_layers && (s > 0 || first == 0); first++) {
        if (!planner->may_cut[first])
            continue;
        assign(planner, s, first, end);
        double burden = burden_of(planner, s);
        struct cost before = s > 0 ? planner->min_cost[s - 1][first] : (struct cost){0, 0};
        struct cost cost = {fmax(before.max, burden), before.sum_of_squares + burden * burden};
        if (costs_less(cost, *best)) {
            *best = cost;
            planner->best_start[s][end] = first;
        }
    }
}

/* Of all contiguous splits, takes one whose greatest burden is least. True if there is one, and it fits. */
static bool balance_with(struct planner *planner, burden_function *burden_of, int32_t min_layers)
{
    int n_stages = planner->plan->n_stages;
    int32_t n_layers = planner->model->config->n_layers;
    for (int s = 0; s < n_stages; s++)
        for (int32_t end = 0; end <= n_layers; end++)
            find_best_start(planner, burden_of, s, end, min_layers);
    if (isinf(planner->min_cost[n_stages - 1][n_layers].max))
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

void balance_time(struct planner *planner)
{
    const struct config *config = planner->model->config;
    for (int32_t l = 0; l < config->n_layers; l++)
        planner->work_before[l + 1] = planner->work_before[l] + layer_work(config, &config->layers[l],
                                                                           planner->plan->settings.n_context);
    /* Stages on one device can fit together although one needs more than its even part of the memory. */
    if (!balance(planner, prefill_time))
        balance(planner, fullness);
}

/* Of two that are as near, the later. */
static int32_t nearest_cut(const struct planner *planner, double wanted)
{
    int32_t best = 0;
    for (int32_t l = 1; l <= planner->model->config->n_layers; l++)
        if (planner->may_cut[l] && fabs(l - wanted) <= fabs(best - wanted))
            best = l;
    return best;
}

void split_layers(struct planner *planner, const float *split)
{
    struct plan *plan = planner->plan;
    double total = 0, so_far = 0;
    for (int s = 0; s < plan->n_stages; s++)
        total += split[s];
    int32_t first = 0;
    for (int s = 0; s < plan->n_stages; s++) {
        so_far += split[s];
        int32_t end = nearest_cut(planner, planner->model->config->n_layers * so_far / total);
        plan->stages[s].range.first_layer = first;
        plan->stages[s].range.end_layer = end;
        first = end;
    }
}

bool place_layers(struct planner *planner, int32_t n_context, int32_t chunk_rows)
{
    struct plan *plan = planner->plan;
    plan->settings.n_context = n_context;
    plan->settings.chunk_rows = chunk_rows < n_context ? chunk_rows : n_context;
    measure_context(planner);
    if (!planner->places_layers) {
        for (int s = 0; s < plan->n_stages; s++)
            assign(planner, s, plan->stages[s].range.first_layer, plan->stages[s].range.end_layer);
        return overfull_stage(planner) < 0;
    }
    return balance(planner, fullness);
}

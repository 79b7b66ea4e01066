/* Decides which layers go to which stage, and how large a context and its steps are. It allocates nothing on
 * a device, and asks devices only for their names and their operations' sizes. */
#pragma once

#include "engine/plan/capacity.h"
#include "engine/plan/probe.h"
#include "sched/pipeline/pipeline.h"

enum { DRIVER_BYTES = 600 << 20 }; /* what the driver and its context keep of a card; unmeasured on Volta */
enum { HOST_RESERVE_BYTES = 1 << 30 }; /* for all that the process holds on the host, but for experts */

struct stage_plan {
    struct device *device;
    size_t free_bytes;  /* stages whose devices have one name share them */
    size_t held_bytes;  /* by the stage's weights and open contexts, which have spent that much budget */
    struct probe probe; /* of 0 seconds until the card has been timed */
    struct route route;
    int speed_class; /* each step is √2 in an SM's probed rate; only differences between stages count */
    struct stage_range range;
    size_t weight_bytes, cache_bytes, scratch_bytes;
    size_t mtp_weight_bytes, mtp_cache_bytes; /* the parts of those that an MTP block takes */
    size_t host_bytes;                        /* of its offloaded experts */
    struct expert_cache_shape expert_cache;   /* which counts among the caches */
};

/* What a stage needs of its device's memory. */
static inline size_t needed_bytes(const struct stage_plan *stage)
{
    return stage->weight_bytes + stage->cache_bytes + stage->scratch_bytes;
}

struct plan {
    struct stage_plan stages[MAX_STAGES];
    int n_stages;
    size_t budget_bytes; /* of each device; 0: none */
    size_t host_free_bytes;
    int32_t n_offloaded;              /* layers, from the first, whose experts stay on the host */
    bool may_offload;                 /* the user has left that number open */
    size_t frame_bytes;               /* of the largest of those experts */
    struct context_settings settings; /* with its context and chunk chosen */
};

static inline size_t offloaded_bytes(const struct plan *plan)
{
    size_t bytes = 0;
    for (int s = 0; s < plan->n_stages; s++)
        bytes += plan->stages[s].host_bytes;
    return bytes;
}

/* Those of the offloaded layers that have experts. */
static inline int32_t count_offloaded(const struct plan *plan, const struct config *config)
{
    return config->experts.n_experts ? max(0, plan->n_offloaded - config->n_dense_layers) : 0;
}

/* Rounds up. */
static inline size_t whole_mib(size_t bytes)
{
    return (bytes + (1 << 20) - 1) >> 20;
}

/* Takes each stage's device and free bytes, and fills in the rest. `split` is NULL, or has a share for each
 * stage. With too little memory, the message gives the largest context that fits. */
enum status plan_model(struct plan *plan, const struct blueprint *model,
                       const struct context_settings *wanted, const float *split, struct error *err);

/* Devices that hold the weights, but a short context that nobody asked for, do not count as holding the
 * model. */
bool has_useful_context(const struct plan *plan, const struct config *config,
                        const struct context_settings *wanted);

/* Whether sequences or prefixes have yielded to the context. */
bool has_fewer_slots(const struct plan *plan, const struct config *config,
                     const struct context_settings *wanted);

/* These take the plan of a model that has been loaded, with the bytes that are free now. The first sizes a
 * context for it, and the second says whether the one that was planned still fits. */
enum status plan_context(struct plan *plan, const struct blueprint *model,
                         const struct context_settings *wanted, struct error *err);
bool keep_plan(struct plan *plan, const struct blueprint *model);

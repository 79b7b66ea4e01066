/* Mixtures whose experts stay in host memory: how many layers' do, and what the user is told of that. */
#pragma once

#include "engine/plan/plan.h"

/* As plan_model. A mixture that does not fit leaves experts on the host, unless the plan says how many. */
enum status plan_or_offload(struct plan *plan, const struct blueprint *model,
                            const struct context_settings *wanted, const float *split, struct error *err);

/* Counts the offloaded experts that the caches have no frames for. */
int32_t count_missing_experts(const struct plan *plan, const struct config *config);

/* Refuses a finished plan if the host is too small, and otherwise logs what it does with experts. */
enum status review_offload(const struct plan *plan, const struct blueprint *model,
                           const voltaic_load_options *load, const struct context_settings *wanted,
                           struct error *err);

/* Estimates of time from a model's shapes. They need no clock, so that plans and runs repeat. */
#pragma once

#include "engine/plan/plan.h"

#define CMP_LINK 0.2e9 /* bytes a second */

enum { TYPICAL_PROMPT = 8192 }; /* whose time the stages share evenly */

/* A layer's work to prefill one token, in DP4A's multiply-adds. On Volta those of attention, in FP16, take
 * twice as long, and those of the recurrence and the router, in FP32, four times. The output matrix is left
 * out: a prompt uses it once. */
double layer_work(const struct config *config, const struct layer_config *layer, int32_t n_context);

/* What the scheduler needs to keep steps short. */
struct row_cost measure_row_cost(const struct plan *plan, const struct config *config);
/* What it needs to choose a depth of drafts. */
struct drafters measure_drafters(const struct plan *plan, const struct dimensions *dims);
/* Whether a prompt's residuals would take twice as long on the links as its work on the cards, if those that
 * are on the DP4A route have a CMP's link. */
bool is_bound_by_links(const struct plan *plan, const struct config *config);

/* Opens the devices that the options name, or chooses them, and has the planner fill them. */
#pragma once

#include "engine/plan.h"
#include "engine/rig.h"

/* On success the plan owns one open device a stage. */
enum status devices_plan(struct plan *plan, const struct rig *rig, const struct blueprint *model,
                         const voltaic_load_options *load, const struct context_settings *wanted,
                         struct error *err);
void devices_close(struct plan *plan);

/* Sets each stage's free bytes. */
enum status devices_measure(struct plan *plan, struct error *err);

/* Opens the devices that the options name, or chooses them, and has the planner fill them. */
#pragma once

#include "engine/plan/plan.h"
#include "engine/plan/provider.h"

/* On success the plan owns one open device a stage. */
enum status devices_plan(struct plan *plan, const struct device_provider *provider,
                         const struct blueprint *model, const voltaic_load_options *load,
                         const struct context_settings *wanted, struct error *err);
void devices_close(struct plan *plan);

/* Sets each stage's free bytes. */
enum status devices_measure(struct plan *plan, struct error *err);

/* The name is the first `length` bytes. A misspelt one is ERR_ARGUMENT. */
enum status device_open_named(struct device **device, const struct device_provider *provider,
                              const char *name, size_t length, int n_threads, struct error *err);
enum status device_describe(struct device *card, voltaic_card_info *info, struct error *err);

#include "tests/cli/service.h"

static voltaic_model *model;
static voltaic_model_info facts = {.size = sizeof facts};
struct service service = {.facts = &facts, .model_name = "test", .pooling = VOLTAIC_POOL_MEAN};

int open_service(void **state)
{
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = "CPU";
    load.n_threads = 1;
    voltaic_request_defaults(&service.defaults, sizeof service.defaults);
    int has_failed = enter_scratch(state) || voltaic_model_open(&model, "qwen2.gguf", NULL) ||
                     voltaic_model_describe(model, &facts, NULL) ||
                     voltaic_model_load(model, &load, NULL, NULL) ||
                     voltaic_context_open(&service.context, model, NULL, NULL);
    service.model = model;
    return has_failed;
}

int close_service(void **state)
{
    voltaic_context_close(service.context);
    voltaic_model_close(model);
    return leave_jobs(state);
}

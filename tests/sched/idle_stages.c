#include "tests/sched/idle_stages.h"

#include <string.h>

static void pass(const void *program, struct queue *queue, struct step step)
{
    (void)program, (void)queue, (void)step;
}

static void copy_prefix(const void *program, struct queue *queue, struct prefix_copy copy)
{
    (void)program, (void)queue, (void)copy;
}

enum status idle_stages_open(struct idle_stages *idle, int n_stages, struct capacity capacity,
                             struct error *err)
{
    /* One size serves every buffer. */
    size_t bytes = step_bytes(largest_shape(&capacity)) +
                   (size_t)capacity.n_slots * capacity.pages_per_slot * sizeof(int32_t);
    bytes += -bytes % 256;
    idle->n_stages = n_stages;
    for (int s = 0; s < n_stages; s++) {
        struct device *cpu;
        void *memory;
        if (cpu_open(&cpu, 1, err) || cpu->api->allocate(cpu, &memory, 6 * bytes, err))
            return err->status;
        char *at = memset(memory, 0, 6 * bytes);
        idle->stages[s] = (struct stage){.device = cpu,
                                         .pass = pass,
                                         .copy_prefix = copy_prefix,
                                         .page_table = memory,
                                         .buffers = {{at + bytes, at + 3 * bytes},
                                                     {at + 2 * bytes, at + 4 * bytes},
                                                     s < n_stages - 1 ? (float *)(at + 5 * bytes) : NULL},
                                         .results = (struct step_result *)(at + 5 * bytes)};
    }
    struct pipeline_settings settings = {
        .capacity = capacity, .n_vocab = 1, .residual_width = 1, .use_bridge = true};
    return scheduler_open(&idle->scheduler, idle->stages, n_stages, &settings, true, err);
}

void idle_stages_close(struct idle_stages *idle)
{
    scheduler_close(idle->scheduler);
    for (struct stage *stage = idle->stages; stage < idle->stages + idle->n_stages; stage++) {
        stage->device->api->release(stage->device, stage->page_table);
        stage->device->api->close(stage->device);
    }
}

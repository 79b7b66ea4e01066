/* Stages that compute nothing, so that the scheduler runs alone. Every sampled token is 0. */
#pragma once

#include "sched/scheduler.h"

struct idle_stages {
    struct stage stages[MAX_STAGES];
    int n_stages;
    struct scheduler *scheduler;
};

enum status idle_stages_open(struct idle_stages *idle, int n_stages, struct capacity capacity,
                             struct error *err);
void idle_stages_close(struct idle_stages *idle);

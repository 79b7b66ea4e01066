/* Threads that share out the tasks of one loop. */
#pragma once

#include "gguf/error.h"

#include <stddef.h>

struct pool;

/* `workspace` is the task's own while it runs, with undefined contents. */
typedef void task_function(const void *context, size_t task, float *workspace);

/* The caller of pool_run counts as one of the threads. */
enum status pool_open(struct pool **pool, int n_threads, struct error *err);
void pool_close(struct pool *pool);

/* Returns when every task has run. Callers take turns. No result may depend on which thread ran a task. */
enum status pool_run(struct pool *pool, task_function *function, const void *context, size_t n_tasks,
                     size_t workspace_floats, struct error *err);

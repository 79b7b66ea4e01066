/* Threads that share out the tasks of one loop. */
#pragma once

#include "gguf/error.h"

#include <stddef.h>

struct thread_pool;

/* `workspace` is the task's own while it runs, with undefined contents. */
typedef void task_function(const void *context, size_t task, float *workspace);

/* The caller of thread_pool_run counts as one of the threads. */
enum status thread_pool_open(struct thread_pool **pool, int n_threads, struct error *err);
void thread_pool_close(struct thread_pool *pool);

/* Returns when every task has run. Callers take turns. No result may depend on which thread ran a task. */
enum status thread_pool_run(struct thread_pool *pool, task_function *function, const void *context,
                            size_t n_tasks, size_t workspace_floats, struct error *err);

#include "kernels/cpu/thread_pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum { CACHE_LINE_FLOATS = 16 };

struct loop {
    task_function *function;
    const void *context;
    size_t n_tasks;
    atomic_size_t next_task;
    size_t n_joined; /* threads so far; each takes the next workspace */
};

struct thread_pool {
    pthread_mutex_t loop_lock; /* held throughout a loop; protects the workspaces */
    float *workspaces;
    size_t workspace_floats;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t loop_posted, threads_left;
    struct loop *loop; /* NULL once it needs no more threads */
    int n_working;
    bool closing;

    int n_threads;
    pthread_t threads[];
};

/* Called with the lock held, which it lets go of meanwhile. */
static void join_loop(struct thread_pool *pool, struct loop *loop)
{
    float *workspace = pool->workspaces + loop->n_joined++ * pool->workspace_floats;
    pool->n_working++;
    pthread_mutex_unlock(&pool->lock);
    for (size_t task; (task = atomic_fetch_add(&loop->next_task, 1)) < loop->n_tasks;)
        loop->function(loop->context, task, workspace);
    pthread_mutex_lock(&pool->lock);
    pool->loop = NULL;
    if (--pool->n_working == 0)
        pthread_cond_signal(&pool->threads_left);
}

static void *serve_loops(void *argument)
{
    struct thread_pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        if (pool->loop)
            join_loop(pool, pool->loop);
        else
            pthread_cond_wait(&pool->loop_posted, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

enum status thread_pool_open(struct thread_pool **pool, int n_threads, struct error *err)
{
    struct thread_pool *p = calloc(1, sizeof *p + n_threads * sizeof(pthread_t));
    if (!p)
        return fail(err, ERR_MEMORY, "out of memory for a pool of %d threads", n_threads);
    pthread_mutex_init(&p->loop_lock, NULL);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->loop_posted, NULL);
    pthread_cond_init(&p->threads_left, NULL);
    for (; p->n_threads < n_threads - 1; p->n_threads++) {
        if (pthread_create(&p->threads[p->n_threads], NULL, serve_loops, p)) {
            thread_pool_close(p);
            return fail(err, ERR_MEMORY, "cannot start %d threads; ask for fewer", n_threads);
        }
    }
    *pool = p;
    return STATUS_OK;
}

void thread_pool_close(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->loop_posted);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->n_threads; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->threads_left);
    pthread_cond_destroy(&pool->loop_posted);
    pthread_mutex_destroy(&pool->lock);
    pthread_mutex_destroy(&pool->loop_lock);
    free(pool->workspaces);
    free(pool);
}

static enum status grow_workspaces(struct thread_pool *pool, size_t n_floats, struct error *err)
{
    n_floats = (n_floats / CACHE_LINE_FLOATS + 1) * CACHE_LINE_FLOATS;
    if (n_floats <= pool->workspace_floats)
        return STATUS_OK;
    size_t bytes = (pool->n_threads + 1) * n_floats * sizeof(float);
    float *workspaces = aligned_alloc(CACHE_LINE_FLOATS * sizeof(float), bytes);
    if (!workspaces)
        return fail(err, ERR_MEMORY, "out of memory for the threads' %zu bytes of workspace", bytes);
    free(pool->workspaces);
    pool->workspaces = workspaces;
    pool->workspace_floats = n_floats;
    return STATUS_OK;
}

enum status thread_pool_run(struct thread_pool *pool, task_function *function, const void *context,
                            size_t n_tasks, size_t workspace_floats, struct error *err)
{
    struct loop loop = {.function = function, .context = context, .n_tasks = n_tasks};
    pthread_mutex_lock(&pool->loop_lock);
    enum status status = grow_workspaces(pool, workspace_floats, err);
    if (!status) {
        pthread_mutex_lock(&pool->lock);
        if (n_tasks > 1) {
            pool->loop = &loop;
            pthread_cond_broadcast(&pool->loop_posted);
        }
        join_loop(pool, &loop);
        /* Only for the threads that joined: a short loop ends without waiting for the others to wake. */
        while (pool->n_working)
            pthread_cond_wait(&pool->threads_left, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->loop_lock);
    return status;
}

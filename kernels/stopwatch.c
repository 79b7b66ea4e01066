#include "kernels/stopwatch.h"

#include <stdlib.h>
#include <time.h>

struct stopwatch {
    uint64_t clock, total;
    uint64_t totals[MAX_TIMED_REPLAYS + 1]; /* after each replay */
};

struct timed_work {
    struct stopwatch *watch;
    enqueue_fn *enqueue;
    const void *context;
};

static void enqueue_timed(struct queue *queue, const void *context)
{
    const struct timed_work *work = context;
    queue->device->ops->lap(queue, NULL, &work->watch->clock);
    work->enqueue(queue, work->context);
    queue->device->ops->lap(queue, &work->watch->total, &work->watch->clock);
}

static int compare_times(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

enum status time_replays(struct queue *queue, enqueue_fn *enqueue, const void *context, double *seconds,
                         int n_replays, struct error *err)
{
    struct device *device = queue->device;
    const struct device_api *api = device->api;
    void *memory;
    if (api->allocate(device, &memory, sizeof(struct stopwatch), err))
        return err->status;
    struct stopwatch *watch = memory, read = {0};
    api->zero(queue, watch, sizeof *watch);

    struct graph *graph;
    enum status status =
        capture_work(queue, enqueue_timed, &(struct timed_work){watch, enqueue, context}, &graph, err);
    for (int i = 0; !status && i <= n_replays; i++) {
        api->graph_replay(queue, graph);
        api->copy(queue, &watch->totals[i], &watch->total, sizeof watch->total);
    }
    api->download(queue, &read, watch, sizeof read);
    if (api->queue_wait(queue, err))
        status = err->status;
    api->graph_close(device, graph);
    api->release(device, memory);

    for (int i = 0; i < n_replays; i++)
        seconds[i] = (double)(read.totals[i + 1] - read.totals[i]) * 1e-9;
    qsort(seconds, n_replays, sizeof *seconds, compare_times);
    return status;
}

double host_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

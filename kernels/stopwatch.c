#include "kernels/stopwatch.h"

#include <math.h>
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

enum { LINK_RUNS = 6, FIRST_LINK_BYTES = 1 << 20, MOST_LINK_BYTES = 16 << 20 };

typedef void transfer_fn(struct queue *queue, void *to, const void *from, size_t bytes);

static enum status time_transfers(struct queue *queue, transfer_fn *transfer, void *to, const void *from,
                                  double *rate, struct error *err)
{
    const double long_enough = 0.004; /* a slow link keeps the first size, and a fast one gets larger ones */
    *rate = 0;
    size_t bytes = FIRST_LINK_BYTES;
    for (int run = 0; run < LINK_RUNS; run++) {
        double start = host_seconds();
        transfer(queue, to, from, bytes);
        if (queue->device->api->queue_wait(queue, err))
            return err->status;
        double seconds = host_seconds() - start;
        *rate = fmax(*rate, (double)bytes / seconds);
        if (seconds < long_enough && bytes < MOST_LINK_BYTES)
            bytes *= 4;
    }
    return STATUS_OK;
}

enum status time_link(struct device *device, bool uploads, double *rate, struct error *err)
{
    if (device->has_no_link) {
        *rate = INFINITY;
        return STATUS_OK;
    }
    const struct device_api *api = device->api;
    struct queue *queue;
    if (api->queue_open(device, &queue, err))
        return err->status;
    void *memory = NULL, *pinned = NULL;
    bool failed = api->allocate(device, &memory, MOST_LINK_BYTES, err) ||
                  api->allocate_pinned(device, &pinned, MOST_LINK_BYTES, err) ||
                  (uploads ? time_transfers(queue, api->upload, memory, pinned, rate, err)
                           : time_transfers(queue, api->download, pinned, memory, rate, err));
    api->queue_close(queue);
    api->release(device, memory);
    api->release_pinned(device, pinned);
    return failed ? err->status : STATUS_OK;
}

double host_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

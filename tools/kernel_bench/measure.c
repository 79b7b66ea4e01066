/* Times launches inside a graph, by the device's own clock, so that the host's speed plays no part. */
#include "tools/kernel_bench/bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { REPLAYS = 5, MAX_LAUNCHES = 200 };
static const double GRAPH_SECONDS = 2e-3;
static const char *const ceiling_names[N_UNITS] = {"DP4A", "HFMA2", "FFMA", "m8n8k4", "read"};

struct timer {
    uint64_t clock, total;
};

static int compare_times(const void *a, const void *b)
{
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* The median, after a replay to warm up, of the seconds that one launch takes. */
static double time_launches(struct bench *bench, const struct work *work, int n_launches, int n_replays)
{
    const struct device_api *api = bench->device->api;
    struct queue *queue = bench->queue;
    struct timer *timer = device_zeros(bench, sizeof *timer);
    uint64_t *totals = device_zeros(bench, (REPLAYS + 1) * sizeof *totals), nanoseconds[REPLAYS + 1];
    struct error err;
    struct graph *graph;

    api->capture_begin(queue);
    bench->device->ops->lap(queue, NULL, &timer->clock);
    for (int i = 0; i < n_launches; i++)
        work->enqueue(queue, work->context, i % work->n_copies);
    bench->device->ops->lap(queue, &timer->total, &timer->clock);
    require_ok(api->capture_end(queue, &graph, &err), &err);

    for (int i = 0; i <= n_replays; i++) {
        api->graph_replay(queue, graph);
        api->copy(queue, &totals[i], &timer->total, sizeof *totals);
    }
    api->download(queue, nanoseconds, totals, sizeof nanoseconds);
    require_ok(api->queue_wait(queue, &err), &err);
    api->graph_close(bench->device, graph);

    for (int i = 0; i < n_replays; i++)
        nanoseconds[i] = nanoseconds[i + 1] - nanoseconds[i];
    qsort(nanoseconds, n_replays, sizeof *nanoseconds, compare_times);
    uint64_t median = nanoseconds[n_replays / 2];
    return (double)median * 1e-9 / n_launches;
}

enum { EXERCISE_BYTES = 1 << 30, EXERCISE_LAUNCHES = 4 };

struct exercise {
    enum unit unit;
    void *memory;
    double *work;
};

static void enqueue_exercise(struct queue *queue, const void *context, int copy)
{
    (void)copy;
    const struct exercise *e = context;
    *e->work = queue->device->ops->card->exercise(queue, e->unit, e->memory, EXERCISE_BYTES);
}

void measure_ceilings(struct bench *bench)
{
    double done = 0;
    struct exercise e = {.memory = device_random_blocks(bench, EXERCISE_BYTES), .work = &done};
    struct work work = {.enqueue = enqueue_exercise, .context = &e, .n_copies = 1};
    for (; e.unit < N_UNITS; e.unit++) {
        double seconds = time_launches(bench, &work, EXERCISE_LAUNCHES, REPLAYS);
        bench->ceilings[e.unit] = done / seconds;
    }
}

void print_heading(const struct bench *bench)
{
    const double *rates = bench->ceilings;
    printf("%s: %s\n", bench->device->name, bench->device->description);
    if (bench->device->is_card)
        printf("Ceilings on %d SMs: DP4A %.1f, HFMA2 %.1f, FFMA %.1f, m8n8k4 %.1f Top/s; read %.0f GB/s\n",
               bench->device->n_cores, rates[UNIT_DP4A] * 1e-12, rates[UNIT_HFMA2] * 1e-12,
               rates[UNIT_FFMA] * 1e-12, rates[UNIT_MMA] * 1e-12, rates[UNIT_READ] * 1e-9);
    printf("%-40s %9s %7s %6s  %s\n", "case", "us", "Top/s", "GB/s", "share of the nearer ceiling");
}

void measure(struct bench *bench, const struct work *work)
{
    double estimate = time_launches(bench, work, 1, 1);
    int rounds = (int)ceil(fmin(GRAPH_SECONDS / estimate, MAX_LAUNCHES) / work->n_copies);
    double seconds = time_launches(bench, work, rounds * work->n_copies, REPLAYS);

    printf("%-40s %9.1f %7.2f %6.0f", bench->name, seconds * 1e6, work->operations / seconds * 1e-12,
           work->bytes / seconds * 1e-9);
    if (bench->device->is_card && work->instruction < N_UNITS) {
        double computing = work->operations / bench->ceilings[work->instruction];
        double reading = work->bytes / bench->ceilings[UNIT_READ];
        printf("  %5.1f %% %s", 100 * fmax(computing, reading) / seconds,
               ceiling_names[computing > reading ? work->instruction : UNIT_READ]);
    }
    putchar('\n');
    fflush(stdout);
}

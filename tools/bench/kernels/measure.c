/* Times a case, and prints its share of the ceilings. */
#include "tools/bench/kernels/bench.h"

#include "engine/plan/probe.h"
#include "kernels/stopwatch.h"

#include <math.h>
#include <stdio.h>

enum { REPLAYS = 5, MAX_LAUNCHES = 200 };
static const double GRAPH_SECONDS = 2e-3;
static const char *const ceiling_names[N_UNITS] = {"DP4A", "HFMA2", "FFMA", "m8n8k4", "read"};

struct launches {
    const struct work *work;
    int count;
};

static void enqueue_launches(struct queue *queue, const void *context)
{
    const struct launches *launches = context;
    for (int i = 0; i < launches->count; i++)
        launches->work->enqueue(queue, launches->work->context, i % launches->work->n_copies);
}

/* The median of the seconds that one launch takes. */
static double time_launches(struct bench *bench, const struct work *work, int n_launches, int n_replays)
{
    double seconds[REPLAYS];
    struct error err;
    require_ok(time_replays(bench->queue, enqueue_launches, &(struct launches){work, n_launches}, seconds,
                            n_replays, &err),
               &err);
    return seconds[n_replays / 2] / n_launches;
}

void measure_ceilings(struct bench *bench)
{
    const size_t read_bytes = (size_t)2 << 30, arithmetic_size = 4 * read_bytes;
    void *memory = device_random_blocks(bench, TYPE_Q8_0, read_bytes);
    struct error err;
    for (enum unit unit = 0; unit < N_UNITS; unit++)
        require_ok(measure_unit(bench->queue, unit, memory, unit == UNIT_READ ? read_bytes : arithmetic_size,
                                &bench->ceilings[unit], &err),
                   &err);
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

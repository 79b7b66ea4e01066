/* Times the host's work for a step, with stages that compute nothing:
 *     bench_scheduler SEQUENCES CONTEXT
 * Four times as many requests come as can run. Each takes its share of the context, half of it as a prompt.
 */
#include "tests/sched/idle_stages.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static enum status run(int32_t n_running, int32_t n_context, struct error *err)
{
    int32_t n_pages = pages_for(n_context), n_sequences = 4 * n_running, length = n_context / n_running / 2;
    struct idle_stages idle;
    enum status status = idle_stages_open(
        &idle, 1, (struct capacity){n_running + 32, n_pages, n_pages, 2048, 256, .max_running = n_running},
        err);
    struct sequence *sequences = status ? NULL : calloc(n_sequences, sizeof *sequences);
    if (!sequences)
        return status ? status : fail(err, ERR_MEMORY, "out of memory");
    for (int32_t i = 0; i < n_sequences; i++) {
        sequences[i] =
            (struct sequence){calloc(length, sizeof(int32_t)), length, length, .first_output = length - 1};
        if (!sequences[i].tokens)
            abort();
        sequences[i].tokens[0] = i;
        scheduler_add(idle.scheduler, &sequences[i]);
    }
    int64_t n_steps = 0;
    clock_t start = clock(); /* it counts every thread */
    for (struct sched_event event;
         !(status = scheduler_next(idle.scheduler, &event, err)) && event.kind != EVENT_IDLE;)
        n_steps += event.kind == EVENT_STEP;
    printf("%d sequences in a context of %d: %.1f us a step\n", n_running, n_context,
           1e6 * (double)(clock() - start) / CLOCKS_PER_SEC / (double)n_steps);
    idle_stages_close(&idle);
    for (int32_t i = 0; i < n_sequences; i++)
        free(sequences[i].tokens);
    free(sequences);
    return status;
}

int main(int argc, char **argv)
{
    struct error err = {.message = "usage: bench_scheduler SEQUENCES CONTEXT"};
    long n_running = argc == 3 ? strtol(argv[1], NULL, 10) : 0;
    long n_context = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    if (n_running > 0 && n_context >= 2 * n_running && !run((int32_t)n_running, (int32_t)n_context, &err))
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return 1;
}

/* The graph cache, and the pipeline over stages that stand in for a model. */
#include "sched/scheduler.h"
#include "tests/support/harness.h"

#include <semaphore.h>
#include <unistd.h>

/* A device with memory for two graphs, on which every third capture is spoilt. */
static const struct device_api *roomy_api;
static int n_live_graphs, n_captures;

static enum status capture_if_room(struct queue *queue, struct graph **graph, struct error *err)
{
    assert_int_equal(roomy_api->capture_end(queue, graph, err), STATUS_OK);
    bool is_spoilt = ++n_captures % 3 == 0;
    if (!is_spoilt && n_live_graphs < 2) {
        n_live_graphs++;
        return STATUS_OK;
    }
    roomy_api->graph_close(queue->device, *graph);
    *graph = NULL;
    *err = (struct error){is_spoilt ? ERR_CANCELLED : ERR_MEMORY, "no graph"};
    return err->status;
}

static void close_counted(struct device *device, struct graph *graph)
{
    n_live_graphs -= graph != NULL;
    roomy_api->graph_close(device, graph);
}

static void count_pass(const void *program, struct queue *queue, struct step step)
{
    (void)program;
    queue->tallies[TALLY_delta_net] += step.shape.max_rows;
}

CASE(ON_HOST, a_capture_survives_a_full_card_and_an_interruption)
{
    struct device *cpu;
    struct queue *queue;
    struct error err = {0};
    assert_int_equal(cpu_open(&cpu, 1, &err), STATUS_OK);
    roomy_api = cpu->api;
    struct device_api api = *roomy_api;
    api.capture_end = capture_if_room;
    api.graph_close = close_counted;
    cpu->api = &api;
    assert_int_equal(api.queue_open(cpu, &queue, &err), STATUS_OK);
    struct graph_cache *cache = temporary(sizeof *cache);
    for (int32_t n_rows = 1; n_rows <= 5; n_rows++)
        assert_int_equal(
            graph_cache_replay(cache, count_pass, NULL, queue, (struct step){.shape.max_rows = n_rows}, &err),
            STATUS_OK);
    assert_int_equal(err.status, STATUS_OK);
    assert_int_equal(queue->tallies[TALLY_delta_net], 1 + 2 + 3 + 4 + 5);
    api.queue_close(queue);
    graph_cache_close(cache, cpu);
    assert_int_equal(n_live_graphs, 0);
    api.close(cpu);
}

/* ---- The pipeline ---- */

enum { N_STAGES = 4, CHUNK_ROWS = 4, N_PROMPT = 201, STAGE_BYTES = 4096 };

/* The first stage puts the step's rows in the residual, the others pass them on, and the last gives each back
 * as a result. So a result is its row's token and position if, and only if, the bridge did its job. */
struct relay {
    struct stage stage;
    char *memory;
    int index, n_passes;
    int failing_pass; /* 0: none */
    sem_t *latch;     /* if set, the second pass waits for it */
    unsigned short seed[3];
};

static void relay_rows(const void *program, struct queue *queue, struct step step)
{
    struct relay *relay = (struct relay *)program;
    const struct device_api *api = queue->device->api;
    struct step_result *rows = (struct step_result *)relay->stage.buffers.places[PARCEL_RESIDUAL];
    usleep(nrand48(relay->seed) % 1000);
    if (++relay->n_passes == relay->failing_pass)
        api->zero(queue, relay, 1); /* not the device's memory */
    if (relay->latch && relay->n_passes == 2)
        sem_wait(relay->latch);
    for (int32_t r = 0; relay->index == 0 && r < step.shape.max_rows; r++)
        api->copy(queue, &rows[r], &step.rows[r], sizeof *rows);
    if (relay->index == N_STAGES - 1)
        api->copy(queue, (void *)relay->stage.results, rows, step.shape.max_rows * sizeof *rows);
}

static void open_relay(struct relay *relay, int index)
{
    struct device *cpu;
    struct error err;
    void *memory;
    assert_int_equal(cpu_open(&cpu, 1, &err), STATUS_OK);
    assert_int_equal(cpu->api->allocate(cpu, &memory, STAGE_BYTES, &err), STATUS_OK);
    *relay = (struct relay){.memory = memory, .index = index, .seed = {(unsigned short)index}};
    relay->stage = (struct stage){.device = cpu,
                                  .program = relay,
                                  .pass = relay_rows,
                                  .page_table = (int32_t *)(relay->memory + 1024),
                                  .buffers = {{relay->memory + 512, relay->memory + 1536},
                                              {relay->memory, relay->memory + 2048},
                                              index < N_STAGES - 1 ? (float *)(relay->memory + 2560) : NULL},
                                  .results = (struct step_result *)(relay->memory + 3072)};
}

struct race {
    struct relay relays[N_STAGES];
    struct scheduler *scheduler;
    int32_t prompt[N_PROMPT];
    struct sequence sequence;
};

/* Nothing runs before the first scheduler_next. */
static struct race *open_race(bool use_graphs)
{
    struct race *race = temporary(sizeof *race);
    struct stage stages[N_STAGES];
    for (int s = 0; s < N_STAGES; s++) {
        open_relay(&race->relays[s], s);
        stages[s] = race->relays[s].stage;
    }
    struct pipeline_settings settings = {.capacity = {1, 4, 4, CHUNK_ROWS, CHUNK_ROWS, .max_running = 1},
                                         .residual_width = sizeof(struct step_result) / sizeof(float),
                                         .use_graphs = use_graphs,
                                         .use_bridge = true};
    struct error err;
    assert_int_equal(scheduler_open(&race->scheduler, stages, N_STAGES, &settings, false, &err), STATUS_OK);
    for (int32_t i = 0; i < N_PROMPT; i++)
        race->prompt[i] = 1000 + i;
    race->sequence = (struct sequence){race->prompt, .n_prompt = N_PROMPT};
    scheduler_add(race->scheduler, &race->sequence);
    return race;
}

/* Also closes it. Returns how many scores arrived. */
static int32_t finish_race(struct race *race, struct error *err)
{
    int32_t n_scores = 0;
    *err = (struct error){0};
    for (struct sched_event event; !scheduler_next(race->scheduler, &event, err) && event.kind != EVENT_IDLE;)
        if (event.kind == EVENT_SCORE)
            assert_int_equal(event.result.token, race->prompt[n_scores++]);
    scheduler_close(race->scheduler);
    for (int s = 0; s < N_STAGES; s++) {
        struct device *cpu = race->relays[s].stage.device;
        cpu->api->release(cpu, race->relays[s].memory);
        cpu->api->close(cpu);
    }
    return n_scores;
}

CASE(ON_HOST, uneven_stages_keep_their_steps_apart)
{
    struct error err;
    assert_int_equal(finish_race(open_race(false), &err), N_PROMPT - 1);
    assert_int_equal(err.status, STATUS_OK);
}

CASE(ON_HOST, a_failure_on_any_stage_reaches_the_caller)
{
    for (int stage = 0; stage < N_STAGES; stage++) {
        for (int use_graphs = 0; use_graphs <= 1; use_graphs++) {
            struct error err;
            struct race *race = open_race(use_graphs);
            race->relays[stage].failing_pass = use_graphs ? 1 : 11;
            assert_int_equal(finish_race(race, &err), use_graphs ? 0 : 10 * CHUNK_ROWS);
            assert_int_equal(err.status, ERR_DEVICE);
            expect_phrase(err.message, "not in this device's memory");
        }
    }
}

CASE(ON_HOST, stages_skip_the_batches_of_a_cancelled_prefill)
{
    sem_t latch;
    sem_init(&latch, 0, 0);
    struct race *race = open_race(false);
    race->relays[0].latch = &latch;
    struct sched_event event;
    struct error err;
    assert_int_equal(scheduler_next(race->scheduler, &event, &err), STATUS_OK);
    race->sequence.is_cancelled = true;
    scheduler_end(race->scheduler, &race->sequence, ERR_CANCELLED);
    sem_post(&latch);
    assert_int_equal(finish_race(race, &err), 0);
    assert_int_equal(err.status, STATUS_OK);
    assert_in_range(race->relays[0].n_passes, 1, 2);
    assert_int_equal(race->relays[N_STAGES - 1].n_passes, 1);
}

/* The packer by itself, and the pipeline over stages that stand in for a model. */
#include "sched/scheduler.h"
#include "tests/support/harness.h"

#include <semaphore.h>
#include <unistd.h>

CASE(ON_HOST, rows_go_to_the_next_bucket)
{
    static const int32_t buckets[] = {1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000};
    const struct capacity capacity = {.max_running = 1, .max_rows = 1000, .max_outputs = 128};
    const int32_t *bucket = buckets;
    for (int32_t n_rows = 1; n_rows <= capacity.max_rows; n_rows++) {
        bucket += n_rows > *bucket;
        struct step_shape shape = shape_for((struct step_counts){.n_rows = n_rows}, NULL, &capacity);
        assert_int_equal(shape.max_rows, *bucket);
        assert_int_equal(shape.max_outputs, 0);
    }
}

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

CASE(ON_HOST, decodes_come_first_and_prompts_fill_the_rest)
{
    static const int32_t prompt[100];
    struct sequence sequences[] = {
        {prompt, .n_prompt = 100, .max_tokens = 5, .first_output = 0, .slot = 0},
        {prompt, .n_prompt = 9, .max_tokens = 5, .first_output = 8, .slot = 1, .position = 4},
        {prompt, .n_prompt = 3, .max_tokens = 5, .first_output = 2, .slot = 2, .position = 3},
        {prompt, .n_prompt = 100, .max_tokens = 0, .first_output = 99, .slot = 3, .position = 99},
        {prompt, .n_prompt = 100, .max_tokens = 5, .first_output = 99, .slot = 4},
    };
    struct sequence_list running = TAILQ_HEAD_INITIALIZER(running);
    for (size_t i = 0; i < COUNT(sequences); i++)
        TAILQ_INSERT_TAIL(&running, &sequences[i], link);
    const struct capacity capacity = {.max_running = 5, .max_rows = 32, .max_outputs = 8};
    struct share shares[COUNT(sequences)];

    /* Slot 2's token has not been read. */
    assert_int_equal(choose_shares(shares, &running, &capacity, (struct packing){false, 1}).n_decodes, 1);
    struct step_counts counts = choose_shares(shares, &running, &capacity, (struct packing){true, 1});
    assert_memory_equal(&counts, &((struct step_counts){32, 5, 8, 2}), sizeof counts);
    struct step_shape shape = shape_for(counts, shares, &capacity);
    struct step step = step_at(temporary(step_bytes(shape)), shape);
    write_step(step, counts, shares);

    /* The scores of slot 0 use up the outputs, so slot 1 stops short of its last row. */
    static const int32_t slots[] = {2, 3, 0, 1, 4}, lengths[] = {1, 1, 7, 4, 19};
    for (int32_t span = 0, row = 0; span < counts.n_spans; row += lengths[span++]) {
        assert_int_equal(step.spans[span].slot, slots[span]);
        assert_int_equal(step.spans[span].first_row, row);
        assert_int_equal(step.spans[span].n_rows, lengths[span]);
    }
    assert_int_equal(step.rows[0].token, TOKEN_LAST_SAMPLED);
    assert_int_equal(step.outputs[0].target, TARGET_SAMPLE);
    assert_int_equal(step.outputs[7].row, 8);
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
    sem_t *manager;   /* if set, the second pass waits for it */
    unsigned short seed[3];
};

static void relay_rows(const void *program, struct queue *queue, struct step step)
{
    struct relay *relay = (struct relay *)program;
    const struct device_api *api = queue->device->api;
    struct step_result *rows = (struct step_result *)relay->stage.buffers.residual;
    usleep(nrand48(relay->seed) % 1000);
    if (++relay->n_passes == relay->failing_pass)
        api->zero(queue, relay, 1); /* not the device's memory */
    if (relay->manager && relay->n_passes == 2)
        sem_wait(relay->manager);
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
    relay->stage =
        (struct stage){.device = cpu,
                       .program = relay,
                       .pass = relay_rows,
                       .page_table = (int32_t *)(relay->memory + 1024),
                       .buffers = {relay->memory + 512, relay->memory, (float *)(relay->memory + 1536),
                                   (float *)(relay->memory + 2048),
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

CASE(ON_HOST, stages_skip_the_flights_of_a_cancelled_prefill)
{
    sem_t manager;
    sem_init(&manager, 0, 0);
    struct race *race = open_race(false);
    race->relays[0].manager = &manager;
    struct sched_event event;
    struct error err;
    assert_int_equal(scheduler_next(race->scheduler, &event, &err), STATUS_OK);
    race->sequence.is_cancelled = true;
    scheduler_end(race->scheduler, &race->sequence, ERR_CANCELLED);
    sem_post(&manager);
    assert_int_equal(finish_race(race, &err), 0);
    assert_int_equal(err.status, STATUS_OK);
    assert_in_range(race->relays[0].n_passes, 1, 2);
    assert_int_equal(race->relays[N_STAGES - 1].n_passes, 1);
}

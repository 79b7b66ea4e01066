/* The device half of the seam: copies, events and failures. */
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

static struct queue *open_queue(void)
{
    struct error err;
    struct queue *queue;
    require_ok(tested.api->queue_open(tested.device, &queue, &err), &err);
    return queue;
}

static struct event *open_event(void)
{
    struct error err;
    struct event *event;
    require_ok(tested.api->event_open(tested.device, &event, &err), &err);
    return event;
}

static void test_copies(int bytes)
{
    begin_trial("%d bytes", bytes);
    char *want = (char *)random_normals(bytes / sizeof(float) + 1, 1);
    char *from = device_input(want, bytes), *to = device_output("the copy", bytes);
    tested.api->copy(tested.queue, to, from, bytes);
    tested.api->zero(tested.queue, to + 3, 10);
    tested.api->zero(tested.queue, from, bytes);
    memset(want + 3, 0, 10);
    EXPECT(memcmp(read_device(to, bytes), want, bytes) == 0, "the copy differs, or ran out of order");
}

static void test_memory(int unused)
{
    (void)unused;
    struct error err;
    size_t free_bytes, total_bytes;
    require_ok(tested.api->memory(tested.device, &free_bytes, &total_bytes, &err), &err);
    EXPECT(free_bytes > 0 && free_bytes <= total_bytes, "%zu of %zu bytes are free", free_bytes, total_bytes);
    tested.api->release(tested.device, NULL);
    tested.api->release_pinned(tested.device, NULL);
    tested.api->event_close(tested.device, NULL);
    tested.api->graph_close(tested.device, NULL);
}

/* The writer is kept busy, so that a reader that did not wait would see the old contents. */
static void test_events(int n_delays)
{
    enum { BYTES = 4096 };
    const struct device_api *api = tested.api;
    struct error err;
    char *shared = device_output("shared", BYTES), *busy = device_output("busy", POISON_BYTES);
    void *pinned;
    require_ok(api->allocate_pinned(tested.device, &pinned, 2 * BYTES, &err), &err);
    char *sent = pinned, *received = sent + BYTES;
    struct queue *reader = open_queue();
    struct event *written = open_event(), *read = open_event();

    api->queue_await(reader, written); /* it has no record yet */
    EXPECT(!api->event_wait(tested.device, read, &err), "%s", err.message);
    for (int round = 1; round <= 4; round++) {
        memset(sent, round, BYTES);
        for (int i = 0; i < n_delays; i++)
            api->zero(tested.queue, busy, POISON_BYTES);
        api->upload(tested.queue, shared, sent, BYTES);
        api->event_record(tested.queue, written);
        api->queue_await(reader, written);
        api->download(reader, received, shared, BYTES);
        api->event_record(reader, read);
        EXPECT(!api->event_wait(tested.device, read, &err), "%s", err.message);
        EXPECT(memcmp(sent, received, BYTES) == 0, "round %d read the bytes of round %d", round, received[0]);
    }
    api->queue_close(reader);
    api->event_close(tested.device, written);
    api->event_close(tested.device, read);
    api->release_pinned(tested.device, pinned);
}

static void test_laps(int n_delays)
{
    uint64_t *total = device_input(&(uint64_t){7}, sizeof *total),
             *clock = device_output("clock", sizeof *clock);
    char *busy = device_output("busy", POISON_BYTES);
    tested.ops->lap(tested.queue, NULL, clock);
    uint64_t start = *(uint64_t *)read_device(clock, sizeof *clock);
    for (int i = 0; i < n_delays; i++)
        tested.api->zero(tested.queue, busy, POISON_BYTES);
    tested.ops->lap(tested.queue, total, clock);
    uint64_t elapsed = *(uint64_t *)read_device(clock, sizeof *clock) - start;
    uint64_t added = *(uint64_t *)read_device(total, sizeof *total) - 7;
    EXPECT(elapsed > 0 && elapsed < 60e9 && added == elapsed, "the clock moved by %g ns and the total by %g",
           (double)elapsed, (double)added);
}

/* The CPU back end fails a queue where a card would go wrong in silence. */
static void test_failure(int unused)
{
    (void)unused;
    struct error err;
    char on_host[8];
    char *memory = device_output("memory", sizeof on_host);
    struct queue *queue = open_queue(), *follower = open_queue();
    struct event *before = open_event(), *after = open_event();
    finish_queue();
    tested.api->event_record(queue, before);
    tested.api->zero(queue, on_host, sizeof on_host);
    tested.api->zero(queue, memory, sizeof on_host);
    tested.api->event_record(queue, after);
    tested.api->queue_await(follower, after);
    for (int i = 0; i < 2; i++)
        EXPECT(tested.api->queue_wait(queue, &err) == ERR_DEVICE && strstr(err.message, "zero"),
               "wait %d did not report the failure", i);
    EXPECT(!tested.api->event_wait(tested.device, before, &err), "an earlier event reported the failure");
    EXPECT(tested.api->event_wait(tested.device, after, &err), "a later event did not report the failure");
    EXPECT(tested.api->queue_wait(follower, &err), "a queue that awaited the failed one went on");
    expect_unwritten("memory", read_device(memory, sizeof on_host), 0, 1, sizeof on_host);
    tested.api->queue_close(queue);
    tested.api->queue_close(follower);
    tested.api->event_close(tested.device, before);
    tested.api->event_close(tested.device, after);
}

static void *close_in_thread(void *blas)
{
    tested.ops->card->blas_close(tested.device, blas);
    return NULL;
}

/* As when one context closes while another meets a new shape of step. */
static void test_closing_during_capture(int pause_microseconds)
{
    begin_trial("cuBLAS closes during a capture");
    const uint64_t sent = 0x0123456789abcdef;
    void *from = device_input(&sent, sizeof sent), *to = device_output("copy", sizeof sent);
    struct blas *blas = tested_blas();
    tested.blas = NULL;
    finish_queue();

    struct error err;
    struct graph *graph;
    pthread_t closer;
    tested.api->capture_begin(tested.queue);
    bool has_started = !pthread_create(&closer, NULL, close_in_thread, blas);
    usleep(pause_microseconds);
    tested.api->copy(tested.queue, to, from, sizeof sent);
    enum status status = tested.api->capture_end(tested.queue, &graph, &err);
    EXPECT(has_started && !pthread_join(closer, NULL), "the closing thread did not run");
    require_ok(status, &err);
    tested.api->graph_replay(tested.queue, graph);
    tested.api->graph_close(tested.device, graph);
    EXPECT(*(uint64_t *)read_device(to, sizeof sent) == sent, "the graph did not copy");
}

void add_queue_cases(void)
{
    add_case(ON_BOTH, test_memory, 0, "queues/memory");
    add_case(ON_BOTH, test_copies, 100001, "queues/copies");
    add_case(ON_BOTH, test_events, 100, "queues/events");
    add_case(ON_BOTH, test_laps, 10, "queues/laps");
    add_case(ON_CPU, test_failure, 0, "queues/failure");
    add_case(ON_TENSOR_ROUTE, test_closing_during_capture, 200000, "queues/closing_during_capture");
}

/* One end of the bridge, with latches in its queues, and the checks that let the CPU stand in for cards. */
#include "kernels/cpu/cpu.h"
#include "sched/pipeline/bridge.h"
#include "tests/support/harness.h"

#include <semaphore.h>

static struct error err;
#define DONE(call) assert_int_equal(call, STATUS_OK)

/* A latch that is never opened fails its queue, so that a missing overlap is a failure and not a hang. */
static enum status pass_latch(struct cpu_device *device, const void *latch, struct error *failure)
{
    (void)device;
    if (!sem_timedwait(*(sem_t *const *)latch, &(struct timespec){.tv_sec = time(NULL) + 60}))
        return STATUS_OK;
    error_set(failure, ERR_DEVICE, "the latch stayed shut");
    return failure->status;
}

static sem_t *shut_latch(struct queue *queue)
{
    sem_t *latch = temporary(sizeof *latch);
    sem_init(latch, 0, 0);
    cpu_enqueue(queue, pass_latch, &latch, sizeof(sem_t *));
    return latch;
}

static struct delivery delivery_of(const float *value)
{
    return (struct delivery){{value, value}, {sizeof *value, sizeof *value}};
}

CASE(ON_HOST, transfers_in_both_directions_overlap_with_a_pass)
{
    struct device *cpu;
    struct queue *compute;
    struct event *done;
    struct port port;
    void *memory;
    DONE(cpu_open(&cpu, 1, &err));
    const struct device_api *api = cpu->api;
    DONE(api->allocate(cpu, &memory, 5 * sizeof(float), &err));
    DONE(api->queue_open(cpu, &compute, &err));
    DONE(api->event_open(cpu, &done, &err));
    float *buffers = memory, sent[] = {1, 2, 3}, received[COUNT(sent)] = {0};
    DONE(port_open(&port, compute,
                   (struct port_buffers){{buffers, buffers + 2}, {buffers + 1, buffers + 3}, buffers + 4},
                   &err));

    sem_t *link = shut_latch(port.outbound);
    port_receive(&port, delivery_of(&sent[0]));
    port_send(&port, &received[0], sizeof(float), done);
    DONE(port_await_inbox(&port, &err));
    port_receive(&port, delivery_of(&sent[1]));
    sem_t *second_pass = shut_latch(compute);
    DONE(port_await_inbox(&port, &err)); /* it has begun, although the first step has not left */
    sem_post(link);
    DONE(api->event_wait(cpu, done, &err));
    assert_true(received[0] == sent[0]);

    port_send(&port, &received[1], sizeof(float), done);
    port_receive(&port, delivery_of(&sent[2]));
    DONE(api->queue_wait(port.inbound, &err)); /* the third has arrived, and the second is still running */
    sem_post(second_pass);
    port_send(&port, &received[2], sizeof(float), done);
    DONE(api->event_wait(cpu, done, &err));
    assert_memory_equal(received, sent, sizeof sent);

    port_close(&port);
    api->queue_close(compute);
    api->event_close(cpu, done);
    api->release(cpu, memory);
    api->close(cpu);
}

CASE(ON_HOST, another_devices_memory_event_or_graph_is_refused)
{
    enum { N_MISUSES = 3 };
    struct device *owner, *stranger;
    struct queue *owners, *strangers[N_MISUSES];
    struct event *event;
    struct graph *graph;
    void *memory;
    DONE(cpu_open(&owner, 1, &err));
    DONE(cpu_open(&stranger, 1, &err));
    const struct device_api *api = owner->api;
    DONE(api->allocate(owner, &memory, 1, &err));
    DONE(api->event_open(owner, &event, &err));
    DONE(api->queue_open(owner, &owners, &err));
    api->capture_begin(owners);
    DONE(api->capture_end(owners, &graph, &err));
    for (size_t i = 0; i < N_MISUSES; i++)
        DONE(api->queue_open(stranger, &strangers[i], &err));

    assert_int_equal(api->event_wait(stranger, event, &err), ERR_DEVICE);
    api->zero(strangers[0], memory, 1);
    api->event_record(strangers[1], event);
    api->graph_replay(strangers[2], graph);
    static const char *const reasons[] = {"not in this device's memory", "the event is another device's",
                                          "the graph is another device's"};
    for (size_t i = 0; i < N_MISUSES; i++) {
        assert_int_equal(api->queue_wait(strangers[i], &err), ERR_DEVICE);
        expect_phrase(err.message, reasons[i]);
        api->queue_close(strangers[i]);
    }

    api->graph_close(owner, graph);
    api->event_close(owner, event);
    api->queue_close(owners);
    api->release(owner, memory);
    api->close(owner);
    api->close(stranger);
}

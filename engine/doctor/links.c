/* The bridge between two cards. */
#include "engine/doctor/internal.h"
#include "sched/pipeline/bridge.h"

enum { WORDS = 1 << 16, BYTES = WORDS * sizeof(uint32_t), ROUNDS = 8 };

struct end {
    struct device *device;
    struct port port;
    struct event *sent;
};

static enum status open_end(struct end *end, const struct site *site, struct error *err)
{
    struct arena memory = {.base = site->memory.base};
    struct port_buffers buffers = {.outbox = arena_take(&memory, BYTES)};
    for (int i = 0; i <= PARCEL_RESIDUAL; i++) {
        buffers.inboxes[i] = arena_take(&memory, BYTES);
        buffers.places[i] = arena_take(&memory, BYTES);
    }
    return port_open(&end->port, site->queue, buffers, err)
               ? err->status
               : end->device->api->event_open(end->device, &end->sent, err);
}

/* A stage with no layers. */
static enum status pass_through(const struct end *end, void *to, const void *from, struct error *err)
{
    if (port_await_inbox(&end->port, err))
        return err->status;
    port_receive(&end->port, (struct delivery){{from, from}, {sizeof(struct step_counts), BYTES}});
    port_send(&end->port, to, BYTES, end->sent);
    return end->device->api->event_wait(end->device, end->sent, err);
}

enum status cross_bridge(struct site *first, struct site *second, double *n_wrong, struct error *err)
{
    struct end ends[2] = {{.device = first->device}, {.device = second->device}};
    enum status status = open_end(&ends[0], first, err);
    if (!status)
        status = open_end(&ends[1], second, err);

    /* Every round puts new words in the same buffer, so that a stale read shows. */
    uint32_t *sent = (uint32_t *)first->staging.base, *between = sent + WORDS, *arrived = between + WORDS;
    *n_wrong = 0;
    for (int round = 0; !status && round < ROUNDS; round++) {
        for (int i = 0; i < WORDS; i++)
            sent[i] = (uint32_t)random_bits(first);
        status = pass_through(&ends[round % 2], between, sent, err);
        if (!status)
            status = pass_through(&ends[1 - round % 2], arrived, between, err);
        for (int i = 0; !status && i < WORDS; i++)
            *n_wrong += arrived[i] != sent[i];
    }
    for (int i = 0; i < COUNT(ends); i++) {
        port_close(&ends[i].port);
        ends[i].device->api->event_close(ends[i].device, ends[i].sent);
    }
    return status;
}

/* A card's link to the host, and the bridge between two cards. */
#include "engine/doctor/internal.h"
#include "kernels/stopwatch.h"
#include "sched/bridge.h"

enum status measure_link(struct site *card, bool uploads, double *bytes_per_second, struct error *err)
{
    enum { RUNS = 6, FIRST_BYTES = 1 << 20 };
    const double long_enough = 0.004; /* a slow link keeps the first size, and a fast one gets larger ones */
    const struct device_api *api = card->device->api;
    *bytes_per_second = 0;
    size_t bytes = FIRST_BYTES;
    for (int run = 0; run < RUNS; run++) {
        double start = host_seconds();
        if (uploads)
            api->upload(card->queue, card->memory.base, card->staging.base, bytes);
        else
            api->download(card->queue, card->staging.base, card->memory.base, bytes);
        if (api->queue_wait(card->queue, err))
            return err->status;
        double seconds = host_seconds() - start;
        *bytes_per_second = fmax(*bytes_per_second, (double)bytes / seconds);
        if (seconds < long_enough && bytes < STAGING_BYTES)
            bytes *= 4;
    }
    return STATUS_OK;
}

enum { WORDS = 1 << 16, BYTES = WORDS * sizeof(uint32_t), ROUNDS = 8 };

struct end {
    struct device *device;
    struct port port;
    struct event *sent;
};

static enum status open_end(struct end *end, const struct site *site, struct error *err)
{
    struct arena memory = {.base = site->memory.base};
    struct port_buffers buffers = {arena_take(&memory, BYTES), arena_take(&memory, BYTES),
                                   arena_take(&memory, BYTES), arena_take(&memory, BYTES),
                                   arena_take(&memory, BYTES)};
    return port_open(&end->port, site->queue, buffers, err)
               ? err->status
               : end->device->api->event_open(end->device, &end->sent, err);
}

/* A stage with no layers. */
static enum status pass_through(const struct end *end, void *to, const void *from, struct error *err)
{
    if (port_await_turn(&end->port, err))
        return err->status;
    port_receive(&end->port, (struct delivery){from, from, sizeof(struct step_counts), BYTES});
    port_send(&end->port, to, BYTES, end->sent);
    return end->device->api->event_wait(end->device, end->sent, err);
}

enum status cross_bridge(struct site *first, struct site *second, double *n_wrong, struct error *err)
{
    struct end ends[2] = {{.device = first->device}, {.device = second->device}};
    enum status status = open_end(&ends[0], first, err);
    if (!status)
        status = open_end(&ends[1], second, err);

    /* Every round puts new words in the same slot, so that a stale read shows. */
    uint32_t *sent = (uint32_t *)first->staging.base, *slot = sent + WORDS, *arrived = slot + WORDS;
    *n_wrong = 0;
    for (int round = 0; !status && round < ROUNDS; round++) {
        for (int i = 0; i < WORDS; i++)
            sent[i] = (uint32_t)draw_bits(first);
        status = pass_through(&ends[round % 2], slot, sent, err);
        if (!status)
            status = pass_through(&ends[1 - round % 2], arrived, slot, err);
        for (int i = 0; !status && i < WORDS; i++)
            *n_wrong += arrived[i] != sent[i];
    }
    for (int i = 0; i < COUNT(ends); i++) {
        port_close(&ends[i].port);
        ends[i].device->api->event_close(ends[i].device, ends[i].sent);
    }
    return status;
}

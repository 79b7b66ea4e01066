/* The bridge takes the residual from stage to stage through pinned host memory. A port is one stage's end.
 *
 *   host ─inbound─▶ inbox ─▶ residual, the pass ─▶ outbox ─outbound─▶ host
 *
 * Each direction has a queue and a buffer of its own, so that while one step runs, the next one arrives and
 * the one before it leaves. The descriptor comes the same way, or the pass would wait for it behind a whole
 * residual. A port belongs to the thread of its stage. */
#pragma once

#include "kernels/device.h"

/* What a step brings to a stage. The first stage takes no residual, and few take rows that the host has
 * looked up. */
enum parcel { PARCEL_DESCRIPTOR, PARCEL_RESIDUAL, PARCEL_LOOKED_UP, N_PARCELS };

/* These are in device memory. The last stage has no outbox. */
struct port_buffers {
    void *inboxes[N_PARCELS], *places[N_PARCELS]; /* the pass reads the second */
    float *outbox;                                /* of the residual */
};

struct delivery {
    const void *parcels[N_PARCELS]; /* in pinned memory */
    size_t bytes[N_PARCELS];
};

struct port {
    struct port_buffers buffers;
    struct queue *compute; /* borrowed */
    struct queue *inbound, *outbound;
    struct event *inbox_filled, *step_begun, *outbox_filled, *outbox_emptied;
};

/* A port must be closed even if opening fails. Closing finishes its transfers, and accepts a zeroed port. */
enum status port_open(struct port *port, struct queue *compute, struct port_buffers buffers,
                      struct error *err);
void port_close(struct port *port);

/* Waits until the latest step has begun to run, which leaves the inbox free for the next. */
enum status port_await_inbox(const struct port *port, struct error *err);
/* Enqueues a step's way in, from the host to the residual. Call it between port_await_inbox and the pass. */
void port_receive(const struct port *port, struct delivery delivery);
/* Enqueues the residual's way out, after the pass. Records `done` when the bytes are on the host. */
void port_send(const struct port *port, float *host, size_t bytes, struct event *done);

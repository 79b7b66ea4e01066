/* One stage's end of the bridge, which takes the residual from stage to stage through pinned host memory.
 *
 *   host ─inbound─▶ inbox ─▶ residual, the pass ─▶ outbox ─outbound─▶ host
 *
 * Each direction has a queue and a buffer of its own, so that while one step runs, the next one arrives and
 * the one before it leaves. The descriptor comes the same way, or the pass would wait for it behind a whole
 * residual. A port belongs to the thread of its stage. */
#pragma once

#include "kernels/device.h"

/* Device memory. The first stage has no inbox for the residual, and the last no outbox. */
struct port_buffers {
    void *descriptor_inbox, *descriptor;
    float *inbox, *residual, *outbox; /* [row][residual_width] */
};

/* What a step brings to a stage, in pinned memory. The first stage takes no residual. */
struct delivery {
    const void *descriptor, *residual;
    size_t descriptor_bytes, residual_bytes;
};

struct port {
    struct port_buffers buffers;
    struct queue *compute; /* borrowed */
    struct queue *inbound, *outbound;
    struct event *inbox_filled, *step_begun, *outbox_filled, *outbox_emptied;
};

/* Close it even after a failure. Closing finishes its transfers, and accepts a zeroed port. */
enum status port_open(struct port *port, struct queue *compute, struct port_buffers buffers,
                      struct error *err);
void port_close(struct port *port);

/* Waits until the latest step has begun to run, which leaves the inbox free. */
enum status port_await_inbox(const struct port *port, struct error *err);
/* Each step calls this after its turn has come and before its pass. */
void port_receive(const struct port *port, struct delivery delivery);
/* After the pass. Records `done` when the bytes are on the host. */
void port_send(const struct port *port, float *host, size_t bytes, struct event *done);

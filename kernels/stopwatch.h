/* Times work inside a graph, by the device's own clock, so that the host's speed plays no part. */
#pragma once

#include "kernels/capture.h"
#include "kernels/ops.h"

enum { MAX_TIMED_REPLAYS = 16 };

/* Captures the work, replays it once to warm up and n_replays times more, and gives their times in rising
 * order. */
enum status time_replays(struct queue *queue, enqueue_fn *enqueue, const void *context, double *seconds,
                         int n_replays, struct error *err);

/* In bytes a second, to the device or from it, by the host's clock. Infinite if it has no link. */
enum status time_link(struct device *device, bool uploads, double *rate, struct error *err);

/* A monotonic clock. */
double host_seconds(void);

/* Makes a graph of whatever a function enqueues. */
#pragma once

#include "kernels/device.h"

typedef void enqueue_fn(struct queue *queue, const void *context);

/* Calls `enqueue` again if another thread spoils the capture. On failure *graph is NULL. */
enum status capture_work(struct queue *queue, enqueue_fn *enqueue, const void *context, struct graph **graph,
                         struct error *err);

/* The thread that owns the context. It never waits for a client. */
#pragma once

#include "cli/common/console.h"
#include "cli/serve/queue.h"

/* Runs orders until the queue is closed. If the device fails, so does every ticket, and `drain` is activated.
 */
enum outcome work(struct queue *queue, struct service *service, struct event *drain);

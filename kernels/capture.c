#include "kernels/capture.h"

enum { MAX_ATTEMPTS = 100 };

enum status capture_work(struct queue *queue, enqueue_fn *enqueue, const void *context, struct graph **graph,
                         struct error *err)
{
    const struct device_api *api = queue->device->api;
    *graph = NULL;
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        api->capture_begin(queue);
        enqueue(queue, context);
        struct error cause; /* callers take a filled `err` for a failure */
        enum status status = api->capture_end(queue, graph, &cause);
        if (status == ERR_CANCELLED)
            continue;
        if (status)
            *err = cause;
        return status;
    }
    return fail(
        err, ERR_DEVICE,
        "%s: another thread keeps synchronizing the card, so no graph can be captured; set graphs=off",
        queue->device->name);
}

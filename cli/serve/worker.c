#include "cli/serve/worker.h"

#include <event2/event.h>

struct worker {
    struct api_service *service;
    LIST_HEAD(, job) running;
    voltaic_error failure; /* of the device */
};

static void end_job(struct job *job)
{
    if (job->is_running)
        LIST_REMOVE(job, running_link);
    queue_post_end(job);
}

static void abort_job(struct job *job, const voltaic_error *cause)
{
    api_abort(job->call, cause);
    end_job(job);
}

static void obey(struct worker *worker, struct job *job, enum order order)
{
    static const voltaic_error withdrawal = {VOLTAIC_ERROR_CANCELLED, "the request was cancelled"};
    if (order == ORDER_WITHDRAW) {
        abort_job(job, &withdrawal);
    } else if (api_submit(job->call, job)) {
        LIST_INSERT_HEAD(&worker->running, job, running_link);
        job->is_running = true;
    } else {
        end_job(job);
    }
}

/* Returns false if the context has nothing left to do. */
static bool take_event(struct worker *worker, struct event *drain)
{
    voltaic_event event = {.size = sizeof event};
    if (voltaic_poll(worker->service->context, &event, &worker->failure)) {
        while (!LIST_EMPTY(&worker->running))
            abort_job(LIST_FIRST(&worker->running), &worker->failure);
        event_active(drain, 0, 0);
        return false;
    }
    struct job *job = api_collect(worker->service, &event);
    if (job)
        end_job(job);
    return event.kind != VOLTAIC_EVENT_IDLE;
}

enum outcome work(struct queue *queue, struct api_service *service, struct event *drain)
{
    struct worker worker = {.service = service};
    for (bool is_busy = false;;) {
        enum order order;
        struct job *job = queue_take_order(queue, &order, !is_busy);
        if (job) {
            obey(&worker, job, order);
            is_busy = true;
        } else if (is_busy) {
            is_busy = !worker.failure.status && take_event(&worker, drain);
        } else {
            return worker.failure.status ? complain(FAILED, "%s", worker.failure.message) : SUCCEEDED;
        }
    }
}

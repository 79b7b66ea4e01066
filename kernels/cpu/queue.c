/* Queues, events and graphs. A queue's worker runs its commands in order, and skips them after a failure. */
#include "kernels/cpu/cpu.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The moment when a queue has finished its first n_commands. It holds a reference to the queue. */
struct moment {
    struct cpu_queue *queue; /* NULL: long past */
    uint64_t n_commands;
};

/* Calls `run`, replays `graph`, or else waits for `awaited`. */
struct command {
    struct command *next;
    command_function *run;
    struct graph *graph;
    struct moment awaited;
    max_align_t args[];
};

struct command_list {
    struct command *first, *last;
};

struct graph {
    const struct device *device;
    atomic_int n_references; /* its owner and the replays in flight */
    struct command_list commands;
};

struct event {
    const struct device *device;
    pthread_mutex_t lock;
    struct moment latest;
};

struct cpu_queue {
    struct queue base;
    atomic_int n_references; /* its owner and the moments, which may outlast the worker */
    pthread_t worker;

    /* The owner's alone. */
    uint64_t n_submitted;
    bool capturing;
    struct command_list captured;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t submitted, finished;
    struct command_list pending;
    uint64_t n_finished;
    bool closing;
    struct error failure;
    uint64_t failed_at; /* n_finished just after; an earlier moment does not see the failure */
};

static void append(struct command_list *list, struct command *command)
{
    *(list->first ? &list->last->next : &list->first) = command;
    list->last = command;
}

/* Captured commands hold no references. */
static void free_captured(struct command_list *list)
{
    while (list->first) {
        struct command *command = list->first;
        list->first = command->next;
        free(command);
    }
}

static void drop_queue(struct cpu_queue *q)
{
    if (!q || atomic_fetch_sub(&q->n_references, 1) > 1)
        return;
    pthread_cond_destroy(&q->finished);
    pthread_cond_destroy(&q->submitted);
    pthread_mutex_destroy(&q->lock);
    free(q);
}

static void drop_graph(struct graph *graph)
{
    if (!graph || atomic_fetch_sub(&graph->n_references, 1) > 1)
        return;
    free_captured(&graph->commands);
    free(graph);
}

static enum status wait_for(struct moment moment, struct error *err)
{
    struct cpu_queue *q = moment.queue;
    if (!q)
        return STATUS_OK;
    pthread_mutex_lock(&q->lock);
    while (q->n_finished < moment.n_commands)
        pthread_cond_wait(&q->finished, &q->lock);
    enum status status = moment.n_commands >= q->failed_at ? q->failure.status : STATUS_OK;
    if (status)
        *err = q->failure;
    pthread_mutex_unlock(&q->lock);
    return status;
}

/* With the lock held. `failure` is NULL for a command that succeeded. */
static void finish_command(struct cpu_queue *q, const struct error *failure)
{
    q->n_finished++;
    if (failure && !q->failure.status) {
        q->failure = *failure;
        q->failed_at = q->n_finished;
    }
    pthread_cond_broadcast(&q->finished);
}

static enum status run_command(struct cpu_device *device, const struct command *command, struct error *err)
{
    if (command->run)
        return command->run(device, command->args, err);
    if (!command->graph)
        return wait_for(command->awaited, err);
    for (const struct command *c = command->graph->commands.first; c; c = c->next)
        if (c->run(device, c->args, err))
            return err->status;
    return STATUS_OK;
}

static void *drain_commands(void *argument)
{
    struct cpu_queue *q = argument;
    struct error err;
    pthread_mutex_lock(&q->lock);
    while (q->pending.first || !q->closing) {
        struct command *command = q->pending.first;
        if (!command) {
            pthread_cond_wait(&q->submitted, &q->lock);
            continue;
        }
        q->pending.first = command->next;
        bool skipped = q->failure.status;
        pthread_mutex_unlock(&q->lock);

        bool failed = !skipped && run_command((struct cpu_device *)q->base.device, command, &err);
        drop_graph(command->graph);
        drop_queue(command->awaited.queue);
        free(command);

        pthread_mutex_lock(&q->lock);
        finish_command(q, failed ? &err : NULL);
    }
    pthread_mutex_unlock(&q->lock);
    return NULL;
}

/* Counts a call as a command that failed, after those before it, so that earlier events do not report it.
 * It waits for its turn because storing a command takes memory, which may be what is lacking. */
static void refuse(struct cpu_queue *q, enum status status, const char *what, const char *reason)
{
    struct error err;
    error_set(&err, status, "%s %s", what, reason);
    pthread_mutex_lock(&q->lock);
    while (q->n_finished < q->n_submitted)
        pthread_cond_wait(&q->finished, &q->lock);
    q->n_submitted++;
    finish_command(q, &err);
    pthread_mutex_unlock(&q->lock);
}

static struct command *new_command(struct cpu_queue *q, size_t args_bytes)
{
    struct command *command = calloc(1, sizeof *command + args_bytes);
    if (!command)
        refuse(q, ERR_MEMORY, "out of memory", "for a queued command");
    return command;
}

static void submit(struct cpu_queue *q, struct command *command)
{
    q->n_submitted++;
    pthread_mutex_lock(&q->lock);
    append(&q->pending, command);
    pthread_cond_signal(&q->submitted);
    pthread_mutex_unlock(&q->lock);
}

void cpu_enqueue(struct queue *queue, command_function *run, const void *args, size_t args_bytes)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    struct command *command = new_command(q, args_bytes);
    if (!command)
        return;
    command->run = run;
    memcpy(command->args, args, args_bytes);
    if (q->capturing)
        append(&q->captured, command);
    else
        submit(q, command);
}

bool cpu_refuse_capture(struct queue *queue, const char *what)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    if (q->capturing)
        refuse(q, ERR_DEVICE, what, "cannot be captured in a graph");
    return q->capturing;
}

enum status cpu_queue_open(struct device *device, struct queue **queue, struct error *err)
{
    struct cpu_queue *q = calloc(1, sizeof *q);
    if (!q)
        return fail(err, ERR_MEMORY, "out of memory for a queue");
    q->base.device = device;
    atomic_init(&q->n_references, 1);
    pthread_mutex_init(&q->lock, NULL);
    pthread_cond_init(&q->submitted, NULL);
    pthread_cond_init(&q->finished, NULL);
    if (pthread_create(&q->worker, NULL, drain_commands, q)) {
        drop_queue(q);
        return fail(err, ERR_MEMORY, "cannot start a queue's thread");
    }
    *queue = &q->base;
    return STATUS_OK;
}

void cpu_queue_close(struct queue *queue)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    pthread_mutex_lock(&q->lock);
    q->closing = true;
    pthread_cond_signal(&q->submitted);
    pthread_mutex_unlock(&q->lock);
    pthread_join(q->worker, NULL);
    free_captured(&q->captured);
    drop_queue(q);
}

enum status cpu_queue_wait(struct queue *queue, struct error *err)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    cpu_refuse_capture(queue, "a wait");
    return wait_for((struct moment){q, q->n_submitted}, err);
}

enum status cpu_event_open(struct device *device, struct event **event, struct error *err)
{
    *event = calloc(1, sizeof **event);
    if (!*event)
        return fail(err, ERR_MEMORY, "out of memory for an event");
    (*event)->device = device;
    pthread_mutex_init(&(*event)->lock, NULL);
    return STATUS_OK;
}

void cpu_event_close(struct device *device, struct event *event)
{
    (void)device;
    if (!event)
        return;
    drop_queue(event->latest.queue);
    pthread_mutex_destroy(&event->lock);
    free(event);
}

void cpu_event_record(struct queue *queue, struct event *event)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    /* A refused record still takes effect, so that whoever waits for it hears why. */
    cpu_refuse_capture(queue, "an event");
    if (event->device != queue->device)
        refuse(q, ERR_DEVICE, "event_record:", "the event is another device's");
    atomic_fetch_add(&q->n_references, 1);
    pthread_mutex_lock(&event->lock);
    struct moment replaced = event->latest;
    event->latest = (struct moment){q, q->n_submitted};
    pthread_mutex_unlock(&event->lock);
    drop_queue(replaced.queue);
}

static struct moment hold_latest(struct event *event)
{
    pthread_mutex_lock(&event->lock);
    struct moment moment = event->latest;
    if (moment.queue)
        atomic_fetch_add(&moment.queue->n_references, 1);
    pthread_mutex_unlock(&event->lock);
    return moment;
}

void cpu_queue_await(struct queue *queue, struct event *event)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    struct command *command = cpu_refuse_capture(queue, "a wait") ? NULL : new_command(q, 0);
    if (!command)
        return;
    command->awaited = hold_latest(event);
    submit(q, command);
}

enum status cpu_event_wait(struct device *device, struct event *event, struct error *err)
{
    if (event->device != device)
        return fail(err, ERR_DEVICE, "event_wait: the event is another device's");
    struct moment moment = hold_latest(event);
    enum status status = wait_for(moment, err);
    drop_queue(moment.queue);
    return status;
}

void cpu_capture_begin(struct queue *queue)
{
    cpu_refuse_capture(queue, "another capture");
    ((struct cpu_queue *)queue)->capturing = true;
}

enum status cpu_capture_end(struct queue *queue, struct graph **graph, struct error *err)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    if (!q->capturing)
        refuse(q, ERR_DEVICE, "capture_end:", "no capture has begun");
    q->capturing = false;

    pthread_mutex_lock(&q->lock);
    enum status status = q->failure.status;
    if (status)
        *err = q->failure;
    pthread_mutex_unlock(&q->lock);

    *graph = status ? NULL : malloc(sizeof **graph);
    if (!*graph) {
        free_captured(&q->captured);
        return status ? status : fail(err, ERR_MEMORY, "out of memory for a graph");
    }
    **graph = (struct graph){queue->device, 1, q->captured};
    q->captured.first = NULL;
    return STATUS_OK;
}

void cpu_graph_replay(struct queue *queue, struct graph *graph)
{
    struct cpu_queue *q = (struct cpu_queue *)queue;
    if (graph->device != queue->device) {
        refuse(q, ERR_DEVICE, "graph_replay:", "the graph is another device's");
        return;
    }
    struct command *command = cpu_refuse_capture(queue, "a replay") ? NULL : new_command(q, 0);
    if (!command)
        return;
    atomic_fetch_add(&graph->n_references, 1);
    command->graph = graph;
    submit(q, command);
}

void cpu_graph_close(struct device *device, struct graph *graph)
{
    (void)device;
    drop_graph(graph);
}

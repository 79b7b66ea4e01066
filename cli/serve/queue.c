#include "cli/serve/queue.h"

#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

void queue_init(struct queue *queue, struct event *wakes_loop)
{
    *queue = (struct queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .wakes_worker = PTHREAD_COND_INITIALIZER,
                            .wakes_loop = wakes_loop};
    TAILQ_INIT(&queue->orders);
    TAILQ_INIT(&queue->news);
}

void queue_destroy(struct queue *queue)
{
    pthread_mutex_destroy(&queue->lock);
    pthread_cond_destroy(&queue->wakes_worker);
}

/* ---- Orders ---- */

void queue_order(struct job *job, enum order order)
{
    struct queue *queue = job->queue;
    pthread_mutex_lock(&queue->lock);
    job->is_withdrawn = order == ORDER_WITHDRAW;
    if (!job->has_order && !job->is_over) {
        TAILQ_INSERT_TAIL(&queue->orders, job, order_link);
        job->has_order = true;
        pthread_cond_signal(&queue->wakes_worker);
    }
    pthread_mutex_unlock(&queue->lock);
}

void queue_close(struct queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_closed = true;
    pthread_cond_signal(&queue->wakes_worker);
    pthread_mutex_unlock(&queue->lock);
}

static void remove_order(struct job *job)
{
    if (job->has_order)
        TAILQ_REMOVE(&job->queue->orders, job, order_link);
    job->has_order = false;
}

struct job *queue_take_order(struct queue *queue, enum order *order, bool waits)
{
    pthread_mutex_lock(&queue->lock);
    while (waits && TAILQ_EMPTY(&queue->orders) && !queue->is_closed)
        pthread_cond_wait(&queue->wakes_worker, &queue->lock);
    struct job *job = TAILQ_FIRST(&queue->orders);
    if (job) {
        remove_order(job);
        *order = job->is_withdrawn ? ORDER_WITHDRAW : ORDER_RUN;
    }
    pthread_mutex_unlock(&queue->lock);
    return job;
}

/* ---- News ---- */

bool append_event(struct buffer *events, const json_t *data)
{
    char *json = json_dumps(data, API_JSON_FORMAT);
    if (!json)
        return false;
    buffer_append(events, "data: ", strlen("data: "));
    buffer_append(events, json, strlen(json));
    buffer_append(events, "\n\n", 2);
    free(json);
    return !events->is_incomplete;
}

/* The loop may free the job as soon as this has unlocked. */
static void announce_and_unlock(struct job *job)
{
    struct queue *queue = job->queue;
    bool is_first = TAILQ_EMPTY(&queue->news);
    if (!job->has_news)
        TAILQ_INSERT_TAIL(&queue->news, job, news_link);
    job->has_news = true;
    pthread_mutex_unlock(&queue->lock);
    if (is_first)
        event_active(queue->wakes_loop, 0, 0);
}

bool queue_post_chunk(void *owner, const json_t *chunk)
{
    struct job *job = owner;
    struct buffer event = {0};
    bool is_posted = append_event(&event, chunk);
    if (is_posted) {
        pthread_mutex_lock(&job->queue->lock);
        buffer_append(&job->events, event.bytes, event.length);
        is_posted = !job->events.is_incomplete;
        announce_and_unlock(job);
    }
    free(event.bytes);
    return is_posted;
}

void queue_post_end(struct job *job)
{
    pthread_mutex_lock(&job->queue->lock);
    remove_order(job);
    job->is_over = true;
    announce_and_unlock(job);
}

struct job *queue_take_news(struct queue *queue, struct buffer *events, bool *is_over)
{
    pthread_mutex_lock(&queue->lock);
    struct job *job = TAILQ_FIRST(&queue->news);
    if (job) {
        TAILQ_REMOVE(&queue->news, job, news_link);
        job->has_news = false;
        *events = job->events;
        *is_over = job->is_over;
        job->events = (struct buffer){0};
    }
    pthread_mutex_unlock(&queue->lock);
    return job;
}

/* All that the two threads share: jobs go to the worker as orders, and come back to the event loop as news.
 */
#pragma once

#include "cli/api/api.h"
#include "cli/api/text.h"

#include <pthread.h>
#include <sys/queue.h>

struct connection;
struct event;

/* A call belongs to the worker from its first order until the news that it is over. */
struct job {
    struct queue *queue;
    struct api_call *call;

    /* The event loop's. */
    struct connection *connection; /* NULL once the job is withdrawn */
    struct api_load load;

    /* The worker's. */
    LIST_ENTRY(job) running_link;
    bool is_running;

    /* Under the lock. */
    TAILQ_ENTRY(job) order_link, news_link;
    bool has_order, has_news, is_withdrawn, is_over;
    struct buffer events; /* of a stream, ready to be sent */
};

struct queue {
    pthread_mutex_t lock;
    pthread_cond_t wakes_worker;
    struct event *wakes_loop;
    TAILQ_HEAD(, job) orders, news;
    bool is_closed;
};

void queue_init(struct queue *queue, struct event *wakes_loop);
void queue_destroy(struct queue *queue);

/* ---- For the event loop ---- */

enum order { ORDER_RUN, ORDER_WITHDRAW };
void queue_order(struct job *job, enum order order);

/* The caller frees events->bytes, and the job if it is over. NULL if there is no news. */
struct job *queue_take_news(struct queue *queue, struct buffer *events, bool *is_over);

/* No more orders will come. */
void queue_close(struct queue *queue);

/* ---- For the worker ---- */

/* With `waits`, NULL means that the queue is closed. */
struct job *queue_take_order(struct queue *queue, enum order *order, bool waits);

/* Adds a server-sent event to a job's stream. An api_chunk_fn. */
bool queue_post_chunk(void *owner, const json_t *chunk);
void queue_post_end(struct job *job);

/* Returns false without memory. */
bool append_event(struct buffer *events, const json_t *data);

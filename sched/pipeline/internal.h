/* The scheduler's thread (pipeline.c) and the stages' threads (submitter.c) share these. */
#pragma once

#include "sched/pipeline/pipeline.h"

#include <pthread.h>

struct submitter {
    struct pipeline *pipeline;
    struct stage stage;
    int index;
    struct queue *queue;
    struct port port; /* zeroed unless steps overlap across stages */
    /* Follows work that no batch completes with: drafting, or the start of a held one. */
    struct event *settled;
    pthread_t thread;
    bool has_thread;
    struct graph_cache graphs;
    uint64_t n_rows, bridge_transfers, link_bytes;
};

struct pipeline {
    struct pipeline_settings settings;
    int n_stages, n_batches;
    bool overlaps;
    struct submitter *submitters;
    struct batch batches[MAX_BATCHES]; /* the first n_batches are used in rotation */
    int32_t *page_table;
    struct bases bases;
    uint64_t n_launched, n_retired;

    pthread_mutex_t lock; /* protects the fields below */
    /* Entry s counts the batches that have reached stage s, and entry n_stages those that all have
     * submitted. */
    uint64_t n_arrived[MAX_STAGES + 1];
    pthread_cond_t arrival[MAX_STAGES + 1];
    uint64_t n_released; /* the batches that have their filters */
    uint64_t n_stopped;  /* those that the first stage has taken as far as it can without them */
    bool closing;
};

static inline size_t residual_bytes(const struct pipeline *pipeline, struct step_shape shape, size_t n_rows)
{
    size_t width = pipeline->settings.residual_width, side_width = pipeline->settings.side_width;
    return ((side_width ? (size_t)shape.max_rows : n_rows) * width + n_rows * side_width) * sizeof(float);
}

static inline size_t embedding_bytes(const struct pipeline *pipeline, size_t count)
{
    return count * pipeline->settings.n_embedding * sizeof(float);
}

/* Tells a stage that one more batch has reached it. */
void announce(struct pipeline *pipeline, int stage);
/* Waits until the stages before `stage` have finished with a batch. Returns NULL if the pipeline closes. */
struct batch *await_batch(struct pipeline *pipeline, int stage, uint64_t number);

/* Waits for a held batch's filters. Returns false if the pipeline closes. */
bool await_release(struct pipeline *pipeline, uint64_t number);

/* This is the body of a stage's thread, and its argument is the struct submitter. */
void *submit_batches(void *argument);

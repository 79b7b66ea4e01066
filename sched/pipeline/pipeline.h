/* Carries steps through the stages, in order, several at a time. All calls come from one thread at a time. */
#pragma once

#include "sched/pack.h"
#include "sched/pipeline/bridge.h"
#include "sched/pipeline/graphs.h"

enum { MAX_STAGES = 16 };

/* A run of layers on one device, as far as the pipeline needs to know it. Pointers are to device memory. */
struct stage {
    struct device *device;
    const void *program;
    pass_function *pass;
    void (*copy_prefix)(const void *program, struct queue *queue, struct prefix_copy copy);
    int32_t *page_table;
    struct port_buffers buffers;
    /* The last stage's. */
    const struct step_result *results;
    const struct step_result *top_logprobs;
    const float *logits, *sums;
};

struct pipeline_settings {
    struct capacity capacity;
    int32_t n_embedding, n_vocab;
    int32_t residual_width; /* the values of a row that cross the bridge */
    bool use_graphs;
    bool use_bridge; /* false: each copy between stages is waited for, and their steps do not overlap */
};

/* A slot of the ring: one step, from its packing until its results have been read. */
struct batch {
    struct step step;     /* in pinned memory */
    struct share *shares; /* [span] */
    struct admission *admissions;
    int32_t n_admissions;
    float *logits;               /* host memory for the outputs' logits, or NULL */
    struct step_result *results; /* [output] */
    struct step_result (*top_logprobs)[MAX_TOP_LOGPROBS];
    float *sums; /* [span][n_embedding] */

    /* Only the pipeline uses the rest. */
    float *residual; /* pinned; a batch crosses between two stages at a time, so one buffer is enough */
    struct event *done[MAX_STAGES]; /* [s] is recorded after all that stage s does for this batch */
    struct error failure;           /* later stages leave a failed batch alone */
};

struct pipeline_counts {
    uint64_t rows, graph_captures, graph_replays, bridge_transfers, link_bytes;
    uint64_t tallies[N_TALLIES];
};

struct pipeline;

enum status pipeline_open(struct pipeline **out, const struct stage *stages, int n_stages,
                          const struct pipeline_settings *settings, struct error *err);
void pipeline_close(struct pipeline *pipeline); /* accepts NULL; afterwards no work is left on any device */

/* The host's copy, in pinned memory. A slot's row must not change while its admission is in flight. */
int32_t *pipeline_page_table(const struct pipeline *pipeline);

/* The batch to fill next, or NULL if none may go yet. Only its step.counts has a meaningful address. */
struct batch *pipeline_vacant(struct pipeline *pipeline);
/* Stages may skip a batch once all its sequences are cancelled. It still lands, with results of no worth. */
void pipeline_launch(struct pipeline *pipeline);

/* Waits for the oldest batch, or gives NULL if there is none. It stays in use until pipeline_retire.
 * A failure on any stage is returned here, once no batch is running any more. */
enum status pipeline_await(struct pipeline *pipeline, struct batch **batch, struct error *err);
void pipeline_retire(struct pipeline *pipeline);

/* Both wait until no batch is running, without retiring any. */
enum status pipeline_drain(struct pipeline *pipeline, struct error *err);
enum status pipeline_count(struct pipeline *pipeline, struct pipeline_counts *counts, struct error *err);

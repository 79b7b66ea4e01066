/* The pipeline carries steps through the stages, in order, and several at a time to keep every device busy.
 * All calls come from one thread at a time. */
#pragma once

#include "sched/drafts.h"
#include "sched/filters.h"
#include "sched/pipeline/bridge.h"
#include "sched/pipeline/graphs.h"

/* A stage is a run of layers on one device. Its buffers are in that device's memory. */
struct stage {
    struct device *device;
    const void *program;
    pass_function *pass;
    void (*copy_prefix)(const void *program, struct queue *queue, struct prefix_copy copy);
    /* If set, the host reads n_embedding values for each row before the pass. */
    enum status (*look_up)(const void *program, float *rows, struct step step, const int32_t *earlier,
                           struct error *err);
    int32_t *page_table;
    struct port_buffers buffers;
    /* Only the last stage has these. */
    int32_t *filters;
    uint32_t *bases;
    pass_function *sample; /* follows `pass`, if that defers its sampling */
    pass_function *draft;  /* follows `pass`, if there is an MTP block */
    const struct step_result *results, *drafts;
    const struct step_result *top_logprobs;
    const float *logits, *sums;
};

struct pipeline_settings {
    struct capacity capacity;
    int32_t n_embedding, n_vocab;
    int32_t residual_width; /* the values of a row that cross the bridge */
    int32_t side_width;     /* and those that cross behind all the rows of the step's shape */
    struct row_cost row_cost;
    struct drafters drafters;
    bool needs_tokens; /* some stage looks rows up, so the host must know every token of a step */
    bool use_graphs;
    bool use_bridge; /* if false, each copy between stages is waited for, and steps do not overlap */
};

/* A batch holds one step, from its packing until its results have been read. It is in flight from
 * pipeline_launch until pipeline_retire, and is then filled again. */
struct batch {
    struct step step;         /* in pinned memory */
    struct share *shares;     /* [span] */
    int32_t *earlier;         /* [span][MAX_HISTORY]: the tokens before each, the latest first, or −1 */
    struct command *commands; /* the first n_before run before the step, and the others after it */
    int32_t n_commands, n_before;
    struct filters filters;
    bool is_held;  /* its filters need tokens of the batch before it, so it is launched without them */
    float *logits; /* host memory for the outputs' logits, or NULL */
    bool has_device_logits;      /* it is the last stage's memory instead */
    struct step_result *results; /* [output] */
    struct step_result (*top_logprobs)[MAX_TOP_LOGPROBS];
    float *sums;                   /* [span][n_embedding] */
    struct step_shape draft_shape; /* of the pass that drafts after the step, unless its draft_depth is 0 */
    bool downloads_drafts;
    struct step_result *drafts; /* [draft][span], if they are downloaded */

    /* Only the pipeline uses the rest. */
    float *residual;  /* pinned; a batch crosses between two stages at a time, so one buffer is enough */
    float *looked_up; /* pinned */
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

/* Returns the host's page table, in pinned memory. The stages upload a slot's entries from it, so those must
 * not change while the command that maps them is in flight. */
int32_t *pipeline_page_table(const struct pipeline *pipeline);
struct bases *pipeline_bases(struct pipeline *pipeline);

/* Returns the batch to fill, or NULL if none may go yet. The caller lays out its step at step.counts. */
struct batch *pipeline_vacant(struct pipeline *pipeline);
/* Launches that batch. If all its sequences are cancelled, stages may skip it, and its results are
 * garbage. */
void pipeline_launch(struct pipeline *pipeline);

/* Returns the batch that waits for its filters, or NULL. Only a lone stage's latest can, and it must be
 * released before it is awaited. */
struct batch *pipeline_held(struct pipeline *pipeline);
void pipeline_release(struct pipeline *pipeline);

/* Waits for the oldest batch to complete, or gives NULL if none is in flight. A failure on any stage is
 * returned here, once no batch is running any more. */
enum status pipeline_await(struct pipeline *pipeline, struct batch **batch, struct error *err);
void pipeline_retire(struct pipeline *pipeline);

/* Both wait until no batch is running, which a held one is not, without retiring any. */
enum status pipeline_drain(struct pipeline *pipeline, struct error *err);
enum status pipeline_count(struct pipeline *pipeline, struct pipeline_counts *counts, struct error *err);

/* The queue on which the last stage computes. Others may use it while no batch is in flight. */
struct queue *pipeline_last_queue(const struct pipeline *pipeline);

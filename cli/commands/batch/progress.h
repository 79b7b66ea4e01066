/* A batch's counts, and what standard error shows of them. */
#pragma once

#include "cli/common/runner.h"

#include <jansson.h>

struct progress {
    int64_t n_lines;   /* in all; -1 if that is unknown */
    int64_t n_earlier; /* lines whose results the output held at the start */
    int64_t n_skipped, n_written, n_failed_before, n_failed;
    int64_t n_cut, n_cut_before;             /* replies that hit a limit */
    int64_t n_prompt, n_cached, n_generated; /* tokens */
    struct rounds rounds;
    double start, last_shown; /* 0 until the model is loaded */
    int32_t n_parallel;
    bool redraws;
};

/* Starts the clock. `output_fd` matters because results and a redrawn line cannot share a screen. */
void progress_start(struct progress *progress, int output_fd);

/* Counts the event, and now and then shows the state of the batch. */
void progress_note(struct progress *progress, const voltaic_event *event);

/* How many of a response's choices hit a limit. Accepts NULL. */
int32_t count_cut_replies(const json_t *body);

void progress_summarise(const struct progress *progress);

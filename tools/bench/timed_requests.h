/* What the benchmarks that drive a whole model share. Any failure ends the program. */
#pragma once

#include "engine/include/voltaic.h"
#include "kernels/stopwatch.h"

#include <err.h>
#include <stdlib.h>

enum { N_PROMPT = 8192 };

static voltaic_error error;

static inline void require(voltaic_status status)
{
    if (status)
        errx(1, "%s", error.message);
}

struct workload {
    int32_t n_requests, n_prompt, n_generated;
    int32_t n_vocab;              /* the prompts' ids are below it */
    unsigned short *random_state; /* of the prompts */
    uint64_t seed;                /* of the draws */
};

/* The seconds from the first submission until the context is idle. */
static inline double time_requests(voltaic_context *context, struct workload work)
{
    voltaic_token *prompt = malloc(work.n_prompt * sizeof *prompt);
    if (!prompt)
        errx(1, "no memory for a prompt");
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = work.n_generated;
    options.ignore_eos = 1;
    options.seed = work.seed;
    double start = host_seconds();
    for (int32_t r = 0; r < work.n_requests; r++) {
        for (int32_t i = 0; i < work.n_prompt; i++)
            prompt[i] = (voltaic_token)(nrand48(work.random_state) % work.n_vocab);
        require(voltaic_submit(context, prompt, work.n_prompt, &options, &(voltaic_request){0}, &error));
    }
    voltaic_event event = {.size = sizeof event};
    do {
        require(voltaic_poll(context, &event, &error));
        if (event.kind == VOLTAIC_EVENT_DONE && event.n_generated != work.n_generated)
            errx(1, "a request ended early: %s", event.failure ? event.failure->message : "");
    } while (event.kind != VOLTAIC_EVENT_IDLE);
    free(prompt);
    return host_seconds() - start;
}

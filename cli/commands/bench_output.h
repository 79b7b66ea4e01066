/* bench's results, as llama-bench's table or as JSON. */
#pragma once

#include "cli/common/settings.h"

#include <jansson.h>

/* One of n_prompt and n_gen is 0. */
struct bench_test {
    int32_t n_prompt, n_gen, n_depth;
    double tokens_per_round; /* once it has run */
};

struct bench_output {
    const struct settings *settings;
    const voltaic_model_info *facts;
    const voltaic_context_info *context;
    json_t *results; /* held until the end, so that the output is whole or absent; NULL for a table */
};

/* Call finish even after a failure. */
enum outcome bench_output_start(struct bench_output *output, const struct settings *settings,
                                const voltaic_model_info *facts, const voltaic_context_info *context);

/* `rates` holds tokens a second, one for each repetition. */
enum outcome bench_output_add(struct bench_output *output, struct bench_test test, const double *rates);

/* Returns `outcome`, unless only the printing failed. */
enum outcome bench_output_finish(struct bench_output *output, enum outcome outcome);

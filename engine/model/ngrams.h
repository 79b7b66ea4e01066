/* The table of n-grams. It can be larger than the host's memory, so it stays in the file, and each step reads
 * its own rows. */
#pragma once

#include "engine/model/forward.h"

#define NGRAM_TABLE "per_layer_token_embd"

/* Whether the table has the rows that the configuration can pick. */
enum status check_ngram_table(const struct gguf_tensor *table, const struct config *config,
                              struct error *err);

/* NULL if it is on another stage, or the model has none. */
const struct layer *find_ngram_layer(const struct program *stage);

/* On that stage, fills rows[row][n_embedding] for a step on the host, whose tokens are all known. `earlier`
 * has MAX_HISTORY for each span: the tokens before it, the latest first, and −1 before the start. */
enum status look_up_ngrams(const void *program, float *rows, struct step step, const int32_t *earlier,
                           struct error *err);

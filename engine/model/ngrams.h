/* The table of n-grams. It can be larger than the host's memory, so it stays in the file, and each step reads
 * its own rows. */
#pragma once

#include "engine/model/config.h"

#define NGRAM_TABLE "per_layer_token_embd"

/* Whether the table has the rows that the configuration can pick. */
enum status check_ngram_table(const struct gguf_tensor *table, const struct config *config,
                              struct error *err);

/* Fills rows[row][n_embedding] for a step on the host, whose tokens are all known. `earlier` has MAX_HISTORY
 * for each span: the tokens before it, the latest first, and −1 before the start. */
enum status look_up_ngrams(float *rows, const struct gguf_tensor *table, const struct config *config,
                           struct step step, const int32_t *earlier, struct error *err);

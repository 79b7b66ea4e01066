#include "engine/model/ngrams.h"

#include <inttypes.h>
#include <stdlib.h>

enum status check_ngram_table(const struct gguf_tensor *table, const struct config *config, struct error *err)
{
    const struct ngram_config *ngrams = &config->ngrams;
    if (!table)
        return fail(err, ERR_FORMAT, "the tensor " NGRAM_TABLE ".weight is missing");
    if (!is_supported_type(table->type))
        return fail(err, ERR_UNSUPPORTED, NGRAM_TABLE ".weight has a type that is not supported");
    uint64_t n_rows = 0;
    for (int32_t h = 0; h < ngrams->n_heads; h++) {
        uint64_t end = ngrams->offsets[h] + ngrams->sizes[h];
        n_rows = end > n_rows ? end : n_rows;
    }
    int32_t width = config->n_embedding / ngrams->n_heads;
    if (table->shape[0] != width || (uint64_t)table->shape[1] < n_rows)
        return fail(err, ERR_FORMAT,
                    NGRAM_TABLE ".weight has the shape [%" PRId64 ", %" PRId64
                                "], expected at least [%d, %" PRIu64 "]",
                    table->shape[0], table->shape[1], width, n_rows);
    return STATUS_OK;
}

/* `tokens` go back from the row's own. A separator hides the tokens before it from those after it. */
static void pick_rows(uint64_t *picks, const struct ngram_config *ngrams, const int32_t *tokens)
{
    int32_t heads_each = ngrams->n_heads / (ngrams->longest - 1);
    uint64_t hash = tokens[0] * ngrams->multipliers[0];
    bool is_cut = false;
    for (int32_t back = 1; back < ngrams->longest; back++) {
        is_cut |= tokens[back] < 0 || tokens[back] == ngrams->separator;
        hash ^= (uint64_t)(is_cut ? ngrams->separator : tokens[back]) * ngrams->multipliers[back];
        for (int32_t h = (back - 1) * heads_each; h < back * heads_each; h++)
            picks[h] = hash % ngrams->sizes[h] + ngrams->offsets[h];
    }
}

const struct layer *find_ngram_layer(const struct program *stage)
{
    for (int32_t i = stage->range.first_layer; i < stage->range.end_layer; i++)
        if (stage->layers[i].config->has_ngrams)
            return &stage->layers[i];
    return NULL;
}

enum status look_up_ngrams(const void *program, float *rows, struct step step, const int32_t *earlier,
                           struct error *err)
{
    const struct program *stage = program;
    const struct gguf_tensor *table = find_ngram_layer(stage)->ngrams.table;
    const struct ngram_config *ngrams = &stage->dims->config->ngrams;
    size_t n_picks = (size_t)step.counts->n_rows * ngrams->n_heads,
           row_bytes = type_bytes(table->type, table->shape[0]);
    uint64_t *picks = malloc(n_picks * (sizeof *picks + row_bytes));
    if (!picks)
        return fail(err, ERR_MEMORY, "out of memory for a step's n-grams");
    for (const struct step_span *span = step.spans; span < step.spans + step.counts->n_spans;
         span++, earlier += MAX_HISTORY) {
        for (int32_t t = 0; t < span->n_rows; t++) {
            int32_t tokens[MAX_NGRAM];
            for (int32_t back = 0; back < MAX_NGRAM; back++)
                tokens[back] =
                    back <= t ? step.rows[span->first_row + t - back].token : earlier[back - t - 1];
            pick_rows(picks + (size_t)(span->first_row + t) * ngrams->n_heads, ngrams, tokens);
        }
    }
    enum status status = gguf_gather(picks + n_picks, table, picks, n_picks, row_bytes, err);
    if (!status)
        decode_blocks(rows, table->type, picks + n_picks, n_picks * table->shape[0]);
    free(picks);
    return status;
}

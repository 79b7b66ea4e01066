/* The parts of which forward.c makes a model. Each file gives the shape beside each buffer. */
#pragma once

#include "engine/model/pass/pass.h"

/* ---- streams.c. The first three do nothing in a model with one stream ---- */

/* Each stream starts as the latest block's result. */
void fill_streams(const struct pass *p);
/* Injects that result, if it is pending, and blends the streams for the next block. */
void connect_streams(const struct pass *p, const struct connection_weights *w, bool is_pending);
/* Only injects it. */
void settle_streams(const struct pass *p);
void add_ngram_embedding(const struct pass *p, const struct layer *l);

/* ---- mixers.c ---- */

void add_mixer(const struct pass *p, const struct layer *l);
/* The start of attention, which serves the layer's caches. */
void store_keys(const struct pass *p, const struct layer *l, bool has_queries);

/* ---- ffns.c ---- */

void add_ffn(const struct pass *p, const struct layer *l, struct addition to);
/* In a wide step: waits for the experts of the layer before, and starts on those of this one, if any. */
void fetch_ahead(const struct pass *p, int32_t layer);

/* ---- embeddings.c ---- */

void embed_tokens(const struct pass *p, float *out, const struct end_weights *w);
void begin_model(const struct pass *p, const struct end_weights *w);
void add_layer_embedding(const struct pass *p, const struct layer *l);

/* ---- outputs.c ---- */

void finish_model(const struct pass *p, const struct end_weights *w);
void sample_outputs(const struct pass *p, int32_t piece, const float *logits);

/* ---- mtp.c ---- */

/* The pass of one draft after a step's pass. It has a row for each of the step's spans. */
struct pass start_draft(const struct pass *step, int32_t draft);
/* Makes the residual of each row's token and the hidden state before it. join_op says how x and the log give
 * that. */
void begin_mtp(const struct pass *p, const float *x, const float *norm, bool has_log);
void finish_draft(const struct pass *p);

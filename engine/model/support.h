/* Says what a valid GGUF needs that voltaic lacks, all at once, so that one download can put it right.
 * The configuration may be one whose reading failed. */
#pragma once

#include "engine/model/config.h"

/* A reranker has this pooling_type, and this tensor, which the host applies. */
enum { POOLING_RANK = 4 };
#define RANK_HEAD "cls.output.weight"

/* Refuses the files that accompany a model, such as a vision projector, and says what they are. */
enum status check_is_model(const struct gguf *file, const struct config *config, struct error *err);

/* The architecture and every tensor type. `also`, if not NULL, is one more complaint to include. */
enum status check_support(const struct gguf *file, const struct config *config, const char *also,
                          struct error *err);

/* Whether the model's own pass goes without a tensor, as with a vision tower, an MTP block or RANK_HEAD. */
bool is_skipped_tensor(const struct config *config, struct gguf_string name);

/* Says what a valid GGUF needs that voltaic lacks, all at once, so that one download can put it right.
 * The configuration may be one whose reading failed. */
#pragma once

#include "engine/model/config.h"

/* Refuses the files that accompany a model, such as a vision projector, and says what they are. */
enum status check_is_model(const struct gguf *file, const struct config *config, struct error *err);

/* The architecture and every tensor type. `also`, if not NULL, is one more complaint to include. */
enum status check_support(const struct gguf *file, const struct config *config, const char *also,
                          struct error *err);

/* Whether a tensor belongs to a part that text does not use, such as a vision tower or an MTP block. */
bool is_skipped_tensor(const struct config *config, struct gguf_string name);

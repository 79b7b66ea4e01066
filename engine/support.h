/* Says what a valid GGUF needs that voltaic lacks, all at once, so that one download can put it right. */
#pragma once

#include "gguf/gguf.h"

/* Refuses the files that accompany a model, such as a vision projector, and says what they are. */
enum status check_is_model(const struct gguf *file, struct error *err);

/* The architecture and every tensor type. `also`, if not NULL, is one more complaint to include. */
enum status check_support(const struct gguf *file, const char *also, struct error *err);

/* Whether a tensor belongs to a part that text does not use, such as a vision tower. */
bool is_side_tensor(struct gguf_string name);

/* The parts of a layer. Each is bound in the order in which it runs. */
#pragma once

#include "engine/model/weights.h"

void bind_ngrams(struct binder *binder, struct layer *l);
/* The connection before a model's output injects nothing. */
void bind_connection(struct binder *binder, struct connection_weights *w, int32_t layer, const char *stem,
                     bool injects);
void bind_mixer(struct binder *binder, struct layer *l);
void bind_ffn(struct binder *binder, struct layer *l);

#pragma once

#include "engine/include/voltaic.h"
#include "gguf/error.h"

/* Replaces each VOLTAIC_AS_MODEL. `model` may be NULL. */
enum status resolve_sampling(voltaic_request_options *options, const voltaic_model *model, struct error *err);

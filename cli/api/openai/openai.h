/* What the two endpoints that generate text share. */
#pragma once

#include "cli/api/fields.h"
#include "cli/api/job.h"

/* Refuses a field that is neither in `own_fields` nor common to both. Then reads the common ones: sampling,
 * max_tokens, stop, n and stream. */
voltaic_status read_generation(struct job *job, const struct known_field *own_fields,
                               struct api_error *error);

/* A response or a chunk around `choices`, whose reference it takes. NULL without memory. */
json_t *generation_object(const struct job *job, json_t *choices);

/* A whole response. */
json_t *respond_with_choices(const struct job *job, json_t *(*describe)(const struct choice *choice));

/* NULL while the choice goes on. */
const char *finish_reason(const struct choice *choice);

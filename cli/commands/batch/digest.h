/* What decides a line's result, as numbers that its record keeps. Outputs store them, so a flag that is added
 * later may count only where it is given. */
#pragma once

#include "cli/api/openai/openai.h"
#include "cli/common/service.h"

/* In three parts, so that a mismatch can name its cause. */
struct digest {
    uint64_t model, request, flags;
};

/* What the model and the flags give to every line. */
struct digester {
    uint64_t model;
    uint64_t room; /* of the flags that decide whether a line fits */
    /* For each endpoint, the flags that it heeds. Each has the name of the field that overrides it, if any.
     */
    json_t *completion, *chat, *embedding, *ranking;
};

/* Loads no weights. Close it even after a failure. */
enum outcome digester_open(struct digester *digester, const struct service *service,
                           const struct settings *settings);
void digester_close(struct digester *digester);

/* `body` is NULL for a line that holds no request. */
struct digest digest_request(const struct digester *digester, const char *url, json_t *body,
                             uint64_t identity);

/* For a line that the loaded model refused, and would refuse again unless it gets more room. */
struct digest digest_with_room(const struct digester *digester, struct digest digest);

/* Blind to spelling: to the order of keys, to escapes, and to 1.0 for 1. */
uint64_t hash_json(json_t *value);

/* NULL without memory. */
json_t *digest_to_json(struct digest digest);
/* All zero, which matches no line, if `value` is no digest. */
struct digest digest_from_json(const json_t *value);

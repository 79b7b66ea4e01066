/* Drafts by lookup: where a sequence's last tokens have occurred before, it may go on as it did then. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A running count of drafts and of those that were right, in which old ones fade. */
struct acceptance {
    float n_tried, n_right;
};

static inline void note_draft(struct acceptance *acceptance, float is_right, float n_remembered)
{
    acceptance->n_tried += 1 - acceptance->n_tried / n_remembered;
    acceptance->n_right += is_right - acceptance->n_right / n_remembered;
}

/* The chance that a draft is right, if those before it were. The prior weighs as much as two drafts. */
static inline float chance_of(struct acceptance acceptance, float prior)
{
    return (acceptance.n_right + 2 * prior) / (acceptance.n_tried + 2);
}

/* It begins zeroed. */
struct lookup {
    int32_t *table; /* from malloc: by the hash of a few tokens, the position after their latest occurrence */
    size_t n_entries;
    int32_t n_seen;            /* the tokens that it has taken in */
    int32_t source, n_matched; /* the n_matched tokens before `source` are also the last ones */
    struct acceptance acceptance;
};

/* Takes in the tokens that are new, and returns the chance that a draft is right, or 0 if there is none. The
 * first n_prompt tokens are only sources. Without memory for its table, it finds nothing. */
float lookup_update(struct lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt);

/* Gives the drafts that follow the tokens of the last update, whose chance was not 0. */
void lookup_drafts(const struct lookup *lookup, const int32_t *tokens, int32_t *drafts, int32_t n_drafts);

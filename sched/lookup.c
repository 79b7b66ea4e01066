#include "sched/lookup.h"

#include <math.h>
#include <stdlib.h>

enum {
    MIN_MATCH = 4,   /* tokens; shorter runs recur in any prose, and then go on differently */
    LONG_MATCH = 32, /* a longer one says little more */
    N_REMEMBERED = 16,
};

static int32_t *entry_for(const struct lookup *lookup, const int32_t *tokens, int32_t end)
{
    uint64_t hash = 0;
    for (int32_t i = end - MIN_MATCH; i < end; i++)
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b97f4a7c15U;
    return &lookup->table[(hash >> 32) % lookup->n_entries];
}

/* Two runs may share an entry, so the table stays at most half full. */
static void make_room(struct lookup *lookup, const int32_t *tokens, int32_t n_tokens)
{
    if (lookup->n_entries >= 2 * (size_t)n_tokens)
        return;
    free(lookup->table);
    lookup->n_entries = 4 * (size_t)n_tokens + 1024;
    lookup->table = calloc(lookup->n_entries, sizeof *lookup->table);
    for (int32_t end = MIN_MATCH; lookup->table && end <= lookup->n_seen; end++)
        *entry_for(lookup, tokens, end) = end;
}

/* Every token tests the match, whether or not it was drafted, so the acceptance is known for free. */
static void follow_match(struct lookup *lookup, const int32_t *tokens, int32_t end, int32_t candidate)
{
    if (lookup->n_matched) {
        float is_right = (float)(tokens[lookup->source++] == tokens[end - 1]);
        note_draft(&lookup->acceptance, is_right, N_REMEMBERED);
        lookup->n_matched++;
        if (is_right)
            return;
    }
    int32_t length = 0;
    while (length < candidate && length < LONG_MATCH &&
           tokens[candidate - 1 - length] == tokens[end - 1 - length])
        length++;
    lookup->source = candidate;
    lookup->n_matched = length < MIN_MATCH ? 0 : length;
}

float lookup_update(struct lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt)
{
    make_room(lookup, tokens, n_tokens);
    if (!lookup->table)
        return 0;
    while (lookup->n_seen < n_tokens) {
        int32_t end = ++lookup->n_seen;
        if (end < MIN_MATCH)
            continue;
        int32_t *entry = entry_for(lookup, tokens, end);
        if (end >= n_prompt)
            follow_match(lookup, tokens, end, *entry);
        *entry = end;
    }
    /* A short match is likelier to end soon, whatever earlier ones did. */
    float by_length = (float)lookup->n_matched / (float)(lookup->n_matched + 2);
    return fminf(by_length, chance_of(lookup->acceptance, 0.75F));
}

void lookup_drafts(const struct lookup *lookup, const int32_t *tokens, int32_t *drafts, int32_t n_drafts)
{
    for (int32_t i = 0; i < n_drafts; i++) /* a source near the end repeats */
        drafts[i] = tokens[lookup->source + i % (lookup->n_seen - lookup->source)];
}

/* Joins neighbouring symbols for as long as any pair can be: the cheapest first, and of equals the leftmost.
 * The pairs wait in a binary heap, so a word of n bytes takes O(n log n) however long it is. */
#include "engine/text/tokenizer/internal.h"

#include <stdlib.h>

/* A pair of neighbours. It has gone stale if its bytes are no longer exactly two symbols. */
struct candidate {
    int32_t start, end;
    struct join join;
};

enum { ABSORBED = INT32_MAX }; /* the `next` of a symbol that has joined its left neighbour */

enum status merge_reserve(struct encoder *e, size_t n_bytes)
{
    if (n_bytes <= e->symbol_capacity)
        return STATUS_OK;
    free(e->symbols);
    free(e->candidates);
    e->symbols = malloc(n_bytes * sizeof *e->symbols);
    /* Under n pairs at first; each of under n joins takes one and adds at most two. */
    e->candidates = malloc(2 * n_bytes * sizeof *e->candidates);
    e->symbol_capacity = e->symbols && e->candidates ? n_bytes : 0;
    if (!e->symbol_capacity)
        return fail(e->err, ERR_MEMORY, "out of memory for tokenizing %zu bytes", n_bytes);
    return STATUS_OK;
}

static bool goes_before(struct candidate a, struct candidate b)
{
    return a.join.cost != b.join.cost ? a.join.cost < b.join.cost : a.start < b.start;
}

static void push_candidate(struct encoder *e, struct candidate candidate)
{
    struct candidate *heap = e->candidates;
    size_t hole = e->n_candidates++;
    for (; hole > 0 && goes_before(candidate, heap[(hole - 1) / 2]); hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = candidate;
}

static struct candidate pop_candidate(struct encoder *e)
{
    struct candidate *heap = e->candidates;
    size_t count = --e->n_candidates, hole = 0;
    struct candidate best = heap[0], last = heap[count];
    for (size_t child = 1; child < count; hole = child, child = 2 * child + 1) {
        if (child + 1 < count && goes_before(heap[child + 1], heap[child]))
            child++;
        if (!goes_before(heap[child], last))
            break;
        heap[hole] = heap[child];
    }
    heap[hole] = last;
    return best;
}

/* Links the symbol at `start` with the one after it, if there is one, and queues the pair if it can join. */
static void pair_with_next(struct encoder *e, struct gguf_string text, int32_t start, find_join_fn *find_join)
{
    const struct symbol *left = &e->symbols[start];
    if ((size_t)left->next == text.length)
        return;
    struct symbol *right = &e->symbols[left->next];
    right->previous = start;
    struct gguf_string joined = {text.bytes + start, (size_t)(right->next - start)};
    struct join join = find_join(e->tokenizer, left->token, right->token, joined);
    if (join.token != NO_TOKEN)
        push_candidate(e, (struct candidate){start, right->next, join});
}

void merge_symbols(struct encoder *e, struct gguf_string text, find_join_fn *find_join)
{
    struct symbol *symbols = e->symbols;
    for (int32_t at = 0; (size_t)at < text.length; at = symbols[at].next)
        pair_with_next(e, text, at, find_join);

    while (e->n_candidates) {
        struct candidate pair = pop_candidate(e);
        struct symbol *left = &symbols[pair.start];
        if (left->next >= pair.end || symbols[left->next].next != pair.end)
            continue;
        symbols[left->next].next = ABSORBED;
        left->next = pair.end;
        left->token = pair.join.token;
        pair_with_next(e, text, pair.start, find_join);
        if (pair.start > 0)
            pair_with_next(e, text, left->previous, find_join);
    }
}

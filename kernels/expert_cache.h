/* Frames on a device for experts that live in pinned host memory. Only the device looks experts up and
 * fetches them, so one graph serves any choice of experts.
 *
 * An expert that is needed and absent takes the frame of least rank, among those whose experts are not needed
 * now. Decoding ranks experts by their latest use. A prompt reads nearly all of them once, so what it fetches
 * ranks below all those, and what it finds keeps its rank. Among themselves a prompt's experts rank by their
 * numbers, which leaves each layer an equal share of the frames, and so the link work to do at every layer.
 * A guessed expert ranks at 0, below all others, until it is used.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_EXPERTS = 1024, MAX_USED_EXPERTS = 32 };

enum fetching {
    FETCH_TO_KEEP,
    FETCH_IN_PASSING,
    FETCH_AHEAD, /* in passing too, but the whole layer, before its experts are chosen */
};

struct expert_counts {
    uint64_t hits, misses, evictions, bytes; /* an expert counts once a step */
    uint64_t guesses, right_guesses;         /* a right one is a hit too */
};

struct expert_lookups {
    uint64_t n_lookups;
    int32_t n_fetches;
    int32_t fetches[MAX_EXPERTS]; /* the latest lookup's misses */
    int32_t n_guesses, guess;     /* likewise, of the latest guess */
};

/* All but the frames start as zeros. Expert e of the cache's layer l is number l · n_experts + e. */
struct expert_cache {
    char *frames; /* each holds gate, up and down, a stack_pitch each; NULL if there is no cache */
    size_t frame_bytes;
    int32_t n_frames;
    int32_t *frame_of; /* [number]; stale, unless that frame's holder agrees */
    int32_t *holders;  /* [frame]: a number, plus 1 */
    uint64_t *ranks;   /* [frame] */
    struct expert_lookups *state;
    struct expert_counts *counts;
};

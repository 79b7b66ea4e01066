/* Cuts one allocation into aligned parts. A layout runs twice: without a base to measure, and with one to
 * assign. So a plan and its allocation cannot differ. */
#pragma once

#include <stddef.h>

enum { ARENA_ALIGNMENT = 256 };

struct arena {
    char *base;
    size_t used;
};

static inline void *arena_take(struct arena *arena, size_t bytes)
{
    void *part = arena->base ? arena->base + arena->used : NULL;
    arena->used += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    return part;
}

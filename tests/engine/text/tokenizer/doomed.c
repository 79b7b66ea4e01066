#include "tests/engine/text/tokenizer/doomed.h"

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

int n_allocations, doomed_allocation;

void *real_malloc(size_t size) __asm__("__real_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__real_calloc");
void *real_realloc(void *block, size_t size) __asm__("__real_realloc");
void *failing_malloc(size_t size) __asm__("__wrap_malloc");
void *failing_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *failing_realloc(void *block, size_t size) __asm__("__wrap_realloc");

static bool is_doomed(void)
{
    if (++n_allocations != doomed_allocation)
        return false;
    errno = ENOMEM;
    return true;
}

void *failing_malloc(size_t size)
{
    return is_doomed() ? NULL : real_malloc(size);
}

void *failing_calloc(size_t count, size_t size)
{
    return is_doomed() ? NULL : real_calloc(count, size);
}

void *failing_realloc(void *block, size_t size)
{
    return is_doomed() ? NULL : real_realloc(block, size);
}

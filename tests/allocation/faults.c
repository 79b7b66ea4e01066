/* The linker's --wrap sends the calls here, from the library and from PCRE2. */
#include "tests/allocation/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#define WRAP(type, name, ...)                                                                                \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                                  \
    type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                                  \
    type wrap_##name(__VA_ARGS__)

enum { WATCHED_DESCRIPTORS = 64 };

static atomic_long countdown, n_held;

void fail_request(long n)
{
    countdown = n;
}

bool stop_failing(void)
{
    return atomic_exchange(&countdown, 0) <= 0;
}

long count_held(void)
{
    long n_open = 0;
    for (int descriptor = 0; descriptor < WATCHED_DESCRIPTORS; descriptor++)
        n_open += fcntl(descriptor, F_GETFD) != -1;
    return n_held + n_open;
}

static bool is_refused(void)
{
    if (atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    errno = ENOMEM;
    return true;
}

static void *held(void *block)
{
    n_held += block != NULL;
    return block;
}

WRAP(void *, malloc, size_t size)
{
    return is_refused() ? NULL : held(real_malloc(size));
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return is_refused() ? NULL : held(real_calloc(count, size));
}

WRAP(void *, realloc, void *block, size_t size)
{
    if (is_refused())
        return NULL;
    return block ? real_realloc(block, size) : held(real_realloc(NULL, size));
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size)
{
    return is_refused() ? NULL : held(real_aligned_alloc(alignment, size));
}

WRAP(int, posix_memalign, void **block, size_t alignment, size_t size)
{
    int code = is_refused() ? ENOMEM : real_posix_memalign(block, alignment, size);
    n_held += !code;
    return code;
}

WRAP(char *, strdup, const char *text)
{
    return is_refused() ? NULL : held(real_strdup(text));
}

WRAP(char *, strndup, const char *text, size_t most)
{
    return is_refused() ? NULL : held(real_strndup(text, most));
}

WRAP(char *, realpath, const char *path, char *buffer)
{
    if (buffer)
        return real_realpath(path, buffer);
    return is_refused() ? NULL : held(real_realpath(path, NULL));
}

/* A stream is counted by its descriptor. */
WRAP(FILE *, fopen64, const char *path, const char *mode)
{
    return is_refused() ? NULL : real_fopen64(path, mode);
}

WRAP(FILE *, fdopen, int descriptor, const char *mode)
{
    return is_refused() ? NULL : real_fdopen(descriptor, mode);
}

static int format_new(char **text, const char *format, va_list arguments)
{
    int length = is_refused() ? -1 : vasprintf(text, format, arguments);
    n_held += length >= 0;
    return length;
}

WRAP(int, asprintf, char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = format_new(text, format, arguments);
    va_end(arguments);
    return length;
}

/* What _FORTIFY_SOURCE turns asprintf into. */
WRAP(int, __asprintf_chk, char **text, int level, const char *format, ...)
{
    (void)level;
    va_list arguments;
    va_start(arguments, format);
    int length = format_new(text, format, arguments);
    va_end(arguments);
    return length;
}

WRAP(void, free, void *block)
{
    n_held -= block != NULL;
    real_free(block);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    int code = is_refused() ? EAGAIN : real_pthread_create(thread, attributes, run, argument);
    n_held += !code;
    return code;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    n_held--;
    return real_pthread_join(thread, result);
}

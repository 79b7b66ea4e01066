/* Registers the engine's cases. Their names begin with host/, cpu/ or cuda/, and the program's one argument
 * is a cmocka filter, such as 'cuda/graphs*'. Those of cuda/ are skipped without a card. */
#pragma once

#include "engine/include/voltaic.h"
#include "gguf/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef fail /* cmocka has its own */
#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#else
#define SANITIZED 0
#endif

#ifdef __SANITIZE_THREAD__
#define THREADS_SANITIZED 1
#else
#define THREADS_SANITIZED 0
#endif

enum place {
    ON_HOST = 1,
    ON_CPU = 2,
    ON_CARD = 4,
    ON_BOTH = ON_CPU | ON_CARD,
    /* Much arithmetic on paths that other cases take too. Skipped under a sanitizer, where it takes minutes.
     */
    LENGTHY = 8,
    OWN_ROUTE = 16, /* a card's case that picks its routes, and so runs once */
    /* Its threads meet as they do in lighter cases. Skipped under ThreadSanitizer, which is the slowest. */
    HEAVY = 32,
};

void add_case(const char *name, int places, void (*run)(const char *device));

/* The body sees `device`: "CUDA0" on a card, and otherwise "CPU". */
#define CASE(places, name)                                                                                   \
    static void name(const char *device);                                                                    \
    __attribute__((constructor)) static void add_##name(void)                                                \
    {                                                                                                        \
        add_case(#name, places, name);                                                                       \
    }                                                                                                        \
    static void name(__attribute__((unused)) const char *device)

bool is_card(const char *device);
bool has_card(void);
bool has_blas(void);
/* Of the running case. Those of a card run twice: on "dp4a", and under cuda/tensor/ on "tensor". */
extern const char *case_route;

/* Public calls in the cases report to this. */
extern voltaic_error error;

#define OK(call) expect_status(call, VOLTAIC_OK, "", __FILE__, __LINE__)
/* The message must hold the phrase. */
#define REFUSED(call, status, phrase) expect_status(call, status, phrase, __FILE__, __LINE__)
void expect_status(voltaic_status got, voltaic_status want, const char *phrase, const char *file, int line);
void expect_phrase(const char *text, const char *phrase);

/* Zeroed memory that lasts until the case ends, however it ends. */
void *temporary(size_t n_bytes);
__attribute__((format(printf, 1, 2))) const char *text_of(const char *format, ...);

const char *fixture_path(const char *name, const char *suffix);
/* Under $VOLTAIC_TEST_DATA. Skips the case if that is unset. */
const char *outside_path(const char *name, const char *suffix);
char *read_file(const char *path);
/* Exactly n_numbers, separated by white space. */
double *read_numbers(const char *path, size_t n_numbers);

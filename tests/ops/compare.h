/* Compares results with an oracle's, and describes where they differ. */
#pragma once

#include <stddef.h>

/* The most that one FP32 operation changes a value by, relative to it. */
#define FLOAT_ROUNDING 0x1p-24
/* A sum of independent rounding errors passes this many deviations less than once in 10^10. */
#define DEVIATIONS 7.0

enum { MAX_AXES = 3, LISTED_ERRORS = 4 };

struct element {
    int at[MAX_AXES];
    double got, want, bound;
};

/* Set `name` and `axes`, and leave the rest zero. */
struct comparison {
    const char *name;
    const char *axes[MAX_AXES];

    size_t n_compared, n_wrong, n_not_finite;
    double worst_ratio;
    struct element worst, first[LISTED_ERRORS];
    int lowest[MAX_AXES], highest[MAX_AXES]; /* of the wrong elements' indices */
};

/* Only a NaN matches a `want` of NaN, and a NaN matches nothing else. */
void compare(struct comparison *c, struct element element);
/* Reports any wrong elements, or that nothing was compared. */
void conclude(const struct comparison *c);

void expect_same_bits(const char *name, const void *got, const void *want, size_t n_words);

/* Of rounding to int8 with a scale that maps the greatest of `values` to 127. */
double int8_rounding_variance(const double *values, int count);

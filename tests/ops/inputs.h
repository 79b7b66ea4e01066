/* Random inputs to a matmul, with their FP64 oracle. Rows repeat a few patterns, as the weights' do. */
#pragma once

#include "kernels/ops.h"

enum { INPUT_PATTERNS = 19 };

enum activations {
    ORDINARY,      /* with a magnitude that changes from one 32 columns to the next */
    WHOLE_NUMBERS, /* times a power of two; they round to int8 without loss */
    NEAR_1E5,
    WITH_OUTLIERS, /* a few values near 1e5 */
    WITH_ZEROS,    /* whole rows, and runs of 256 columns */
    WITH_NAN,      /* one value in some rows */
};

struct input_plan {
    int32_t n_rows, padding_rows, width;
    int32_t norm_width; /* 0: no norm */
    bool gated, picked;
    enum activation activation;
    int32_t x_gap, gate_gap;
    enum activations activations;
    int32_t scale_width; /* WHOLE_NUMBERS: columns that share the power of two */
};

struct test_input {
    struct input input; /* on the device */
    int n_patterns;
    double *formed;  /* [pattern][width] */
    int *pattern_of; /* [row] */
};

double oracle_activation(double value, double gate, enum activation activation);
/* These last until the trial ends. */
double *widened(const float *x, int width);
const double *oracle_rms(const double *x, const float *weights, int width, double epsilon);

struct test_input random_input(const struct input_plan *plan);
/* Valid until the next call. */
const char *describe_input(const struct input_plan *plan);

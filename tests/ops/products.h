/* What a product has beside its weights, at random: for one matrix, or for each of a stack. */
#pragma once

#include "tests/ops/weights.h"

enum { MAX_TESTED_ADAPTERS = 2 };

struct extras {
    float bias; /* its deviation; 0: none */
    bool scaled;
    int n_adapters;
    enum tensor_type adapter_type;
};

/* Every array is on the host, and goes by expert. */
struct test_product {
    struct product product; /* on the device, with no out */
    const struct weights *weights;
    const float *biases, *scales; /* zeros and ones, if the product has none */
    struct test_adapter {
        const struct weights *a, *b;
        const float *scales;
    } adapters[MAX_TESTED_ADAPTERS];
};

struct test_product random_product(const struct weights *stack, int count, struct extras extras);
/* Just enough for the adapters, or NULL without any. */
float *reduced_rows(struct extras extras, size_t n_rows);
/* Valid until the next call. */
const char *describe_extras(struct extras extras);

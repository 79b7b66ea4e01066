/* Runs one matmul and checks every output against the FP64 oracle. */
#pragma once

#include "tests/ops/inputs.h"
#include "tests/ops/products.h"

struct product_plan {
    enum tensor_type type;
    int32_t n_out; /* 0: no product */
    bool bias, accumulate, extreme_weights, is_late, scaled, adapted;
};

struct matmul_plan {
    struct input_plan input;
    struct product_plan products[MAX_PRODUCTS];
    enum tensor_type adapter_type;
    int32_t n_heads; /* the input's width is that of them all */
};

/* What a card needs for a matmul that may go by heads. */
void *matmul_scratch(const struct matmul_op *op);

void try_matmul(struct matmul_plan plan);

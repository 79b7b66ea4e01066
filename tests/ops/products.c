#include "tests/ops/products.h"

#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <stdio.h>

/* The first adapter's is the greatest, and the second's suits no vector load. */
static int32_t rank_of(struct extras extras, int adapter)
{
    return is_quantized(extras.adapter_type) ? 32 : adapter ? 3 : 16;
}

static float *of_either_sign(int count, float least)
{
    float *scales = random_range(count, least, 2 * least);
    for (int i = 0; i < count; i++)
        scales[i] *= random_below(2) ? 1.0F : -1.0F;
    return scales;
}

struct test_product random_product(const struct weights *stack, int count, struct extras extras)
{
    int32_t n_in = stack->matrix.n_in, n_out = stack->matrix.n_out;
    size_t n_biases = (size_t)count * n_out, scales_bytes = count * sizeof(float);
    struct test_product p = {
        .weights = stack,
        .biases = extras.bias ? random_normals(n_biases, extras.bias) : HOST_ARRAY(float, n_biases),
        .scales = extras.scaled ? of_either_sign(count, 1.3F) : random_range(count, 1, 1),
    };
    struct low_rank *terms = HOST_ARRAY(struct low_rank, extras.n_adapters);
    for (int i = 0; i < extras.n_adapters; i++) {
        struct test_adapter *adapter = &p.adapters[i];
        adapter->a = random_stack(extras.adapter_type, n_in, rank_of(extras, i), count);
        adapter->b = random_stack(extras.adapter_type, rank_of(extras, i), n_out, count);
        adapter->scales = of_either_sign(count, 6); /* so that a term weighs as much as the product */
        terms[i] = (struct low_rank){adapter->a->matrix, adapter->b->matrix,
                                     device_input(adapter->scales, scales_bytes)};
    }
    p.product = (struct product){
        .weight = stack->matrix,
        .bias = extras.bias ? device_input(p.biases, n_biases * sizeof(float)) : NULL,
        .scale = extras.scaled ? device_input(p.scales, scales_bytes) : NULL,
        .adapters = terms,
        .n_adapters = extras.n_adapters,
    };
    return p;
}

float *reduced_rows(struct extras extras, size_t n_rows)
{
    return extras.n_adapters ? device_output("reduced", n_rows * rank_of(extras, 0) * sizeof(float)) : NULL;
}

const char *describe_extras(struct extras extras)
{
    static char text[64];
    int length =
        snprintf(text, sizeof text, "%s%s", extras.bias ? " bias" : "", extras.scaled ? " scaled" : "");
    if (extras.n_adapters)
        snprintf(text + length, sizeof text - length, " with %d %s adapters", extras.n_adapters,
                 type_info(extras.adapter_type)->name);
    return text;
}

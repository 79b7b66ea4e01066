/* LoRA adapters. With its matrices A and B of rank r, each adds strength · (alpha / r) · B (A x) to a product
 * W x. An alpha of 0 leaves the strength as the whole factor. */
#pragma once

#include "gguf/gguf.h"

struct adapter {
    struct gguf file;
    char *path;
    float strength, alpha;
};

struct adapters {
    struct adapter *list;
    int32_t count, greatest_rank;
};

/* Opens a file and checks its keys against the model's architecture. Its tensors are checked when they are
 * bound. A failure leaves the adapters as they were. */
enum status adapters_add(struct adapters *adapters, const char *path, float strength,
                         const char *architecture, struct error *err);
void adapters_close(struct adapters *adapters); /* accepts a zeroed struct */

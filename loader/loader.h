/* Moves tensors from a file to devices. It knows no architecture. */
#pragma once

#include "gguf/gguf.h"
#include "kernels/ops.h"

enum { MAX_RUNS = 3 };

/* Picks rows from a tensor whose rows form groups of `period`: from `first` on, runs[0] rows of each group,
 * then the next runs[1] rows of each group, and so on. With a period of 0, it picks all rows in order. */
struct row_order {
    int32_t period, first, runs[MAX_RUNS];
};

static inline int32_t rows_of_a_group(struct row_order order)
{
    return order.runs[0] + order.runs[1] + order.runs[2];
}

struct upload {
    struct device *device;
    const struct gguf_tensor *tensor; /* NULL: floats that all equal the gain */
    struct row_order order;           /* of the rows of all the matrices, one after another */
    struct matrix matrix;             /* where it goes, with the file's type */
    int32_t n_stacked;                /* 1, unless `matrix` heads a stack, which is never as floats */
    bool as_floats;                   /* decoded to plain FP32 rows, instead of repacked */
    float gain;                       /* multiplies a tensor's; 0: none */
    bool transposes;                  /* floats: each group's one run becomes its columns */
};

struct load_settings {
    bool parallel; /* several threads a device, and all devices at once; otherwise one thread in all */
    /* May be NULL. Runs on the calling thread, and cancels the load with a nonzero result. */
    int32_t (*progress)(void *user, uint64_t done_bytes, uint64_t total_bytes);
    void *user;
};

/* The total that the progress counts up to. */
uint64_t count_file_bytes(const struct upload *uploads, size_t n_uploads);

/* A device's uploads are adjacent. Whatever the result, no work is left on any device. Memory for staging,
 * a few MiB a thread on the host and on the device, is held only during the call. */
enum status load_tensors(const struct upload *uploads, size_t n_uploads, const struct load_settings *settings,
                         struct error *err);

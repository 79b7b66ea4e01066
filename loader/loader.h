/* Moves tensors from a file to devices. It knows no architecture. */
#pragma once

#include "gguf/gguf.h"
#include "kernels/ops.h"

struct upload {
    struct device *device;
    const struct gguf_tensor *tensor;
    size_t offset;        /* of its first row, in the tensor */
    struct matrix matrix; /* where it goes, with the file's type and shape */
    bool as_floats;       /* decoded to plain FP32 rows, instead of repacked */
    int32_t n_stacked;    /* 1, unless `matrix` heads a stack, which is never as floats */
    size_t file_pitch;    /* from one of a stack's matrices to the next, in the file */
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

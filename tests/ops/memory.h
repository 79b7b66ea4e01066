/* Host and device memory that lasts until the trial ends. Copies are finished when they return. */
#pragma once

#include <stddef.h>

/* Bytes of 0xff are a NaN in every float format, and not the NaN that arithmetic makes. */
enum { POISON = 0xff, POISON_BYTES = 1 << 20 };

void *host_zeros(size_t bytes);
#define HOST_ARRAY(type, count) ((type *)host_zeros((size_t)(count) * sizeof(type)))
void *pinned_memory(size_t bytes);

/* Has no guards, so that a sanitizer sees a read past its end. */
void *device_input(const void *host, size_t bytes);
const float *device_floats(const float *values, size_t count);
/* Poisoned, between guards that are checked when the trial ends. */
void *device_output(const char *name, size_t bytes);
/* Likewise, but zeroed. */
void *device_zeros(const char *name, size_t bytes);
/* Likewise, but only the padding is poisoned. */
float *padded_input(const float *rows, size_t n_rows, size_t max_rows, size_t width);

void poison_device(void *memory, size_t bytes);
void write_device(void *to, const void *host, size_t bytes);
void *read_device(const void *from, size_t bytes);

/* Expects rows first_row to end_row of a host copy to be still poisoned. */
void expect_unwritten(const char *name, const void *rows, size_t first_row, size_t end_row, size_t row_bytes);

/* For the harness. */
void *make_poison(void);
void check_guards(void);
void free_trial_memory(void);

/* What the kernel benchmarks share. Any failure ends the program with a message. */
#pragma once

#include "kernels/ops.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

struct bench {
    struct device *device;
    struct queue *queue;
    const char *filter;
    double ceilings[N_UNITS]; /* 0 on the CPU */

    char name[96]; /* of the current case */
    int n_cases, n_buffers;
    void *buffers[32];
};

void require_ok(enum status status, const struct error *err);
void open_bench(struct bench *bench, bool on_cpu, const char *filter);
void close_bench(struct bench *bench);

/* Frees the last case's memory, and says whether the filter wants this one. */
__attribute__((format(printf, 2, 3))) bool begin_case(struct bench *bench, const char *name, ...);

/* Device memory that lasts for the case. */
void *device_zeros(struct bench *bench, size_t bytes);
void *device_copy_of(struct bench *bench, const void *host, size_t bytes);
float *device_normals(struct bench *bench, size_t count, float deviation);
void *device_random_blocks(struct bench *bench, enum tensor_type type, size_t bytes);

/* Sequences with n_rows each from `position`, in slots 0, 1 and so on. Each samples a token. */
struct step device_step(struct bench *bench, int32_t n_spans, int32_t n_rows, int32_t position,
                        struct sampling sampling);
struct page_table device_pages(struct bench *bench, int32_t n_slots, int32_t pages_per_slot);

/* Launches take turns on enough copies of their data that none finds it in the L2 cache. */
struct copies {
    char *memory;
    size_t pitch;
    int count;
};

struct copies device_copies(struct bench *bench, size_t bytes_each);
struct copies copies_read_in_part(struct bench *bench, size_t bytes_each, size_t bytes_read);

static inline void *copy_at(struct copies copies, int index)
{
    return copies.memory + index * copies.pitch;
}

struct work {
    void (*enqueue)(struct queue *queue, const void *context, int copy);
    const void *context;
    int n_copies;
    /* Of one launch: what the mathematics needs, and not what a kernel may add. */
    double operations, bytes;
    enum unit instruction; /* N_UNITS for work that has no ceiling here */
};

/* Times the work in a replayed graph, and prints the case's line. */
void measure(struct bench *bench, const struct work *work);
void measure_ceilings(struct bench *bench);
void print_heading(const struct bench *bench);

void bench_matmul(struct bench *bench);
void bench_experts(struct bench *bench);
void bench_tensor_route(struct bench *bench);
void bench_attention(struct bench *bench);
void bench_delta_net(struct bench *bench);
void bench_sample(struct bench *bench);

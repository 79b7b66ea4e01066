/* The device half of the seam between the engine and its back ends: memory, ordered queues, events and
 * graphs. Work on a queue runs later, in order. Its arguments are copied when it is enqueued, but the memory
 * that they point to is read when it runs. A queue belongs to one thread at a time; it remembers its first
 * failure and reports that at every later wait, so enqueuing needs no checks. */
#pragma once

#include "gguf/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct event;
struct graph;

/* Kernels worth counting in a report. */
#define KERNELS(X)                                                                                           \
    X(matmul_dp4a)                                                                                           \
    X(matvec_dp4a)                                                                                           \
    X(matmul_float)                                                                                          \
    X(matmul_tensor) X(attention_mma) X(attention_prefill) X(attention_decode) X(delta_net) X(experts)

enum tally {
#define X(name) TALLY_##name,
    KERNELS(X)
#undef X
        TALLY_FUSED, /* matmuls that also formed their input */
    N_TALLIES,
};

/* Back ends extend this struct and the next. */
struct device {
    const struct device_api *api;
    const struct op_table *ops;
    bool is_card;
    bool has_no_link; /* its memory is the host's */
    char name[16], description[256];
    int n_cores; /* SMs or threads */
    int compute_capability;
    /* Only a card has these. */
    int index; /* CUDA's number for it */
    char pci_address[16];
    char driver[64];       /* its version, and the newest CUDA that it runs */
    bool has_large_graphs; /* the driver takes 64 KB of the card for each kernel of a graph */
    bool needs_compiling;  /* the build has no machine code for it, so the driver compiles our PTX */
};

struct queue {
    struct device *device;
    uint64_t tallies[N_TALLIES]; /* of what was enqueued or captured; a replay adds nothing */
};

struct device_api {
    void (*close)(struct device *device);
    enum status (*memory)(struct device *device, size_t *free_bytes, size_t *total_bytes, struct error *err);

    /* Aligned to 256 bytes, with undefined contents. Every function that frees accepts NULL. */
    enum status (*allocate)(struct device *device, void **memory, size_t bytes, struct error *err);
    void (*release)(struct device *device, void *memory);
    /* Host memory that every device of this back end can copy to and from while the host goes on. */
    enum status (*allocate_pinned)(struct device *device, void **memory, size_t bytes, struct error *err);
    void (*release_pinned)(struct device *device, void *memory);

    enum status (*queue_open)(struct device *device, struct queue **queue, struct error *err);
    void (*queue_close)(struct queue *queue); /* finishes its work first; not for NULL */
    enum status (*queue_wait)(struct queue *queue, struct error *err);

    /* With host memory that is not pinned, the call may block. */
    void (*upload)(struct queue *queue, void *to, const void *host, size_t bytes);
    void (*download)(struct queue *queue, void *host, const void *from, size_t bytes);
    void (*copy)(struct queue *queue, void *to, const void *from, size_t bytes);
    void (*zero)(struct queue *queue, void *memory, size_t bytes);

    /* A thread that waits for an event sleeps, since a mining rig has more of those than cores. For a busy
     * event it may spin, and so goes on sooner. */
    enum status (*event_open)(struct device *device, struct event **event, struct error *err);
    enum status (*busy_event_open)(struct device *device, struct event **event, struct error *err);
    void (*event_close)(struct device *device, struct event *event);
    void (*event_record)(struct queue *queue, struct event *event);
    /* Both wait for the latest record, if there was one: the queue's later work, or the calling thread,
     * which learns of any failure that the recording queue had by then. */
    void (*queue_await)(struct queue *queue, struct event *event);
    enum status (*event_wait)(struct device *device, struct event *event, struct error *err);

    /* One thread calls both. In between, operations and device-to-device copies are stored and not run. The
     * end gives ERR_CANCELLED, and leaves the queue sound, if another thread has spoilt the capture. It
     * also leaves it sound with ERR_MEMORY. */
    void (*capture_begin)(struct queue *queue);
    enum status (*capture_end)(struct queue *queue, struct graph **graph, struct error *err);
    void (*graph_replay)(struct queue *queue, struct graph *graph);
    void (*graph_close)(struct device *device, struct graph *graph); /* replays in flight still finish */
};

/* n_threads 0: one a core. Each call makes a separate virtual device. */
enum status cpu_open(struct device **device, int n_threads, struct error *err);

/* With the file cache that the kernel would give up, and within the limits of the process's cgroups. */
size_t host_free_bytes(void);

/* Fails, with the reason and the remedy, unless there is at least one card. */
enum status cuda_count(int *n_cards, struct error *err);
/* ERR_UNSUPPORTED, with the reason, is a card that cannot run our kernels. */
enum status cuda_open(struct device **device, int index, struct error *err);
/* The same in a private CUDA context, for a card that may go unused. cuda_open takes the primary context,
 * which the runtime then holds, with some 300 MiB, until the process ends. */
enum status cuda_survey(struct device **device, int index, struct error *err);

/* For their checks and sizes, which need no device or driver. CUDA's is NULL in a build without it. */
const struct op_table *cpu_operations(void);
const struct op_table *cuda_operations(void);

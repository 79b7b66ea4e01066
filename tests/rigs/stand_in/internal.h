/* The books that the stand-in's files share. One lock protects them. */
#pragma once

#include "tests/rigs/stand_in/stand_in.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>

enum kind { CONTEXT, MEMORY, PINNED, STREAM, EVENT, GRAPH, EXECUTABLE, BLAS };

/* One thing that a stream does. */
struct work {
    double seconds;
    bool is_kernel, is_gemm;
    uint64_t *total, *clock; /* of a lap */
    void *to;
    const void *from; /* NULL: zeros */
    size_t bytes;
};

/* A handle is the address of one of these, except that memory goes by `start`. */
struct object {
    struct object *next;
    enum kind kind;
    struct object *context;
    struct card *card;
    char *start;
    size_t bytes;          /* that it takes of its card, or of what can be pinned */
    struct object *graph;  /* into which a stream or an event is being captured */
    struct object *stream; /* where a graph began, an event was recorded, or cuBLAS runs */
    struct work *nodes;
    size_t n_nodes;
    bool is_invalid;      /* a graph whose capture has been spoilt */
    bool has_loose_work;  /* a captured stream's, that no other stream has waited for */
    bool has_failed_wait; /* a stream whose last wait was the failing call */
    int n_references;     /* to a primary context */
    bool is_held_by_runtime;
};

/* Takes the lock until the function returns, counts the call, and declares its `code`. A call on a card needs
 * a current context. */
#define BEGIN_CALL(is_on_card)                                                                               \
    __attribute__((cleanup(end_call))) cudaError_t code = begin_cuda_call(__func__, is_on_card)
cudaError_t begin_cuda_call(const char *name, bool is_on_card);
void end_call(const cudaError_t *code);
bool has_just_failed(void); /* whether this is the failing call */
cudaError_t misuse(const char *what);

extern struct object *objects;
extern _Thread_local struct object *own_capture;
struct object *current_context(void);

/* Belongs to the current context. NULL if the card lacks the bytes. */
struct object *make_object(enum kind kind, size_t bytes);
void drop_object(struct object *object);
/* NULL, and a misuse, unless the handle is live and the current context's. */
struct object *use_object(const void *handle, enum kind kind);
/* Even a call that fails gives the object back, since its caller can do no more. */
cudaError_t release_object(const void *handle, enum kind kind, cudaError_t code);
/* The device or pinned memory that holds an address, or NULL. */
struct object *memory_at(const void *address);
/* Whether all the bytes are device memory of the current context. Otherwise that is a misuse. */
bool use_memory(const void *start, size_t bytes);

/* Runs the work or captures it, unless `code` is a failure. */
cudaError_t submit_work(cudaStream_t stream, struct work work, cudaError_t code);

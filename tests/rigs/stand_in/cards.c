/* The stand-in's cards, their contexts and memory, and the books of what has been made on them. */
#include "tests/rigs/stand_in/internal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define GIB(n) ((size_t)(n) << 30)

const struct card_kind V100 = {"Tesla V100", 70, 80, 96, GIB(16), 31e12, 125e12, 46e12, 80e12},
                       CMP = {"CMP 100-210", 70, 68, 96, GIB(16), 24e12, 5e12, 35e12, 5.6e12},
                       PASCAL = {"GTX 1050", 61, 5, 48, GIB(2), 0, 0, 0, 0},
                       AMPERE = {"RTX 3090", 86, 82, 99, GIB(24), 36e12, 9e12, 55e12, 71e12},
                       H100 = {"H100", 90, 132, 227, GIB(80), 130e12, 17e12, 97e12, 480e12};

static const char *const kind_names[] = {"context", "device memory", "pinned memory",    "stream",
                                         "event",   "graph",         "executable graph", "cuBLAS handle"};

struct stand_in stand_in;
struct object *objects;
_Thread_local struct object *own_capture;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *call_name;
static _Thread_local struct object *context_stack[8]; /* [0] stays NULL */
static _Thread_local int depth;

/* ---- Calls ---- */

struct object *current_context(void)
{
    return context_stack[depth];
}

cudaError_t misuse(const char *what)
{
    if (!*stand_in.misuse)
        snprintf(stand_in.misuse, sizeof stand_in.misuse, "%s: %s", call_name, what);
    return cudaErrorInvalidValue;
}

bool has_just_failed(void)
{
    return stand_in.n_calls == stand_in.failing_call;
}

cudaError_t begin_cuda_call(const char *name, bool is_on_card)
{
    pthread_mutex_lock(&lock);
    call_name = name;
    struct object *context = is_on_card ? current_context() : NULL;
    if (is_on_card && !context) {
        fprintf(stderr, "%s: no context is current, so the runtime would make one on CUDA0\n", name);
        abort();
    }
    if (context && context->n_references && !context->is_held_by_runtime) {
        context->is_held_by_runtime = true;
        context->n_references++;
    }
    stand_in.n_calls++;
    cudaError_t code = stand_in.loses_card ? cudaErrorLaunchFailure : cudaErrorMemoryAllocation;
    if (!has_just_failed())
        return context && context->card->is_lost ? code : cudaSuccess;
    stand_in.failure =
        (struct failure){name, cudaGetErrorString(code), context ? (int)(context->card - stand_in.cards) : -1,
                         .was_for_graph = own_capture};
    if (context)
        context->card->is_lost = stand_in.loses_card;
    if (own_capture)
        own_capture->is_invalid = true;
    return code;
}

void end_call(const cudaError_t *code)
{
    (void)code;
    pthread_mutex_unlock(&lock);
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory"
           : error == cudaErrorLaunchFailure  ? "unspecified launch failure"
                                              : "an error that no test has asked for";
}

/* ---- Objects ---- */

static struct object *make_on(struct card *card, enum kind kind, size_t bytes)
{
    if (bytes > (kind == PINNED ? stand_in.pinnable_bytes : card->kind->bytes - card->used_bytes))
        return NULL;
    struct object *object = malloc(sizeof *object);
    if (!object)
        abort();
    *object =
        (struct object){objects, kind, kind == CONTEXT ? NULL : current_context(), card, .bytes = bytes};
    stand_in.pinnable_bytes -= kind == PINNED ? bytes : 0;
    card->used_bytes += kind == PINNED ? 0 : bytes;
    card->n_contexts += kind == CONTEXT;
    card->n_graphs += kind == EXECUTABLE;
    return objects = object;
}

struct object *make_object(enum kind kind, size_t bytes)
{
    return make_on(current_context()->card, kind, bytes);
}

void drop_object(struct object *object)
{
    for (struct object **link = &objects; *link;) {
        if ((*link)->context == object)
            misuse("the context still has objects");
        if (*link == object)
            *link = object->next;
        else
            link = &(*link)->next;
    }
    stand_in.pinnable_bytes += object->kind == PINNED ? object->bytes : 0;
    object->card->used_bytes -= object->kind == PINNED ? 0 : object->bytes;
    object->card->n_contexts -= object->kind == CONTEXT;
    object->card->n_graphs -= object->kind == EXECUTABLE;
    if (object->start)
        munmap(object->start, object->bytes);
    free(object->nodes);
    free(object);
}

struct object *use_object(const void *handle, enum kind kind)
{
    struct object *object = objects;
    while (object && (object->kind != kind || handle != (object->start ? (void *)object->start : object)))
        object = object->next;
    if (object && (kind == CONTEXT || object->context == current_context()))
        return object;
    char what[64];
    snprintf(what, sizeof what, "the %s %s", kind_names[kind],
             object ? "is another device's" : "does not exist");
    misuse(what);
    return NULL;
}

cudaError_t release_object(const void *handle, enum kind kind, cudaError_t code)
{
    stand_in.failure.was_release |= has_just_failed();
    struct object *object = use_object(handle, kind);
    if (object)
        drop_object(object);
    return code;
}

const char *find_leak(void)
{
    for (const struct object *object = objects; object; object = object->next)
        if (!object->is_held_by_runtime || object->n_references > 1)
            return kind_names[object->kind];
    return depth ? "current context" : NULL;
}

void install_cards(const struct card_kind *const *kinds)
{
    while (objects)
        drop_object(objects);
    stand_in = (struct stand_in){.driver_version = 13000, .pinnable_bytes = GIB(64)};
    for (int i = 0; i < MAX_CARDS; i++)
        stand_in.cards[i].kind = kinds[i];
}

/* ---- Cards ---- */

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = stand_in.driver_version;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    BEGIN_CALL(false);
    for (*count = 0; *count < MAX_CARDS && stand_in.cards[*count].kind;)
        ++*count;
    return code;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    BEGIN_CALL(false);
    const struct card_kind *kind = stand_in.cards[device].kind;
    *prop = (struct cudaDeviceProp){.major = kind->compute_capability / 10,
                                    .minor = kind->compute_capability % 10,
                                    .multiProcessorCount = kind->n_sms,
                                    .sharedMemPerBlockOptin = (size_t)kind->shared_kib << 10,
                                    .sharedMemPerMultiprocessor = (size_t)kind->shared_kib << 10,
                                    .pciBusID = 0x1a + device};
    snprintf(prop->name, sizeof prop->name, "%s", kind->name);
    return code;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    (void)device;
    if (attr != cudaDevAttrMpsEnabled || stand_in.driver_version < 12030)
        return cudaErrorInvalidValue;
    *value = stand_in.is_under_mps;
    return cudaSuccess;
}

/* ---- Contexts ---- */

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    BEGIN_CALL(false);
    *device = ordinal;
    return (CUresult)code;
}

/* The driver documents no failure of these two for a context that exists. */
CUresult cuCtxPushCurrent(CUcontext ctx)
{
    pthread_mutex_lock(&lock);
    call_name = __func__;
    context_stack[++depth] = use_object(ctx, CONTEXT);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    (void)pctx;
    if (!depth--)
        abort();
    return CUDA_SUCCESS;
}

static struct object *primary_context(CUdevice device)
{
    struct object *context = objects;
    while (context && (!context->n_references || context->card != &stand_in.cards[device]))
        context = context->next;
    return context;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    BEGIN_CALL(false);
    *flags = 0;
    *active = primary_context(dev) != NULL;
    return (CUresult)code;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    BEGIN_CALL(false);
    if (code)
        return (CUresult)code;
    struct object *context = primary_context(dev);
    context = context ? context : make_on(&stand_in.cards[dev], CONTEXT, CONTEXT_BYTES);
    if (!context)
        return CUDA_ERROR_OUT_OF_MEMORY;
    context->n_references++;
    *pctx = (CUcontext)context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    BEGIN_CALL(false);
    stand_in.failure.was_release |= has_just_failed();
    struct object *context = primary_context(dev);
    if (!context || context->n_references == context->is_held_by_runtime)
        return (CUresult)misuse("the context was not retained");
    if (!--context->n_references)
        drop_object(context);
    return (CUresult)code;
}

CUresult cuCtxCreate(CUcontext *pctx, unsigned flags, CUdevice dev)
{
    (void)flags;
    BEGIN_CALL(false);
    struct object *context = code ? NULL : make_on(&stand_in.cards[dev], CONTEXT, CONTEXT_BYTES);
    if (!context)
        return code ? (CUresult)code : CUDA_ERROR_OUT_OF_MEMORY;
    *pctx = (CUcontext)(context_stack[++depth] = context);
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext ctx)
{
    BEGIN_CALL(false);
    return (CUresult)release_object(ctx, CONTEXT, code);
}

/* ---- Memory ---- */

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    BEGIN_CALL(true);
    *total = current_context()->card->kind->bytes;
    *free = *total - current_context()->card->used_bytes;
    return code;
}

/* Pages that are never touched cost nothing, so a card may be larger than the host. */
static cudaError_t allocate(void **start, size_t bytes, enum kind kind, cudaError_t code)
{
    if (own_capture)
        return misuse("this thread is capturing");
    *start = NULL;
    if (code || !bytes)
        return code;
    struct object *memory = make_object(kind, bytes);
    if (!memory)
        return cudaErrorMemoryAllocation;
    *start = memory->start =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*start == MAP_FAILED)
        abort();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    BEGIN_CALL(true);
    return allocate(devPtr, size, MEMORY, code);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    BEGIN_CALL(true);
    return flags & cudaHostAllocPortable ? allocate(pHost, size, PINNED, code)
                                         : misuse("other cards cannot use it");
}

cudaError_t cudaFree(void *devPtr)
{
    BEGIN_CALL(true);
    stand_in.failure.was_release |= has_just_failed();
    return devPtr ? release_object(devPtr, MEMORY, code) : code;
}

cudaError_t cudaFreeHost(void *ptr)
{
    BEGIN_CALL(true);
    stand_in.failure.was_release |= has_just_failed();
    return ptr ? release_object(ptr, PINNED, code) : code;
}

struct object *memory_at(const void *address)
{
    struct object *memory = objects;
    while (memory && (!memory->start || (uintptr_t)address - (uintptr_t)memory->start >= memory->bytes))
        memory = memory->next;
    return memory;
}

bool use_memory(const void *start, size_t bytes)
{
    const struct object *memory = memory_at(start);
    if (!memory || memory->kind != MEMORY)
        return !misuse("the pointer is not to device memory");
    if ((const char *)start + bytes > memory->start + memory->bytes)
        return !misuse("the bytes pass the end of their allocation");
    return use_object(memory->start, MEMORY);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    BEGIN_CALL(true);
    const struct object *memory = memory_at(ptr);
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (memory) {
        attributes->type = memory->kind == MEMORY ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
        attributes->device = (int)(memory->card - stand_in.cards);
    }
    return code;
}

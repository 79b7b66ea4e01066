// A group of SMs is a green context. One can be current to only one thread, so it never is: the primary
// context stays current, and work reaches the group through the group's streams.
#include "kernels/cuda/backend.cuh"

#include <stdlib.h>

extern "C" {
#include "tests/support/cards/card.h"
}

struct sm_group {
    CUgreenCtx context;
};

#include <dlfcn.h>

namespace
{

constexpr int MAX_GROUPS = 64;

template <class Function, class... Args>
CUresult call_driver(const char *name, Args... args)
{
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (!function)
        return CUDA_ERROR_NOT_SUPPORTED;
    return reinterpret_cast<Function>(function)(args...);
}

#define DRIVER(function, ...) call_driver<decltype(&function)>(#function, __VA_ARGS__)

status check(CUresult code, error *err)
{
    return code ? fail(err, ERR_DEVICE, "making a group of SMs: %s", cudaGetErrorString(cudaError_t(code)))
                : STATUS_OK;
}

struct Booking {
    unsigned long long *busy_until, nanoseconds;
};

__device__ unsigned long long now()
{
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// A kernel, because the driver runs all streams' host functions on one thread, which would join the links.
__global__ void __launch_bounds__(1) hold(Booking booking)
{
    atomicMax(booking.busy_until, now());
    unsigned long long end = atomicAdd(booking.busy_until, booking.nanoseconds) + booking.nanoseconds;
    while (now() < end)
        __nanosleep(500);
}

} // namespace

status sm_group_open(sm_group **out, device *card, int index, int n_sms, error *err)
{
    Current current(card);
    CUdevice handle = static_cast<cuda_device *>(card)->handle;
    CUdevResource whole, groups[MAX_GROUPS];
    unsigned n_groups = MAX_GROUPS;
    if (check(DRIVER(cuDeviceGetDevResource, handle, &whole, CU_DEV_RESOURCE_TYPE_SM), err) ||
        check(DRIVER(cuDevSmResourceSplitByCount, groups, &n_groups, &whole, nullptr, 0U, unsigned(n_sms)),
              err))
        return err->status;
    if (index >= int(n_groups))
        return fail(err, ERR_DEVICE, "the card has only %u groups of %d SMs", n_groups, n_sms);

    auto *group = static_cast<sm_group *>(malloc(sizeof(sm_group)));
    if (!group)
        return fail(err, ERR_MEMORY, "out of memory for a group of SMs");
    CUdevResourceDesc description;
    if (check(DRIVER(cuDevResourceGenerateDesc, &description, &groups[index], 1U), err) ||
        check(DRIVER(cuGreenCtxCreate, &group->context, description, handle, CU_GREEN_CTX_DEFAULT_STREAM),
              err)) {
        free(group);
        return err->status;
    }
    card->n_cores = int(groups[index].sm.smCount);
    *out = group;
    return STATUS_OK;
}

void sm_group_close(sm_group *group)
{
    if (group)
        DRIVER(cuGreenCtxDestroy, group->context);
    free(group);
}

status sm_group_confine(const sm_group *group, queue *base, error *err)
{
    auto *queue = static_cast<cuda_queue *>(base);
    Current current(queue->device);
    CUstream confined;
    if (check(DRIVER(cuGreenCtxStreamCreate, &confined, group->context, CU_STREAM_NON_BLOCKING, 0), err))
        return err->status;
    cudaStreamDestroy(queue->stream);
    queue->stream = confined;
    return STATUS_OK;
}

void hold_card_queue(queue *queue, uint64_t *busy_until, uint64_t nanoseconds)
{
    launch(queue, hold, {1, 1}, Booking{reinterpret_cast<unsigned long long *>(busy_until), nanoseconds});
}

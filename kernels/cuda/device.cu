// The device table over the CUDA runtime.
#include "kernels/cuda/backend.cuh"

#include <stdio.h>
#include <stdlib.h>

struct event {
    cudaEvent_t handle;
    cudaError_t failure; // of the queue, when it recorded the event
};

pthread_rwlock_t cuda_capture_lock = PTHREAD_RWLOCK_INITIALIZER;

namespace
{

template <class Call>
void enqueue(queue *base, Call call)
{
    auto *queue = static_cast<cuda_queue *>(base);
    Current current(queue->device);
    cudaError_t code = call(queue->stream);
    if (queue->failure == cudaSuccess)
        queue->failure = code;
}

// Work that follows a failure is dropped. It would read garbage, or run at once if a capture could not begin.
template <class Call>
void enqueue_work(queue *queue, Call call)
{
    if (static_cast<cuda_queue *>(queue)->failure == cudaSuccess)
        enqueue(queue, call);
}

status memory(device *device, size_t *free_bytes, size_t *total_bytes, error *err)
{
    Current current(device);
    return check_cuda(device, cudaMemGetInfo(free_bytes, total_bytes), "reading its free memory", err);
}

status allocate(device *device, void **memory, size_t bytes, error *err)
{
    Current current(device);
    *memory = nullptr;
    return check_cuda(device, cudaMalloc(memory, bytes), "allocating memory", err);
}

void release(device *device, void *memory)
{
    Current current(device);
    cudaFree(memory);
}

status allocate_pinned(device *device, void **memory, size_t bytes, error *err)
{
    Current current(device);
    *memory = nullptr;
    cudaError_t code = cudaHostAlloc(memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    char doing[64];
    snprintf(doing, sizeof doing, "pinning %.1f MiB of host memory", double(bytes) / (1 << 20));
    return check_cuda(device, code, doing, err);
}

void release_pinned(device *device, void *memory)
{
    Current current(device);
    cudaFreeHost(memory);
}

// 0 is the lowest priority.
cudaError_t make_stream(cudaStream_t *stream, bool yields)
{
    return cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, yields ? 0 : -1);
}

status queue_open(device *device, queue **out, error *err)
{
    Current current(device);
    auto *queue = static_cast<cuda_queue *>(calloc(1, sizeof(cuda_queue)));
    if (!queue)
        return fail(err, ERR_MEMORY, "out of memory for a queue");
    queue->device = device;
    if (check_cuda(device, make_stream(&queue->stream, false), "making a stream", err)) {
        free(queue);
        return err->status;
    }
    *out = queue;
    return STATUS_OK;
}

void queue_close(queue *base)
{
    auto *queue = static_cast<cuda_queue *>(base);
    Current current(queue->device);
    cudaStreamSynchronize(queue->stream);
    cudaStreamDestroy(queue->stream);
    for (cudaStream_t branch : queue->branches)
        if (branch)
            cudaStreamDestroy(branch);
    if (queue->junction)
        cudaEventDestroy(queue->junction);
    free(queue);
}

status queue_wait(queue *queue, error *err)
{
    enqueue(queue, cudaStreamSynchronize);
    return check_cuda(queue->device, static_cast<cuda_queue *>(queue)->failure, "running its work", err);
}

template <cudaMemcpyKind direction>
void transfer(queue *queue, void *to, const void *from, size_t bytes)
{
    enqueue_work(queue,
                 [&](cudaStream_t stream) { return cudaMemcpyAsync(to, from, bytes, direction, stream); });
}

void zero(queue *queue, void *memory, size_t bytes)
{
    enqueue_work(queue, [&](cudaStream_t stream) { return cudaMemsetAsync(memory, 0, bytes, stream); });
}

template <bool Sleeps>
status event_open(device *device, event **out, error *err)
{
    Current current(device);
    auto *made = static_cast<event *>(calloc(1, sizeof(event)));
    if (!made)
        return fail(err, ERR_MEMORY, "out of memory for an event");
    unsigned flags = cudaEventDisableTiming | (Sleeps ? cudaEventBlockingSync : 0);
    if (check_cuda(device, cudaEventCreateWithFlags(&made->handle, flags), "making an event", err)) {
        free(made);
        return err->status;
    }
    *out = made;
    return STATUS_OK;
}

void event_close(device *device, event *event)
{
    Current current(device);
    if (event)
        cudaEventDestroy(event->handle);
    free(event);
}

void event_record(queue *queue, event *event)
{
    enqueue(queue, [&](cudaStream_t stream) { return cudaEventRecord(event->handle, stream); });
    event->failure = static_cast<cuda_queue *>(queue)->failure;
}

void queue_await(queue *queue, event *event)
{
    enqueue(queue, [&](cudaStream_t stream) {
        return event->failure ? event->failure : cudaStreamWaitEvent(stream, event->handle);
    });
}

status event_wait(device *device, event *event, error *err)
{
    Current current(device);
    cudaError_t code = cudaEventSynchronize(event->handle);
    return check_cuda(device, event->failure ? event->failure : code, "running its work", err);
}

void capture_begin(queue *queue)
{
    static_cast<cuda_queue *>(queue)->failure_before_capture = static_cast<cuda_queue *>(queue)->failure;
    pthread_rwlock_rdlock(&cuda_capture_lock);
    // Thread-local, so that an embedder's other threads can go on using CUDA.
    enqueue(queue, [](cudaStream_t stream) {
        return cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    });
}

// The upload takes the memory that the first replay otherwise would, when a failure could not be undone.
cudaError_t instantiate(graph **out, cudaGraph_t captured, cudaStream_t stream)
{
    cudaGraphExec_t executable;
    cudaError_t code =
        cudaGraphInstantiateWithFlags(&executable, captured, cudaGraphInstantiateFlagUseNodePriority);
    if (code)
        return code;
    code = cudaGraphUpload(executable, stream);
    if (code)
        cudaGraphExecDestroy(executable);
    else
        *out = reinterpret_cast<graph *>(executable);
    return code;
}

status capture_end(queue *base, graph **out, error *err)
{
    auto *queue = static_cast<cuda_queue *>(base);
    Current current(queue->device);
    cudaGraph_t captured = nullptr;
    cudaError_t code = cudaStreamEndCapture(queue->stream, &captured);
    pthread_rwlock_unlock(&cuda_capture_lock);
    *out = nullptr;
    bool was_sound = queue->failure_before_capture == cudaSuccess;
    // An embedder's thread does this by synchronizing the whole card.
    if (code == cudaErrorStreamCaptureInvalidated && was_sound &&
        queue->failure != cudaErrorMemoryAllocation) {
        queue->failure = cudaSuccess;
        return fail(err, ERR_CANCELLED, "%s: another thread interrupted a capture", queue->device->name);
    }
    code = queue->failure ? queue->failure : code;
    if (code == cudaSuccess)
        code = instantiate(out, captured, queue->stream);
    if (captured)
        cudaGraphDestroy(captured);
    queue->failure = was_sound && code == cudaErrorMemoryAllocation ? cudaSuccess : code;
    return check_cuda(queue->device, code, "capturing a graph", err);
}

void graph_replay(queue *queue, graph *graph)
{
    auto executable = reinterpret_cast<cudaGraphExec_t>(graph);
    enqueue_work(queue, [&](cudaStream_t stream) { return cudaGraphLaunch(executable, stream); });
}

void graph_close(device *device, graph *graph)
{
    Current current(device);
    if (graph)
        cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph));
}

struct Lap {
    uint64_t *total, *clock;
};

__global__ void __launch_bounds__(1) read_clock(Lap lap)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (lap.total)
        *lap.total += now - *lap.clock;
    *lap.clock = now;
}

void lap(queue *queue, uint64_t *total, uint64_t *clock)
{
    launch(queue, read_clock, {1, 1}, Lap{total, clock});
}

status check_matrix(const matrix *, error *)
{
    return STATUS_OK; // any whole number of blocks will do
}

const device_api API = {
    .close = cuda_close,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .queue_open = queue_open,
    .queue_close = queue_close,
    .queue_wait = queue_wait,
    .upload = transfer<cudaMemcpyHostToDevice>,
    .download = transfer<cudaMemcpyDeviceToHost>,
    .copy = transfer<cudaMemcpyDeviceToDevice>,
    .zero = zero,
    .event_open = event_open<true>,
    .busy_event_open = event_open<false>,
    .event_close = event_close,
    .event_record = event_record,
    .queue_await = queue_await,
    .event_wait = event_wait,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .graph_replay = graph_replay,
    .graph_close = graph_close,
};

const op_table OPS = {
    .check_attention = cuda_check_attention,
    .check_delta_net = cuda_check_delta_net,
    .check_sparsity = cuda_check_sparsity,
    .check_matrix = check_matrix,
    .matmul_scratch_bytes = cuda_matmul_scratch_bytes,
    .attention_scratch_bytes = cuda_attention_scratch_bytes,
    .index_scratch_bytes = cuda_index_scratch_bytes,
    .choices_bytes = cuda_choices_bytes,
    .experts_scratch_bytes = cuda_experts_scratch_bytes,
    .sample_scratch_bytes = cuda_sample_scratch_bytes,
    .matrix_bytes = cuda_matrix_bytes,
    .repack = cuda_repack,
    .convert_page = cuda_convert_page,
    .embed = cuda_embed,
    .form_input = cuda_form_input,
    .add_input = cuda_add_input,
    .rescale = cuda_rescale,
    .matmul = cuda_matmul,
    .experts = cuda_experts,
    .fetch_ahead = cuda_fetch_ahead,
    .rope_store = cuda_rope_store,
    .index = cuda_index,
    .attention = cuda_attention,
    .delta_net = cuda_delta_net,
    .inject = cuda_inject,
    .blend = cuda_blend,
    .ngram = cuda_ngram,
    .sample = cuda_sample,
    .follow = cuda_follow,
    .join = cuda_join,
    .sum_rows = cuda_sum_rows,
    .lap = lap,
    .card = cuda_card_ops(),
};

cudaError_t order_streams(cudaStream_t first, cudaStream_t second, cudaEvent_t event)
{
    cudaError_t code = cudaEventRecord(event, first);
    return code ? code : cudaStreamWaitEvent(second, event);
}

} // namespace

void launch_kernel(queue *queue, const void *kernel, Grid grid, const void *args)
{
    enqueue_work(queue, [&](cudaStream_t stream) {
        // Attributes belong to a device, so they are set here. A replay doesn't come this way.
        int carveout = static_cast<const cuda_device *>(queue->device)->carveout_percent;
        cudaError_t code =
            cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout);
        if (code == cudaSuccess && grid.shared_bytes > 48 << 10)
            code = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        int(grid.shared_bytes));
        void *arguments[] = {const_cast<void *>(args)};
        return code ? code
                    : cudaLaunchKernel(kernel, grid.blocks, grid.threads, arguments, grid.shared_bytes,
                                       stream);
    });
}

cudaStream_t fork_branch(queue *base, Branch branch)
{
    auto *queue = static_cast<cuda_queue *>(base);
    cudaStream_t &forked = queue->branches[branch];
    if (queue->stream == forked)
        return forked;
    enqueue(queue, [&](cudaStream_t stream) {
        cudaError_t code = forked ? cudaSuccess : make_stream(&forked, branch == LATE_BRANCH);
        if (!code && !queue->junction)
            code = cudaEventCreateWithFlags(&queue->junction, cudaEventDisableTiming);
        if (!code)
            code = order_streams(stream, forked, queue->junction);
        queue->is_forked[branch] = !code;
        return code;
    });
    return queue->is_forked[branch] ? forked : queue->stream;
}

void join_branch(queue *base, Branch branch)
{
    auto *queue = static_cast<cuda_queue *>(base);
    cudaStream_t forked = queue->branches[branch];
    if (!queue->is_forked[branch] || queue->stream == forked)
        return;
    enqueue(queue, [&](cudaStream_t stream) { return order_streams(forked, stream, queue->junction); });
    queue->is_forked[branch] = false;
}

status check_cuda(const device *device, cudaError_t code, const char *doing, error *err)
{
    if (code == cudaSuccess)
        return STATUS_OK;
    if (code == BLAS_FAILED)
        return fail(err, ERR_DEVICE, "%s: cuBLAS refused a matmul; the route dp4a does without it",
                    device->name);
    status kind = code == cudaErrorMemoryAllocation ? ERR_MEMORY : ERR_DEVICE;
    return fail(err, kind, "%s: %s: %s", device->name, doing, cudaGetErrorString(code));
}

const device_api *cuda_device_api()
{
    return &API;
}

const op_table *cuda_operations()
{
    return &OPS;
}

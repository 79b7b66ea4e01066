// What the CUDA back end's files share on the host: its handles, launching, and the operations.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <pthread.h>

extern "C" {
#include "kernels/ops.h"
}

constexpr size_t VOLTA_SHARED_BYTES = 96 << 10; // of one SM

struct cuda_device : device {
    CUdevice handle;
    CUcontext context;
    bool is_under_mps;
    int carveout_percent; // holds a later chip to Volta's shared memory
    decltype(&cuCtxPushCurrent) push_context;
    decltype(&cuCtxPopCurrent) pop_context;
    decltype(&cuDevicePrimaryCtxRelease) release_context; // one of these two is set
    decltype(&cuCtxDestroy) destroy_context;
};

constexpr cudaError_t BLAS_FAILED = cudaErrorApiFailureBase; // which CUDA itself no longer returns

// A branch runs beside the queue's own stream. One copies the next layer's experts, and one has small kernels
// that would leave most of the card idle, or can fill the last wave of a large one. The third has late
// products, whose blocks only get the room that all other kernels leave.
enum Branch { FETCH_BRANCH, SIDE_BRANCH, LATE_BRANCH, N_BRANCHES };

struct cuda_queue : queue {
    cudaStream_t stream;
    cudaError_t failure; // the first
    cudaError_t failure_before_capture;
    // Made at their first use, since few queues fork, and streams share the card's few hardware queues.
    cudaStream_t branches[N_BRANCHES];
    cudaEvent_t junction;
    bool is_forked[N_BRANCHES];
};

// Synchronizing a whole card spoils every capture on it, and fails too. So captures share this lock, and such
// a call takes it alone. It is the process's, since each model opens a card for itself.
extern pthread_rwlock_t cuda_capture_lock;

// Makes a device current for a scope, and then gives the thread back as it was.
class Current
{
    const cuda_device *card;

  public:
    explicit Current(const device *base) : card(static_cast<const cuda_device *>(base))
    {
        card->push_context(card->context);
    }
    ~Current() { card->pop_context(nullptr); }
};

struct Grid {
    dim3 blocks, threads;
    size_t shared_bytes = 0;
};

void launch_kernel(queue *queue, const void *kernel, Grid grid, const void *args);
cudaStream_t fork_branch(queue *queue, Branch branch);
void join_branch(queue *queue, Branch branch); // if it is forked

// What `work` enqueues follows the queue's work so far, and runs beside what comes before the join. Within a
// branch's own work, forking and joining it do nothing.
template <class Work>
void run_on_branch(queue *base, Branch branch, Work work)
{
    auto *queue = static_cast<cuda_queue *>(base);
    cudaStream_t stream = queue->stream;
    queue->stream = fork_branch(queue, branch);
    work();
    queue->stream = stream;
}

template <class Args>
void launch(queue *queue, void (*kernel)(Args), Grid grid, const Args &args)
{
    launch_kernel(queue, reinterpret_cast<const void *>(kernel), grid, &args);
}

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b)
{
    return (a + b - 1) / b;
}

status check_cuda(const device *device, cudaError_t code, const char *doing, error *err);
void cuda_close(device *device);
const device_api *cuda_device_api();
const card_ops *cuda_card_ops();
status cuda_check_attention(const attention_shape *shape, error *err);
status cuda_check_delta_net(const delta_shape *shape, error *err);
status cuda_check_sparsity(const attention_shape *attention, const attention_shape *index, sparsity sparsity,
                           error *err);
size_t cuda_index_scratch_bytes(int32_t max_rows, int32_t max_blocks);
size_t cuda_matmul_scratch_bytes(int32_t max_rows, int32_t width);
size_t cuda_attention_scratch_bytes(const device *device, const attention_shape *shape, int32_t max_rows);
size_t cuda_choices_bytes(const experts_shape *shape, int32_t max_rows);
size_t cuda_experts_scratch_bytes(const experts_shape *shape, int32_t max_rows);
size_t cuda_sample_scratch_bytes(int32_t max_spans, int32_t max_outputs, int32_t n_vocab);
size_t cuda_matrix_bytes(const matrix *matrix);
void cuda_repack(queue *queue, const matrix *matrix, const void *file_rows, int32_t first_row,
                 int32_t n_rows);
void cuda_embed(queue *queue, const embed_op *op);
void cuda_form_input(queue *queue, float *out, const input *input);
void cuda_add_input(queue *queue, float *out, const input *input, const float *scale);
void cuda_rescale(queue *queue, const rescale_op *op);
void cuda_matmul(queue *queue, const matmul_op *op);
void cuda_experts(queue *queue, const experts_op *op);
void cuda_fetch_ahead(queue *queue, const experts_op *op);
void cuda_rope_store(queue *queue, const rope_store_op *op);
void cuda_index(queue *queue, const index_op *op);
void store_index_keys(queue *queue, const rope_store_op &op);
void cuda_inject(queue *queue, const inject_op *op);
void cuda_blend(queue *queue, const blend_op *op);
void cuda_ngram(queue *queue, const ngram_op *op);
void cuda_attention(queue *queue, const attention_op *op);
void cuda_delta_net(queue *queue, const delta_net_op *op);
void cuda_sample(queue *queue, const sample_op *op);
void cuda_follow(queue *queue, const follow_op *op);
void cuda_join(queue *queue, const join_op *op);
void cuda_sum_rows(queue *queue, const sum_rows_op *op);
void cuda_convert_page(const page_conversion *conversion);

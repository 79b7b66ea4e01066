// Kernels that do nothing but issue one instruction, or read memory.
#include <cuda_runtime.h>

extern "C" {
#include "tools/kernel_bench/ceilings.h"
}

namespace
{

constexpr int THREADS = 256, BLOCKS_PER_SM = 4, WAVES = 2;
constexpr int CHAINS = 16, ROUNDS = 4096; // the chains are independent, so no instruction waits for another
constexpr size_t READ_BYTES = size_t(2) << 30;
constexpr int READS_IN_FLIGHT = 4;

template <ceiling Instruction>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) issue(unsigned *sink, unsigned seed)
{
    unsigned a = seed * (threadIdx.x + 1), b = ~a, sums[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++)
        sums[chain] = chain;
#pragma unroll 16
    for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
        for (unsigned &sum : sums) {
            if constexpr (Instruction == CEILING_DP4A)
                asm volatile("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
            else if constexpr (Instruction == CEILING_HFMA2)
                asm volatile("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
            else
                asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
        }
    }
    unsigned mixed = 0;
    for (unsigned sum : sums)
        mixed ^= sum;
    sink[blockIdx.x * THREADS + threadIdx.x] = mixed;
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) read_all(unsigned *sink, const uint4 *words)
{
    words += size_t(blockIdx.x) * READS_IN_FLIGHT * THREADS + threadIdx.x;
    unsigned mixed = 0;
#pragma unroll
    for (int i = 0; i < READS_IN_FLIGHT; i++) {
        uint4 word = words[i * THREADS];
        mixed ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (mixed == 1) // never, but the compiler must load the words to know
        *sink = mixed;
}

// A ceiling is the best of several runs.
template <class Launch>
double least_seconds(Launch launch)
{
    cudaEvent_t start, end;
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    float least = INFINITY;
    for (int run = 0; run < 12; run++) {
        float milliseconds = INFINITY;
        launch(); // keeps the card busy while the timed launch is submitted
        cudaEventRecord(start);
        launch();
        cudaEventRecord(end);
        cudaEventSynchronize(end);
        cudaEventElapsedTime(&milliseconds, start, end);
        least = fminf(least, milliseconds);
    }
    cudaEventDestroy(start);
    cudaEventDestroy(end);
    return least * 1e-3;
}

template <ceiling Instruction>
double issue_rate(unsigned *sink, int n_sms, int operations_each)
{
    int blocks = n_sms * BLOCKS_PER_SM * WAVES;
    double operations = double(blocks) * THREADS * CHAINS * ROUNDS * operations_each;
    return operations / least_seconds([&] { issue<Instruction><<<blocks, THREADS>>>(sink, 77); });
}

} // namespace

status measure_ceilings(double rates[N_CEILINGS], error *err)
{
    int n_sms;
    unsigned *memory;
    if (cudaDeviceGetAttribute(&n_sms, cudaDevAttrMultiProcessorCount, 0) == cudaSuccess &&
        cudaMalloc(&memory, READ_BYTES) == cudaSuccess) {
        rates[CEILING_DP4A] = issue_rate<CEILING_DP4A>(memory, n_sms, 8);
        rates[CEILING_HFMA2] = issue_rate<CEILING_HFMA2>(memory, n_sms, 4);
        rates[CEILING_FFMA] = issue_rate<CEILING_FFMA>(memory, n_sms, 2);
        cudaMemset(memory, 0x5a, READ_BYTES);
        constexpr int blocks = READ_BYTES / sizeof(uint4) / READS_IN_FLIGHT / THREADS;
        auto *words = reinterpret_cast<const uint4 *>(memory);
        rates[CEILING_READ] =
            READ_BYTES / least_seconds([&] { read_all<<<blocks, THREADS>>>(memory, words); });
        cudaFree(memory);
    }
    cudaError_t code = cudaGetLastError();
    return code ? fail(err, ERR_DEVICE, "measuring the ceilings: %s", cudaGetErrorString(code)) : STATUS_OK;
}

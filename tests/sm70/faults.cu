// One kernel for each fault that tools/quality/check_sm70.py must find, and two that it must pass.
template <int Floats>
__device__ void reverse(float *x)
{
    __shared__ float staged[Floats];
    staged[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = staged[Floats - 1 - threadIdx.x];
}

__global__ void __launch_bounds__(32) plain(float *x)
{
    x[threadIdx.x] = 1;
}

__global__ void __launch_bounds__(128, 3) just_fits(float *x)
{
    reverse<8192>(x);
}

__global__ void __launch_bounds__(128, 3) too_much_shared(float *x)
{
    reverse<8193>(x);
}

__global__ void unbounded(float *x)
{
    x[threadIdx.x] = 1;
}

__global__ void __launch_bounds__(32) indexes_an_array(float *x, const int *index)
{
    float values[64] = {};
    for (int i = 0; i < index[0]; i++)
        values[index[i]] += x[i];
    x[0] = values[index[1]];
}

__global__ void __launch_bounds__(32) uses_tensor_cores(unsigned *x)
{
    asm("mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {%0,%1,%2,%3}, {%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
        : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
        : "r"(x[4]));
}

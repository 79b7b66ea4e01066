// The kinds of kernel behind the matmul operation. Each DP4A kernel runs all of op's products in one
// launch, and finds ActivationTiles in op.scratch, unless it has few rows.
#pragma once

#include "kernels/cuda/activations.cuh"

#include <algorithm>

constexpr int NO_EXPERT = -1;

// If `experts` is set, each weight heads a stack, and rows take expert experts[row / group_rows] of it. A
// group is a tile of the GEMM. Or else it is one or two rows for the GEMV, and padding has
// NO_EXPERT.
struct ExpertMap {
    int32_t *experts;
    int32_t *frames; // [group]: where in the stack its weights are, which only an expert cache changes
    int group_rows;
    size_t pitch;          // of every stack, in an expert cache's frames; otherwise 0
    int n_used;            // the choices of one of the step's rows
    const int32_t *sizes;  // [group]: its rows that are not fillers
    const int32_t *places; // [choice]: its grouped row. If set, each of the step's rows is rounded only once
    int max_step_rows;
};

// The GEMV then forms its own input.
inline bool has_few_rows(const matmul_op &op, ExpertMap map)
{
    return map.experts ? map.group_rows == 1 : op.input.max_rows <= NARROW_ROWS;
}

// Experts always go this way, since cuBLAS would need their counts of rows on the host.
void run_matmul_without_blas(queue *queue, const matmul_op &op, ExpertMap map);
// Follows the products themselves.
void add_adapters(queue *queue, const matmul_op &op, ExpertMap map);

inline bool has_adapters(const matmul_op &op)
{
    return std::any_of(op.products, op.products + op.n_products, [](auto &to) { return to.n_adapters; });
}

// Whose input a weight's row takes, as a row of an x that has one head a row.
class Heads
{
    int count, outputs_each;

  public:
    Heads(const matmul_op &op)
        : count(max(1, op.n_heads)), outputs_each(op.n_heads > 1 ? op.products[0].weight.n_out / count : 0)
    {
    }

    __device__ __forceinline__ int input_of(int row, int output) const
    {
        return outputs_each ? row * count + output / outputs_each : row;
    }
};

void run_matvec_dp4a(queue *queue, const matmul_op &op, ExpertMap map);

// Where several blocks share a tile of the GEMM, they meet here. It follows the ActivationTiles in scratch
// memory, and the kernel that writes those zeroes n_arrived.
struct Partials {
    static constexpr int MAX_BLOCKS = 768;
    unsigned n_arrived[MAX_BLOCKS];
    float4 sums[MAX_BLOCKS][TILE_ROWS * TILE_OUTPUTS / 4];
};

// The products are of one type. A launch takes the blocks of `partials` from n_taken on, since it may run
// beside earlier ones.
bool matmul_dp4a_is_faster(const device *device, const matmul_op &op);
void run_matmul_dp4a(queue *queue, const matmul_op &op, ExpertMap map, Partials *partials, int &n_taken);

// Likewise of one type. It forms the input itself.
void run_matmul_float(queue *queue, matmul_op op, ExpertMap map);

bool suits_tensor_cores(const matrix &weight);
void run_matmul_tensor(queue *queue, const matmul_op &op);

// Finds an expert's weights in each product's stack.
class Stacks
{
    size_t pitches[MAX_PRODUCTS] = {};

  public:
    Stacks(const matmul_op &op, ExpertMap map)
    {
        for (int i = 0; i < op.n_products; i++)
            pitches[i] = map.pitch ? map.pitch : stack_pitch(cuda_matrix_bytes(&op.products[i].weight));
    }

    __device__ __forceinline__ matrix weight(const matmul_op &op, int index, int frame) const
    {
        matrix weight = op.products[index].weight;
        weight.data = static_cast<char *>(weight.data) + frame * pitches[index];
        return weight;
    }
};

// Numbers the groups of outputs through all the products.
class OutputGroups
{
    int firsts[MAX_PRODUCTS];

  public:
    int count = 0;

    OutputGroups(const matmul_op &op, int group_size)
    {
        for (int i = 0; i < MAX_PRODUCTS; i++) {
            firsts[i] = count;
            count += i < op.n_products ? ceil_div(op.products[i].weight.n_out, group_size) : 0;
        }
    }

    // The index of the product that holds a group, whose number then counts within that product.
    __device__ __forceinline__ int find(int &group) const
    {
        int index = 0;
        for (int i = 1; i < MAX_PRODUCTS; i++)
            index += group >= firsts[i];
        group -= firsts[index];
        return index;
    }
};

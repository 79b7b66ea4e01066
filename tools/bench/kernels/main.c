/* Times each operation by itself, and gives its share of what the card can do. */
#include "tools/bench/kernels/bench.h"

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    bool on_cpu = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    const char *filter = argc > 1 + on_cpu ? argv[1 + on_cpu] : "";
    if (argc > 2 + on_cpu || filter[0] == '-') {
        fputs("usage: bench_kernels [--cpu] [FILTER]\n"
              "Runs on the first card. A filter matches any part of a name, and may hold * and |: "
              "'gem?/Q4_K|D256'\n"
              "Names begin with gemm, gemv, sweep, experts, copy, expand, tensor, prefill, decode,\n"
              "rope_store, index, sparse, delta_net or sample.\n",
              stderr);
        return 2;
    }
    struct bench bench;
    open_bench(&bench, on_cpu, filter);
    if (!on_cpu)
        measure_ceilings(&bench);
    print_heading(&bench);
    bench_matmul(&bench);
    bench_experts(&bench);
    if (!on_cpu)
        bench_tensor_route(&bench);
    bench_attention(&bench);
    bench_delta_net(&bench);
    bench_sample(&bench);
    close_bench(&bench);
    if (!bench.n_cases)
        fprintf(stderr, "bench_kernels: no case matches '%s'\n", filter);
    return !bench.n_cases;
}

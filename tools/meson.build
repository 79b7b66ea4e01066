executable('voltaic-logits', 'voltaic_logits.c', include_directories: root, dependencies: library_dep)
executable('bench_offload', 'bench_offload.c', include_directories: root, dependencies: library_dep)

executable('bench_kernels',
  'kernel_bench/attention.c',
  'kernel_bench/bench.c',
  'kernel_bench/delta_net.c',
  'kernel_bench/experts.c',
  'kernel_bench/main.c',
  'kernel_bench/matmul.c',
  'kernel_bench/measure.c',
  'kernel_bench/sample.c',
  include_directories: root,
  dependencies: library_dep)

nvcc_host = run_command(meson.project_source_root() / 'tools/host-compiler', nvcc_path, check: true).stdout().strip()

# nvcc runs as a plain command: Meson's CUDA support would take the first one on PATH, often CUDA 13's.
# Every chip gets the same compute_70 PTX. With no exceptions or guarded statics, no C++ runtime is needed.
compile_cuda = generator(find_program(nvcc_path),
  output: '@BASENAME@.o',
  depfile: '@BASENAME@.d',
  arguments: [
    '-ccbin', nvcc_host, '-std=c++17', '-O3', '-Wno-deprecated-gpu-targets',
    '-gencode', 'arch=compute_70,code=[sm_70,sm_90,compute_70]',
    '-Xcompiler', '-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-Wall',
    '-I', meson.project_source_root(), '-MD', '-MF', '@DEPFILE@', '@EXTRA_ARGS@', '-c', '@INPUT@', '-o', '@OUTPUT@',
  ])

cuda_objects = [compile_cuda.process(
  'attention.cu',
  'attention_decode.cu',
  'attention_mma.cu',
  'attention_prefill.cu',
  'attention_strips.cu',
  'blas.cu',
  'card.cu',
  'device.cu',
  'drafts.cu',
  'expert_cache.cu',
  'experts.cu',
  'index.cu',
  'matmul_dp4a.cu',
  'matmul_tensor.cu',
  'open.cu',
  'plain_page.cu',
  'rope_store.cu',
  'rows.cu',
  'sample.cu',
  'streams.cu',
  'sum_rows.cu',
  'weights.cu',
)]

# These have several copies of one row's arithmetic, which must round alike. So only an fmaf() is fused.
cuda_objects += compile_cuda.process('delta_net.cu', 'experts_narrow.cu', 'matmul.cu', 'matmul_float.cu', 'matvec_dp4a.cu',
  extra_args: '-fmad=false')

fs = import('fs')
toolkit = fs.parent(fs.parent(nvcc_path))
lib_dirs = [toolkit / 'lib64', toolkit / 'targets/x86_64-linux/lib']
cuda_includes = ['-isystem', toolkit / 'include', '-isystem', toolkit / 'targets/x86_64-linux/include']
cuda_runtime += cc.find_library('cudart_static', dirs: lib_dirs)
# The same, for the link that Meson does not make itself.
cuda_runtime_args += ['-L' + lib_dirs[0], '-L' + lib_dirs[1], '-lcudart_static']
system_deps += [cc.find_library('dl'), cc.find_library('rt')]

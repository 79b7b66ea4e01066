python = find_program('python3')
tools = meson.project_source_root() / 'tools/quality'

test('sm70-kernels', python, args: ['-B', tools / 'check_sm70.py', nvcc_path, libvoltaic], timeout: 300)
test('sm70-check', python,
  args: ['-B', files('test_check.py')],
  env: {'PYTHONPATH': tools, 'NVCC': nvcc_path, 'NVCC_HOST': nvcc_host},
  timeout: 120)

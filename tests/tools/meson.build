python = find_program('python3')
foreach name : ['compare', 'docs', 'find_nvcc', 'includes', 'run_tests']
  test('tools-' + name, python,
    args: ['-B', files('test_@0@.py'.format(name))],
    env: {'PYTHONPATH': meson.project_source_root() / 'tools'},
    suite: 'tools')
endforeach

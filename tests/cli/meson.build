cli_harness = static_library('cli_harness', 'harness.c', dependencies: cmocka)
cli_test_args = [
  '-DVERSION="@0@"'.format(meson.project_version()),
  '-DSANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int()),
]

foreach name : ['usage', 'text', 'run', 'score', 'models', 'streams', 'report', 'bench', 'doctor']
  test('cli-' + name,
    executable('test_cli_' + name, 'test_' + name + '.c',
      c_args: cli_test_args,
      link_with: cli_harness,
      dependencies: [cmocka, cli_deps, cc.find_library('m')]),
    env: test_env + {'VOLTAIC_EXECUTABLE': voltaic.full_path()},
    depends: voltaic,
    suite: 'cli',
    timeout: 600)
endforeach

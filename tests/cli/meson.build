cli_harness = static_library('cli_harness', 'harness.c', 'client.c', 'jobs.c', 'service.c', 'terminal.c',
  include_directories: [root, public_headers],
  dependencies: [cmocka, cli_deps])
cli_test_args = [
  '-DVERSION="@0@"'.format(meson.project_version()),
  '-DSANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int()),
  '-DHAS_CUDA=@0@'.format((nvcc_path != '').to_int()),
]
old_driver = shared_module('old_driver', 'old_driver.c')

foreach name : ['usage', 'text', 'run', 'sampling', 'score', 'models', 'streams', 'report', 'bench', 'doctor',
                'chat', 'conversation',
                'batch', 'resume', 'changes', 'completions', 'logprobs', 'state', 'bodies',
                'replies', 'schema', 'chat_bodies', 'server', 'clients']
  test('cli-' + name,
    executable('test_cli_' + name, 'test_' + name + '.c',
      c_args: cli_test_args,
      include_directories: public_headers,
      link_with: cli_harness,
      dependencies: [test_deps, cli_deps]),
    env: test_env + {'VOLTAIC_EXECUTABLE': voltaic.full_path(), 'VOLTAIC_OLD_DRIVER': old_driver.full_path()},
    depends: [voltaic, old_driver],
    suite: 'cli',
    timeout: 600)
endforeach

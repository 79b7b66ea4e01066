cli_harness = static_library('cli_harness', 'harness.c', 'agent.c', 'client.c', 'jobs.c', 'service.c', 'terminal.c',
  '../support/reciter.c',
  include_directories: [root, public_headers],
  dependencies: [cmocka, cli_deps])
cli_test_args = [
  '-DSANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int()),
  '-DHAS_CUDA=@0@'.format((nvcc_path != '').to_int()),
]
old_driver = shared_module('old_driver', 'old_driver.c')
failing_card = executable('voltaic_failing_card', 'failing_card.c',
  objects: voltaic.extract_all_objects(recursive: false),
  include_directories: root,
  link_args: '-Wl,--wrap=cpu_event_wait',
  dependencies: [library_dep, cli_deps, libedit, libevent])

fs = import('fs')
foreach path : ['api/bodies', 'api/families', 'api/messages', 'api/replies', 'api/rerank', 'api/responses', 'api/turns',
                'api/openai/chat_bodies', 'api/openai/completions', 'api/openai/logprobs',
                'common/adapters', 'common/constraints', 'common/drafts', 'common/report',
                'common/sampling', 'common/state', 'common/streams', 'common/text',
                'args/usage',
                'commands/bench', 'commands/doctor', 'commands/models', 'commands/run', 'commands/score',
                'commands/batch/batch', 'commands/batch/changes', 'commands/batch/resume',
                'commands/chat/chat', 'commands/chat/conversation',
                'serve/access', 'serve/clients', 'serve/paths', 'serve/requests', 'serve/server']
  name = fs.name(path)
  test('cli-' + name,
    executable('test_cli_' + name, fs.parent(path) / 'test_' + name + '.c',
      c_args: cli_test_args,
      include_directories: public_headers,
      link_with: cli_harness,
      dependencies: [test_deps, cli_deps]),
    env: test_env + {'VOLTAIC_EXECUTABLE': voltaic.full_path(), 'VOLTAIC_OLD_DRIVER': old_driver.full_path(),
      'VOLTAIC_FAILING_CARD': failing_card.full_path()},
    depends: [voltaic, old_driver, failing_card],
    suite: 'cli',
    timeout: 600)
endforeach

write_reciter = executable('write_reciter', 'clients/write_reciter.c', '../support/reciter.c',
  include_directories: root)
foreach name : ['libraries', 'page']
  test('clients-' + name, find_program('python3'),
    args: ['-B', files('clients/test_@0@.py'.format(name))],
    env: {'VOLTAIC_EXECUTABLE': voltaic.full_path(), 'VOLTAIC_WRITE_RECITER': write_reciter.full_path()},
    depends: [voltaic, write_reciter],
    suite: 'tools',
    timeout: 600)
endforeach

test('cli-hub', find_program('python3'),
  args: ['-B', files('hub/test_hub.py')],
  env: test_env + {'VOLTAIC_EXECUTABLE': voltaic.full_path()},
  depends: voltaic,
  suite: 'cli',
  timeout: 600)

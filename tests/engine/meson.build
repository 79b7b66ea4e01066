subdir('rig')

test_engine = executable('test_engine',
  'edit.c',
  'fixtures.c',
  'harness.c',
  'refusal.c',
  'session.c',
  'test_api.c',
  'test_bridge.c',
  'test_cards.c',
  'test_changed_file.c',
  'test_converted.c',
  'test_digest.c',
  'test_doctor.c',
  'test_files.c',
  'test_keys.c',
  'test_loader.c',
  'test_models.c',
  'test_numbers.c',
  'test_offload.c',
  'test_outputs.c',
  'test_plan.c',
  'test_prefix.c',
  'test_requests.c',
  'test_reuse.c',
  'test_routes.c',
  'test_sched.c',
  'test_selectors.c',
  'test_state.c',
  'test_text.c',
  'test_variants.c',
  'test_window.c',
  link_with: simulated_rig,
  dependencies: test_deps)

foreach place : ['host', 'cpu', 'cuda']
  test('engine-' + place, test_engine, args: place + '/*', env: test_env, timeout: 600)
endforeach

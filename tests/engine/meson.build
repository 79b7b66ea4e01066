subdir('text/tokenizer')
subdir('text/template')
subdir('text/grammar')

# One program has the cases of loader/ and sched/ too, since they share its support.
test_engine = executable('test_engine', cases,
  'doctor/test_doctor.c',
  'model/test_adapters.c',
  'model/test_converted.c',
  'model/test_digest.c',
  'model/test_families.c',
  'model/test_files.c',
  'model/test_keys.c',
  'model/test_models.c',
  'model/test_mtp.c',
  'model/test_ngrams.c',
  'model/test_numbers.c',
  'model/test_routing.c',
  'model/test_scales.c',
  'model/test_sparse.c',
  'model/test_variants.c',
  'model/test_window.c',
  'plan/test_cards.c',
  'plan/test_defaults.c',
  'plan/test_host_memory.c',
  'plan/test_offload.c',
  'plan/test_plan.c',
  'plan/test_routes.c',
  'runtime/test_api.c',
  'runtime/test_changed_file.c',
  'runtime/test_guides.c',
  'runtime/test_lending.c',
  'runtime/test_outputs.c',
  'runtime/test_rank.c',
  'runtime/test_requests.c',
  'runtime/test_selectors.c',
  'runtime/test_state.c',
  'runtime/test_text.c',
  'text/reply/test_parser.c',
  link_with: simulated_cards,
  link_args: '-Wl,--wrap=lookup_update,--wrap=lookup_drafts', # for a drafter that follows a script
  link_whole: case_support,
  dependencies: test_deps)

foreach place : ['host', 'cpu', 'cuda']
  test('engine-' + place, test_engine, args: place + '/*', env: test_env, timeout: 600,
    priority: 1) # the longest starts first
endforeach

subdir('cards')

case_support = static_library('case_support',
  'edit.c', 'fixtures.c', 'harness.c', 'merged.c', 'mtp.c', 'reciter.c', 'refusal.c', 'session.c',
  include_directories: root,
  dependencies: cmocka)

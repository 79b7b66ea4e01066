wrapped = ['malloc', 'calloc', 'realloc', 'aligned_alloc', 'posix_memalign', 'strdup', 'strndup', 'asprintf',
  '__asprintf_chk', 'realpath', 'fopen64', 'fdopen', 'free', 'pthread_create', 'pthread_join']

test('allocation',
  executable('test_allocation', 'calls.c', 'faults.c', 'test_allocation.c', 'tiny_model.c', tokenizer_test_support,
    dependencies: test_deps,
    link_args: '-Wl,--wrap=' + ',--wrap='.join(wrapped)),
  env: test_env,
  suite: 'allocation',
  timeout: 600)

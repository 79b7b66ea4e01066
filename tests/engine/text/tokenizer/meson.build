tokenizer_test_support = [gguf_test_support, files('vocabulary.c')]
doomed_allocation = declare_dependency(sources: files('doomed.c'),
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc')

foreach name : ['allocation', 'cases', 'encode', 'mutation', 'open', 'text_stream', 'words']
  test('tokenizer-' + name,
    executable('test_tokenizer_' + name, 'test_' + name + '.c', tokenizer_test_support,
      dependencies: [test_deps, name == 'allocation' ? doomed_allocation : []]),
    env: test_env,
    suite: 'tokenizer',
    timeout: 300)
endforeach

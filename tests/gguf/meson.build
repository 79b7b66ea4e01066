# The tokenizer's tests use this too.
gguf_test_support = files('support.c')

foreach name : ['blocks', 'parse', 'split']
  test('gguf-' + name,
    executable('test_gguf_' + name, 'test_' + name + '.c', gguf_test_support, dependencies: test_deps),
    env: test_env,
    suite: 'gguf')
endforeach

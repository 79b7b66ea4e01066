template_test_support = [tokenizer_test_support, files('support.c')]

foreach name : ['allocation', 'call', 'language', 'limits', 'tokens']
  test('template-' + name,
    executable('test_template_' + name, 'test_' + name + '.c', template_test_support,
      dependencies: [test_deps, name == 'allocation' ? doomed_allocation : []]),
    env: test_env + {'VOLTAIC_TEMPLATE_CASES': meson.current_source_dir() / 'cases.txt'},
    suite: 'template',
    timeout: 120)
endforeach

template_driver = executable('template_driver', 'driver.c', dependencies: test_deps)
foreach name : ['Language', 'Templates']
  test('template-jinja2-' + name.to_lower(), find_program('python3'),
    args: ['-B', files('test_jinja2.py'), name],
    env: test_env + {'VOLTAIC_TEMPLATE_DRIVER': template_driver.full_path()},
    depends: template_driver,
    suite: 'template',
    timeout: 120)
endforeach

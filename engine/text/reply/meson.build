sources += files(
  'arguments.c',
  'bytes.c',
  'formats.c',
  'grammar.c',
  'json_calls.c',
  'messages.c',
  'parser.c',
  'patterned_calls.c',
  'quoted_calls.c',
  'reasoning.c',
  'syntax.c',
  'tagged_calls.c')

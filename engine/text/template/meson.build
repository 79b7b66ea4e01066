sources += files(
  'builtins.c',
  'evaluate.c',
  'filters.c',
  'format.c',
  'lexer.c',
  'operators.c',
  'parser.c',
  'print.c',
  'render.c',
  'strings.c',
  'unicode.c',
  'values.c',
  'variables.c')

sources += files(
  'config.c',
  'digest.c',
  'forward.c',
  'keys.c',
  'memory.c',
  'reader.c',
  'rope.c',
  'support.c',
  'weights.c')

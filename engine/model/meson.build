subdir('arch')
sources += files(
  'adapters.c',
  'binder.c',
  'caches.c',
  'config.c',
  'digest.c',
  'forward.c',
  'keys.c',
  'mtp.c',
  'ngrams.c',
  'pass.c',
  'reader.c',
  'rope.c',
  'scratch.c',
  'support.c',
  'weights.c')

sources += files(
  'admission.c',
  'bridge.c',
  'graphs.c',
  'pack.c',
  'pipeline.c',
  'prefixes.c',
  'scheduler.c',
  'slots.c',
  'submitter.c',
)

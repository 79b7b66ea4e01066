sources += files(
  'cache/admission.c',
  'cache/prefixes.c',
  'cache/slots.c',
  'drafts.c',
  'lookup.c',
  'pack.c',
  'pipeline/bridge.c',
  'pipeline/graphs.c',
  'pipeline/pipeline.c',
  'pipeline/submitter.c',
  'scheduler.c',
  'scheduler_events.c',
)

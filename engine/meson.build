subdir('config')
subdir('doctor')
subdir('template')
subdir('tokenizer')

sources += files(
  'blocking.c',
  'chat.c',
  'context.c',
  'devices.c',
  'events.c',
  'forward.c',
  'load.c',
  'memory.c',
  'model.c',
  'options.c',
  'plan.c',
  'probe.c',
  'report.c',
  'request.c',
  'rig.c',
  'routes.c',
  'sampling.c',
  'state.c',
  'state_file.c',
  'support.c',
  'text_stream.c',
  'weights.c')

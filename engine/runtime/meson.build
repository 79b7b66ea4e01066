sources += files(
  'blocking.c',
  'cards.c',
  'chat.c',
  'context.c',
  'events.c',
  'load.c',
  'model.c',
  'options.c',
  'report.c',
  'request.c',
  'sampling.c',
  'state.c',
  'state_file.c')

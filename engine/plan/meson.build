sources += files(
  'devices.c',
  'offload.c',
  'placement.c',
  'plan.c',
  'probe.c',
  'provider.c',
  'routes.c')

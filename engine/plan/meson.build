sources += files(
  'capacity.c',
  'costs.c',
  'devices.c',
  'offload.c',
  'placement.c',
  'plan.c',
  'probe.c',
  'provider.c',
  'routes.c',
  'settings.c')

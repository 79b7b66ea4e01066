sources += files(
  'capacity.c',
  'costs.c',
  'devices.c',
  'drafters.c',
  'offload.c',
  'placement.c',
  'plan.c',
  'probe.c',
  'provider.c',
  'routes.c',
  'settings.c')

sources += files('admission.c', 'bridge.c', 'graphs.c', 'pack.c', 'pipeline.c', 'scheduler.c')

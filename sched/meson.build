sources += files('admission.c', 'graphs.c', 'pack.c', 'pipeline.c', 'scheduler.c')

sources += files('loader.c')

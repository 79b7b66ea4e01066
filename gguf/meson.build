sources += files('blocks.c', 'error.c', 'file.c', 'identify.c', 'lookup.c', 'parse.c', 'split.c')

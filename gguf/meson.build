sources += files('blocks.c', 'decode.c', 'error.c', 'file.c', 'identify.c', 'lookup.c', 'parse.c', 'split.c')
